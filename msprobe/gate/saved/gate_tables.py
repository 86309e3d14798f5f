"""`msprobe gate`: applying a policy to saved tables, ours or mindstudio-probe's."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Origin, Table, Verdict, worst
from msprobe.config.policy import Policy
from msprobe.core.errors import UserError
from msprobe.dump.model import Tensor
from msprobe.formats.tables import xlsx_writer
from msprobe.formats.tables.headers import Cells, Line
from msprobe.gate.original.judge_tables import diagnose_tables, merge_stated_verdict
from msprobe.gate.original.parse_cells import StatedCells, read_stated_cells
from msprobe.gate.original.rebuild_table import TableBuilder
from msprobe.gate.policy_checker import NOTHING_CHECKED, PolicyChecker, RowFacts
from msprobe.gate.saved.saved_rows import holds_tensor, read_our_row
from msprobe.gate.saved.saved_summaries import (
    SavedSummary,
    TableContents,
    check_runs,
    check_summary,
    read_summary_sheet,
)
from msprobe.gate.saved.saved_tables import find_tables, read_result_rows
from msprobe.gate.saved.sentences import parse_inherited
from msprobe.gate.suites import Case, Suite
from msprobe.report.sheets.columns import NAME
from msprobe.report.sheets.sheet import INCOMPLETE

_MARKER = re.compile(r"\(.*\)")
_STAMP = re.compile(r"_[0-9]{14}")
_NO_VERDICT_COLUMN = (
    "a table without our Verdict column holds less evidence than its dumps: run msprobe compare on those"
)


class _JudgedRow(NamedTuple):
    """A row before any policy."""

    facts: RowFacts
    origin: str = ""
    holds_tensor: bool = False


class Gated(NamedTuple):
    suites: list[Suite]  # one for each table, and last that of the run
    notes: list[str]
    policy_notes: list[str]


@dataclass(slots=True)
class _SavedTable:
    path: Path
    suite: Suite
    is_ours: bool = True
    stated: list[StatedCells] = field(default_factory=list)  # for each row of a mindstudio-probe table, until judged
    bench_only_rows: list[_JudgedRow] = field(default_factory=list)
    markers: list[RowFacts] = field(default_factory=list)
    found: Counter[Verdict] = field(default_factory=Counter)  # before the policy, and without marker rows
    summaries: list[SavedSummary] = field(default_factory=list)
    sources: list[RowFacts] = field(default_factory=list)  # the rows where an error was introduced
    inherited: list[RowFacts] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)  # of the rows in `sources` and `inherited`, by name

    def add_other_sheet(self, lines: Iterator[Line]) -> None:
        if summary := read_summary_sheet(lines):
            self.summaries.append(summary)

    def contents(self) -> TableContents:
        return TableContents(self.found, self.is_ours, self.suite.is_incomplete)


def gate_results(paths: Sequence[Path], policy: Policy) -> Gated:
    """Read the tables at `paths`, apply the policy to their rows, and check them against their runs' summaries."""
    checker = PolicyChecker(policy)
    tables = _read_tables(find_tables(paths), checker)
    for table in tables:  # only now, since a rank can inherit from a later one
        _rule_on_inherited_rows(table, tables, checker)
    contents = {table.path: table.contents() for table in tables}
    folders = [path for path in paths if path.is_dir()]
    run = check_runs(folders, contents, lambda path: _read_tables([path], PolicyChecker(Policy()))[0].contents())
    for table in tables:
        for summary in table.summaries:
            said = {case.reason for case in run.cases}
            unchecked = [text for text in summary.unchecked if not any(own.endswith(text) for own in said)]
            check_summary(summary._replace(unchecked=unchecked), contents[table.path], table.suite)
    notes = [] if all(table.is_ours for table in tables) else [_NO_VERDICT_COLUMN]
    return Gated([*(table.suite for table in tables), run], notes, list(checker.notes()))


def _suite_names(files: Sequence[Path]) -> list[str]:
    """Name the tables, without the time stamp if possible, so that a CI system sees the same tests in each run."""
    short = [_STAMP.sub("", path.stem) for path in files]
    return short if len(set(short)) == len(short) else [str(path) for path in files]


def _read_tables(files: Sequence[Path], checker: PolicyChecker) -> list[_SavedTable]:
    """Read the tables, and apply the policy to all rows but those that inherited an error."""
    tables = {path: _SavedTable(path, Suite(name)) for path, name in zip(files, _suite_names(files), strict=True)}
    for rebuilt in diagnose_tables(files, lambda path, place: _read_rows(tables[path], place, checker)):
        assert rebuilt.target
        table = tables[rebuilt.target]
        _rule_on_rows(table, chain(_diagnosed_rows(rebuilt, table.stated), table.bench_only_rows), checker)
        table.stated = []
    return list(tables.values())


def _read_rows(table: _SavedTable, place: Place, checker: PolicyChecker) -> Table | None:
    """Read a saved table, and apply the policy to it if msprobe wrote it.

    If mindstudio-probe wrote it, return it as a `Table` instead, since it must be diagnosed first.
    """
    ours, builder, stated = [], TableBuilder(), {}
    for cells in read_result_rows(table.path, table.add_other_sheet):
        try:
            is_marker = _MARKER.fullmatch(cells[NAME]) and cells.get("Bench Name") != cells[NAME]
            if "Verdict" in cells and is_marker:
                table.markers.append(read_our_row(cells))
            elif "Verdict" in cells:
                ours.append(_JudgedRow(read_our_row(cells), cells.get("Origin", "").lower(), holds_tensor(cells)))
            elif is_marker:
                table.markers.append(RowFacts(cells[NAME], *read_stated_cells(cells)[:2]))
            elif cells[NAME]:
                stated[id(builder.add_row(cells))] = read_stated_cells(cells)
            else:
                table.bench_only_rows.append(_read_bench_only_row(cells))
        except (ValueError, OverflowError) as error:
            raise UserError(
                f"{table.path}: compare writes no row like {cells[NAME]!r:.120}: {error}",
                remedy="gate the table as it was written, and accept differences with --policy",
            ) from None
    table.is_ours = not (builder.rows or table.bench_only_rows)
    if table.is_ours:
        _rule_on_rows(table, ours, checker)
        return None
    table.bench_only_rows += ours
    rebuilt = builder.finish(table.path, place)
    table.stated = [stated[id(row)] for row in rebuilt.rows()]
    return rebuilt


