"""Judging what only one side does: calls of its own, a narrow dtype in a few places, and gradients that it lacks."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import CallPair, Cause, Kind, Row, Verdict
from msprobe.diagnosis.case import Judgement, Outcome
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.nonfinite.search_rank import makes_nan_from_finite_inputs
from msprobe.diagnosis.tolerances import FORM_ERROR, GROSS
from msprobe.dump.model import BareValue, Call, Content, Phase, Role, Tensor, dtype_of
from msprobe.operators.copies import only_copies
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of


def judge_unmatched_call(pair: CallPair) -> Judgement | None:
    """Set the verdicts of a call that the bench does not make. Return a fault if it makes NaN out of finite inputs."""
    is_copy = only_copies(pair.target)
    for row in pair.rows:
        if is_copy:
            row.reason = "only the target makes this copy or cast, whose result is compared where it is used"
        else:
            row.verdict, row.reason = Verdict.WARNING, "not checked: the bench has no such call"
    return _new_nan(pair.target, "this call, which only the target makes,")


def judge_unmatched_value(pair: CallPair, row: Row) -> Judgement | None:
    """Set the verdict of a value that the bench's call lacks. Return a fault as `judge_unmatched_call` does."""
    value = row.target
    remark = value.remark if isinstance(value, BareValue) else ""
    why = remark or "the bench's call has no such value"
    row.verdict, row.reason = (
        (Verdict.ERROR, row.unreadable) if row.unreadable else (Verdict.WARNING, f"not checked: {why}")
    )
    has_checked_result = any(other.bench for other in pair.rows if other.target.role is Role.OUTPUT)
    if remark and row is pair.rows[-1] and not (has_checked_result or row.unreadable):
        return _new_nan(pair.target, "it has no ground truth, and")
    return None


def judge_dtype_outliers(sides: Sides) -> None:
    """Fail the products that are narrower on one side, although most of their kind have one dtype on both.

    Where most differ, the runs were meant to: autocast against float32.
    """
    products: defaultdict[str, list[tuple[int, CallPair, Row]]] = defaultdict(list)
    for position, pair in enumerate(sides.calls):
        if pair.bench and pair.target.phase is Phase.FORWARD and family_of(pair.target.operator) is Family.CONTRACTION:
            rows = [row for row in pair.rows if row.target.role is Role.OUTPUT]
            products[common_name(pair.target.operator)] += [(position, pair, row) for row in rows[:1]]
    outliers = []
    for kind in products.values():
        odd = [product for product in kind if _has_two_dtypes(product[2])]
        outliers += (
            [product for product in odd if product[2].verdict is Verdict.PASS] if 2 * len(odd) < len(kind) else []
        )
    if outliers := sorted(outliers, key=lambda product: product[0]):
        row = outliers[0][2]
        assert row.bench and type(row.target.content) is Tensor and type(row.bench.content) is Tensor
        reason = f"{row.target.content.dtype} against {row.bench.content.dtype}, where most such calls have one dtype"
        fail_together(sides, outliers, Kind.DTYPE, reason, "judge_dtype_outliers")


def judge_lost_gradients(sides: Sides) -> None:
    """Fail the modules that both sides ran, and whose parameters got a gradient on one side only."""
    table, dumps = sides.table, sides.dumps
    if dumps is None or table.across_frameworks or (dumps[0].environment is None) != (dumps[1].environment is None):
        return
    trained = [
        {call.operator for call in dump.calls if call.phase is Phase.PARAMETER_GRADIENTS and not call.is_for_optimizer}
        for dump in dumps
    ]
    if not all(trained) or any(dump.damage for dump in dumps):
        return
    lost: dict[str, tuple[int, CallPair, Row]] = {}
    for position, pair in enumerate(sides.calls):
        if pair.bench and (pair.target.operator in trained[0]) != (pair.bench.operator in trained[1]):
            for row in pair.rows:
                if row.bench and row.target.slot.startswith("parameters.") and row.verdict is not Verdict.ERROR:
                    lost.setdefault(pair.target.operator, (position, pair, row))
    if lost:
        side, other = ("bench", "target") if next(iter(lost)) in trained[0] else ("target", "bench")
        reason = f"the {side} gives this module's parameters no gradient, and the {other} does"
        fail_together(sides, list(lost.values()), Kind.GRADIENT, reason, "judge_lost_gradients")


