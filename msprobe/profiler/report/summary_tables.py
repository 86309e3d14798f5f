"""The tables of `msprobe profile summary`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from msprobe.comparison.results import Verdict
from msprobe.core.text import plural
from msprobe.profiler.profile_records import Activity, Platform, Profile, Tally, Work
from msprobe.profiler.report.profile_document import Column, Document, Section, TimeFormat, Unit, Value
from msprobe.profiler.summary import STANDS_OUT, StepTimes, find_straggler, list_steps, mean_step, sum_by, sum_times
from msprobe.profiler.task_names import family_of

_Row = tuple[Activity, str, tuple[Value, ...]]  # the activity, the group's name, and its figures
GROUPINGS: dict[str, Callable[[Work], str]] = {
    "type": lambda work: work.type,
    "name": lambda work: work.name,
    "operator": lambda work: work.launched_by[-1] if work.launched_by else "(none)",
    "family": family_of,
}
_PROFILE, _STEP, _ACTIVITY = Column("profile", "Profile"), Column("step", "Step"), Column("activity", "Activity")
_FIGURES = (
    Column("count", "Count", Unit.COUNT),
    Column("total_us", "Total", Unit.TIME),
    Column("mean_us", "Mean", Unit.TIME, has_own_format=True),
    Column("share_percent", "Share", Unit.PERCENT),
)
_PER_STEP = Column("per_step_us", "Per step", Unit.TIME)
_TIMES = tuple(
    Column(f"{title.lower().replace(' ', '_')}_us", title, Unit.TIME)
    for title in ("Compute", "Copies", "Communication", "Elapsed", "Busy", "Computing", "Only communicating", "Idle")
)
_CLOCK = tuple(column.key for column in _TIMES[-3:])
# With `Computing` and `Only communicating`, these are the columns of the Ascend profiler's step_trace_time.csv.
_IN_FILES_ONLY = tuple(Column(f"{t.lower()}_us", t, Unit.TIME) for t in ("Communicating", "Overlapped", "Free"))
_TITLES = {Activity.COMPUTE: "Compute", Activity.COMMUNICATION: "Communication", Activity.COPY: "Copies"}


def summary_document(profiles: Sequence[Profile], grouping: str, is_saved: bool) -> Document:
    """Return the summary. Each step's totals by type take long, and are left out unless it is saved in files."""
    has_launchers = any(work.launched_by for p in profiles if p.platform is not Platform.HOST for _, work in p.tallies)
    groupings = (grouping, "type", "name", "operator") if has_launchers else (grouping, "type", "name")
    totals = [_totals(profiles, name) for name in dict.fromkeys(groupings)]
    times = (*_TIMES, *_IN_FILES_ONLY)
    steps = Section("steps", "Steps", (_PROFILE, _STEP, *times), list(_step_rows(profiles)), _CLOCK, True)
    mean_rows = [(profile.label, *_time_cells(mean_step([profile])[1])) for profile in profiles]
    means = Section("profiles", "The mean step of each profile", (_PROFILE, *times), mean_rows, _CLOCK, True)
    shown = list(_by_activity(profiles, grouping))
    if len(profiles) > 1:
        shown.insert(0, _with_columns(means, slice(-len(_IN_FILES_ONLY))))
    elif len(steps.rows) > 1:
        shown.append(_with_columns(steps, slice(1, -len(_IN_FILES_ONLY))))
    incomplete = list(dict.fromkeys(problem for profile in profiles for problem in profile.problems))
    doubts = [doubt for profile in profiles for doubt in profile.doubts]
    straggler = find_straggler(profiles)
    slowest = straggler.profile.label if straggler and straggler.excess > STANDS_OUT else None
    return Document(
        "profile_summary",
        _headline(profiles, grouping),
        Verdict.ERROR if incomplete else Verdict.WARNING if doubts else Verdict.PASS,
        list(_facts(profiles)),
        shown,
        [*totals, _totals_by_step(profiles if is_saved else []), steps, means],
        incomplete,
        [*doubts, *dict.fromkeys(note for profile in profiles for note in profile.notes)],
        {"sources": [str(profile.path) for profile in profiles], "straggler": slowest},
    )


def _with_columns(section: Section, kept: slice) -> Section:
    return replace(section, columns=section.columns[kept], rows=[row[kept] for row in section.rows])


def _all_tallies(profiles: Sequence[Profile]) -> list[tuple[Work, Tally]]:
    return [item for profile in profiles for item in profile.all_tallies]


def _rows(tallies: list[tuple[Work, Tally]], grouping: str) -> Iterator[_Row]:
    """Yield each group's figures. A share is of its activity, since a waiting collective would dwarf all kernels."""
    groups = sum_by(tallies, lambda work: (work.activity, GROUPINGS[grouping](work)))
    wholes = sum_times(tallies, None).by_activity
    for (activity, name), (count, time) in sorted(groups.items(), key=lambda item: list(Activity).index(item[0][0])):
        share = 100 * time / wholes[activity] if wholes[activity] else 0.0
        yield activity, name, (int(count), time, time / count if count else None, share)


