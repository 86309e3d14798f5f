"""`msprobe gate`: saved tables, ours or the original's, under a policy."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
from msprobe.formats.tables.headers import Cells
from msprobe.formats.tables.lines import Line
from msprobe.gate.evidence import Evidence
from msprobe.gate.original.judge_tables import add_stated, diagnose_tables
from msprobe.gate.original.parse_cells import Stated, read_stated
from msprobe.gate.original.rebuild_table import TableBuilder
from msprobe.gate.policy_checker import NOTHING_CHECKED, PolicyChecker
from msprobe.gate.saved.saved_rows import holds_tensor, our_evidence
from msprobe.gate.saved.saved_summaries import Contents, SavedSummary, check_runs, check_summary, read_summary_sheet
from msprobe.gate.saved.saved_tables import find_tables, read_result_rows
from msprobe.gate.suites import Case, Suite
from msprobe.report.sheets.columns import NAME
from msprobe.report.sheets.sheet import INCOMPLETE

_INHERITED = re.compile(
    r"inherited from (?:.+? \(see )?(.+?)\)?(?: in ((?:step|rank|proc)[0-9]*(?:/(?:rank|proc)[0-9]*)?))?"
)
_MARKER = re.compile(r"\(.*\)")
_STAMP = re.compile(r"_[0-9]{14}")
_LAX = "a table without our Verdict column holds less evidence than its dumps: run msprobe compare on those"


class _Judged(NamedTuple):
    """A row before any policy."""

    evidence: Evidence
    origin: str = ""
    holds_tensor: bool = False


class Gated(NamedTuple):
    suites: list[Suite]  # one for each table, and last that of the run
    notes: list[str]
    policy_notes: list[str]


@dataclass(slots=True)
class _Saved:
    path: Path
    suite: Suite
    is_ours: bool = True
    stated: list[Stated] = field(default_factory=list)  # for each row of the original's table, until it is judged
    lone_rows: list[_Judged] = field(default_factory=list)  # those of its rows that only the bench has
    markers: list[Evidence] = field(default_factory=list)
    found: Counter[Verdict] = field(default_factory=Counter)  # before the policy, and without marker rows
    summaries: list[SavedSummary] = field(default_factory=list)
    sources: list[Evidence] = field(default_factory=list)  # the rows where an error was introduced
    heirs: list[Evidence] = field(default_factory=list)
    places: dict[str, int] = field(default_factory=dict)  # of the rows in `sources` and `heirs`, by name

    def add_other_sheet(self, lines: Iterator[Line]) -> None:
        if summary := read_summary_sheet(lines):
            self.summaries.append(summary)

    def contents(self) -> Contents:
        return Contents(self.found, self.is_ours, self.suite.is_incomplete)


def gate_results(paths: Sequence[Path], policy: Policy) -> Gated:
    checker = PolicyChecker(policy)
    tables = _read(find_tables(paths), checker)
    for table in tables:  # only now, since a rank can inherit from a later one
        _rule_on_heirs(table, tables, checker)
    contents = {table.path: table.contents() for table in tables}
    run = check_runs([path for path in paths if path.is_dir()], contents, _read_contents)
    for table in tables:
        for summary in table.summaries:
            said = {case.reason for case in run.cases}
            unchecked = [text for text in summary.unchecked if not any(own.endswith(text) for own in said)]
            check_summary(summary._replace(unchecked=unchecked), contents[table.path], table.suite)
    notes = [] if all(table.is_ours for table in tables) else [_LAX]
    return Gated([*(table.suite for table in tables), run], notes, list(checker.notes()))


def _suite_names(files: Sequence[Path]) -> list[str]:
    """Without the time stamp if that is enough, so that a CI system sees the same tests in each run."""
    short = [_STAMP.sub("", path.stem) for path in files]
    return short if len(set(short)) == len(short) else [str(path) for path in files]


def _read_contents(path: Path) -> Contents:
    return _read([path], PolicyChecker(Policy()))[0].contents()


def _read(files: Sequence[Path], checker: PolicyChecker) -> list[_Saved]:
    """Read the tables, and rule on all rows but those that inherited an error."""
    tables = {path: _Saved(path, Suite(name)) for path, name in zip(files, _suite_names(files), strict=True)}
    for rebuilt in diagnose_tables(files, lambda path, place: _read_rows(tables[path], place, checker)):
        assert rebuilt.target
        table = tables[rebuilt.target]
        _rule_on_rows(table, chain(_diagnosed_rows(rebuilt, table.stated), table.lone_rows), checker)
        table.stated = []
    return list(tables.values())


def _read_rows(table: _Saved, place: Place, checker: PolicyChecker) -> Table | None:
    """Rule on a table of ours at once. Return one of the original's rebuilt, for it needs a diagnosis first."""
    ours, builder, stated = [], TableBuilder(), {}
    for cells in read_result_rows(table.path, table.add_other_sheet):
        with _naming_the_row(table.path, cells):
            is_marker = _MARKER.fullmatch(cells[NAME]) and cells.get("Bench Name") != cells[NAME]
            if "Verdict" in cells and is_marker:
                table.markers.append(our_evidence(cells))
            elif "Verdict" in cells:
                ours.append(_Judged(our_evidence(cells), cells.get("Origin", "").lower(), holds_tensor(cells)))
            elif is_marker:
                table.markers.append(Evidence(cells[NAME], *read_stated(cells)[:2]))
            elif cells[NAME]:
                stated[id(builder.add_row(cells))] = read_stated(cells)
            else:
                table.lone_rows.append(_lone_row(cells))
    table.is_ours = not (builder.rows or table.lone_rows)
    if table.is_ours:
        _rule_on_rows(table, ours, checker)
        return None
    table.lone_rows += ours
    rebuilt = builder.finish(table.path, place)
    table.stated = [stated[id(row)] for row in rebuilt.rows()]
    return rebuilt


