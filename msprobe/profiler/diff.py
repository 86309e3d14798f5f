"""Comparing two profiles, for the mean step of one rank, to find where the target loses time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.profiler.profile_records import Activity, Platform, Profile, Tally, Work
from msprobe.profiler.readers.last_step import is_beginning_of
from msprobe.profiler.summary import StepTimes, mean_step, mean_step_interval, mean_step_length, sum_by, sum_times
from msprobe.profiler.task_names import CAST, LAYOUT, OTHER, collective_of, family_of

JOINS = ("operator", "type", "family")
_ELAPSED = "elapsed"
_SEVERAL = 1.9  # this many times the kernels means two steps or more, allowing for what only one step does
Profiles = Sequence[Profile]  # those of one side
StepCounts = tuple[int | None, int | None]  # how many steps the target and the bench cover, if the user said so
Tallies = list[tuple[Work, Tally]]
_Key = Callable[[Work], str]


class DiffRow(NamedTuple):
    name: str
    is_communication: bool
    target: Tally
    bench: Tally
    overhead: float = 0.0  # the part of the target's time that layout conversions and casts take
    inside: str = ""  # the outermost operator, if one encloses most of the time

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
    rows: list[DiffRow]  # the most time lost first, and communication last
    unmatched: list[DiffRow]  # each has one side
    overheads: list[DiffRow]
    slowdowns: list[Slowdown]  # what the gate judges; the first is the work itself
    collectives: Slowdown | None  # the gate judges them together with the work
    elapsed: Slowdown | None  # it is among `slowdowns` only where both sides have steps
    has_unexplained_pause: bool  # the target idles far longer, and no steps tell whether that is inside one
    doubts: list[str]  # reasons not to trust the result, even if it shows no slowdown
    notes: list[str]


def diff_profiles(target: Profiles, bench: Profiles, join: str | None, counts: StepCounts) -> Diff:
    is_one_vendor = len({profile.platform for profile in (*target, *bench)}) == 1
    notes = list(_list_caveats(target, bench, counts))
    lacks_copies = _omits_copies(target, bench)
    if is_one_vendor and (lacks_copies or _omits_copies(bench, target)):
        target, bench = (list(map(_without_copies, side)) for side in (target, bench))
        notes.append("a table lists no copies, so those of the trace were left out")
    (target_work, target_times), (bench_work, bench_times) = map(mean_step, (target, bench), counts)
    works = [[item for item in side if item[0].activity is not Activity.WAIT] for side in (target_work, bench_work)]
    has_launchers = all(map(_is_mostly_launched, works))
    if join == "operator" and not has_launchers:
        raise UserError("only traces with the host's operators say which launched a task", "use --by type or family")
    join = join or ("operator" if has_launchers else "type" if is_one_vendor else "family")
    rows, unmatched = _match_work(works[0], works[1], join)
    families = {row.name: row for row in _join_rows(works[0], works[1], family_of, family_of)}
    sides = list(zip((target, bench), counts, strict=True))
    has_steps = all(count or all(profile.steps for profile in side) for side, count in sides)
    if any(count and count > 1 and not side[0].steps for side, count in sides):
        # Without marks, the time between two steps cannot be taken out, so it counts on both sides.
        target_times, bench_times = _with_pause_in_elapsed(target_times), _with_pause_in_elapsed(bench_times)
    doubts = [*_list_doubts(target, bench, target_times), *_doubt_early_ends(target, bench, counts)]
    if not (counts[1] or any(profile.steps for profile in bench)):
        doubts += _doubt_bench_steps(target, *works)
    slowdowns = [*_step_slowdowns(target_times, bench_times), *_other_slowdowns(target, bench, counts)]
    if lacks_copies and not is_one_vendor:  # the bench's copies would make up for slower kernels
        slowdowns.append(_slowdown_in(Activity.COMPUTE, "compute alone", target_times, bench_times))
    collectives = _slowdown_in(Activity.COMMUNICATION, "collectives", target_times, bench_times)
    elapsed = next((slowdown for slowdown in slowdowns if slowdown.measure == _ELAPSED), None)
    pauses = [] if has_steps else list(_describe_idling(target_times, bench_times))
    if not has_steps:  # then the elapsed time includes any pause in the run
        slowdowns = [slowdown for slowdown in slowdowns if slowdown is not elapsed]
    return Diff(
        join,
        rows,
        unmatched,
        [families.get(name, DiffRow(name, False, Tally(), Tally())) for name in (LAYOUT, CAST)],
        slowdowns,
        collectives if collectives.target or collectives.bench else None,
        elapsed,
        bool(pauses),
        doubts,
        [*notes, *pauses],
    )


def _match_work(target: Tallies, bench: Tallies, join: str) -> tuple[list[DiffRow], list[DiffRow]]:
    """Return all rows, and then those that only one side has."""
    key = family_of if join == "family" else _type_key
    keys = (_operator_key(bench), _operator_key(target)) if join == "operator" else (key, key)
    rows = _join_rows(target, bench, *keys)
    unmatched = [row for row in rows if not (row.target.tasks and row.bench.tasks) and row.name != OTHER]
    if join == "family":  # what is in no family has not been matched, whatever the other side has there
        target, bench = ([item for item in side if family_of(item[0]) == OTHER] for side in (target, bench))
        unmatched += [*_join_rows(target, [], _type_key, _type_key), *_join_rows([], bench, _type_key, _type_key)]
    return rows, sorted(unmatched, key=lambda row: -abs(row.lost))


def _omits_copies(side: Profiles, other: Profiles) -> bool:
    """Tell whether `side` is a table without copies, and `other` a trace with some."""
    is_table_and_trace = all(p.is_trace for p in other) and not any(p.is_trace for p in side)
    has_copies = [any(work.activity is Activity.COPY for p in own for _, work in p.tallies) for own in (side, other)]
    return is_table_and_trace and has_copies == [False, True]


def _without_copies(profile: Profile) -> Profile:
    kept = {key: tally for key, tally in profile.tallies.items() if key[1].activity is not Activity.COPY}
    return replace(profile, tallies=kept)


def _is_mostly_launched(tallies: Tallies) -> bool:
    times = sum_by((item for item in tallies if item[0].activity is Activity.COMPUTE), lambda w: bool(w.launched_by))
    return next(iter(times), False)


def _type_key(work: Work) -> str:
    return collective_of(work) if work.activity is Activity.COMMUNICATION else work.type


def _operator_key(other: Tallies) -> _Key:
    """Return a key that names a task by the innermost operator up to which `other` nests its operators alike.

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


