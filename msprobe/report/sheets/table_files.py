"""A sheet as an Excel workbook or a CSV file."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from msprobe.comparison.results import Origin, Verdict
from msprobe.report.sheets import xlsx
from msprobe.report.sheets.cells import Cell, Cells, flatten
from msprobe.report.sheets.columns import MESSAGE, NAME, STACK, Dialect
from msprobe.report.sheets.sheet import Sheet
from msprobe.report.sheets.xlsx import MAX_ROWS, Look, StyledRow, Workbook
from msprobe.report.summary_text import summary_fields

_WIDTHS = {NAME: 64, "Bench Name": 40, MESSAGE: 30, STACK: 30, "Data_name": 30, "Reason": 70}
# Spreadsheet programs run a cell that starts with one of these. Where the list separator is not a comma, our quotes
# count for nothing, and a cell also starts after a `;`, a tab or a line break.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=(?:[^\S\t\r\n]|\")*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"-?\d+(\.\d+)?|\(-?[\d.]+;[\d.]+\),\(-?[\d.]+;[\d.]+\)")


def write_workbook(path: Path, sheet: Sheet, highlight: bool) -> None:
    table, count = sheet.table, sheet.count_rows()
    widths = [_WIDTHS.get(column, max(len(column) + 4, 14)) for column in sheet.columns]
    cells = sheet.rows()
    # Many gates read only the first sheet, so its last row stands for all that does not fit on it.
    if count > xlsx.MAX_ROWS and (worst := sheet.worst_row_from(xlsx.MAX_ROWS - 1)):
        cells, count = chain(islice(cells, xlsx.MAX_ROWS - 1), [worst], cells), count + 1
    rows = _coloured(cells) if highlight else ((Look.PLAIN, row) for row in cells)
    with Workbook(path) as workbook:
        workbook.add_table(sheet.columns, rows, count, widths, "Sheet1")
        fields = summary_fields(table, MAX_ROWS)
        workbook.add_text(((Look.PLAIN if n else Look.BOLD, row) for n, row in enumerate(fields)), (22, 140), "Summary")


def write_csv(path: Path, sheet: Sheet) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        _write_rows(file, sheet.columns, map(flatten, sheet.rows()), sheet.dialect)


def csv_text(columns: Sequence[str], rows: Iterable[Iterable[Cell]]) -> str:
    text = io.StringIO(newline="")
    _write_rows(text, columns, rows, Dialect.V8)
    return text.getvalue()


def _write_rows(file: TextIO, columns: Sequence[str], rows: Iterable[Iterable[Cell]], dialect: Dialect) -> None:
    guarded = _GuardedCells(dialect)
    csv.writer(file).writerows(map(guarded.__getitem__, row) for row in chain([columns], rows))


def _coloured(rows: Iterable[Cells]) -> Iterator[StyledRow]:
    for row in rows:
        yield Look.PLAIN if row[-4] is Verdict.PASS else _look(row), row


def _look(row: Cells) -> Look:
    verdict, origin = row[-4:-2]
    if verdict is Verdict.WARNING:
        return Look.GREY
    return Look.RED if origin is Origin.INTRODUCED else Look.YELLOW


class _GuardedCells(dict[Cell, str]):
    """Each cell's text, with an apostrophe ahead of anything that could start a formula."""

    def __init__(self, dialect: Dialect) -> None:
        self._infinities = {"inf": " inf" if dialect is Dialect.V26 else "inf", "-inf": " -inf"}

    def __missing__(self, cell: Cell) -> str:
        if not isinstance(cell, str):
            return str(cell)  # not kept: 1 and 1.0 are one key
        text = self._infinities.get(cell) or (cell if _NUMBER.fullmatch(cell) else _FORMULA.sub(r"\1'", cell))
        self[cell] = text = text.replace("\0", "\\x00")  # CSV readers refuse a NUL
        return text
