"""Finding result tables and reading them as text, also after a spreadsheet program has saved them again."""

import csv
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files import regular_file_size
from msprobe.report.columns import ACCURACY, NAME, RESULT

Cells = dict[str, str]  # one row, by column

_TABLE_NAME = re.compile(r"(debug_)?compare_result.*\.(xlsx?|csv|ods)", re.IGNORECASE)
_MAX_BYTES = 16 << 30  # unpacked; a full sheet of a million rows takes about 1.5 GB
_MAX_RATIO = 200
_MAX_TITLE_ROWS = 20
_SAVE_AGAIN = "copy it again, or save it as .xlsx or as UTF-8 .csv"


def find_tables(paths: Iterable[Path]) -> list[Path]:
    """Each file that is named, and the tables anywhere under each folder, with `rank2` ahead of `rank10`."""
    found: dict[str, Path] = {}
    for path in paths:
        tables = sorted(_tables_under(path), key=_natural_order) if os.path.isdir(path) else [path]
        if not tables:
            raise UserError(
                f"{path} holds no compare_result_*.xlsx or .csv", remedy="name the folder that compare wrote into"
            )
        for table in tables:
            found.setdefault(os.path.realpath(table), table)
    return list(found.values())


def read_rows(path: Path) -> Iterator[Cells]:
    """The rows of every sheet that has a result table's header."""
    is_table = False
    try:
        if regular_file_size(path) > _MAX_BYTES:
            raise ValueError("it is too large")
        for sheet in _workbook_sheets(path) if path.suffix.lower() == ".xlsx" else _csv_sheet(path):
            if header := next((row for row in islice(sheet, _MAX_TITLE_ROWS) if NAME in row), None):
                is_table = True
                yield from _records(path, header, sheet)
    except UserError:
        raise
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror or error}", "check the path and its permissions"
        ) from None
    except Exception as error:  # openpyxl has no exception of its own for a damaged workbook
        raise UserError(f"cannot read {path} as a table: {error!s:.200}", _SAVE_AGAIN) from None
    if not is_table:
        raise UserError(
            f'{path} is not a result table: it has no column "{NAME}"',
            remedy="name a table that compare wrote, saved as .xlsx or as UTF-8 .csv",
        )


def number(cell: str | None) -> float | None:
    """None for a word. NaN and infinities are numbers, and so is `0,5`: no cell of these tables groups its digits."""
    try:
        return None if cell is None else float(cell.replace(",", "."))
    except ValueError:
        return None


def _tables_under(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:  # skipping a folder would skip its failures
        raise UserError(f"cannot read {error.filename}: {error.strerror}", remedy="check its permissions")

    for parent, _, names in os.walk(folder, onerror=refuse):
        yield from (Path(parent, name) for name in names if _TABLE_NAME.fullmatch(name))


def _natural_order(path: Path) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(path))


def _workbook_sheets(path: Path) -> Iterator[Iterator[list[str]]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
            raise ValueError("it is too large when unpacked")
        if any(m.file_size > max(_MAX_RATIO * m.compress_size, 16 << 20) for m in archive.infolist()):
            raise ValueError(f"it unpacks to more than {_MAX_RATIO} times its size, as no table does")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # a stale size would hide the last rows
            yield _padded(["" if cell is None else str(cell).strip() for cell in row] for row in sheet.values)


def _padded(rows: Iterable[list[str]]) -> Iterator[list[str]]:
    """A workbook leaves out the empty cells at the end of a row."""
    width = 0
    for row in rows:
        width = max(width, len(row))
        yield row + [""] * (width - len(row))


def _csv_sheet(path: Path) -> Iterator[Iterator[list[str]]]:
    csv.field_size_limit(2**31 - 1)  # a stack can be longer than the default
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        after_name = re.search(rf'{NAME}"? *([,;\t|])', file.read(1 << 16))
        file.seek(0)
        if after_name:
            rows = csv.reader(file, delimiter=after_name[1], skipinitialspace=True, strict=True)
            yield ([cell.strip() for cell in row] for row in rows)


def _records(path: Path, header: Sequence[str], rows: Iterable[list[str]]) -> Iterator[Cells]:
    verdicts = [index for index, column in enumerate(header) if column in ("Verdict", RESULT, ACCURACY)]
    if len(verdicts) > len({header[index] for index in verdicts}):
        raise UserError(f"{path} has the same verdict column twice", remedy="remove or rename the copy")
    for count, row in enumerate(rows, 1):
        if not any(row) or row == header:
            continue
        if len(row) <= max(verdicts, default=0) or any(row[len(header) :]):
            raise UserError(
                f"{path} is cut off or damaged: row {count} has {len(row)} cells, and the header {len(header)}",
                _SAVE_AGAIN,
            )
        yield dict(zip(header, row, strict=False))