def _rows_with_mean_step(profiles: Sequence[Profile], grouping: str) -> Iterator[_Row]:
    typical = sum_by(mean_step(profiles)[0], lambda work: (work.activity, GROUPINGS[grouping](work)))
    for activity, name, figures in _rows(_all_tallies(profiles), grouping):
        yield activity, name, (*figures, typical.get((activity, name), Tally()).time)


def _totals(profiles: Sequence[Profile], grouping: str) -> Section:
    rows = [
        (name, activity.value, *figures, profile.label)
        for profile in profiles
        for activity, name, figures in _rows_with_mean_step([profile], grouping)
    ]
    columns = (Column(grouping, grouping.title()), _ACTIVITY, *_FIGURES, _PER_STEP, _PROFILE)
    return Section(f"by_{grouping}", f"By {grouping}", columns, rows)


def _totals_by_step(profiles: Sequence[Profile]) -> Section:
    rows = [
        (step, name, activity.value, *figures, profile.label)
        for profile in profiles
        for step, tallies in (list_steps(profile) if profile.steps else ())
        for activity, name, figures in _rows(tallies, "type")
    ]
    columns = (_STEP, Column("type", "Type"), _ACTIVITY, *_FIGURES, _PROFILE)
    return Section("by_step", "By step", columns, rows)


def _by_activity(profiles: Sequence[Profile], grouping: str) -> Iterator[Section]:
    rows = list(_rows_with_mean_step(profiles, grouping))
    columns: tuple[Column, ...] = (Column(grouping, grouping.title()), *_FIGURES)
    if len(profiles) > 1 or len(profiles[0].steps) > 1:
        columns += (_PER_STEP,)
    scope = ", all profiles" if len(profiles) > 1 else ""
    for activity, title in _TITLES.items():
        if own := [(name, *figures)[: len(columns)] for kind, name, figures in rows if kind is activity]:
            yield Section(activity.value, title + scope, columns, own, ("total_us",))


def _step_rows(profiles: Sequence[Profile]) -> Iterator[tuple[Value, ...]]:
    for profile in profiles:
        for step, tallies in list_steps(profile):
            if step is None and profile.steps and not sum_times(tallies, None).tasks:
                continue  # only the task that turns the profiler on, or others that do no work
            name = step if step is not None else "outside" if profile.steps else "all"
            yield profile.label, name, *_time_cells(sum_times(tallies, profile.occupancy.get(step)))


def _time_cells(times: StepTimes) -> tuple[Value, ...]:
    sums = tuple(times.by_activity[kind] for kind in (Activity.COMPUTE, Activity.COPY, Activity.COMMUNICATION))
    if times.occupancy is None:
        return *sums, *[None] * (len(_TIMES) + len(_IN_FILES_ONLY) - len(sums))
    elapsed, busy, computing, communicating, pause = times.occupancy
    # The clock counts nanoseconds. What a subtraction leaves below that would decide a column's decimals.
    alone, idle = round(busy - computing, 4), round(elapsed - busy, 4)
    return *sums, elapsed, busy, computing, alone, idle, communicating, max(communicating - alone, 0.0), idle + pause


def _headline(profiles: Sequence[Profile], grouping: str) -> str:
    activity, name, figures = next(_rows(_all_tallies(profiles), grouping))
    return f"{name} takes {figures[3]:.0f}% of the {activity} time"


def _facts(profiles: Sequence[Profile]) -> Iterator[tuple[str, str]]:
    first, (_, times) = profiles[0], mean_step(profiles)
    counts = sorted({len(profile.steps) for profile in profiles})
    numbers = " or ".join(map(str, counts))
    steps = "no steps marked" if counts == [0] else f"{numbers} {plural(max(counts), 'step')}"
    platforms = ", ".join(sorted({profile.platform.value for profile in profiles}))
    source = str(first.path) if len(profiles) == 1 else f"{len(profiles):,} profiles"
    yield "Source", f"{source}: {platforms}, {steps}"
    spent = {title.lower(): times.by_activity[kind] for kind, title in _TITLES.items()}
    spell = TimeFormat.for_times([*spent.values(), *(times.occupancy or ())[:2]]).spell
    sums = [f"{title} {spell(time)}" for title, time in spent.items() if time]
    yield "Per step" if counts != [0] else "In all", ", ".join(sums)
    if (clock := times.occupancy) and clock.elapsed:
        communicating = clock.busy - clock.computing
        alone = f", of which {spell(communicating)} only communicating" if communicating else ""
        yield "Busy", f"{spell(clock.busy)} of {spell(clock.elapsed)} elapsed ({clock.busy / clock.elapsed:.0%}){alone}"
    if straggler := find_straggler(profiles):
        profile, excess, work, others = straggler
        figures = f"{profile.label} works {spell(work)} a step, against {spell(others)} on the others ({excess:+.0%})"
        yield "Straggler", figures if excess > STANDS_OUT else f"none stands out: {figures}"
