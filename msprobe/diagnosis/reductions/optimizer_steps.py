"""Giving the rows of each optimizer step their verdicts, when the walk reaches it or an earlier row needs it."""

from collections.abc import Callable

from msprobe.comparison.results import Row
from msprobe.diagnosis import rules
from msprobe.diagnosis.case import Case, Judgement, Outcome
from msprobe.diagnosis.checks.one_sided import judge_unmatched_call
from msprobe.diagnosis.cross_rank import CrossRankErrors
from msprobe.diagnosis.dataflow.origins import Origins
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, Trace
from msprobe.diagnosis.reductions.judge import RULE, OptimizerGradients, Ruling, blame_before_clipping
from msprobe.diagnosis.tolerances import MARGIN
from msprobe.dump.model import Phase

JudgeRow = Callable[[int, Row], Trace | None]  # is given the position of the row's call


class OptimizerSteps:
    """The optimizer steps of one table. Each is judged once."""

    def __init__(self, sides: Sides, origins: Origins, other_ranks: CrossRankErrors | None) -> None:
        self._calls, self._origins = sides.calls, origins
        self.gradients = OptimizerGradients(sides, origins, other_ranks)
        self.rulings: dict[int, Ruling] = {}  # on the rows of the latest step, by their `id`
        self._judged = range(0)  # the positions of its records

    def judge_next(self, position: int, judge_row: JudgeRow) -> None:
        """Judge the next `Optimizer` records all at once, since clipping ties each gradient to the others."""
        if position < self._judged.stop:
            return
        calls = self._calls
        self._judged = positions = self.gradients.records_after(position)
        self._origins.has_begun_backward = True
        self.rulings = self.gradients.judge(positions)
        first = next(iter(self.rulings), None)
        rows = [(index, row) for index in positions if calls[index].bench for row in calls[index].rows]
        for index, row in sorted(rows, key=lambda each: id(each[1]) != first):
            if trace := judge_row(index, row):
                self._origins.traces[id(row)] = trace
                trace.is_result |= bool(trace.carried)
        for index in positions:
            if calls[index].bench is None:  # a NaN in a sum is not made by this record
                judge_unmatched_call(calls[index])

    def judge_as_gradient(
        self, case: Case, judgement: Judgement, position: int, judge_row: JudgeRow
    ) -> tuple[str, Judgement] | None:
        """Judge an input that no recorded call gave by the optimizer's record, if it is a reduced gradient."""
        if case.pair.target.phase is not Phase.FORWARD or not (later := self.gradients.later_row(case.row, position)):
            return None
        self.judge_next(position, judge_row)
        trace = self._origins.traces.get(id(later[1]))
        if trace and (trace.error == UNBOUNDED or _is_about_as_wrong(case, trace)):
            case.parents, case.carried = [trace], trace.carried
            return "", rules.EXPLAINED
        if judgement.outcome not in (Outcome.SUSPECT, Outcome.FAULT):
            return None
        return RULE, blame_before_clipping(case, judgement, later[0])


def _is_about_as_wrong(case: Case, other: Trace) -> bool:
    return bool(
        case.operand and other.operand and not case.mismatch and case.operand.error <= MARGIN * other.operand.error
    )