def judge_other_losses(sides: Sides) -> None:
    """Fail a loss that the two sides compute by different operators, if its values lie far apart."""
    table = sides.table
    own = [(position, pair) for position, pair in enumerate(sides.calls) if not pair.bench and _loss_of(pair.target)]
    others = [call for call in table.bench_only_calls if _loss_of(call)]
    if len(own) != 1 or len(others) != 1 or any(cause.verdict is Verdict.ERROR for cause in table.causes):
        return
    (position, pair), other = own[0], others[0]
    target, bench = _loss_of(pair.target), _loss_of(other)
    # A later call of one side may still turn its loss into the other's, by a factor or a further term.
    is_read = sides.target.is_read(pair.target) or sides.bench.is_read(other)
    if target and bench and not is_read and not math.isclose(target, bench, rel_tol=FORM_ERROR):
        row = next(row for row in pair.rows if row.target.role is Role.OUTPUT)
        reason = f"the loss is {target:.7g}, and the bench computes {bench:.7g} with {other.name}"
        fail_together(sides, [(position, pair, row)], Kind.CALLS, reason, "judge_other_losses")


def _loss_of(call: Call) -> float | None:
    """Return the result of a forward call of a loss function, if that is one number."""
    if call.phase is not Phase.FORWARD or family_of(call.operator) is not Family.LOSS:
        return None
    result = next((value.content for value in call.values if value.role is Role.OUTPUT), None)
    return result.max if type(result) is Tensor and math.prod(result.shape) == 1 else None


def judge_recomputations(sides: Sides) -> None:
    """Fail a call of the target that checkpointing runs again with the same inputs, and that gives another result.

    The bench may well do the same, so that the two sides agree on gradients that belong to neither forward pass.
    """
    for position, pair in enumerate(sides.calls):
        first = sides.by_name.get(pair.target.first_run) if pair.target.first_run else None
        if first is None or family_of(pair.target.operator) in (Family.UNINITIALIZED, Family.COLLECTIVE):
            continue
        if (pair.target.is_module and sides.has_api_calls) or len(first.rows) != len(pair.rows):
            continue
        errors = [
            (row, _error_between(row.target.content, earlier.target.content))
            for row, earlier in zip(pair.rows, first.rows, strict=True)
        ]
        if any(error for row, error in errors if row.target.role is not Role.OUTPUT):
            continue
        if found := next(((row, error) for row, error in errors if error > GROSS), None):
            reason = f"run again on the same inputs, it is {found[1]:.1e} off its first run, {first.target.name}"
            if found[0].verdict is not Verdict.ERROR:
                fail_together(sides, [(position, pair, found[0])], Kind.RANDOM_STATE, reason, "judge_recomputations")
            return


def _error_between(again: Content, first: Content) -> float:
    if type(again) is not Tensor or type(first) is not Tensor or again.shape != first.shape or dtype_of(first).is_exact:
        return 0.0
    deviation = estimate_deviation(again, first)
    return deviation.relative_l2 if deviation else 0.0


def fail_together(sides: Sides, rows: Sequence[tuple[int, CallPair, Row]], kind: Kind, reason: str, rule: str) -> None:
    """Make the first row a cause, and let the others inherit it. Each comes with its call and that call's position."""
    (position, pair, first), *others = rows
    cause = Cause(sides.table.place, position, pair.target, first, kind, reason, rule=rule)
    sides.table.causes.append(cause)
    first.verdict, first.reason, first.cause = Verdict.ERROR, reason, cause
    for _, _, row in others:
        cause.inherit(row, sides.table.place)


def _new_nan(call: Call, subject: str) -> Judgement | None:
    if makes_nan_from_finite_inputs(call):
        return Judgement(Outcome.FAULT, f"{subject} gives NaN for finite inputs", Kind.NONFINITE)
    return None


def _has_two_dtypes(row: Row) -> bool:
    target, bench = row.target.content, row.bench and row.bench.content
    return type(target) is Tensor and type(bench) is Tensor and dtype_of(target) != dtype_of(bench)
