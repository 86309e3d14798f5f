"""The tables of `msprobe profile summary`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from msprobe.comparison.results import Verdict
from msprobe.core.text import plural
from msprobe.profiler.profile import Activity, Platform, Profile, Tally, Work
from msprobe.profiler.report.profile_document import Column, Document, Section, TimeFormat, Unit, Value
from msprobe.profiler.summary import STANDS_OUT, Budget, budget_of, by_step, find_straggler, grouped, mean_step
from msprobe.profiler.task_names import family_of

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
_BUDGET = tuple(
    Column(f"{title.lower().replace(' ', '_')}_us", title, Unit.TIME)
    for title in ("Compute", "Copies", "Communication", "Elapsed", "Busy", "Computing", "Only communicating", "Idle")
)
_CLOCK = tuple(column.key for column in _BUDGET[-3:])
# With `Computing` and `Only communicating`, these are the columns of the Ascend profiler's step_trace_time.csv.
_IN_FILES_ONLY = tuple(Column(f"{t.lower()}_us", t, Unit.TIME) for t in ("Communicating", "Overlapped", "Free"))
_TITLES = {Activity.COMPUTE: "Compute", Activity.COMMUNICATION: "Communication", Activity.COPY: "Copies"}


def summary_document(profiles: Sequence[Profile], grouping: str) -> Document:
    has_launchers = any(work.launched_by for p in profiles if p.platform is not Platform.HOST for _, work in p.tallies)
    groupings = dict.fromkeys((grouping, "type", "name", *["operator"] * has_launchers))
    totals = [_totals(profiles, name) for name in groupings]
    steps = Section(
        "steps", "Steps", (_PROFILE, _STEP, *_BUDGET, *_IN_FILES_ONLY), list(_step_rows(profiles)), _CLOCK, True
    )
    budgets = [(profile.label, *_budget_cells(mean_step([profile])[1])) for profile in profiles]
    means = Section(
        "profiles", "The mean step of each profile", (_PROFILE, *_BUDGET, *_IN_FILES_ONLY), budgets, _CLOCK, True
    )
    shown = list(_by_activity(profiles, grouping))
    if len(profiles) > 1:
        shown.insert(0, _with_columns(means, slice(-len(_IN_FILES_ONLY))))
    elif len(steps.rows) > 1:
        shown.append(_with_columns(steps, slice(1, -len(_IN_FILES_ONLY))))
    incomplete = list(dict.fromkeys(problem for profile in profiles for problem in profile.problems))
    doubts = [doubt for profile in profiles for doubt in profile.doubts]
    straggler = find_straggler(profiles)
    is_late = straggler is not None and straggler.excess > STANDS_OUT
    return Document(
        "profile_summary",
        _headline(profiles, grouping),
        Verdict.ERROR if incomplete else Verdict.WARNING if doubts else Verdict.PASS,
        list(_facts(profiles)),
        shown,
        [*totals, _totals_by_step(profiles), steps, means],
        incomplete,
        [*doubts, *dict.fromkeys(note for profile in profiles for note in profile.notes)],
        {
            "sources": [str(p.path) for p in profiles],
            "straggler": straggler.profile.label if straggler and is_late else None,
        },
    )


def _with_columns(section: Section, kept: slice) -> Section:
    return replace(section, columns=section.columns[kept], rows=[row[kept] for row in section.rows])


def _all_tallies(profiles: Sequence[Profile]) -> list[tuple[Work, Tally]]:
    return [(work, tally) for profile in profiles for (_, work), tally in profile.tallies.items()]


def _rows(tallies: list[tuple[Work, Tally]], grouping: str) -> Iterator[tuple[Activity, str, tuple[Value, ...]]]:
    """A share is of its own activity: one collective that waits for its peers would dwarf every kernel."""
    groups = grouped(tallies, lambda work: (work.activity, GROUPINGS[grouping](work)))
    wholes = budget_of(tallies, None).by_activity
    for (activity, name), (count, time) in sorted(groups.items(), key=lambda item: list(Activity).index(item[0][0])):
        share = 100 * time / wholes[activity] if wholes[activity] else 0.0
        yield activity, name, (int(count), time, time / count if count else None, share)


def _rows_with_mean_step(
    profiles: Sequence[Profile], grouping: str
) -> Iterator[tuple[Activity, str, tuple[Value, ...]]]:
    typical = grouped(mean_step(profiles)[0], lambda work: (work.activity, GROUPINGS[grouping](work)))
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
        for step, tallies in (by_step(profile) if profile.steps else ())
        for activity, name, figures in _rows(tallies, "type")
    ]
    columns = (_STEP, Column("type", "Type"), _ACTIVITY, *_FIGURES, _PROFILE)
    return Section("by_step", "By step", columns, rows)


def _by_activity(profiles: Sequence[Profile], grouping: str) -> Iterator[Section]:
    rows = list(_rows_with_mean_step(profiles, grouping))
    is_divided = len(profiles) > 1 or len(profiles[0].steps) > 1
    columns = (Column(grouping, grouping.title()), *_FIGURES, *[_PER_STEP] * is_divided)
    for activity, title in _TITLES.items():
        if own := [(name, *figures)[: len(columns)] for kind, name, figures in rows if kind is activity]:
            yield Section(
                activity.value, f"{title}{', all profiles' * (len(profiles) > 1)}", columns, own, ("total_us",)
            )


def _step_rows(profiles: Sequence[Profile]) -> Iterator[tuple[Value, ...]]:
    for profile in profiles:
        for step, tallies in by_step(profile):
            if step is None and profile.steps and not budget_of(tallies, None).tasks:
                continue  # only the task that turns the profiler on, or others that do no work
            name = step if step is not None else "outside" if profile.steps else "all"
            yield profile.label, name, *_budget_cells(budget_of(tallies, profile.occupancy.get(step)))


def _budget_cells(budget: Budget) -> tuple[Value, ...]:
    sums = tuple(budget.by_activity[kind] for kind in (Activity.COMPUTE, Activity.COPY, Activity.COMMUNICATION))
    if budget.occupancy is None:
        return *sums, *[None] * (len(_BUDGET) + len(_IN_FILES_ONLY) - len(sums))
    elapsed, busy, computing, communicating, pause = budget.occupancy
    # The clock counts nanoseconds. What a subtraction leaves below that would decide a column's decimals.
    alone, idle = round(busy - computing, 4), round(elapsed - busy, 4)
    return *sums, elapsed, busy, computing, alone, idle, communicating, max(communicating - alone, 0.0), idle + pause


def _headline(profiles: Sequence[Profile], grouping: str) -> str:
    activity, name, figures = next(_rows(_all_tallies(profiles), grouping))
    return f"{name} takes {figures[3]:.0f}% of the {activity} time"


def _facts(profiles: Sequence[Profile]) -> Iterator[tuple[str, str]]:
    first, (_, budget) = profiles[0], mean_step(profiles)
    counts = sorted({len(profile.steps) for profile in profiles})
    numbers = " or ".join(map(str, counts))
    steps = "no steps marked" if counts == [0] else f"{numbers} {plural(max(counts), 'step')}"
    platforms = ", ".join(sorted({profile.platform.value for profile in profiles}))
    source = str(first.path) if len(profiles) == 1 else f"{len(profiles):,} profiles"
    yield "Source", f"{source}: {platforms}, {steps}"
    duration = TimeFormat.for_times(
        [*(budget.by_activity[kind] for kind in _TITLES), *(budget.occupancy or ())[:2]]
    ).spell
    sums = [
        f"{title.lower()} {duration(time)}" for kind, title in _TITLES.items() if (time := budget.by_activity[kind])
    ]
    yield "Per step" if counts != [0] else "In all", ", ".join(sums)
    if (clock := budget.occupancy) and clock.elapsed:
        talking = clock.busy - clock.computing
        alone = f", of which {duration(talking)} only communicating" if talking else ""
        yield (
            "Busy",
            f"{duration(clock.busy)} of {duration(clock.elapsed)} elapsed ({clock.busy / clock.elapsed:.0%}){alone}",
        )
    if straggler := find_straggler(profiles):
        profile, excess, work, others = straggler
        figures = (
            f"{profile.label} works {duration(work)} a step, against {duration(others)} on the others ({excess:+.0%})"
        )
        yield "Straggler", figures if excess > STANDS_OUT else f"none stands out: {figures}"
