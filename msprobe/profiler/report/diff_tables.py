"""The tables of `msprobe profile diff`."""

import math
from collections.abc import Sequence
from pathlib import Path

from msprobe.comparison.results import Verdict
from msprobe.profiler.diff import Diff, Entry, Slowdown
from msprobe.profiler.profile import Profile
from msprobe.profiler.report.profile_document import Column, Document, Section, TimeFormat, Unit, Value, duration

_SIDES = (Column("target_us", "Target", Unit.TIME), Column("bench_us", "Bench", Unit.TIME))
_COUNTS = (Column("target_count", "Target tasks", Unit.COUNT), Column("bench_count", "Bench tasks", Unit.COUNT))
_LOST = Column("lost_us", "Lost", Unit.CHANGE)
_BARS = ("target_us", "bench_us")
_WORTH_NAMING = 1.0  # percentage points


def diff_document(diff: Diff, paths: tuple[Path, Path], profiles: Sequence[Profile], limit: float | None) -> Document:
    """`paths` are the target's and the bench's. `limit` is the slowdown, in percent, that fails."""
    name = Column("name", diff.join.title())
    columns = (
        name,
        _LOST,
        *_SIDES,
        *_COUNTS,
        Column("overhead_us", "Layout, casts", Unit.TIME),
        Column("remark", "Remark"),
    )
    work, talk = ([_row(e) for e in diff.entries if e.is_communication is flag] for flag in (False, True))
    unmatched = [(e.name, "target" if e.target.tasks else "bench", *_one_side(e)) for e in diff.unmatched]
    one_sided = (Column("name", "Name"), Column("side", "Only in"), Column("count", "Tasks", Unit.COUNT))
    overheads = [_row(entry)[:6] for entry in diff.overheads]
    sections = [
        Section("operators", "Time lost in a step", columns, work, _BARS),
        Section("communication", "Communication", columns[:6], [row[:6] for row in talk], _BARS),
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
    return Document(
        "profile_diff",
        headline,
        tone,
        facts,
        [section for section in sections if section.rows],
        sections,
        incomplete,
        [
            *(() if gate and gate.startswith("not known") else diff.doubts),
            *diff.notes,
            *dict.fromkeys(note for profile in profiles for note in profile.notes),
        ],
        {
            "headline": headline,
            "verdict": tone.value,
            "target": str(paths[0]),
            "bench": str(paths[1]),
            "gate": gate,
            "joined_by": diff.join,
            "slowdowns": list(map(_as_json, diff.slowdowns)),
            "not_gated": list(map(_as_json, not_gated)),
        },
    )


def fails_gate(diff: Diff, limit: float | None) -> bool:
    return limit is not None and bool(_doubts(diff, limit) or _too_slow(diff.slowdowns, limit))


def _gate_text(diff: Diff, limit: float, is_incomplete: bool) -> str:
    if failing := _too_slow(diff.slowdowns, limit):
        return f"failed: {', '.join(slowdown.measure for slowdown in failing)}"
    if doubts := _doubts(diff, limit):
        return f"not known: {'; '.join(doubts)}"
    return "not known" if is_incomplete else "passed"


def _doubts(diff: Diff, limit: float) -> list[str]:
    if diff.has_unexplained_pause and diff.elapsed and _too_slow([diff.elapsed], limit):
        return [*diff.doubts, "the elapsed time is longer, and a side marks no steps"]
    return diff.doubts


def _as_json(slowdown: Slowdown) -> dict[str, object]:
    return {**slowdown._asdict(), "percent": slowdown.percent if math.isfinite(slowdown.percent) else None}


def _too_slow(slowdowns: list[Slowdown], limit: float) -> list[Slowdown]:
    return [slowdown for slowdown in slowdowns if slowdown.percent > limit + 1e-9]


def _row(entry: Entry) -> tuple[Value, ...]:
    target, bench = entry.target, entry.bench
    alone = "" if target.tasks and bench.tasks else f"only in the {'target' if target.tasks else 'bench'}"
    remark = ", ".join(filter(None, (alone, entry.inside and f"in {entry.inside}")))
    return entry.name, entry.lost, target.time, bench.time, target.tasks, bench.tasks, entry.overhead or None, remark


def _one_side(entry: Entry) -> tuple[float, float]:
    return entry.target if entry.target.tasks else entry.bench


def _headline(diff: Diff) -> str:
    """Say how work, collectives and elapsed time changed, and any measure that grew by far more than these."""
    measures = [measure for measure in (diff.slowdowns[0], diff.collectives, diff.elapsed) if measure]
    worst = max(diff.slowdowns, key=lambda slowdown: slowdown.percent)
    if worst.percent > max(0, *(measure.percent for measure in measures)) + _WORTH_NAMING:
        measures.append(worst)
    changes = ", ".join(f"{measure.measure} {_change_text(measure)}" for measure in measures)
    first = max(diff.entries, key=lambda entry: entry.lost, default=None)
    return (
        f"{changes}; {first.name} loses most, {duration(first.lost)}" if first and round(first.lost, 1) > 0 else changes
    )


def _change_text(slowdown: Slowdown) -> str:
    percent = round(slowdown.percent, 1) or 0.0  # never -0.0
    return f"{percent:+.1f}%" if math.isfinite(slowdown.percent) else "only in the target"


def _slowdown_text(slowdown: Slowdown, times: TimeFormat) -> str:
    sides = f"{times.spell(slowdown.target)} against {times.spell(slowdown.bench)}"
    return f"{slowdown.measure}: {sides} ({_change_text(slowdown)})"


def _unmatched_text(diff: Diff) -> str:
    ours, theirs = sum(e.target.time for e in diff.unmatched), sum(e.bench.time for e in diff.unmatched)
    times = TimeFormat.for_times((ours, theirs))
    amount = f"{times.spell(ours)} of the target, {times.spell(theirs)} of the bench" if diff.unmatched else "nothing"
    return f"{amount}, joined by {diff.join}"
