"""The tables of `msprobe profile diff`."""

import math
from collections.abc import Sequence

from msprobe.comparison.results import Verdict
from msprobe.profiler.diff import Diff, Entry, Slowdown
from msprobe.profiler.model import Profile
from msprobe.report.profile.document import Column, Document, Section, Unit, Value, duration

_SIDES = (Column("target_us", "Target", Unit.TIME), Column("bench_us", "Bench", Unit.TIME))
_COUNTS = (Column("target_count", "Target tasks", Unit.COUNT), Column("bench_count", "Bench tasks", Unit.COUNT))
_LOST = Column("lost_us", "Lost", Unit.CHANGE)
_BARS = ("target_us", "bench_us")


def diff_document(diff: Diff, profiles: Sequence[Profile], limit: float | None) -> Document:
    """`limit` is the slowdown, in percent, that fails."""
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
    failing = _too_slow(diff, limit)
    facts = [(f"{'Per step' if s is diff.slowdowns[0] else ''}", _slowdown_text(s)) for s in diff.slowdowns]
    facts.append(("Unmatched", _unmatched_text(diff)))
    if limit is not None:
        verdict = f"not known: {'; '.join(diff.doubts)}" if diff.doubts else "not known" if incomplete else "passed"
        verdict = f"failed: {', '.join(s.measure for s in failing)}" if failing else verdict
        facts.append(("Gate", f"at {limit:g}% slower, {verdict}"))
    slowdowns = [{**s._asdict(), "percent": s.percent if math.isfinite(s.percent) else None} for s in diff.slowdowns]
    is_bad = incomplete or fails_gate(diff, limit)
    return Document(
        "profile_diff",
        _headline(diff),
        Verdict.ERROR if is_bad else Verdict.WARNING if diff.slowdowns[0].percent > 0 else Verdict.PASS,
        facts,
        [section for section in sections if section.rows],
        sections,
        incomplete,
        [*diff.notes, *dict.fromkeys(note for profile in profiles for note in profile.notes)],
        {"joined_by": diff.join, "slowdowns": slowdowns},
    )


def fails_gate(diff: Diff, limit: float | None) -> bool:
    return limit is not None and bool(diff.doubts or _too_slow(diff, limit))


def _too_slow(diff: Diff, limit: float | None) -> list[Slowdown]:
    return [slowdown for slowdown in diff.slowdowns if limit is not None and slowdown.percent > limit + 1e-9]


def _row(entry: Entry) -> tuple[Value, ...]:
    target, bench = entry.target, entry.bench
    alone = "" if target.tasks and bench.tasks else f"only in the {'target' if target.tasks else 'bench'}"
    remark = ", ".join(filter(None, (alone, entry.inside and f"in {entry.inside}")))
    return entry.name, entry.lost, target.time, bench.time, target.tasks, bench.tasks, entry.overhead or None, remark


def _one_side(entry: Entry) -> tuple[float, float]:
    return entry.target if entry.target.tasks else entry.bench


def _headline(diff: Diff) -> str:
    first, whole = diff.entries[0] if diff.entries else None, diff.slowdowns[0]
    pace = (
        f"the target's work takes {whole.target / whole.bench:.2f} times as long"
        if whole.bench
        else "the bench has no work"
    )
    return f"{pace}; {first.name} loses most, {duration(first.lost)}" if first and first.lost > 0 else pace


def _slowdown_text(slowdown: Slowdown) -> str:
    return (
        f"{slowdown.measure}: {duration(slowdown.target)} against {duration(slowdown.bench)} ({slowdown.percent:+.1f}%)"
    )


def _unmatched_text(diff: Diff) -> str:
    ours, theirs = sum(e.target.time for e in diff.unmatched), sum(e.bench.time for e in diff.unmatched)
    amount = f"{duration(ours)} of the target, {duration(theirs)} of the bench" if diff.unmatched else "nothing"
    return f"{amount}, joined by {diff.join}"
