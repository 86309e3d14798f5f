"""Telling whether a profile's last step stops early, from the order of the tasks in another step."""

import statistics
from collections import Counter
from collections.abc import Sequence

from msprobe.profiler.profile_records import Activity, Profile, Work

_MISPLACED_SHARE = 0.1


def is_beginning_of(shorter: Sequence[Work], longer: Sequence[Work]) -> bool:
    """Tell whether `shorter` is a proper prefix of `longer`, either in all tasks or in the kernels alone.

    Collectives wait for their peers, so their places among the kernels differ from run to run.
    """
    kernels = ([work for work in works if work.activity is Activity.COMPUTE] for works in (shorter, longer))
    return len(shorter) < len(longer) and (_begins(shorter, longer) or _begins(*kernels))


def _begins(shorter: Sequence[Work], longer: Sequence[Work]) -> bool:
    # Streams interleave differently each time, so a few tasks near the end may be others.
    misplaced = (Counter(shorter) - Counter(longer[: len(shorter)])).total()
    allowed = _MISPLACED_SHARE * min(len(shorter), len(longer) - len(shorter))
    return 0 < len(shorter) < len(longer) and misplaced <= allowed


def describe_short_last_step(profile: Profile) -> str | None:
    """Describe a last step that stops partway through the previous step's tasks, or return None if it does not."""
    if len(profile.steps) < 2 or len(profile.last_orders) < 2 or not is_beginning_of(*profile.last_orders[::-1]):
        return None
    *earlier, last = (_count_tasks(profile, step) for step in profile.steps)
    earlier = earlier[1:] or earlier  # the first step may warm up, or have begun ahead of the profiler
    fewest = min(earlier)
    usual_spread = 0 if earlier.count(fewest) > 1 else max(earlier) - fewest
    if fewest - last <= usual_spread:
        return None
    return f"step {profile.steps[-1]} stops after {last:,} of the {earlier[-1]:,} tasks of the step before it"


def measure_last_step(profile: Profile) -> float:
    """Return the last step's share of a whole one: under 1 if it stops early, or the loop left it almost no work."""
    # The length of a collective or a wait depends on other ranks and streams, and not on how far the step got.
    working = (Activity.COMPUTE, Activity.COPY)
    steps = [profile.by_step[step] for step in profile.steps]
    times = [sum(tally.time for work, tally in step.items() if work.activity in working) for step in steps]
    usual = statistics.median(times[:-1]) if len(times) > 1 else 0
    if usual and (profile.has_short_last_step or (profile.step_lengths and times[-1] < usual / 5)):
        return min(times[-1] / usual, 1)
    return 1


def _count_tasks(profile: Profile, step: int) -> int:
    ordered = (Activity.COMPUTE, Activity.COMMUNICATION)
    return int(sum(tally.tasks for work, tally in profile.by_step[step].items() if work.activity in ordered))
