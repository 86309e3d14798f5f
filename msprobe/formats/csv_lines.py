"""The CSV files that devices and frameworks write, also after a spreadsheet program has saved them again."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files import read_bytes

_MAX_BYTES = 1 << 30


def csv_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The cells of each line that is not blank, with its number."""
    raw = read_bytes(path, _MAX_BYTES)
    reader = csv.reader(io.StringIO(raw.decode(json.detect_encoding(raw), "replace"), ""), skipinitialspace=True)
    try:
        yield from ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader if any(cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}", "copy the file again as it was written") from None
