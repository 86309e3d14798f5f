"""Result tables as one pandas DataFrame, whose metric columns hold numbers and no words such as `unsupported`."""

import math
from collections.abc import Iterable

import pandas

from msprobe.formats.tables.cell_types import Cell, Flag, flatten
from msprobe.report.sheets.cells import parse_number
from msprobe.report.sheets.columns import DIFFS, METRICS, MSPROBE_METRICS
from msprobe.report.sheets.sheet import Sheet

_NUMERIC = {*METRICS, *DIFFS, *MSPROBE_METRICS}


def to_dataframe(sheets: Iterable[Sheet]) -> pandas.DataFrame:
    return pandas.concat([_sheet_to_frame(sheet) for sheet in sheets], ignore_index=True)


def _sheet_to_frame(sheet: Sheet) -> pandas.DataFrame:
    table = sheet.table
    converters = [_number_or_nan if column in _NUMERIC else _plain_value for column in sheet.columns]
    rows = [[convert(cell) for convert, cell in zip(converters, flatten(row), strict=True)] for row in sheet.rows()]
    return pandas.DataFrame(rows, columns=sheet.columns).assign(Step=table.place.step or 0, Rank=table.place.rank or 0)


def _plain_value(cell: Cell) -> object:
    if isinstance(cell, str):
        return str(cell).encode(errors="backslashreplace").decode()  # Arrow's strings refuse lone surrogates
    return cell.value if isinstance(cell, Flag) else cell


def _number_or_nan(cell: Cell) -> object:
    value = parse_number(str(cell))
    return math.nan if value is None else value
