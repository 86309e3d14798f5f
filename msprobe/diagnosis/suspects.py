"""What becomes of each cause further on: whether a difference of form ends, and which faults reach the last results."""

from collections.abc import Sequence

from msprobe.comparison.results import Cause, Kind, Table, Verdict
from msprobe.diagnosis.case import Case, Link
from msprobe.diagnosis.checks.forms import is_partly_filled
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, Carried, Trace, carried_from
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.tolerances import CLEAR, COLLAPSE, NEGLIGIBLE, UNSEEN_STEPS, rounding
from msprobe.dump.model import Role
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


class CauseTracker:
    """The causes of one table. It is true while one of them may yet turn out to be a difference of form."""

    def __init__(self) -> None:
        self._provisional: set[Cause] = set()
        self._leftovers: set[Cause] = set()  # in a buffer that was only filled in part, and not yet computed with
        self._watched: list[Trace] = []
        self._roots: dict[Cause, Cause] = {}  # the earliest fault that each lies downstream of

    def __bool__(self) -> bool:
        return bool(self._provisional)

    def add(self, cause: Cause, upstream: Sequence[Carried], is_provisional: bool) -> None:
        faults = (self._roots.get(each.cause, each.cause) for each in upstream if each.cause.verdict is Verdict.ERROR)
        self._roots[cause] = min(faults, key=lambda fault: fault.number, default=cause)
        if is_provisional:
            self._provisional.add(cause)
            if is_partly_filled(cause.call, cause.row):
                self._leftovers.add(cause)

    def watch(self, trace: Trace) -> None:
        if self._provisional and any(cause in self._provisional for cause, _ in trace.carried):
            self._watched.append(trace)

    def pass_on(self, case: Case) -> tuple[Carried, ...]:
        """Return the causes that go on in this row. A tie or a difference of form ends where the sides agree again."""
        operand, call = case.operand, case.pair.target
        error = UNBOUNDED if case.mismatch else operand.error if operand else 0.0
        if operand and case.limit and not case.mismatch and operand.scale:
            error *= operand.scale / case.limit.scale
        # Equal indices or a close loss do not show that the tensors before them agree.
        is_conclusive = case.mismatch or (operand and (operand.size > 1 or _is_free_of_noise(case, operand)))
        is_only_shown = call.is_module and case.row.target.role is Role.INPUT
        # Many wrong tensors have the right sum: any probabilities add up to 1.
        is_total = case.link is Link.RESULT and family_of(call.operator) in (Family.SUM, Family.MEAN)
        if is_conclusive and not (is_only_shown or is_total) and case.link is not Link.UNTRACED:
            for parent in case.parents:
                parent.is_read = True
        is_mostly_nonfinite = operand and operand.deviation.nonfinite_mismatches > operand.size / 2
        kept, carried = [], case.carried or carried_from(case.parents)
        # Two suspected differences must not end each other, by counting as each other's noise.
        are_all_provisional = all(each.cause in self._provisional for each in carried)
        most_noise = CLEAR * max(parent.noise for parent in case.parents) if carried and are_all_provisional else 0.1
        for each in carried:
            if each.cause.kind is Kind.NONFINITE and each.cause.verdict is Verdict.WARNING and is_mostly_nonfinite:
                each.cause.verdict = each.cause.row.verdict = Verdict.ERROR
            has_ended = error <= CLEAR * min(each.noise, most_noise, 0.1) + (
                rounding(operand.dtype, UNSEEN_STEPS) if operand else 0.0
            )
            is_provisional = each.cause in self._provisional
            if has_ended and is_provisional and is_conclusive and case.link is not Link.UNTRACED:
                before = max(parent.error for parent in case.parents if any(c is each.cause for c, _ in parent.carried))
                if before < COLLAPSE * error:
                    self._provisional.discard(each.cause)  # it has only faded, as a fault does
            if error and not (has_ended and (is_provisional or each.cause.verdict is Verdict.WARNING)):
                kept.append(each)
                if case.link is Link.RESULT and family_of(call.operator) is not Family.MOVE:
                    self._leftovers.discard(each.cause)
        return tuple(kept)

    def settle(self, table: Table) -> None:
        """Turn the differences that reached none of the run's results into warnings."""
        reached = {
            cause for trace in self._watched if trace.is_result and not trace.is_read for cause, _ in trace.carried
        }
        harmless = self._provisional - (reached - self._leftovers)
        self._provisional.clear()
        for cause in harmless:
            cause.verdict = Verdict.WARNING
            cause.row.reason = cause.reason = f"{cause.reason}; it does no harm, as the results that follow agree"
        for row in table.rows() if harmless else ():
            if row.cause in harmless and not row.unreadable:
                row.verdict = Verdict.WARNING

    def rank_by_share(self, last_results: Sequence[Trace], causes: Sequence[Cause]) -> None:
        """Set each cause's `reach`. A fault shares the place of the first one that it lies downstream of."""
        places: dict[Cause, int] = {}
        for cause in (cause for trace in last_results for cause, _ in trace.carried):
            places.setdefault(self._root(cause), len(places))
        for cause in causes:
            cause.reach = places.get(self._root(cause))

    def _root(self, cause: Cause) -> Cause:
        root = self._roots.get(cause, cause)
        return root if root.verdict is Verdict.ERROR else cause


def _is_free_of_noise(case: Case, operand: Operand) -> bool:
    """Say whether the tensor is precise enough to show any difference. A float32 loss of a bfloat16 model is not."""
    return max([operand.dtype.epsilon, *(parent.noise for parent in case.parents)]) < NEGLIGIBLE
