"""Writing a file under a name that scripts rely on, without losing the earlier file of that name."""

import itertools
import os
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into


def move_aside(path: Path) -> None:
    """Rename `NAME.EXT`, if it exists, to the first free `NAME.earlierN.EXT`."""
    if os.path.isdir(path):
        raise UserError(f"cannot write {path}: it is a folder", remedy="name another output")
    if os.path.lexists(path):
        names = (path.with_name(f"{path.stem}.earlier{number}{path.suffix}") for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))


def write_keeping_earlier(path: Path, content: bytes) -> Path:
    with writing_into(path.parent), replacing(path) as file:
        file.write(content)
        file.flush()  # a full disk must show before the earlier file moves
        move_aside(path)
    return path