def _lone_row(cells: Cells) -> _Judged:
    verdict, reason, *_ = read_stated(cells)
    if verdict is not Verdict.ERROR:
        verdict, reason = Verdict.WARNING, "not checked: the target has no such value"
    return _Judged(Evidence(cells.get("Bench Name", ""), verdict, reason))


def _diagnosed_rows(table: Table, stated: Sequence[Stated]) -> Iterator[_Judged]:
    for row, own in zip(table.rows(), stated, strict=True):
        evidence = add_stated(row, table.mode, own)
        origin = row.origin if evidence.verdict is row.verdict else None
        yield _Judged(evidence, origin or "", type(row.target.content) is Tensor)


def _rule_on_rows(table: _Saved, rows: Iterable[_Judged], checker: PolicyChecker) -> None:
    has_tensors = has_partner = is_checked = False
    for row, origin, is_tensor in rows:
        table.found[row.verdict] += 1
        has_tensors |= is_tensor
        has_partner |= row.verdict is not Verdict.WARNING
        is_checked = is_checked or checker.could_fail(row)
        if origin and row.verdict is Verdict.ERROR and not row.is_incomplete:
            table.places[row.name] = table.found.total()
            if origin == Origin.INHERITED:
                table.heirs.append(row)
                continue
            table.sources.append(row)
        verdict, reason, entry = checker.rule(row)
        table.suite.add_row(Case(row.name, verdict, reason), origin == Origin.INHERITED and not entry)
        table.suite.is_incomplete |= row.is_incomplete
    _add_markers(table)
    # Values saved by hand may be plain numbers only, and comparing those is a comparison.
    is_debug = table.path.name.startswith("debug_") and has_partner and not has_tensors
    if not (is_checked or is_debug or table.suite.is_incomplete):
        table.suite.add_gap(NOTHING_CHECKED)


def _add_markers(table: _Saved) -> None:
    """A row whose name is in parentheses stands for what is missing, or repeats the worst row of the later sheets."""
    has_later_sheets = table.found.total() >= xlsx_writer.MAX_ROWS
    for marker in table.markers:
        if marker.name == INCOMPLETE:
            table.suite.add_gap(marker.reason)
        elif not (has_later_sheets and worst(table.found).reaches(marker.verdict)):
            table.suite.add_gap(f"{marker.name} stands for rows that this table lacks: {marker.reason}")


@contextmanager
def _naming_the_row(path: Path, cells: Cells) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"{path}: compare writes no row like {cells[NAME]!r:.120}: {error}",
            remedy="gate the table as it was written, and accept differences with --policy",
        ) from None


def _rule_on_heirs(table: _Saved, tables: Sequence[_Saved], checker: PolicyChecker) -> None:
    sources = {reason: _source(reason, table, tables, checker) for reason in {row.reason: 0 for row in table.heirs}}
    for row in _in_running_order(table, sources):
        source = sources[row.reason]
        verdict, reason, entry = checker.rule_on_heir(row, source)
        table.suite.add_row(Case(row.name, verdict, reason), is_inherited=source is not None and not entry)


def _in_running_order(table: _Saved, sources: dict[str, Evidence | None]) -> list[Evidence]:
    """Order the rows that inherited an error, so that a table that was sorted again gets no milder ruling.

    A waived argument has the size of the first tensor that it changed. That is an output of its own call, if one
    differs. Where a row stands above its source, the order is lost, and the smallest error is taken for the first.
    """
    is_sorted = any(
        table.places[row.name] < table.places[source.name]
        for row in table.heirs
        if (source := sources[row.reason]) and source.name in table.places and not _source_place(row)
    )

    def position(row: Evidence) -> tuple[bool, float]:
        size = (row.sizes.relative_l2 or 0.0) if row.sizes and is_sorted else 0.0
        return not row.name.startswith(f"{_source_call(row)}."), size

    return sorted(table.heirs, key=position)


def _source_call(row: Evidence) -> str:
    """Return the call that a row inherited its error from, or the row of a later call where that first showed."""
    match = _INHERITED.fullmatch(row.reason)
    return match[1] if match else ""


def _source_place(row: Evidence) -> str:
    """Return the step and rank that a row inherited its error from, unless they are its own."""
    match = _INHERITED.fullmatch(row.reason)
    return (match[2] or "") if match else ""


def _source(reason: str, table: _Saved, tables: Sequence[_Saved], checker: PolicyChecker) -> Evidence | None:
    """A reason names a call and not its row. Of several rows, one that still fails stands for them all."""
    match = _INHERITED.fullmatch(reason)
    if match is None:
        return None
    call, place = match.groups()
    homes = [other for other in tables if _is_at(other.path, place, table.path)] if place else [table]
    rows = [row for home in homes for row in home.sources if f"{row.name}.".startswith(f"{call}.")]
    return max(
        rows,
        key=lambda row: (not checker.waives(row), (row.sizes.relative_l2 or 0.0) if row.sizes else float("inf")),
        default=None,
    )


def _is_at(path: Path, place: str, sibling: Path) -> bool:
    """Whether the table is that of `place`, such as `step0/rank1`, in the run that wrote `sibling`."""
    words = {path.parent.name, *path.stem.split("_")}
    return _STAMP.findall(path.name) == _STAMP.findall(sibling.name) and words >= set(place.split("/"))
