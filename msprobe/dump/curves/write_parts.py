"""Appending the steps of one rank to its folder. No file of an earlier run is changed or removed."""

import json
import logging
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from msprobe.core.files.names import SETUP_FILE
from msprobe.core.files.output import replacing
from msprobe.dump.curves.part_format import Header, failure_path, list_parts, part_path
from msprobe.dump.curves.rank_folders import NO_STEPS_FILE, rank_folder, rank_folders
from msprobe.dump.curves.resume import is_continued_at

log = logging.getLogger("msprobe")


class PartWriter:
    def __init__(self, run: Path, rank: int) -> None:
        """Take a rank's folder in `run`, or in a new folder inside it if another monitor is writing there."""
        self._run, self._rank, numbers = run, rank, count(2)
        while (lock := _lock(self._run, rank)) is None:
            self._run = run / f"run{next(numbers)}"
        if self._run != run:
            log.warning("another monitor is writing rank %d into %s, so this one writes into %s", rank, run, self._run)
        self._lock, self.folder = lock, rank_folder(self._run, rank)
        self._part: Path | None = None
        self._file: BinaryIO | None = None

    def begin_at(self, step: int, setup: dict[str, Any], world_size: int) -> None:
        """Prepare for the first step. Unless that continues the run in the folder, that run is moved aside."""
        (self.folder / NO_STEPS_FILE).unlink(missing_ok=True)
        if is_continued_at(self.folder, step):
            setup_path = self._next_part().with_suffix(f".{SETUP_FILE}")
        else:
            self._move_aside(world_size)
            setup_path = self.folder / SETUP_FILE
        self.folder.mkdir(exist_ok=True)
        self._part = self._next_part()
        with replacing(setup_path) as file:
            file.write(json.dumps(setup, indent=1).encode())

    def begin_part(self, header: Header) -> None:
        if self._file:
            self._file.close()
        self._part = self._next_part()
        self._file = self._part.open("xb")
        self._file.write(header.to_bytes())

    def append(self, record: NDArray[np.void]) -> None:
        """Write one step, given as an array of one record. It then survives the end of the process."""
        assert self._file
        record["checksum"] = zlib.crc32(record.view(np.uint8)[4:].data)
        self._file.write(record.tobytes())
        self._file.flush()

    def close(self, failure: str | None = None) -> None:
        """Give the folder up, and note why if the run ends early. A full disk raises no error here."""
        with suppress(OSError):
            if failure and self._part:
                failure_path(self._part).write_text(failure, "utf-8", "replace")
        with suppress(OSError):
            if self._file:
                self._file.close()
        _unlock(self._lock)

    def _next_part(self) -> Path:
        taken = [*list_parts(self.folder), *list_parts(self.folder, "failure")]
        return part_path(self.folder, max(taken, default=-1) + 1)

    def _move_aside(self, world_size: int) -> None:
        """Move this rank's folder. Rank 0 also moves those of ranks that the new job does not have."""
        folders = rank_folders(self._run)
        ranks = [rank for rank in folders if rank == self._rank or (self._rank == 0 and rank >= world_size)]
        if not (moved := [folders[rank] for rank in ranks if any(folders[rank].iterdir())]):
            return
        places = (self._run / f"earlier{number}" for number in count(1))
        earlier = next(place for place in places if not any((place / each.name).exists() for each in moved))
        earlier.mkdir(exist_ok=True)
        for folder in moved:
            folder.rename(earlier / folder.name)
        log.warning("this is a new run, so the one that was in %s is now in %s", self._run, earlier)


def note_no_steps(run: Path, rank: int, reason: str) -> None:
    """Say why a training left no steps, so that an earlier run in its folder is not taken for it."""
    with suppress(OSError):
        if lock := _lock(run, rank):  # or else the run there is that of another monitor
            with lock:
                rank_folder(run, rank).mkdir(exist_ok=True)
                (rank_folder(run, rank) / NO_STEPS_FILE).write_text(reason, "utf-8", "replace")


def _lock(run: Path, rank: int) -> BinaryIO | None:
    """Return a file whose lock lasts as long as the process, or None if another has it."""
    run.mkdir(parents=True, exist_ok=True)
    file = (run / f".rank{rank}.lock").open("ab")
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except (ImportError, OSError):  # Windows, or a file system without locks
        pass
    return file


def _unlock(file: BinaryIO) -> None:
    with suppress(ImportError, OSError), file:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a DataLoader's workers have a copy
