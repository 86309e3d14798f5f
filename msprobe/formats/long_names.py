"""`mapping.csv`, in which a recorder lists the files whose names were too long for the file system."""

import os
import re
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.formats.tables.csv_files import split_each_line

SHORT_NAMES_FILE = "mapping.csv"  # a file whose name would be too long gets a number, and a line here
_SHORT_NAME = re.compile(r"[0-9]+(\.[a-z]+)?")
_ROUNDED_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[0-9]+")


def read_long_names(folder: Path) -> dict[str, str]:
    """Return each file's full name, by its short one. Slashes are replaced, as new files get these names."""
    path = folder / SHORT_NAMES_FILE
    long_names = {}
    for line in split_each_line(path) if os.path.exists(path) else ():
        cells = [cell.strip() for cell in line.cells if cell.strip()]
        if rounded := next(filter(_ROUNDED_NUMBER.fullmatch, cells), None):
            raise UserError(
                f"{path}, line {line.number}: a spreadsheet program has rounded a file's name to {rounded}",
                remedy="copy the file again as it was written",
            )
        if len(cells) > 1:
            short, long = sorted(cells[:2], key=lambda cell: not _SHORT_NAME.fullmatch(cell))  # in either order
            long_names[short] = re.sub(r"[/\\]", "_", long)
    return long_names
