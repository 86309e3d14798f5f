"""Detecting that a file lacks tasks although all of it can be read, as when it is cut off at the end of a line."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.formats.tables.headers import Columns
from msprobe.formats.tables.spelled_numbers import NumberReader
from msprobe.profiler.profile_records import Activity, Profile, Step
from msprobe.profiler.readers.last_step import describe_short_last_step
from msprobe.profiler.readers.task_tables import filled_cells
from msprobe.profiler.summary import sum_by

_LACKING_SHARE = 0.01
_ROUNDING, _START_ROUNDING = 1.0, 20.0  # microseconds; a spreadsheet keeps 15 digits of a start time's 16
_TIMES = {
    "computing": "Computing",
    "communicating": "Communication",
    "only_communicating": "Communication(Not Overlapped)",
    "free": "Free",
}
_TITLES = _TIMES | {"step": "Step", "device": "Device_id"}
_COLUMNS = Columns({key: [title] for key, title in _TITLES.items()}, needed=[list(_TIMES)])


class StepTotals(NamedTuple):
    """The Ascend profiler's own totals for one step, from `step_trace_time.csv`."""

    device: str | None
    step: Step
    computing: float
    communicating: float
    only_communicating: float
    free: float


def check_against_export(
    profiles: Sequence[Profile], step_totals: Path | None, other_forms: Iterable[Callable[[], list[Profile]]]
) -> None:
    """Check each profile against the other files of its export, and record that it is whole or what it lacks.

    The other forms are read only while a profile is undecided, since a trace takes long to read.
    """
    if step_totals:
        totals = _read_step_totals(step_totals)
        for profile in profiles:
            own = [row for row in totals if _is_same_device(profile, row.device, len(profiles))]
            _check_against_totals(profile, own, step_totals)
    for read in other_forms:
        if not (undecided := [profile for profile in profiles if not (profile.is_known_whole or profile.problems)]):
            return
        try:
            others = read()
        except UserError:
            continue
        for profile in undecided:
            own_forms = [other for other in others if _is_same_device(profile, other.device, len(profiles))]
            if len(own_forms) == 1:
                _check_against_form(profile, own_forms[0])


def check_last_step(profile: Profile) -> None:
    """Record a last step that stops early. In a file that is known to be whole, the profiler stopped inside it."""
    if not (shortfall := describe_short_last_step(profile)):
        return
    profile.has_short_last_step = True
    if profile.is_known_whole or profile.is_trace:  # a trace that is cut off lacks its closing bracket
        return
    if len(profile.steps) > 2:
        profile.problems.append(f"{profile.path} is cut off: {shortfall}")
    else:  # a single earlier step may have done something more
        profile.doubts.append(f"{profile.path} may be cut off: {shortfall}")


def _is_same_device(profile: Profile, device: str | None, device_count: int) -> bool:
    return device == profile.device or (device_count == 1 and None in (device, profile.device))


def _check_against_totals(profile: Profile, totals: list[StepTotals], path: Path) -> None:
    if not (totals := [row for row in totals if row.computing or row.communicating]):
        return
    sums = sum_by(profile.all_tallies, lambda work: work.activity)
    clocks = profile.occupancy.values()
    ends_early = _ends_early(profile, totals)
    measures = (
        (Activity.COMPUTE, sum(clock.computing for clock in clocks), sum(row.computing for row in totals)),
        (Activity.COMMUNICATION, sum(c.communicating for c in clocks), sum(row.communicating for row in totals)),
    )
    for activity, on_clock, expected in measures:
        # Some forms list no collectives. A sum is never less than the time on the clock, however streams overlap.
        is_far_short = activity in sums and sums[activity].time < expected * (1 - _LACKING_SHARE) - _ROUNDING
        if is_far_short or (ends_early and on_clock < expected - _ROUNDING):
            held = on_clock if clocks else sums[activity].time
            lack = f"it has {held:,.1f} us of {activity}, and {path.name} says {expected:,.1f} us"
            profile.problems.append(f"{profile.path} is cut off or lacks tasks: {lack}")
            return
    profile.is_known_whole = set(profile.steps[-1:]) <= {row.step for row in totals}


def _ends_early(profile: Profile, totals: list[StepTotals]) -> bool:
    if not profile.occupancy:
        return False
    last = max(totals, key=lambda row: row.step or 0)
    if profile.steps and last.step is not None:
        rows, clock = [last], profile.occupancy.get(last.step)
        elapsed = clock.elapsed + clock.pause if clock else 0.0
    else:
        rows, elapsed = totals, sum(clock.elapsed + clock.pause for clock in profile.occupancy.values())
    return elapsed < sum(row.computing + row.only_communicating + row.free for row in rows) - _START_ROUNDING


def _check_against_form(profile: Profile, other: Profile) -> None:
    kernels, other_kernels = _count_kernels(profile), _count_kernels(other)
    count, other_count = kernels.total(), other_kernels.total()
    if (kernels - other_kernels).total() > count / 2:  # it is of another run, or itself cut off
        return
    goes_on = other_count > count
    if profile.last_start is not None and other.last_start is not None:
        # A trace lists kinds of tasks that a table does not, so only what follows this file's end counts.
        goes_on = other.last_start > profile.last_start + (0 if other_count > count else _START_ROUNDING * 1000)
    if goes_on:
        lack = f"it has {count:,} kernels, and {other.path.name} goes on to {other_count:,}"
        if other_count <= count:
            lack = f"{other.path.name} has collectives after its last task"
        profile.problems.append(f"{profile.path} is cut off or lacks tasks: {lack}")
    else:
        # Totals by type leave the collectives out, and cannot show that the last of those is there.
        profile.is_known_whole = not other.problems and other.last_start is not None and other_count >= count


def _count_kernels(profile: Profile) -> Counter[str]:
    counts: Counter[str] = Counter()
    for (_, work), tally in profile.tallies.items():
        if work.activity is Activity.COMPUTE:
            counts[work.type] += int(tally.tasks)
    return counts


def _read_step_totals(path: Path) -> list[StepTotals]:
    """Return the rows that can be read. The file only serves to check others, so its own damage is no error."""
    try:
        rows = [cells for _, cells in filled_cells(path, _COLUMNS) if cells]
        numbers = NumberReader([cells[key] for cells in rows for key in _TIMES if key in cells], path)
    except UserError:
        return []
    totals = []
    for cells in rows:
        try:
            device, step = (int(numbers.read(cells[key])) if key in cells else None for key in ("device", "step"))
            times = [float(numbers.read(cells[key])) for key in _TIMES]
        except (ValueError, KeyError, ArithmeticError, UserError):
            continue
        totals.append(StepTotals(None if device is None else str(device), step, *times))
    # Beside numbered steps, a row without a number is a sum that somebody added.
    return [row for row in totals if row.step is not None] or totals
