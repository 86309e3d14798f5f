"""A policy applied to the tables of a running comparison, before they are counted and written."""

import math

from msprobe.comparison.results import Cause, Row, Table, Verdict
from msprobe.config.policy import Defect, Policy
from msprobe.diagnosis.nonfinite.shared_nan import is_shared_nan
from msprobe.dump.model import Mode, Tensor, dtype_of
from msprobe.gate.policy_checker import IDENTICAL, NOTHING_CHECKED, ErrorSizes, PolicyChecker, RowFacts, Ruling


class PolicyReview:
    """Called with each judged table, it changes the verdicts of the rows as the policy says."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.checker = policy, PolicyChecker(policy)

    def for_table(self) -> "PolicyReview":
        """Return a review that goes on from this one, with counts of its own that can be added to this one's."""
        review = PolicyReview(self.policy)
        review.checker.counts.first_inherited = dict(self.checker.counts.first_inherited)
        return review

    def __call__(self, table: Table) -> None:
        rows = list(table.rows())
        for cause in [*table.causes, *(row.cause for row in rows if row.cause)]:
            if cause.verdict is Verdict.ERROR and cause.before_policy is None:
                cause.before_policy = facts_of_row(cause.row, table.mode)

        has_tensors = is_checked = False
        for row in rows:
            facts = facts_of_row(row, table.mode)
            has_tensors |= type(row.target.content) is Tensor
            is_checked = is_checked or self.checker.could_fail(facts)
            ruling = self._rule(row, facts)
            if row.cause and row.cause.row is row:
                _apply_to_cause(row.cause, ruling)
            if ruling.verdict is Verdict.PASS or (ruling.entry and row.cause and row.cause.row is not row):
                row.cause = None
            row.verdict, row.reason = ruling.verdict, ruling.reason

        if has_tensors and not is_checked and not table.absent:
            table.absent.append(NOTHING_CHECKED)
        table.forget_settled_calls()

    def _rule(self, row: Row, facts: RowFacts) -> Ruling:
        if row.cause is None or row.cause.row is row or row.cause.before_policy is None:
            return self.checker.rule(facts)
        # A cause that was waived in an earlier step has passed on only a warning, but the row still needs a ruling.
        return self.checker.rule_on_inherited(facts._replace(verdict=Verdict.ERROR), row.cause.before_policy)


def _apply_to_cause(cause: Cause, ruling: Ruling) -> None:
    if ruling.verdict is Verdict.PASS:
        cause.verdict = Verdict.WARNING  # no longer a finding
    elif ruling.entry and cause.verdict is Verdict.ERROR:
        cause.reason = f"{cause.reason}; {ruling.reason}"


def facts_of_row(row: Row, mode: Mode) -> RowFacts:
    """Return what a policy knows of a judged row."""
    facts = RowFacts(row.target.name, row.verdict, row.reason, is_incomplete=bool(row.unreadable))
    target, bench = row.target.content, row.bench.content if row.bench else None
    if row.bench is None and row.cause and not row.unreadable:
        return facts._replace(defect=Defect.NONFINITE)  # nothing else is a fault without a partner
    is_left_out = row.is_left_out and row.verdict is Verdict.PASS
    if type(target) is not Tensor or type(bench) is not Tensor or row.unreadable or is_left_out:
        return facts
    if target.shape != bench.shape:
        return facts._replace(is_compared=True, defect=Defect.SHAPE)
    deviation, difference, count = row.deviation, row.difference, math.prod(target.shape)
    if is_shared_nan(row):
        return facts._replace(defect=Defect.NONFINITE)
    sizes = None
    if mode is Mode.CHECKSUM:
        sizes = IDENTICAL if target.checksum is not None and target.checksum == bench.checksum else None
    elif deviation and difference:
        sizes = ErrorSizes(deviation.relative_l2, difference.max_abs, (difference.cosine or 0.0) if count > 1 else None)
    elif deviation and count:
        sizes = ErrorSizes(deviation.relative_l2)
    return facts._replace(
        is_compared=count > 0 and row.verdict is not Verdict.WARNING,
        sizes=None if dtype_of(target).is_exact or dtype_of(bench).is_exact else sizes,
        defect=Defect.NONFINITE if deviation and deviation.nonfinite_mismatches else None,
    )
