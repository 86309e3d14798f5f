"""Checking saved tables against what their run said of them: a workbook's Summary sheet, and `summary_TS.json`.

A table cannot show by itself that it has lost rows, that its verdicts were edited, or that another table is gone.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.output import is_half_published, unfinished_stamps
from msprobe.core.files.reading import read_bytes
from msprobe.formats.tables.headers import Line
from msprobe.gate.saved import sentences
from msprobe.gate.suites import Suite
from msprobe.report.summary_json import SCHEMA

_MAX_BYTES = 256 << 20
_MAX_SUMMARY_ROWS = 10_000
_UP_TO_STAMP = re.compile(r".*_([0-9]{14})")


class TableContents(NamedTuple):
    """What tables hold, before any policy."""

    rows: Counter[Verdict]
    has_verdicts: bool  # without the column Verdict, `rows` was judged by other rules than the summary's counts
    is_incomplete: bool


class SavedSummary(NamedTuple):
    source: str
    is_error: bool
    rows: Counter[Verdict]
    incomplete: list[str]
    unchecked: list[str]  # empty where the rows show all of it


def read_summary_sheet(lines: Iterator[Line]) -> SavedSummary | None:
    """Read a Summary sheet, or return None for another. It is known by its labels, as it may have been renamed."""
    fields = defaultdict(list)
    for line in islice(lines, _MAX_SUMMARY_ROWS):
        cells = [cell.strip() for cell in line.cells if cell.strip()]
        cells = cells[1:] if cells and cells[0].isdecimal() else cells  # the index that pandas adds
        if len(cells) > 1:
            fields[cells[0].lower()].append(cells[1])
    verdict = "".join(fields["verdict"][:1]).partition(":")[0].lower()
    if verdict not in tuple(Verdict):
        return None
    coverage = "".join(fields["rows"])
    rows = sentences.parse_verdict_counts(coverage)
    has_unchecked = _has_unchecked_beyond_rows(verdict, rows, bool(sentences.BENCH_ONLY_ROWS.search(coverage)))
    unchecked = fields["unchecked"] if has_unchecked else []
    return SavedSummary("its Summary sheet", verdict == Verdict.ERROR, rows, fields["incomplete"], unchecked)


def check_summary(summary: SavedSummary, contents: TableContents, suite: Suite) -> None:
    """Add to `suite` what the summary knows and the rows do not show."""
    if loss := _describe_lost_rows(summary, contents):
        suite.add_incomplete(loss)
    elif summary.incomplete and not contents.is_incomplete:
        suite.add_incomplete(f"{summary.source} says that the comparison is incomplete: {summary.incomplete[0]}")
    elif summary.is_error and not (contents.rows[Verdict.ERROR] or contents.is_incomplete):
        suite.add_incomplete(f"{summary.source} says error, and no row does")
    for reason in summary.unchecked:
        suite.add_unchecked(reason)


def check_runs(
    folders: Sequence[Path], tables: Mapping[Path, TableContents], read_other: Callable[[Path], TableContents]
) -> Suite:
    """Check each run that has a summary in one of the `folders`, or beside one of the `tables`.

    A summary counts the rows of all its tables together. `read_other` reads those that were not named.
    """
    suite = Suite("run")
    copies = defaultdict(list)
    for path, contents in tables.items():
        copies[_table_key(path)].append(contents)
    smallest = {key: min(own, key=lambda copy: copy.rows.total()) for key, own in copies.items()}
    within = {
        os.path.realpath(path): path for folder in folders for path in folder.rglob(f"summary_{'[0-9]' * 14}.json")
    }
    beside = {os.path.realpath(path): path for table in tables for path in _summaries_beside(table)}
    for key, path in sorted((beside | within).items()):
        summary, files = _read_summary_json(path)
        if others := [file for file in files if _table_key(file) not in smallest]:
            if key in within:
                for file in others:
                    suite.add_incomplete(f"{file} is missing, and {path.name} lists it")
            elif len(others) < len(files):
                _check_part_of_run(summary, files, smallest, read_other, suite)
        elif files:
            check_summary(summary, _sum_contents([smallest[_table_key(file)] for file in files]), suite)
    for path in tables:
        if any(is_half_published(path, output) for output in path.parents[:3]):
            suite.add_incomplete(f"the run that wrote {path} has not put all its files in place")
    for folder in folders:
        _check_for_later_run(folder, tables, suite)
    return suite


def _check_part_of_run(
    summary: SavedSummary,
    files: Sequence[Path],
    named: Mapping[str, TableContents],
    read_other: Callable[[Path], TableContents],
    suite: Suite,
) -> None:
    """Check for lost rows only: the run's verdict may come from a table that was not named."""
    if absent := [file for file in files if _table_key(file) not in named and not file.exists()]:
        suite.add_unchecked(f"the rows could not be counted against {summary.source}, as {absent[0]} is missing")
    elif loss := _describe_lost_rows(
        summary, _sum_contents([named.get(_table_key(file)) or read_other(file) for file in files])
    ):
        suite.add_incomplete(loss)


