"""The sizes and times of the files that a table is made from."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msprobe.core.pools.remembering import digest


class DumpStamp(NamedTuple):
    digest: str  # changes when any of the files does
    tensor_bytes: int


def stamp_dumps(dumps: list[Path]) -> DumpStamp:
    """Look at the files beside each `dump.json`, and at its tensors."""
    records = [sorted(_list_files(dump.parent)) for dump in dumps]
    tensors = [sorted(_list_files(tensor_folder_of(dump))) for dump in dumps]
    return DumpStamp(digest((records, tensors)), sum(file[1] for files in tensors for file in files))


def tensor_folder_of(dump: Path) -> Path:
    return dump.parent / "dump_tensor_data"


def has_tensor_files(dump: Path) -> bool:
    return any(_list_files(tensor_folder_of(dump)))


def size_of(dump: Path) -> int:
    """Return a file's size, or 0 if it cannot be seen. Its reader says why."""
    try:
        return dump.stat().st_size
    except OSError:
        return 0


def _list_files(folder: Path) -> Iterator[tuple[str, int, int, int]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_file():
                    status = entry.stat()
                    yield entry.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
