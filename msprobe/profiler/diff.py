"""Two profiles side by side, for one step of one rank: where the target loses time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.profiler.profile import Activity, Platform, Profile, Tally, Work
from msprobe.profiler.readers.last_step import is_beginning_of
from msprobe.profiler.summary import Budget, budget_of, grouped, mean_step, mean_step_interval, mean_step_length
from msprobe.profiler.task_names import CAST, LAYOUT, OTHER, collective_of, family_of

JOINS = ("operator", "type", "family")
_ELAPSED = "elapsed"
_SEVERAL = 1.9  # two steps, less what only one of them does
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
    slowdowns: list[Slowdown]  # what the gate judges; the first is the work itself
    collectives: Slowdown | None  # the gate judges them together with the work
    elapsed: Slowdown | None  # it is among `slowdowns` only where both sides have steps
    has_unexplained_pause: bool  # the target idles far longer, and no steps tell whether that is inside one
    doubts: list[str]  # why no slowdown would not mean that all is well
    notes: list[str]


def diff_profiles(
    target: Sequence[Profile], bench: Sequence[Profile], join: str | None, step_counts: tuple[int | None, int | None]
) -> Diff:
    is_one_vendor = len({profile.platform for profile in (*target, *bench)}) == 1
    notes = list(_caveats(target, bench, step_counts))
    lacks_copies = _omits_copies(target, bench)
    if is_one_vendor and (lacks_copies or _omits_copies(bench, target)):
        target, bench = (list(map(_without_copies, side)) for side in (target, bench))
        notes.append("a table lists no copies, so those of the trace were left out")
    (ours, our_budget), (theirs, their_budget) = map(mean_step, (target, bench), step_counts)
    ours, theirs = ([item for item in side if item[0].activity is not Activity.WAIT] for side in (ours, theirs))
    has_launchers = all(_is_mostly_launched(side) for side in (ours, theirs))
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
    if any(count and count > 1 and not side[0].steps for side, count in zip((target, bench), step_counts, strict=True)):
        # Without marks, the time between two steps cannot be taken out, so it counts on both sides.
        our_budget, their_budget = _with_pause_in_elapsed(our_budget), _with_pause_in_elapsed(their_budget)
    doubts = [*_doubts(target, bench, our_budget), *_early_ends(target, bench, step_counts)]
    if not (step_counts[1] or any(profile.steps for profile in bench)):
        doubts += _several_steps(target, ours, theirs)
    slowdowns = [*_slowdowns(our_budget, their_budget), *_other_slowdowns(target, bench, step_counts)]
    if lacks_copies and not is_one_vendor:  # the bench's copies would make up for slower kernels
        slowdowns.append(_slowdown_in(Activity.COMPUTE, "compute alone", our_budget, their_budget))
    collectives = _slowdown_in(Activity.COMMUNICATION, "collectives", our_budget, their_budget)
    elapsed = next((slowdown for slowdown in slowdowns if slowdown.measure == _ELAPSED), None)
    pauses = [] if has_steps else list(_pauses(our_budget, their_budget))
    if not has_steps:  # then the elapsed time includes any pause in the run
        slowdowns = [slowdown for slowdown in slowdowns if slowdown is not elapsed]
    return Diff(
        join,
        entries,
        sorted(unmatched, key=lambda entry: -abs(entry.lost)),
        [families.get(name, Entry(name, False, Tally(), Tally())) for name in (LAYOUT, CAST)],
        slowdowns,
        collectives if collectives.target or collectives.bench else None,
        elapsed,
        bool(pauses),
        doubts,
        [*notes, *pauses],
    )


def _omits_copies(side: Sequence[Profile], other: Sequence[Profile]) -> bool:
    """Tell whether `side` is a table without copies, and `other` a trace with some."""
    ours, theirs = (any(w.activity is Activity.COPY for p in own for _, w in p.tallies) for own in (side, other))
    return theirs and not ours and all(p.is_trace for p in other) and not any(p.is_trace for p in side)


def _without_copies(profile: Profile) -> Profile:
    return replace(
        profile, tallies={k: tally for k, tally in profile.tallies.items() if k[1].activity is not Activity.COPY}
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


def _slowdown_in(activity: Activity, measure: str, target: Budget, bench: Budget) -> Slowdown:
    return Slowdown(measure, target.by_activity[activity], bench.by_activity[activity])


def _slowdowns(target: Budget, bench: Budget) -> Iterator[Slowdown]:
    yield Slowdown("compute and copies", target.work, bench.work)
    if target.tasks > target.work or bench.tasks > bench.work:
        yield Slowdown("with communication", target.tasks, bench.tasks)
    if target.occupancy and bench.occupancy:
        yield Slowdown(_ELAPSED, target.occupancy.elapsed, bench.occupancy.elapsed)


def _other_slowdowns(
    target: Sequence[Profile], bench: Sequence[Profile], counts: tuple[int | None, int | None]
) -> Iterator[Slowdown]:
    ours, theirs = mean_step_length(target), mean_step_length(bench)
    if ours and theirs and not any(counts):
        yield Slowdown("from mark to mark", ours, theirs)
    elif not any(counts) and (ours := mean_step_interval(target)) and (theirs := mean_step_interval(bench)):
        yield Slowdown("from step to step", ours, theirs)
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
    yield from (doubt for profile in (*target, *bench) for doubt in profile.doubts)


def _early_ends(
    target: Sequence[Profile], bench: Sequence[Profile], counts: tuple[int | None, int | None]
) -> Iterator[str]:
    """Yield a doubt for each table of the target that only begins as the bench does, if nothing else can check it."""
    for ours in target:
        # Ranks may do different work, as the stages of a pipeline do.
        theirs = next((p for p in bench if (p.rank, p.device) == (ours.rank, ours.device)), bench[0])
        is_checked = ours.is_trace or ours.is_known_whole or len(ours.steps) > 1 or counts[0]
        if is_checked or not (ours.last_orders and theirs.last_orders):
            continue
        own, other = ours.last_orders[0], theirs.last_orders[0 if theirs.last_step_share < 1 else -1]
        if not theirs.steps and counts[1]:
            other = other[: len(other) // counts[1]]
        if is_beginning_of(own, other):
            yield (
                f"{ours.path} has only the first {len(own):,} of the bench's {len(other):,} tasks, "
                "so it may be cut off (--target-steps N says that it is whole)"
            )


def _several_steps(target: Sequence[Profile], ours: Tallies, theirs: Tallies) -> Iterator[str]:
    """Yield a doubt if a bench without step marks has the kernels of several of the target's steps."""
    own, other = (grouped((i for i in side if i[0].activity is Activity.COMPUTE), _by_type) for side in (ours, theirs))
    own_count, other_count = (sum(tally.tasks for tally in side.values()) for side in (own, other))
    repeats_each_type = all(other.get(kind, Tally()).tasks >= _SEVERAL * tally.tasks for kind, tally in own.items())
    if 0 < _SEVERAL * own_count <= other_count and (repeats_each_type or len(target[0].steps) > 1):
        yield (
            f"the bench marks no steps, and has {other_count / own_count:.1f} times the kernels of the target's step "
            "(--bench-steps N says how many it covers)"
        )


