"""Writing `row_sums.bin`. Numbers are on the disk before the record that points at them, whatever kills the process."""

import hashlib
import threading
from pathlib import Path
from typing import BinaryIO

from msprobe.core.statistics.row_sums import FILE_HEADER, FILE_NAME

_MAX_KNOWN = 100_000  # about 15 MB


class RowSumsFile:
    """The file of one rank and step, which is created with its first numbers."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._file: BinaryIO | None = None
        self._exists = False
        self._offsets: dict[bytes, int] = {}
        self._lock = threading.Lock()  # backward runs in a thread for each device

    def add(self, numbers: bytes) -> int:
        """Store one tensor's numbers, unless equal ones are there, and return their offset. May raise `OSError`."""
        digest = hashlib.sha256(numbers).digest()
        with self._lock:
            if digest not in self._offsets:
                if len(self._offsets) >= _MAX_KNOWN:
                    self._offsets.clear()
                self._offsets[digest] = self._append(numbers)
            return self._offsets[digest]

    def close(self) -> None:
        """Close the file. Further numbers open it again."""
        if self._file:
            self._file.close()
            self._file = None

    def _append(self, numbers: bytes) -> int:
        if self._file is None:
            self._file = self._path.open("ab" if self._exists else "xb", buffering=0)
            self._exists = True
        # The position is asked for each time, since a write that failed may have stored a part.
        position = self._file.tell()
        header = FILE_HEADER[position:]
        rest = header + numbers
        while rest:
            rest = rest[self._file.write(rest) :]
        return position + len(header)