def _join_rows(target: Tallies, bench: Tallies, target_key: _Key, bench_key: _Key) -> list[DiffRow]:
    def row_key(work: Work, key: _Key = target_key) -> tuple[str, bool]:
        return key(work), work.activity is Activity.COMMUNICATION

    target_sums, bench_sums = sum_by(target, row_key), sum_by(bench, lambda work: row_key(work, bench_key))
    overheads = sum_by((item for item in target if family_of(item[0]) in (LAYOUT, CAST)), row_key)
    inside = {}
    for (key, outermost), tally in sum_by(target, lambda work: (row_key(work), work.launched_by[:1])).items():
        if outermost and outermost[0] != key[0] and "::" in key[0] and tally.time > target_sums[key].time / 2:
            inside[key] = outermost[0]
    rows = []
    for key in target_sums | bench_sums:
        own, other, overhead = (sums.get(key, Tally()) for sums in (target_sums, bench_sums, overheads))
        rows.append(DiffRow(*key, own, other, overhead.time, inside.get(key, "")))
    return sorted(rows, key=lambda row: (row.is_communication, -row.lost))


def _slowdown_in(activity: Activity, measure: str, target: StepTimes, bench: StepTimes) -> Slowdown:
    return Slowdown(measure, target.by_activity[activity], bench.by_activity[activity])


def _step_slowdowns(target: StepTimes, bench: StepTimes) -> Iterator[Slowdown]:
    yield Slowdown("compute and copies", target.work, bench.work)
    if target.tasks > target.work or bench.tasks > bench.work:
        yield Slowdown("with communication", target.tasks, bench.tasks)
    if target.occupancy and bench.occupancy:
        yield Slowdown(_ELAPSED, target.occupancy.elapsed, bench.occupancy.elapsed)


