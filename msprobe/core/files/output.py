"""Files that appear whole or not at all. A run's results appear together, and never replace earlier ones."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import BinaryIO

from msprobe.core.errors import ToolError, UserError

_DRAFTS, _LOCK = ".unfinished-", "lock"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)  # NumPy reports a short write without a number


@contextmanager
def explaining_write_errors(what: str, remedy: str) -> Iterator[None]:
    """Turn an `OSError` in the `with` block into an error for the user. A full disk has its own remedy."""
    try:
        yield
    except OSError as error:
        cause = f"{what}: {error.strerror or error}"
        if error.errno in _DISK_FULL:
            raise ToolError(cause, remedy="free some space, or write to another disk") from None
        raise UserError(cause, remedy) from None


@contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    """Create the folder, and turn an `OSError` in the `with` block into an error for the user."""
    what, remedy = f"cannot write into {folder}", "name an output folder that you may write to"
    with explaining_write_errors(what, remedy):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            yield
        except FileExistsError:
            raise UserError(f"{what}: it is a file", remedy) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a draft for writing, which replaces `path` once the `with` block succeeds."""
    draft = path.with_name(f"{_DRAFTS}{os.getpid()}-{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


class ResultFolder:
    """Collects one run's files under one time stamp, and moves them into place when the `with` block succeeds.

    A gate that found the tables of only some ranks would pass wrongly, so nothing appears early.
    """

    def __init__(self, folder: Path, cleans_up: bool = False) -> None:
        """Prepare to write into `folder`. With `cleans_up`, entering the block removes the drafts of killed runs."""
        self.folder, self._cleans_up = folder, cleans_up
        self.files: list[Path] = []
        self._staged: list[Path] = []  # the draft of each

    def __enter__(self) -> "ResultFolder":
        with writing_into(self.folder):
            for stamp in unfinished_stamps(self.folder) if self._cleans_up else ():
                _remove_stale_drafts(self.folder / f"{_DRAFTS}{stamp}")
            self._claim_stamp()
            self._lock = (self._drafts / _LOCK).open("wb")
        _try_to_lock(self._lock)
        return self

    def stage(self, stem: str, extension: str) -> Path:
        """Return the draft to write now. It will appear as `STEM_STAMP.EXTENSION`, which is added to `files`."""
        self.files.append(self.folder / f"{stem}_{self.stamp}.{extension}")
        # A neutral name: what a killed run leaves behind must not match a gate's `compare_result_*`.
        self._staged.append(self._drafts / f"{len(self._staged)}.part")
        return self._staged[-1]

    def write(self, stem: str, extension: str, text: str, encoding: str = "utf-8") -> Path:
        """Stage a text file, and return the path under which it will appear."""
        self.stage(stem, extension).write_bytes(text.encode(encoding, "backslashreplace"))
        return self.files[-1]

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                self._publish()
        except OSError as failure:
            error = failure
        finally:
            self._lock.close()
            shutil.rmtree(self._drafts, ignore_errors=True)
        if isinstance(error, OSError):
            raise ToolError(
                f"could not write the results into {self.folder}: {error.strerror or error}",
                remedy="free some space, or name another folder with -o",
            ) from error

    def _claim_stamp(self) -> None:
        moment = datetime.now()
        while True:
            self.stamp = moment.strftime("%Y%m%d%H%M%S")
            self._drafts = self.folder / f"{_DRAFTS}{self.stamp}"
            moment += timedelta(seconds=1)
            try:
                self._drafts.mkdir()  # atomic, so of two simultaneous runs only one gets this stamp
            except FileExistsError:
                continue
            if not any(f"_{self.stamp}." in name for name in os.listdir(self.folder)):
                return
            self._drafts.rmdir()

    def _publish(self) -> None:
        begun: list[tuple[Path, Path]] = []
        try:
            for draft, final in zip(self._staged, self.files, strict=True):
                final.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(final):  # a rename would replace it without a word
                    raise FileExistsError(f"{final.name} already exists")
                begun.append((draft, final))  # ahead of the rename, as Ctrl-C can come right after it
                draft.rename(final)
        except BaseException:
            for draft, final in begun:
                if not draft.exists():
                    final.unlink(missing_ok=True)
            raise


def is_half_published(table: Path, output: Path) -> bool:
    """Say whether the table's run has moved only some of its files into `output`: it was killed, or is not done."""
    return any((output / f"{_DRAFTS}{table.stem.rpartition('_')[2]}").glob("*.part"))


def unfinished_stamps(output: Path) -> list[str]:
    """Return the time stamps of the runs that were killed while they wrote into `output`, or are writing now."""
    return [drafts.name.removeprefix(_DRAFTS) for drafts in output.glob(f"{_DRAFTS}{'[0-9]' * 14}")]


def _remove_stale_drafts(drafts: Path) -> None:
    """Remove the drafts unless their run still holds its lock, or they are the sign of a half-published run."""
    with suppress(OSError), (drafts / _LOCK).open("rb+") as lock:
        if _try_to_lock(lock) and not any(drafts.parent.rglob(f"*_{drafts.name.removeprefix(_DRAFTS)}.*")):
            shutil.rmtree(drafts)


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):  # Windows, a file system without locks, or another holder
        return False
    return True