def _read_bench_only_row(cells: Cells) -> _JudgedRow:
    verdict, reason, *_ = read_stated_cells(cells)
    if verdict is not Verdict.ERROR:
        verdict, reason = Verdict.WARNING, "not checked: the target has no such value"
    return _JudgedRow(RowFacts(cells.get("Bench Name", ""), verdict, reason))


def _diagnosed_rows(table: Table, stated: Sequence[StatedCells]) -> Iterator[_JudgedRow]:
    for row, own in zip(table.rows(), stated, strict=True):
        facts = merge_stated_verdict(row, table.mode, own)
        origin = row.origin if facts.verdict is row.verdict else None
        yield _JudgedRow(facts, origin or "", type(row.target.content) is Tensor)


def _rule_on_rows(table: _SavedTable, rows: Iterable[_JudgedRow], checker: PolicyChecker) -> None:
    has_tensors = has_partner = is_checked = False
    for row, origin, is_tensor in rows:
        table.found[row.verdict] += 1
        has_tensors |= is_tensor
        has_partner |= row.verdict is not Verdict.WARNING
        is_checked = is_checked or checker.could_fail(row)
        if origin and row.verdict is Verdict.ERROR and not row.is_incomplete:
            table.positions[row.name] = table.found.total()
            if origin == Origin.INHERITED:
                table.inherited.append(row)
                continue
            table.sources.append(row)
        ruling = checker.rule(row)
        is_inherited = origin == Origin.INHERITED and not ruling.entry
        table.suite.add_row(Case(row.name, ruling.verdict, ruling.reason), is_inherited)
        table.suite.is_incomplete |= row.is_incomplete
    _add_markers(table)
    # Values saved by hand may be plain numbers only, and comparing those is a comparison.
    is_debug = table.path.name.startswith("debug_") and has_partner and not has_tensors
    if not (is_checked or is_debug or table.suite.is_incomplete):
        table.suite.add_incomplete(NOTHING_CHECKED)


def _add_markers(table: _SavedTable) -> None:
    """Report the rows named in parentheses, which stand for what is missing or for the rows of later sheets."""
    has_later_sheets = table.found.total() >= xlsx_writer.MAX_ROWS
    for marker in table.markers:
        if marker.name == INCOMPLETE:
            table.suite.add_incomplete(marker.reason)
        elif not (has_later_sheets and worst(table.found).reaches(marker.verdict)):
            table.suite.add_incomplete(f"{marker.name} stands for rows that this table lacks: {marker.reason}")


def _rule_on_inherited_rows(table: _SavedTable, tables: Sequence[_SavedTable], checker: PolicyChecker) -> None:
    reasons = dict.fromkeys(row.reason for row in table.inherited)
    sources = {reason: _find_source(reason, table, tables, checker) for reason in reasons}
    for row in _in_running_order(table, sources):
        source = sources[row.reason]
        ruling = checker.rule_on_inherited(row, source)
        table.suite.add_row(Case(row.name, ruling.verdict, ruling.reason), source is not None and not ruling.entry)


def _in_running_order(table: _SavedTable, sources: dict[str, RowFacts | None]) -> list[RowFacts]:
    """Order the rows that inherited an error, so that a table that was sorted again gets no milder ruling.

    A waived argument has the size of the first tensor that it changed. That is an output of its own call, if one
    differs. Where a row stands above its source, the order is lost, and the smallest error is taken for the first.
    """
    is_sorted = any(
        table.positions[row.name] < table.positions[source.name]
        for row in table.inherited
        if (source := sources[row.reason]) and source.name in table.positions and not parse_inherited(row.reason)[1]
    )

    def position(row: RowFacts) -> tuple[bool, float]:
        size = (row.sizes.relative_l2 or 0.0) if row.sizes and is_sorted else 0.0
        call, _ = parse_inherited(row.reason)
        return not row.name.startswith(f"{call}."), size

    return sorted(table.inherited, key=position)


def _find_source(
    reason: str, table: _SavedTable, tables: Sequence[_SavedTable], checker: PolicyChecker
) -> RowFacts | None:
    """Find the row that a reason names as the source. Of a call's several rows, one that still fails is taken."""
    call, place = parse_inherited(reason)
    if not call:
        return None
    candidates = [other for other in tables if _is_table_of(other.path, place, table.path)] if place else [table]
    rows = [row for other in candidates for row in other.sources if f"{row.name}.".startswith(f"{call}.")]
    return max(
        rows,
        key=lambda row: (not checker.waives(row), (row.sizes.relative_l2 or 0.0) if row.sizes else float("inf")),
        default=None,
    )


def _is_table_of(path: Path, place: str, sibling: Path) -> bool:
    """Whether the table is that of `place`, such as `step0/rank1`, in the run that wrote `sibling`."""
    words = {path.parent.name, *path.stem.split("_")}
    return _STAMP.findall(path.name) == _STAMP.findall(sibling.name) and words >= set(place.split("/"))
