"""Bytes that wait in a temporary file, so that memory does not grow with their number."""

import contextlib
import tempfile
import weakref
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path
from typing import IO


class Spool:
    """A mapping from keys to bytes. Its file has no name, so nothing is left of it when the process is killed."""

    def __init__(self, folder: Path | None = None) -> None:
        """`folder` is where the file is made, by default `TMPDIR`."""
        self._folder = folder
        self._places: dict[Hashable, tuple[int, int, int]] = {}  # the offset, the length, and the room that it has

    def __setitem__(self, key: Hashable, content: bytes) -> None:
        offset, _, room = self._places.get(key, (0, 0, 0))
        if len(content) > room:
            offset, room = self._file.seek(0, 2), len(content)
        self._places[key] = offset, len(content), room
        if content:
            self._file.seek(offset)
            self._file.write(content)

    def __getitem__(self, key: Hashable) -> bytes:
        """Return the key's bytes, which are empty if it has none."""
        offset, length, _ = self._places.get(key, (0, 0, 0))
        if not length:
            return b""
        self._file.seek(offset)
        return self._file.read(length)

    def size(self, key: Hashable) -> int:
        return self._places.get(key, (0, 0, 0))[1]

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, _close_quietly, file)
        return file


def _close_quietly(file: IO[bytes]) -> None:
    """Close a file whose last bytes nobody will read. On a full disk, writing them fails once more."""
    with contextlib.suppress(OSError):
        file.close()
