"""The tables of `msprobe profile diff`."""

import math
from collections.abc import Sequence
from pathlib import Path

from msprobe.comparison.results import Verdict
from msprobe.profiler.diff import Diff, DiffRow, Slowdown
from msprobe.profiler.profile_records import Profile
from msprobe.profiler.report.profile_document import Column, Document, Section, TimeFormat, Unit, Value

_SIDES = (Column("target_us", "Target", Unit.TIME), Column("bench_us", "Bench", Unit.TIME))
_COUNTS = (Column("target_count", "Target tasks", Unit.COUNT), Column("bench_count", "Bench tasks", Unit.COUNT))
_LOST = Column("lost_us", "Lost", Unit.CHANGE)
_OVERHEAD = Column("overhead_us", "Layout, casts", Unit.TIME)
_BARS = ("target_us", "bench_us")
_WORTH_NAMING = 1.0  # percentage points


def diff_document(diff: Diff, paths: tuple[Path, Path], profiles: Sequence[Profile], limit: float | None) -> Document:
    """Build the report. `paths` are the target's and the bench's, and `limit` the percent slowdown that fails."""
    columns = (Column("name", diff.join.title()), _LOST, *_SIDES, *_COUNTS, _OVERHEAD, Column("remark", "Remark"))
    work, collectives = ([_cells(r) for r in diff.rows if r.is_communication is flag] for flag in (False, True))
    unmatched = [(r.name, *(("target", *r.target) if r.target.tasks else ("bench", *r.bench))) for r in diff.unmatched]
    one_sided = (Column("name", "Name"), Column("side", "Only in"), Column("count", "Tasks", Unit.COUNT))
    overheads = [_cells(row)[:6] for row in diff.overheads]
    sections = [
        Section("operators", "Time lost in a step", columns, work, _BARS),
        Section("communication", "Communication", columns[:6], [row[:6] for row in collectives], _BARS),
        Section("overheads", "Layout conversions and casts", (Column("name", "Kind"), *columns[1:6]), overheads, _BARS),
        Section("unmatched", "Unmatched", (*one_sided, Column("time_us", "Time", Unit.TIME)), unmatched),
    ]
    incomplete = list(dict.fromkeys(problem for profile in profiles for problem in profile.problems))
    not_gated = [s for s in (diff.collectives, diff.elapsed) if s and s not in diff.slowdowns]
    measures = [*diff.slowdowns, *not_gated]
    times = TimeFormat.for_times(time for measure in measures for time in (measure.target, measure.bench))
    facts = [("" if n else "Per step", _slowdown_text(measure, times)) for n, measure in enumerate(measures)]
    facts.append(("Unmatched", _unmatched_text(diff)))
    gate = None if limit is None else _gate_text(diff, limit, bool(incomplete))
    if gate:
        facts.append(("Gate", f"at {limit:g}% slower, {gate}"))
    if incomplete or fails_gate(diff, limit):
        tone = Verdict.ERROR
    else:
        is_slower = any(round(measure.percent, 1) > 0 for measure in measures)
        tone = Verdict.WARNING if is_slower or diff.doubts else Verdict.PASS
    headline = f"{paths[0]} against {paths[1]}: {_headline(diff)}"
    notes = [*diff.notes, *dict.fromkeys(note for profile in profiles for note in profile.notes)]
    if not (gate and gate.startswith("not known")):  # such a gate has listed the doubts
        notes[:0] = diff.doubts
    extra: dict[str, object] = {
        "headline": headline,
        "verdict": tone.value,
        "target": str(paths[0]),
        "bench": str(paths[1]),
        "gate": gate,
        "joined_by": diff.join,
        "slowdowns": list(map(_as_json, diff.slowdowns)),
        "not_gated": list(map(_as_json, not_gated)),
    }
    shown = [section for section in sections if section.rows]
    return Document("profile_diff", headline, tone, facts, shown, sections, incomplete, notes, extra)


def fails_gate(diff: Diff, limit: float | None) -> bool:
    return limit is not None and bool(_gate_doubts(diff, limit) or _too_slow(diff.slowdowns, limit))


def _gate_text(diff: Diff, limit: float, is_incomplete: bool) -> str:
    if failing := _too_slow(diff.slowdowns, limit):
        return f"failed: {', '.join(slowdown.measure for slowdown in failing)}"
    if doubts := _gate_doubts(diff, limit):
        return f"not known: {'; '.join(doubts)}"
    return "not known" if is_incomplete else "passed"


def _gate_doubts(diff: Diff, limit: float) -> list[str]:
    if diff.has_unexplained_pause and diff.elapsed and _too_slow([diff.elapsed], limit):
        return [*diff.doubts, "the elapsed time is longer, and a side marks no steps"]
    return diff.doubts


def _as_json(slowdown: Slowdown) -> dict[str, object]:
    return {**slowdown._asdict(), "percent": slowdown.percent if math.isfinite(slowdown.percent) else None}


def _too_slow(slowdowns: list[Slowdown], limit: float) -> list[Slowdown]:
    return [slowdown for slowdown in slowdowns if slowdown.percent > limit + 1e-9]


def _cells(row: DiffRow) -> tuple[Value, ...]:
    target, bench = row.target, row.bench
    alone = "" if target.tasks and bench.tasks else f"only in the {'target' if target.tasks else 'bench'}"
    remark = ", ".join(filter(None, (alone, row.inside and f"in {row.inside}")))
    return row.name, row.lost, target.time, bench.time, target.tasks, bench.tasks, row.overhead or None, remark


def _headline(diff: Diff) -> str:
    """Say how work, collectives and elapsed time changed, and any measure that grew by far more than these."""
    measures = [measure for measure in (diff.slowdowns[0], diff.collectives, diff.elapsed) if measure]
    worst = max(diff.slowdowns, key=lambda slowdown: slowdown.percent)
    if worst.percent > max(0, *(measure.percent for measure in measures)) + _WORTH_NAMING:
        measures.append(worst)
    changes = ", ".join(f"{measure.measure} {_change_text(measure)}" for measure in measures)
    first = max(diff.rows, key=lambda row: row.lost, default=None)
    if first and round(first.lost, 1) > 0:
        return f"{changes}; {first.name} loses most, {TimeFormat.for_times([first.lost]).spell(first.lost)}"
    return changes


def _change_text(slowdown: Slowdown) -> str:
    percent = round(slowdown.percent, 1) or 0.0  # never -0.0
    return f"{percent:+.1f}%" if math.isfinite(slowdown.percent) else "only in the target"


def _slowdown_text(slowdown: Slowdown, times: TimeFormat) -> str:
    sides = f"{times.spell(slowdown.target)} against {times.spell(slowdown.bench)}"
    return f"{slowdown.measure}: {sides} ({_change_text(slowdown)})"


def _unmatched_text(diff: Diff) -> str:
    target, bench = sum(row.target.time for row in diff.unmatched), sum(row.bench.time for row in diff.unmatched)
    times = TimeFormat.for_times((target, bench))
    amount = f"{times.spell(target)} of the target, {times.spell(bench)} of the bench" if diff.unmatched else "nothing"
    return f"{amount}, joined by {diff.join}"
