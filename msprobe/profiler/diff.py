"""Two profiles side by side, for one step of one rank: where the target loses time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.profiler.model import Activity, Platform, Profile, Tally, Work
from msprobe.profiler.naming import CAST, LAYOUT, OTHER, collective_of, family_of
from msprobe.profiler.summary import Budget, grouped, mean_step, mean_step_length

JOINS = ("operator", "type", "family")
Tallies = list[tuple[Work, Tally]]


class Entry(NamedTuple):
    name: str
    is_communication: bool
    target: Tally
    bench: Tally
    overhead: float = 0.0  # the part of the target's time that layout conversions and casts take
    inside: str = ""  # the outermost operator, where most of the time has the same

    @property
    def lost(self) -> float:
        return self.target.time - self.bench.time


class Slowdown(NamedTuple):
    measure: str
    target: float
    bench: float

    @property
    def percent(self) -> float:
        return 100 * (self.target / self.bench - 1) if self.bench else float("inf") if self.target else 0.0


@dataclass(frozen=True, slots=True)
class Diff:
    join: str
    entries: list[Entry]  # the most time lost first, and communication last
    unmatched: list[Entry]  # each has one side
    overheads: list[Entry]
    slowdowns: list[Slowdown]  # the first is the work itself
    doubts: list[str]  # why no slowdown would not mean that all is well
    notes: list[str]


def diff_profiles(
    target: Sequence[Profile], bench: Sequence[Profile], join: str | None, step_counts: tuple[int | None, int | None]
) -> Diff:
    (ours, our_budget), (theirs, their_budget) = map(mean_step, (target, bench), step_counts)
    ours, theirs = ([item for item in side if item[0].activity is not Activity.WAIT] for side in (ours, theirs))
    has_launchers = all(_is_mostly_launched(side) for side in (ours, theirs))
    is_one_vendor = len({profile.platform for profile in (*target, *bench)}) == 1
    if join == "operator" and not has_launchers:
        raise UserError("only traces with the host's operators say which launched a task", "use --by type or family")
    join = join or ("operator" if has_launchers else "type" if is_one_vendor else "family")
    if join == "operator":
        keys = _by_operator(theirs), _by_operator(ours)
    else:
        keys = (family_of, family_of) if join == "family" else (_by_type, _by_type)
    entries = _joined(ours, theirs, *keys)
    unmatched = [entry for entry in entries if not (entry.target.tasks and entry.bench.tasks) and entry.name != OTHER]
    if join == "family":  # what is in no family has not been matched, whatever the other side has there
        strays = [[item for item in side if family_of(item[0]) == OTHER] for side in (ours, theirs)]
        unmatched += [*_joined(strays[0], [], _by_type, _by_type), *_joined([], strays[1], _by_type, _by_type)]
    families = {entry.name: entry for entry in _joined(ours, theirs, family_of, family_of)}
    has_steps = all(
        count or all(p.steps for p in side) for side, count in zip((target, bench), step_counts, strict=True)
    )
    return Diff(
        join,
        entries,
        sorted(unmatched, key=lambda entry: -abs(entry.lost)),
        [families.get(name, Entry(name, False, Tally(), Tally())) for name in (LAYOUT, CAST)],
        [*_slowdowns(our_budget, their_budget, has_steps), *_other_slowdowns(target, bench, step_counts)],
        list(_doubts(target, bench, our_budget)),
        [*_caveats(target, bench, step_counts), *(() if has_steps else _pauses(our_budget, their_budget))],
    )


def _is_mostly_launched(tallies: Tallies) -> bool:
    times = grouped((item for item in tallies if item[0].activity is Activity.COMPUTE), lambda w: bool(w.launched_by))
    return next(iter(times), False)


def _by_type(work: Work) -> str:
    return collective_of(work) if work.activity is Activity.COMMUNICATION else work.type


def _by_operator(other: Tallies) -> Callable[[Work], str]:
    """The innermost operator up to which the other side nests its operators in the same way.

    Back ends decompose an operator differently: `aten::linear` may be one `addmm` here, and `mm` with `add_` there.
    """
    chains = {work.launched_by for work, _ in other}
    beginnings = {chain[:length] for chain in chains for length in range(1, len(chain) + 1)}
    innermost = {chain[-1] for chain in chains if chain}

    def key(work: Work) -> str:
        chain = work.launched_by
        if work.activity is Activity.COMMUNICATION:
            return collective_of(work)
        if not chain:
            return f"(no operator) {work.type}"
        shared = next((length for length in range(len(chain), 0, -1) if chain[:length] in beginnings), 0)
        return chain[shared - 1] if shared else chain[-1] if chain[-1] in innermost else chain[0]

    return key


def _joined(
    ours: Tallies, theirs: Tallies, our_key: Callable[[Work], str], their_key: Callable[[Work], str]
) -> list[Entry]:
    def placed(key: Callable[[Work], str]) -> Callable[[Work], tuple[str, bool]]:
        return lambda work: (key(work), work.activity is Activity.COMMUNICATION)

    target, bench = grouped(ours, placed(our_key)), grouped(theirs, placed(their_key))
    overheads = grouped((item for item in ours if family_of(item[0]) in (LAYOUT, CAST)), placed(our_key))
    homes = grouped(ours, lambda work: (placed(our_key)(work), work.launched_by[:1]))
    inside = {key: outer[0] for (key, outer), tally in homes.items() if outer and tally.time > target[key].time / 2}
    entries = [
        Entry(*key, target.get(key, Tally()), bench.get(key, Tally()), overheads.get(key, Tally()).time, home)
        for key in target | bench
        for home in [inside[key] if inside.get(key, key[0]) != key[0] and "::" in key[0] else ""]
    ]
    return sorted(entries, key=lambda entry: (entry.is_communication, -entry.lost))


def _slowdowns(target: Budget, bench: Budget, has_steps: bool) -> Iterator[Slowdown]:
    yield Slowdown("compute and copies", target.work, bench.work)
    if target.tasks > target.work or bench.tasks > bench.work:
        yield Slowdown("with communication", target.tasks, bench.tasks)
    if has_steps and target.occupancy and bench.occupancy:  # without steps, it includes any pause in the run
        yield Slowdown("elapsed", target.occupancy.elapsed, bench.occupancy.elapsed)


def _other_slowdowns(
    target: Sequence[Profile], bench: Sequence[Profile], counts: tuple[int | None, int | None]
) -> Iterator[Slowdown]:
    ours, theirs = mean_step_length(target), mean_step_length(bench)
    if ours and theirs and not any(counts):
        yield Slowdown("from mark to mark", ours, theirs)
    if len(target) > 1:  # all ranks wait for the slowest
        sides = zip((target, bench), counts, strict=True)
        yield Slowdown("the slowest rank", *(max(mean_step([p], count)[1].work for p in side) for side, count in sides))


def _doubts(target: Sequence[Profile], bench: Sequence[Profile], budget: Budget) -> Iterator[str]:
    is_on_host = [any(profile.platform is Platform.HOST for profile in side) for side in (target, bench)]
    if not budget.work:
        yield "the target has no work"
    if is_on_host == [True, False]:
        yield "the target has no device tasks"
    if 1 < len(target) < len(bench):
        yield f"the target has {len(target):,} profiles, and the bench {len(bench):,}"


def _pauses(target: Budget, bench: Budget) -> Iterator[str]:
    if target.occupancy and bench.occupancy:
        ours, theirs = (side.occupancy.elapsed - side.occupancy.busy for side in (target, bench) if side.occupancy)
        if ours - theirs > bench.occupancy.elapsed / 4:
            yield (
                f"the target idles for {ours / 1000:,.3f} ms, and the bench for {theirs / 1000:,.3f}; "
                "the gate counts that only where both have steps"
            )


def _caveats(
    target: Sequence[Profile], bench: Sequence[Profile], counts: tuple[int | None, int | None]
) -> Iterator[str]:
    for side, profiles, count in (("target", target, counts[0]), ("bench", bench, counts[1])):
        if not count and not all(profile.steps for profile in profiles):
            yield f"the {side} marks no steps, and counts as one; --{side}-steps N says otherwise"
        outside = sum(t.time for p in profiles if p.steps for t in p.by_step.get(None, {}).values())
        if outside:
            yield f"{outside / 1000:,.3f} ms of the {side}'s tasks lie outside its steps, and were left out"
        if len(profiles) > 1:
            yield f"the {side} is the mean of {len(profiles):,} profiles"
    if len({any(profile.platform is Platform.HOST for profile in side) for side in (target, bench)}) > 1:
        yield "one side has no device tasks, so its operators' time on the host stands in"