def _check_for_later_run(folder: Path, tables: Iterable[Path], suite: Suite) -> None:
    newest = max((_stamp(path) for path in tables if path.is_relative_to(folder)), default="")
    if newest and (later := max(unfinished_stamps(folder), default="")) > newest:
        suite.add_incomplete(f"the tables in {folder} are stale: a later run, {later}, was killed or has not finished")


def _describe_lost_rows(summary: SavedSummary, contents: TableContents) -> str | None:
    expected, found = summary.rows, contents.rows
    if found.total() < expected.total():
        return f"rows were lost: {summary.source} counts {expected.total():,}, and {found.total():,} are left"
    for verdict in (Verdict.ERROR, Verdict.WARNING) if contents.has_verdicts else ():
        if found[verdict] < expected[verdict]:
            counts = f"{expected[verdict]:,} with the verdict {verdict}, and {found[verdict]:,} are left"
            return f"rows were changed: {summary.source} counts {counts}"
    return None


def _sum_contents(tables: Sequence[TableContents]) -> TableContents:
    return TableContents(
        sum((table.rows for table in tables), Counter[Verdict]()),
        all(table.has_verdicts for table in tables),
        any(table.is_incomplete for table in tables),
    )


def _read_summary_json(path: Path) -> tuple[SavedSummary, list[Path]]:
    """Return the summary, and the tables that it lists."""
    try:
        saved = json.loads(read_bytes(path, _MAX_BYTES))
        if saved["schema"] != SCHEMA:
            raise UserError(f"{path} has schema {saved['schema']!r:.20}, and not {SCHEMA}", remedy="upgrade msprobe")
        rows = Counter({verdict: int(saved["rows"][verdict]) for verdict in Verdict})
        has_unchecked = _has_unchecked_beyond_rows(saved["verdict"], rows, bool(saved["coverage"]["bench_only"]))
        incomplete, unchecked = list(map(str, saved["incomplete"])), list(map(str, saved["unchecked"]))
        summary = SavedSummary(
            str(path), saved["verdict"] == Verdict.ERROR, rows, incomplete, unchecked if has_unchecked else []
        )
        return summary, [path.parent / name for name in saved["files"] if name.endswith((".xlsx", ".csv"))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise UserError(f"{path} is damaged", remedy="copy it again, or move it away from the tables") from None


def _has_unchecked_beyond_rows(verdict: str, rows: Counter[Verdict], has_bench_only_rows: bool) -> bool:
    return has_bench_only_rows or (verdict == Verdict.WARNING and not rows[Verdict.WARNING])


def _summaries_beside(table: Path) -> list[Path]:
    """Find the summary of the run that wrote a table, up to two folders above it."""
    folders = [table.parent, *Path(os.path.abspath(table)).parents[1:3]]
    return [path for folder in folders if (path := folder / f"summary_{_stamp(table)}.json").is_file()][:1]


def _stamp(table: Path) -> str:
    found = _UP_TO_STAMP.match(table.name)
    return found[1] if found else ""


def _table_key(table: Path) -> str:
    """Return the path up to its time stamp. What follows changes when a table is saved as a copy or converted."""
    found = _UP_TO_STAMP.match(table.name)
    return os.path.realpath(table.with_name(found[0] if found else table.stem))
