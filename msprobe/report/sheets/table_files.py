"""A sheet as an Excel workbook or a CSV file."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from msprobe.comparison.results import Origin, Verdict
from msprobe.formats.tables import xlsx_writer
from msprobe.formats.tables.cell_types import CellRow, flatten
from msprobe.formats.tables.csv_writer import write_csv_rows
from msprobe.formats.tables.xlsx_writer import MAX_ROWS, Look, StyledRow, Workbook
from msprobe.report.sheets.columns import MESSAGE, MSPROBE_COLUMNS, NAME, STACK, Dialect
from msprobe.report.sheets.sheet import Sheet
from msprobe.report.summary_text import summary_fields

_LOOKS: dict[object, Look] = {Verdict.PASS: Look.PLAIN, Verdict.WARNING: Look.GREY}
_WIDTHS = {NAME: 64, "Bench Name": 40, MESSAGE: 30, STACK: 30, "Data_name": 30, "Reason": 70}


def write_workbook(file: BinaryIO, sheet: Sheet, highlight: bool) -> None:
    table, count = sheet.table, sheet.count_rows()
    widths = [_WIDTHS.get(column, max(len(column) + 4, 14)) for column in sheet.columns]
    cells = sheet.rows()
    # Many gates read only the first sheet, so its last row stands for all that does not fit on it.
    if count > xlsx_writer.MAX_ROWS and (worst := sheet.worst_row_from(xlsx_writer.MAX_ROWS - 1)):
        cells, count = chain(islice(cells, xlsx_writer.MAX_ROWS - 1), [worst], cells), count + 1
    rows = _with_colours(cells) if highlight else ((Look.PLAIN, row) for row in cells)
    with Workbook(file) as workbook:
        workbook.add_table(sheet.columns, rows, count, widths, "Sheet1")
        fields = summary_fields(table, MAX_ROWS)
        workbook.add_text(((Look.PLAIN if n else Look.BOLD, row) for n, row in enumerate(fields)), (22, 140), "Summary")


def write_csv(file: BinaryIO, sheet: Sheet) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", errors="backslashreplace", newline="")
    write_csv_rows(text, sheet.columns, map(flatten, sheet.rows()), " inf" if sheet.dialect is Dialect.V26 else "inf")
    text.detach()  # flushes it, and leaves `file` open


def _with_colours(rows: Iterable[CellRow]) -> Iterator[StyledRow]:
    """Make the row that introduced an error red, the other errors yellow, and warnings grey."""
    verdict, origin = (
        MSPROBE_COLUMNS.index("Verdict") - len(MSPROBE_COLUMNS),
        MSPROBE_COLUMNS.index("Origin") - len(MSPROBE_COLUMNS),
    )
    for row in rows:
        look = _LOOKS.get(row[verdict])
        if look is None:
            look = Look.RED if row[origin] is Origin.INTRODUCED else Look.YELLOW
        yield look, row
