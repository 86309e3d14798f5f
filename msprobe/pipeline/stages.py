"""One comparison from two paths to judged tables, in order: pair, measure, compute again, judge."""

import gc
from collections.abc import Callable, Generator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.comparison.measure.rows import Progress, measure_statistics, measure_tensors
from msprobe.comparison.plan.dump_pairs import DumpPair, Plan
from msprobe.comparison.plan.pairing import Paired, Pairing
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.core.pools.pool import Pool
from msprobe.diagnosis.checkpoints.explain import explain_weights
from msprobe.diagnosis.checks.layouts import locate_on_ranks
from msprobe.diagnosis.dataflow.makers import link_makers
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.findings.next_steps import describe_next_steps
from msprobe.diagnosis.findings.summarize import Review, Tally
from msprobe.diagnosis.nonfinite.shared_nan import judge_shared_nan
from msprobe.diagnosis.own_error.doubtful_rows import measure_own_errors
from msprobe.diagnosis.patterns.examine import examine_causes
from msprobe.diagnosis.propagation import CarriedError
from msprobe.diagnosis.ranks import StepDiagnosis
from msprobe.diagnosis.repeatability import find_unrepeated
from msprobe.dump.model import Mode
from msprobe.pipeline.controls import Controls, give_own_noise

if TYPE_CHECKING:
    from msprobe.ascend.compare.network_pairing import NetworkPairing


class Run:
    """One comparison. Tables come one at a time, and none is held while the next is made.

    `check_further` may give rows an `own_error` by other means than the NumPy references.
    """

    def __init__(
        self,
        request: Request,
        review: Review = lambda table: None,
        check_further: Callable[[Sides], None] = lambda sides: None,
    ) -> None:
        self._request, self._check_further = request, check_further
        self._pairing, self._tally = pairing_for(request), Tally(review)
        self.summary = self._tally.summary  # complete once `tables` has ended
        self._is_control, self._controls = request.is_control, Controls(request, self.plan, Run)

    @property
    def plan(self) -> Plan:
        return self._pairing.plan

    @property
    def is_logical(self) -> bool:
        return isinstance(self._pairing, Pairing) and self._pairing.is_logical

    @property
    def first_paths(self) -> list[Path]:
        """Return a dump file of each side, for a cluster's workers to look for. A folder may be an empty mount."""
        return next(([pair.target, pair.bench] for pair in self._pairing.plan.pairs if pair.target and pair.bench), [])

    def tables(self, pool: Pool, progress: Progress) -> Generator[Table, None, None]:
        """Yield each table once it is measured and judged, step by step."""
        places = [(pair.place.section, pair.place.step) for pair in self._pairing.plan.pairs]
        has_several_steps = len(set(places)) > 1

        def measured(pair: DumpPair) -> Sides:
            # Free the last table, whose rows and causes refer to each other. The collector is off, so they are young.
            gc.collect(1)
            sides = Sides(*_measure(self._pairing.pair_calls(pair, pool), pool, progress), has_several_steps)
            (give_own_noise if self._is_control else self._controls.give_to)(sides)
            measure_own_errors(sides, pool)
            self._check_further(sides)
            return sides

        def finished(sides: Sides) -> Table:
            judge_shared_nan(sides.table)
            sides.table.forget_settled_calls()
            link_makers(sides)
            if not self._tally.has_seen_unrepeated(sides.table):
                find_unrepeated(sides, self._request.is_repetition)
            if not self.summary.next_steps:
                sides.table.summary.next_steps = describe_next_steps(sides.table, sides.dumps, self._request)
            if sides.dumps:
                explain_weights(sides.table, *sides.dumps, pool)
                examine_causes(sides.table.causes, *sides.dumps, pool)
            locate_on_ranks(sides.table)
            self._tally.add(sides.table)
            return sides.table

        if self.is_logical:
            self._controls.leave_unused("the target and the bench are laid out differently")
        elif not isinstance(self._pairing, Pairing):
            self._controls.leave_unused("operator dumps cannot be compared with a control")
        else:
            self._controls.measure(pool, progress)
        earlier_steps = CarriedError()
        for _, step in groupby(self._pairing.plan.pairs, lambda pair: (pair.place.section, pair.place.step)):
            pairs = list(step)
            diagnosis = StepDiagnosis(earlier_steps, len(pairs))
            yield from map(finished, diagnosis.judge(map(measured, pairs)))
            earlier_steps = diagnosis.for_later_steps
        self._pairing.finish(self.summary)
        self._tally.finish()
        self.summary.controls = self._controls.describe()


def pairing_for(request: Request) -> "Pairing | NetworkPairing":
    """Choose the reader for the request's kind of dump."""
    if not isinstance(request, OperatorRequest):
        return Pairing(request)
    from msprobe.ascend.compare.network_pairing import NetworkPairing

    return NetworkPairing(request)


def _measure(paired: Paired, pool: Pool, progress: Progress) -> Paired:
    table, dumps = paired
    if dumps and table.mode is Mode.TENSOR:
        label = "/".join(table.place.label)
        if isinstance(table, OperatorTable):
            from msprobe.ascend.compare.operator_table import measure_operators

            measure_operators(table, *dumps, pool, partial(progress, label))
        else:
            measure_tensors(table.calls, *dumps, pool, partial(progress, label))
    measure_statistics(table.calls)
    return paired
