"""One comparison of two monitored runs, from their folders to judged tables."""

from collections.abc import Generator
from functools import partial

import numpy as np

from msprobe.comparison.long_runs.chosen_steps import choose_steps
from msprobe.comparison.long_runs.course import CourseBuilder
from msprobe.comparison.long_runs.distances import Distances, measure_blocks
from msprobe.comparison.long_runs.open_sides import open_sides
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.comparison.setups import compare_setups
from msprobe.diagnosis.findings.summarize import Review, Tally
from msprobe.diagnosis.long_runs.conclusions import (
    describe_effects,
    describe_next_steps,
    describe_sensitivity,
    describe_unjudged,
    record_command,
)
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.history import WINDOW
from msprobe.diagnosis.long_runs.parting import PairOutcome, PartingSearch
from msprobe.diagnosis.long_runs.single_run.run_tables import drift_tables
from msprobe.diagnosis.long_runs.tables import place_of, table_of_pair
from msprobe.dump.curves.model import Quantity


class LongRunComparison:
    """Produces tables and a summary as `Run` does: one table for each rank."""

    def __init__(self, request: Request, review: Review) -> None:
        self._sides = open_sides(request)
        self._steps = choose_steps(self._sides.pairs, request.steps, WINDOW)
        self._tally = Tally(review)
        self.summary = self._tally.summary

    def tables(self) -> Generator[Table, None, None]:
        pairs, steps = self._sides.pairs, self._steps
        course = CourseBuilder(steps.read, [each for pair in pairs for each in pair.target.description.channels])
        outcomes = [self._search(pair, course) for pair in pairs]
        first = min((each.parting for each in outcomes if each.parting), key=lambda e: e.running_order, default=None)
        step = first.step if first else int(steps.chosen[-1])
        cause = None
        # The rank on which the runs part comes first, since the others inherit from it.
        for pair, outcome in sorted(zip(pairs, outcomes, strict=True), key=lambda each: each[1].parting is not first):
            table = table_of_pair(pair, outcome, place_of(step, pair.rank, len(pairs) > 1), cause)
            table.absent += [*self._sides.absent, *steps.absent]
            table.summary.unmatched += pair.unmatched
            table.summary.settings = _describe_setups(pair)
            if table.causes:
                cause = table.causes[0]
                cause.ranks = _ranks_with(outcome.parting, outcomes)
                cause.repro = record_command(pair.target.description, step)
            self._tally.add(table)
            yield table
        for table in drift_tables(self._sides.ranks, steps.chosen):
            self._tally.add(table)
            yield table
        self.summary.course = course.build()
        self.summary.effects = describe_effects(self.summary.course)
        self.summary.unmatched += [
            *describe_unjudged(outcomes, first, steps.chosen),
            *steps.unmatched,
            *self._sides.unmatched,
        ]
        self.summary.next_steps = list(describe_next_steps(first))
        self.summary.notes += describe_sensitivity(outcomes)
        self._tally.finish()

    def _search(self, pair: RankPair, course: CourseBuilder) -> PairOutcome:
        search = PartingSearch(pair, partial(np.isin, test_elements=self._steps.chosen))
        with np.errstate(all="ignore"):  # NaN stands for what is not known, all through
            for measured in measure_blocks(pair, self._steps.read):
                search.add(measured)
                _draw(course, pair, measured)
        return search.outcome


def _ranks_with(event: Event | None, outcomes: list[PairOutcome]) -> tuple[int, ...]:
    """Return the ranks that part at the same step and tensor, as all do that share a gradient."""
    partings = (each.parting for each in outcomes if each.parting and event and each.parting.step == event.step)
    return tuple(each.rank for each in partings if event and each.channel == event.channel and each.rank is not None)


def _draw(course: CourseBuilder, pair: RankPair, measured: Distances) -> None:
    is_whole = measured.target.elements == measured.bench.elements
    channels = [column.channel for column in pair.columns]
    course.add_channels(measured.steps, channels, np.where(is_whole, measured.gaps, np.nan), measured.sizes)
    if (span := pair.span(Quantity.LOSS)).stop:
        for side, block in (("target", measured.target), ("bench", measured.bench)):
            losses = np.where(block.elements[:, span.start] > 0, block.sketches[:, span.start, 0], np.nan)
            course.add_losses(side, measured.steps, losses)


def _describe_setups(pair: RankPair) -> list[str]:
    target, bench = pair.target.description.setup, pair.bench.description.setup
    return list(map(str, compare_setups(target, bench))) if target and bench else []
