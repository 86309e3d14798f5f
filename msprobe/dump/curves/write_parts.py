"""Appending the steps of one rank to its folder. No file of an earlier run is changed."""

import json
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from msprobe.core.files.output import replacing
from msprobe.dump.curves.part_format import SETUP_FILE, Header, failure_path, list_parts, part_path


class PartWriter:
    def __init__(self, folder: Path, setup: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / SETUP_FILE) as file:
            file.write(json.dumps(setup, indent=1).encode())
        self._folder, self._number = folder, max(list_parts(folder), default=-1)
        self._file: BinaryIO | None = None

    def begin_part(self, header: Header) -> None:
        self.close()
        self._number += 1
        self._file = part_path(self._folder, self._number).open("xb")
        self._file.write(header.to_bytes())

    def append(self, record: NDArray[np.void]) -> None:
        """Write one step, given as an array of one record. It then survives the end of the process."""
        assert self._file
        record["checksum"] = zlib.crc32(record.view(np.uint8)[4:].data)
        self._file.write(record.tobytes())
        self._file.flush()

    def note_failure(self, reason: str) -> None:
        if self._file:
            failure_path(part_path(self._folder, self._number)).write_text(reason, "utf-8", "replace")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()
