"""Reading users' files: with a size limit, and never from a pipe or a device, which could block for ever."""

import errno
import os
import stat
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


def regular_file_size(path: PathLike) -> int:
    """Return a file's size in bytes. Raises `OSError` for anything but a regular file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "Not a regular file")
    return status.st_size


def read_error(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot read {path}: {error.strerror or error}", remedy="check the path and its permissions")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        size = regular_file_size(path)
        if size <= limit:
            return path.read_bytes()
    except OSError as error:
        raise read_error(path, error) from None
    raise UserError(
        f"{path} holds {size:,} bytes, and the limit for this kind of file is {limit:,}",
        remedy="check that this is the file you meant",
    )
