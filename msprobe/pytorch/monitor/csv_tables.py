"""Appending the rows of each step to a rank's CSV files."""

from collections.abc import Iterable
from pathlib import Path

from msprobe.core.files.output import writing_into
from msprobe.formats.tables.cell_types import Cell
from msprobe.formats.tables.csv_writer import csv_text

Row = dict[str, Cell]  # by the titles of the columns


def append_rows(folder: Path, stem: str, step: int, steps_of_file: range, rows: Iterable[Row]) -> None:
    """Append one step's rows, which all have the same columns, to the file `STEMfirst-last.csv`.

    If that file has other columns, as after a change of `ops`, the rows go into one whose name begins at a later step.
    """
    rows = list(rows)
    header, _, body = csv_text(list(rows[0]), (row.values() for row in rows)).replace("\r\n", "\n").partition("\n")
    with writing_into(folder):
        for first in range(steps_of_file.start, step + 2):
            with (folder / f"{stem}{first}-{steps_of_file[-1]}.csv").open("a+b") as file:
                file.seek(0)
                if (found := file.readline().rstrip()) in (b"", header.encode()):
                    file.write((body if found else f"{header}\n{body}").encode("utf-8", "backslashreplace"))
                    return


def steps_of_file(step: int, count: int, origin: int = 0) -> range:
    """Return the steps that share a file with `step`, where files of `count` steps each begin at `origin`."""
    first = step - (step - origin) % count
    return range(first, first + count)


def rounded(value: float, digits: int) -> float:
    """Round to this many decimal places, but keep as many significant digits of a small number."""
    return float(f"{value:.{digits}g}") if 0 < abs(value) < 0.1 else round(value, digits)
