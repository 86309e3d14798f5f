"""Writing CSV in which no cell can run as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

from msprobe.formats.tables.cell_types import Cell

# Spreadsheet programs run a cell that starts with one of these. Where the list separator is not a comma, our quotes
# count for nothing, and a cell also starts after a `;`, a tab or a line break.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=(?:[^\S\t\r\n]|\")*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"-?\d+(\.\d+)?|\(-?[\d.]+;[\d.]+\),\(-?[\d.]+;[\d.]+\)")


def csv_text(columns: Sequence[str], rows: Iterable[Iterable[Cell]]) -> str:
    text = io.StringIO(newline="")
    write_csv_rows(text, columns, rows)
    return text.getvalue()


def write_csv_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Iterable[Cell]], infinity: str = "inf") -> None:
    """Write the header and the rows. `infinity` is written in place of a cell that holds the text `inf`."""
    escaped = _EscapedCells({"inf": infinity, "-inf": " -inf"})
    csv.writer(file).writerows(map(escaped.__getitem__, row) for row in chain([columns], rows))


class _EscapedCells(dict[Cell, str]):
    """Each cell's text, with an apostrophe ahead of anything that could start a formula."""

    def __missing__(self, cell: Cell) -> str:
        if not isinstance(cell, str):
            return str(cell)  # not kept: 1 and 1.0 are one key
        text = cell if _NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell)
        self[cell] = text = text.replace("\0", "\\x00")  # CSV readers refuse a NUL
        return text
