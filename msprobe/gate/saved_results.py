"""`msprobe gate`: saved tables, ours or the original's, under a policy."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.results import Origin, Verdict
from msprobe.config.policy import Policy
from msprobe.core.dtypes import FLOAT32, Dtype, coarser, find_dtype
from msprobe.core.errors import UserError
from msprobe.gate.evidence import Evidence
from msprobe.gate.original_rows import original_evidence
from msprobe.gate.referee import NOTHING_CHECKED, Referee
from msprobe.gate.saved_rows import holds_tensor, our_evidence
from msprobe.gate.saved_summaries import check_summaries
from msprobe.gate.saved_tables import Cells, find_tables, read_rows
from msprobe.gate.suites import Case, Suite
from msprobe.report.columns import ACCURACY, NAME, OURS, RESULT, STACK

_INHERITED = re.compile(r"inherited from (.+?)(?: in ((?:step|rank|proc)[0-9]*(?:/(?:rank|proc)[0-9]*)?))?")
_STAMP = re.compile(r"_[0-9]{14}")
_LAX = "a table without our Verdict column is judged by coarse rules: run msprobe compare on its dumps"


class Gated(NamedTuple):
    suites: list[Suite]  # one for each table, and last that of the run
    notes: list[str]
    policy_notes: list[str]


@dataclass(slots=True)
class _Saved:
    path: Path
    suite: Suite
    is_ours: bool = True
    sources: list[Evidence] = field(default_factory=list)  # the rows where an error was introduced
    heirs: list[Evidence] = field(default_factory=list)


def gate_results(paths: Sequence[Path], policy: Policy) -> Gated:
    referee = Referee(policy)
    files = find_tables(paths)
    tables = [_read(path, name, referee) for path, name in zip(files, _suite_names(files), strict=True)]
    for table in tables:  # only now, since a rank can inherit from a later one
        _rule_on_heirs(table, tables, referee)
    run = check_summaries(filter(Path.is_dir, paths), {table.path: table.suite for table in tables})
    notes = [] if all(table.is_ours for table in tables) else [_LAX]
    return Gated([*(table.suite for table in tables), run], notes, list(referee.notes()))


def _suite_names(files: Sequence[Path]) -> list[str]:
    """Without the time stamp if that is enough, so that a CI system sees the same tests in each run."""
    short = [_STAMP.sub("", path.stem) for path in files]
    return short if len(set(short)) == len(short) else [str(path) for path in files]


def _read(path: Path, name: str, referee: Referee) -> _Saved:
    table = _Saved(path, Suite(name))
    has_tensors = has_partner = is_checked = False
    for cells, row in _evidence(table):
        has_tensors |= holds_tensor(cells)
        has_partner |= row.verdict is not Verdict.WARNING and bool(cells.get("NPU Dtype"))
        is_checked = is_checked or referee.could_fail(row)
        origin = cells.get("Origin") if row.verdict is Verdict.ERROR and not row.is_incomplete else None
        if origin == Origin.INHERITED:
            table.heirs.append(row)
            continue
        if origin == Origin.INTRODUCED:
            table.sources.append(row)
        verdict, reason, entry = referee.rule(row)
        table.suite.add_row(Case(row.name, verdict, reason), cells.get("Origin") == Origin.INHERITED and not entry)
        table.suite.is_incomplete |= row.is_incomplete
    # Values saved by hand may be plain numbers only, and comparing those is a comparison.
    is_debug = path.name.startswith("debug_") and has_partner and not has_tensors
    if not (is_checked or is_debug or table.suite.is_incomplete):
        table.suite.add_gap(NOTHING_CHECKED)
    return table


def _evidence(table: _Saved) -> Iterator[tuple[Cells, Evidence]]:
    coarsest, originals = FLOAT32, []
    for cells in read_rows(table.path):
        if "Verdict" in cells:
            yield cells, _judged(table.path, cells, None)
        elif ACCURACY in cells or RESULT in cells:
            dtypes = (find_dtype(cells.get(f"{side} Dtype", "")) for side in ("NPU", "Bench"))
            coarsest = reduce(coarser, filter(None, dtypes), coarsest)
            originals.append({column: cell for column, cell in cells.items() if column not in (STACK, *OURS)})
        else:
            raise UserError(
                f'{table.path} has none of the columns "Verdict", "{RESULT}" and "{ACCURACY}"',
                remedy="name a table as compare wrote it, with all its columns",
            )
    table.is_ours = not originals
    yield from ((cells, _judged(table.path, cells, coarsest)) for cells in originals)


def _judged(path: Path, cells: Cells, coarsest: Dtype | None) -> Evidence:
    try:
        return original_evidence(cells, coarsest) if coarsest else our_evidence(cells)
    except (ValueError, OverflowError):
        word = cells.get("Verdict", cells.get(ACCURACY, cells.get(RESULT)))
        raise UserError(
            f"{path}: compare writes no row like {cells.get(NAME, '')!r:.120}, with the verdict {word!r:.40}",
            remedy="gate the table as it was written, and accept differences with --policy",
        ) from None


def _rule_on_heirs(table: _Saved, tables: Sequence[_Saved], referee: Referee) -> None:
    sources: dict[str, Evidence | None] = {}
    for row in table.heirs:
        if row.reason not in sources:
            sources[row.reason] = _source(row.reason, table, tables, referee)
        source = sources[row.reason]
        verdict, reason, entry = referee.rule_on_heir(row, source)
        table.suite.add_row(Case(row.name, verdict, reason), is_inherited=source is not None and not entry)


def _source(reason: str, table: _Saved, tables: Sequence[_Saved], referee: Referee) -> Evidence | None:
    """A reason names a call and not its row. Of several rows, one that still fails stands for them all."""
    match = _INHERITED.fullmatch(reason)
    if match is None:
        return None
    call, place = match.groups()
    homes = [other for other in tables if _is_at(other.path, place, table.path)] if place else [table]
    rows = [row for home in homes for row in home.sources if f"{row.name}.".startswith(f"{call}.")]
    return max(
        rows,
        key=lambda row: (not referee.waives(row), (row.sizes.relative_l2 or 0.0) if row.sizes else float("inf")),
        default=None,
    )


def _is_at(path: Path, place: str, sibling: Path) -> bool:
    """Whether the table is that of `place`, such as `step0/rank1`, in the run that wrote `sibling`."""
    words = {path.parent.name, *path.stem.split("_")}
    return _STAMP.findall(path.name) == _STAMP.findall(sibling.name) and words >= set(place.split("/"))
