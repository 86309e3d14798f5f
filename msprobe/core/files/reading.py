"""Reading users' files: with a size limit, and never from a pipe or a device, which could block for ever."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msprobe.core.errors import UserError

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """Return a path that a user typed, with `~` expanded. Raises `UserError` if it cannot be a usable path."""
    if not os.fspath(path) or "\0" in os.fspath(path):
        raise UserError(f"{os.fspath(path)!r} is not a path", remedy="check that the variable that holds it is set")
    expanded = Path(os.path.expanduser(path))
    try:
        expanded.stat()
    except (OSError, UnicodeError) as error:  # `exists` and its like would raise on these wherever they are asked
        if getattr(error, "errno", errno.ENAMETOOLONG) in (errno.ENAMETOOLONG, errno.EACCES):
            reason = getattr(error, "strerror", "no file can have such a name")
            raise UserError(f"cannot use {expanded!s:.300}: {reason}", "check the path and its permissions") from None
    return expanded


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else user_path(path)


def can_be_path(text: str) -> bool:
    """Tell whether the system takes this text as a path. It refuses a NUL, and half of a surrogate pair."""
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeError:
        return False


def regular_file_size(path: PathLike) -> int:
    """Return a file's size in bytes. Raises `OSError` for anything but a regular file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "Not a regular file")
    return status.st_size


def require_existing(path: Path) -> None:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist", "check the path; a relative one starts at the working folder")


@contextmanager
def reading_from(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the `with` block into an error for the user. `path` is named if the error names no file."""
    try:
        yield
    except OSError as error:
        cause = f"cannot read {error.filename or path}: {error.strerror or error}"
        raise UserError(cause, remedy="check the path and its permissions") from None


def reraise(error: OSError) -> None:
    """Raise `error`. As the `onerror` of `os.walk`, this keeps an unreadable folder from being skipped."""
    raise error


def read_bytes(path: Path, limit: int) -> bytes:
    with reading_from(path):
        size = regular_file_size(path)
        if size <= limit:
            return path.read_bytes()
    raise UserError(
        f"{path} holds {size:,} bytes, and the limit for this kind of file is {limit:,}",
        remedy="check that this is the file you meant",
    )


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder with its files' names. Links are followed, since leaving one out could hide a difference."""
    seen = set()
    with reading_from(root):
        for folder, inner, names in os.walk(root, onerror=reraise, followlinks=True):
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in seen:
                inner.clear()
                continue
            seen.add((status.st_dev, status.st_ino))
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            yield Path(folder), sorted(name for name in names if not name.startswith("."))  # macOS adds `._x.npy`