def _other_slowdowns(target: Profiles, bench: Profiles, counts: StepCounts) -> Iterator[Slowdown]:
    for measure, mean in (("from mark to mark", mean_step_length), ("from step to step", mean_step_interval)):
        if not any(counts) and (target_time := mean(target)) and (bench_time := mean(bench)):
            yield Slowdown(measure, target_time, bench_time)
            break
    if len(target) > 1:  # all ranks wait for the slowest
        sides = zip((target, bench), counts, strict=True)
        yield Slowdown("the slowest rank", *(max(mean_step([p], count)[1].work for p in side) for side, count in sides))


def _list_doubts(target: Profiles, bench: Profiles, times: StepTimes) -> Iterator[str]:
    is_on_host = [any(profile.platform is Platform.HOST for profile in side) for side in (target, bench)]
    if not times.work:
        yield "the target has no work"
    if is_on_host == [True, False]:
        yield "the target has no device tasks"
    if 1 < len(target) < len(bench):
        yield f"the target has {len(target):,} profiles, and the bench {len(bench):,}"
    yield from (doubt for profile in (*target, *bench) for doubt in profile.doubts)


def _doubt_early_ends(target: Profiles, bench: Profiles, counts: StepCounts) -> Iterator[str]:
    """Yield a message for each target table that may be cut off, because it has only the bench's first tasks."""
    for profile in target:
        # Ranks may do different work, as the stages of a pipeline do.
        partner = next((p for p in bench if (p.rank, p.device) == (profile.rank, profile.device)), bench[0])
        is_checked = profile.is_trace or profile.is_known_whole or len(profile.steps) > 1 or counts[0]
        if is_checked or not (profile.last_orders and partner.last_orders):
            continue
        own, other = profile.last_orders[0], partner.last_orders[0 if partner.last_step_share < 1 else -1]
        if not partner.steps and counts[1]:
            other = other[: len(other) // counts[1]]
        if is_beginning_of(own, other):
            yield (
                f"{profile.path} has only the first {len(own):,} of the bench's {len(other):,} tasks, "
                "so it may be cut off (--target-steps N says that it is whole)"
            )


def _doubt_bench_steps(target: Profiles, *works: Tallies) -> Iterator[str]:
    """Yield a message if a bench without step marks has the kernels of several of the target's steps."""
    own, other = (sum_by((i for i in side if i[0].activity is Activity.COMPUTE), _type_key) for side in works)
    own_count, other_count = (sum(tally.tasks for tally in side.values()) for side in (own, other))
    repeats_each_type = all(other.get(kind, Tally()).tasks >= _SEVERAL * tally.tasks for kind, tally in own.items())
    if 0 < _SEVERAL * own_count <= other_count and (repeats_each_type or len(target[0].steps) > 1):
        yield (
            f"the bench marks no steps, and has {other_count / own_count:.1f} times the kernels of the target's step "
            "(--bench-steps N says how many it covers)"
        )


def _with_pause_in_elapsed(times: StepTimes) -> StepTimes:
    clock = times.occupancy
    return times._replace(occupancy=clock._replace(elapsed=clock.elapsed + clock.pause, pause=0)) if clock else times


def _describe_idling(target: StepTimes, bench: StepTimes) -> Iterator[str]:
    if target.occupancy and bench.occupancy:
        idle, bench_idle = (clock.elapsed - clock.busy for clock in (target.occupancy, bench.occupancy))
        if idle - bench_idle > bench.occupancy.elapsed / 4:
            yield (
                f"the target idles for {idle / 1000:,.3f} ms, and the bench for {bench_idle / 1000:,.3f}; "
                "only steps tell a stall from a pause in the run (--target-steps N and --bench-steps N give them)"
            )


def _list_caveats(target: Profiles, bench: Profiles, counts: StepCounts) -> Iterator[str]:
    for side, profiles, count in (("target", target, counts[0]), ("bench", bench, counts[1])):
        if not count and not all(profile.steps for profile in profiles):
            yield f"the {side} marks no steps, and counts as one; --{side}-steps N says otherwise"
        loose = (item for p in profiles if p.steps for item in p.by_step.get(None, {}).items())
        if outside := sum_times(loose, None).tasks:
            yield f"{outside / 1000:,.3f} ms of the {side}'s tasks lie outside its steps, and were left out"
        if len(profiles) > 1:
            yield f"the {side} is the mean of {len(profiles):,} profiles"
    if len({any(profile.platform is Platform.HOST for profile in side) for side in (target, bench)}) > 1:
        yield "one side has no device tasks, so its operators' time on the host stands in"