def _with_pause_in_elapsed(budget: Budget) -> Budget:
    clock = budget.occupancy
    return budget._replace(occupancy=clock._replace(elapsed=clock.elapsed + clock.pause, pause=0)) if clock else budget


def _pauses(target: Budget, bench: Budget) -> Iterator[str]:
    if target.occupancy and bench.occupancy:
        ours, theirs = (side.occupancy.elapsed - side.occupancy.busy for side in (target, bench) if side.occupancy)
        if ours - theirs > bench.occupancy.elapsed / 4:
            yield (
                f"the target idles for {ours / 1000:,.3f} ms, and the bench for {theirs / 1000:,.3f}; "
                "only steps tell a stall from a pause in the run (--target-steps N and --bench-steps N give them)"
            )


def _caveats(
    target: Sequence[Profile], bench: Sequence[Profile], counts: tuple[int | None, int | None]
) -> Iterator[str]:
    for side, profiles, count in (("target", target, counts[0]), ("bench", bench, counts[1])):
        if not count and not all(profile.steps for profile in profiles):
            yield f"the {side} marks no steps, and counts as one; --{side}-steps N says otherwise"
        strays = (item for p in profiles if p.steps for item in p.by_step.get(None, {}).items())
        if outside := budget_of(strays, None).tasks:
            yield f"{outside / 1000:,.3f} ms of the {side}'s tasks lie outside its steps, and were left out"
        if len(profiles) > 1:
            yield f"the {side} is the mean of {len(profiles):,} profiles"
    if len({any(profile.platform is Platform.HOST for profile in side) for side in (target, bench)}) > 1:
        yield "one side has no device tasks, so its operators' time on the host stands in"
