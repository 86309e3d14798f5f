"""Reading a table by the titles of its columns, from a CSV file or a workbook."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.formats.tables.csv_files import SEPARATORS, split_csv
from msprobe.formats.tables.headers import MAX_TITLE_LINES, Cells, Columns, Header, Line, simplified
from msprobe.formats.tables.spelled_numbers import NumberReader, is_number
from msprobe.formats.tables.workbooks import split_workbook

_SAMPLED_ROWS = 2000
_TITLES_OF_A_TABLE = 3  # a sheet with this many known titles is a table, even if it lacks a needed one

OtherSheet = Callable[[Iterator[Line]], None]


class TableRow(NamedTuple):
    line: int
    cells: Cells | None  # None for a row that is cut off or does not fit the header
    fault: str = ""  # which of the two, and where


class NoHeaderError(UserError):
    """A file is not the kind of table that was asked for, or has lost a column."""


def read_rows(path: Path, columns: Columns, other_sheet: OtherSheet | None = None) -> Iterator[TableRow]:
    """Yield the rows under the header, on every sheet that has one, without empty rows and repeats of the header.

    `other_sheet` is called with the lines of each sheet that holds no such table.
    """
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    sheets = split_workbook(path) if is_workbook else [("", split_csv(path, columns))]
    has_table = False
    others: list[Line] = []
    for name, lines in sheets:
        place = f"{path}, sheet {name}, row" if is_workbook else f"{path}, line"
        above, header = _find_header(lines, columns)
        if header:
            has_table = True
            _refuse_rows_above(above, header, place)
            rows = _rows(lines, header, place)
            yield from _with_plain_numbers(rows, header, columns, path) if columns.numbers else rows
            continue
        if any(len(columns.known(line.cells)) >= _TITLES_OF_A_TABLE for line in above):
            raise _no_header_error(path, above, columns)
        others += above
        if other_sheet:
            other_sheet(chain(above, lines))
    if not has_table:
        raise _no_header_error(path, others, columns)


def read_whole_rows(path: Path, columns: Columns, other_sheet: OtherSheet | None = None) -> Iterator[tuple[int, Cells]]:
    """Yield line numbers and cells as `read_rows` does, but raise at a row that is cut off or does not fit."""
    for line, cells, fault in read_rows(path, columns, other_sheet):
        if cells is None:
            raise UserError(fault, remedy="copy the file again as it was written, or remove what was added to it")
        yield line, cells


def _find_header(lines: Iterator[Line], columns: Columns) -> tuple[list[Line], Header | None]:
    """Consume the lines up to the header, and return those above it and the header."""
    above: list[Line] = []
    for line in islice(lines, MAX_TITLE_LINES):
        if not columns.lacking(line.cells):
            return above, columns.locate(line.cells)
        above.append(line)
    return above, None


def _refuse_rows_above(above: Sequence[Line], header: Header, place: str) -> None:
    """Raise if a sort has moved the header down among the rows: those above it would be lost unnoticed."""
    for line in above:
        filled = [cell.strip() for cell in line.cells if cell.strip()]
        if len(filled) > max(2, len(list(filter(None, header.titles))) // 2) and any(map(is_number, filled)):
            raise UserError(
                f"{place} {line.number}: a row of the table stands above the header",
                remedy="move the header back to the top, and leave it out when you sort",
            )


def _no_header_error(path: Path, lines: Sequence[Line], columns: Columns) -> NoHeaderError:
    closest = max((line.cells for line in lines), key=lambda cells: len(columns.known(cells)), default=[])
    titles = " and ".join(f'"{title}"' for title in columns.lacking(closest))
    remedy = "name the table as it was written, with all its columns, as .xlsx or as UTF-8 .csv"
    first_cells = [line.cells[0] for line in lines if line.cells]
    if any(not columns.lacking(cell.split(separator)) for cell in first_cells for separator in SEPARATORS):
        cause = f"{path} has its whole header in one cell: a spreadsheet program opened it with another separator"
        return NoHeaderError(cause, remedy="use the file as it was written, or open it with the right separator")
    if columns.known(closest):
        encoding = ", and its header is not UTF-8 text" if "\ufffd" in "".join(closest) else ""
        return NoHeaderError(f"{path} has no column {titles}{encoding}", remedy)
    if not any(line.fault or any(line.cells) for line in lines):
        return NoHeaderError(f"{path} is empty", remedy="copy the file again")
    if path.suffix.lower() in (".xls", ".ods") or (path.suffix.lower() == ".csv" and zipfile.is_zipfile(path)):
        return NoHeaderError(f"{path} is a workbook, and only those named .xlsx are read", "save it as .xlsx or .csv")
    where = f" in its first {MAX_TITLE_LINES} lines" if len(lines) >= MAX_TITLE_LINES else ""
    return NoHeaderError(f"{path} holds no rows under a header with {titles}{where}", remedy)


def _rows(lines: Iterator[Line], header: Header, place: str) -> Iterator[TableRow]:
    places, width = header.places.items(), header.width
    first = min(header.places.values())
    first_title, first_letter = simplified(header.titles[first]), header.titles[first][:1].lower()
    for number, cells, has_end, fault in lines:
        if not fault and not any(map(str.strip, cells)):
            continue
        if not fault and len(cells) != width:
            fault = _width_fault(cells, has_end, header)
            cells += [""] * (width - len(cells))
        if fault:
            yield TableRow(number, None, f"{place} {number}: {fault}")
            continue
        if cells[first].lstrip()[:1].lower() == first_letter and simplified(cells[first]) == first_title:
            continue
        for one, other in header.copies:
            if cells[one].strip() != cells[other].strip():
                raise UserError(
                    f'{place} {number}: the column "{header.titles[one]}" stands twice, with different values',
                    remedy="remove or rename the copy",
                )
        yield TableRow(number, {name: cells[index].strip() for name, index in places})


def _width_fault(cells: list[str], has_end: bool, header: Header) -> str:
    if len(cells) < (header.fewest_cells if has_end else header.width):
        return f"it is cut off, or is no row of the table: it has {len(cells)} of the header's {header.width} cells"
    if extra := next(filter(None, map(str.strip, cells[header.width :])), None):
        return f"it does not fit the header: {extra!r:.40} stands beyond the last title"
    return ""


def _with_plain_numbers(rows: Iterator[TableRow], header: Header, columns: Columns, path: Path) -> Iterator[TableRow]:
    names = [name for name in columns.numbers if name in header.places]
    head = list(islice(rows, _SAMPLED_ROWS))
    numbers = NumberReader((row.cells[name] for row in head if row.cells for name in names), path)
    for row in chain(head, rows):
        if (cells := row.cells) and not numbers.are_plain(map(cells.__getitem__, names)):
            cells.update({name: numbers.plain(cells[name], row.line) for name in names})
        yield row
