"""Finding result tables, and reading their rows as text."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, reraise
from msprobe.core.text import natural_order
from msprobe.formats.tables.headers import Cells, Columns
from msprobe.formats.tables.read_table import OtherSheet, read_whole_rows
from msprobe.report.sheets.columns import ACCURACY, COLUMNS, DIFFS, METRICS, MSPROBE_METRICS, NAME, RESULT, STATISTICS

_TABLE_NAME = re.compile(r"(debug_)?compare_result.*\.(xls[xm]?|csv|ods)", re.IGNORECASE)
_TITLES = dict.fromkeys(title for titles in COLUMNS.values() for title in titles).keys()
_VERDICTS = ("Verdict", RESULT, ACCURACY)
_COLUMNS = Columns(
    _TITLES,
    needed=[(NAME, verdict) for verdict in _VERDICTS],
    numbers=dict.fromkeys((*METRICS, *DIFFS, *STATISTICS, *MSPROBE_METRICS)),
    may_end_early=_TITLES - {NAME, *_VERDICTS},
)


def find_tables(paths: Iterable[Path]) -> list[Path]:
    """Return each file that is named, and the tables anywhere under each folder, with `rank2` ahead of `rank10`."""
    found: dict[str, Path] = {}
    for path in paths:
        tables = sorted(_tables_under(path), key=natural_order) if os.path.isdir(path) else [path]
        if not tables:
            raise UserError(
                f"{path} holds no compare_result_*.xlsx or .csv", remedy="name the folder that compare wrote into"
            )
        for table in tables:
            found.setdefault(os.path.realpath(table), table)
    return list(found.values())


def read_result_rows(path: Path, other_sheet: OtherSheet | None = None) -> Iterator[Cells]:
    """Yield the rows of every sheet that has a result table's header."""
    return (cells for _, cells in read_whole_rows(path, _COLUMNS, other_sheet))


def _tables_under(folder: Path) -> Iterator[Path]:
    with reading_from(folder):
        for parent, _, names in os.walk(folder, onerror=reraise):
            yield from (Path(parent, name) for name in names if _TABLE_NAME.fullmatch(name))
