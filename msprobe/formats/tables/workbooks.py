"""The cells of a workbook as text. Hidden sheets and rows are read like any other."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size
from msprobe.formats.tables.headers import Line

_MAX_BYTES = 16 << 30  # unpacked; a full sheet of a million rows takes about 1.5 GB
_MAX_RATIO = 200


def split_workbook(path: Path) -> Iterator[tuple[str, Iterator[Line]]]:
    """Yield each sheet's name and lines."""
    import openpyxl

    with _explaining_errors(path):
        _check_size(path)
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                yield sheet.title, _lines(path, sheet)


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    # About styles and extensions that openpyxl would not save. `catch_warnings` cannot span a generator's pauses.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with reading_from(path):
            yield
    except UserError:
        raise
    except Exception as error:  # openpyxl has no exception of its own for a damaged workbook
        remedy = "copy it again, or save it as .xlsx or as UTF-8 .csv"
        raise UserError(f"cannot read {path} as a workbook: {error!s:.200}", remedy) from None


def _check_size(path: Path) -> None:
    if not regular_file_size(path):
        raise ValueError("it is empty")
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > _MAX_BYTES:
        raise ValueError("it is too large when unpacked")
    if any(member.file_size > max(_MAX_RATIO * member.compress_size, 16 << 20) for member in members):
        raise ValueError(f"it unpacks to more than {_MAX_RATIO} times its size, as no table does")


def _lines(path: Path, sheet: Any) -> Iterator[Line]:
    width = 0
    with _explaining_errors(path):
        sheet.reset_dimensions()  # a stale size would hide the last rows
        for number, row in enumerate(sheet.iter_rows(), 1):
            width = max(width, len(row))  # a workbook leaves out the empty cells at the end of a row
            yield Line(number, [*map(_cell_text, row), *[""] * (width - len(row))])


def _cell_text(cell: Any) -> str:
    value = cell.value
    if type(value) in (float, int) and cell.has_style and "%" in cell.number_format:
        return f"{value * 100:.15g}%"  # a spreadsheet program stores the text 0.5% as 0.005
    return "" if value is None else str(value)
