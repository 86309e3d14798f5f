"""Result tables as one pandas DataFrame, whose metric columns hold numbers and not the original's words."""

import math
from collections.abc import Iterable

import pandas

from msprobe.formats.tables.cell_types import Cell, Flag, flatten
from msprobe.report.sheets.columns import DIFFS, METRICS
from msprobe.report.sheets.sheet import Sheet

_NUMERIC = {*METRICS, *DIFFS, "RelativeL2"}


def to_dataframe(sheets: Iterable[Sheet]) -> pandas.DataFrame:
    return pandas.concat([_frame(sheet) for sheet in sheets], ignore_index=True)


def _frame(sheet: Sheet) -> pandas.DataFrame:
    table = sheet.table
    converters = [_number if column in _NUMERIC else _plain for column in sheet.columns]
    rows = [[convert(cell) for convert, cell in zip(converters, flatten(row), strict=True)] for row in sheet.rows()]
    return pandas.DataFrame(rows, columns=sheet.columns).assign(Step=table.place.step or 0, Rank=table.place.rank or 0)


def _plain(cell: Cell) -> object:
    if isinstance(cell, str):
        return str(cell).encode(errors="backslashreplace").decode()  # Arrow's strings refuse lone surrogates
    return cell.value if isinstance(cell, Flag) else cell


def _number(cell: Cell) -> object:
    """A percentage becomes a ratio, and a word such as `unsupported` becomes NaN."""
    text = str(cell)
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return math.nan
