"""Adding up where the time goes, in one profile and across ranks."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from msprobe.profiler.profile_records import Activity, Occupancy, Profile, Step, Tally, Work

Key = TypeVar("Key", bound=Hashable)
STANDS_OUT = 0.05  # a rank is a straggler if it works this much longer than the median of the others


class StepTimes(NamedTuple):
    """The time of one step, or of the mean step: by activity, and on the clock."""

    by_activity: dict[Activity, float]
    occupancy: Occupancy | None

    @property
    def work(self) -> float:
        return self.by_activity[Activity.COMPUTE] + self.by_activity[Activity.COPY]

    @property
    def tasks(self) -> float:
        return self.work + self.by_activity[Activity.COMMUNICATION]


class Straggler(NamedTuple):
    profile: Profile
    excess: float  # over the median of the others, as a ratio
    work: float
    others: float


def sum_by(tallies: Iterable[tuple[Work, Tally]], key: Callable[[Work], Key]) -> dict[Key, Tally]:
    """Add up the tallies that have the same key, and return them with the longest first."""
    groups: defaultdict[Key, list[float]] = defaultdict(lambda: [0, 0.0])  # faster than a new `Tally` for each sum
    for work, (tasks, time) in tallies:
        sums = groups[key(work)]
        sums[0] += tasks
        sums[1] += time
    return {own: Tally(*sums) for own, sums in sorted(groups.items(), key=lambda item: -item[1][1])}


def list_steps(profile: Profile) -> list[tuple[Step, list[tuple[Work, Tally]]]]:
    """Return each step's tallies in order, and last those that lie outside all steps."""
    return [(step, list(profile.by_step[step].items())) for step in (*profile.steps, None) if step in profile.by_step]


def mean_step(profiles: Sequence[Profile], step_count: int | None = None) -> tuple[list[tuple[Work, Tally]], StepTimes]:
    """Average over the marked steps and the ranks. `step_count` replaces the number of marks."""
    tallies: defaultdict[Work, Tally] = defaultdict(Tally)
    clock = [0.0] * len(Occupancy._fields)
    for profile in profiles:
        steps = profile.steps
        weight = 1 / (step_count or len(steps[:-1]) + profile.last_step_share) / len(profiles)
        for (is_in_step, work), tally in profile.tallies.items():
            if is_in_step or not steps:
                tallies[work] = tallies[work].plus(tally, weight)
        for step, occupancy in profile.occupancy.items():
            if step is not None or not steps:
                clock = [total + length * weight for total, length in zip(clock, occupancy, strict=True)]
    has_clock = all(profile.occupancy for profile in profiles)
    return list(tallies.items()), sum_times(tallies.items(), Occupancy(*clock) if has_clock else None)


def mean_step_length(profiles: Sequence[Profile]) -> float | None:
    """Return the mean time from mark to mark, which includes data loading and all else ahead of the first task."""
    lengths = [p.step_lengths.get(step) for p in profiles for step in p.steps[: -1 if p.last_step_share < 1 else None]]
    return statistics.fmean(length or 0 for length in lengths) if lengths and None not in lengths else None


def mean_step_interval(profiles: Sequence[Profile]) -> float | None:
    """Return the mean time from a step's first task to the next step's, if each profile has two steps in a row."""
    by_profile = [
        [own.elapsed + own.pause for step, own in p.occupancy.items() if step is not None and step + 1 in p.occupancy]
        for p in profiles
    ]
    return statistics.fmean(map(statistics.fmean, by_profile)) if all(by_profile) else None


def sum_times(tallies: Iterable[tuple[Work, Tally]], occupancy: Occupancy | None) -> StepTimes:
    times = sum_by(tallies, lambda work: work.activity)
    return StepTimes({activity: times.get(activity, Tally()).time for activity in Activity}, occupancy)


def find_straggler(profiles: Sequence[Profile]) -> Straggler | None:
    """Return the rank with the most work. Elapsed time cannot tell, since the others wait for it in collectives."""
    if len(profiles) < 2:
        return None
    works = [mean_step([profile])[1].work for profile in profiles]
    slowest = works.index(max(works))
    others = statistics.median(works[:slowest] + works[slowest + 1 :])
    return Straggler(profiles[slowest], works[slowest] / others - 1 if others else 0.0, works[slowest], others)
