"""The verdicts of a checkpoint's weights. Nothing computed them, so only a cast explains a difference."""

import math

from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.results import Evidence, Kind, Row, Verdict
from msprobe.core.dtypes import FLOAT32
from msprobe.diagnosis.case import Case, Judgement, Outcome
from msprobe.diagnosis.checks.one_sided import fail_together
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.limits import Limit, describe_excess
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.tolerances import GROSS, MARGIN, MIN_DRIFT, ONE_CAST, TIPPED_SHARE
from msprobe.dump.model import Tensor, dtype_of


def stored_weight(case: Case) -> Judgement | None:
    """It is a weight of two checkpoints, which may differ by one cast."""
    if type(case.row.target) is not StoredWeight or case.row.noise:
        return None
    if case.mismatch:
        return Judgement(Outcome.FAULT, case.mismatch.reason, case.mismatch.kind)
    operand, limit = case.operand, case.limit
    assert operand and limit
    has_usual_limit = _has_usual_limit(case.row, operand)
    if operand.rms > limit.passing or (has_usual_limit and operand.deviation.spike > limit.spike):
        return Judgement(Outcome.FAULT, describe_excess(operand, limit))
    if has_usual_limit:
        return Judgement(Outcome.EXPLAINED)
    step = operand.dtype.epsilon * operand.deviation.peak + _underflow(case.row)
    if operand.deviation.max_abs > step:
        reason = f"an element is off by {operand.deviation.max_abs:.1e}, where rounding explains {step:.1e}"
        return Judgement(Outcome.FAULT, reason)
    target, bench = _tensors(case.row)
    are_few = operand.deviation.differing <= max(2, TIPPED_SHARE * math.prod(target.shape))
    if dtype_of(target) == dtype_of(bench) and not are_few:
        reason = (
            f"not decided: both sides have {operand.dtype.name}, and {operand.deviation.differing:,} values differ "
            "slightly, as they do after another way to round or a step of training"
        )
        return Judgement(Outcome.UNDECIDED, reason)
    return Judgement(Outcome.EXPLAINED)


def limit_of_one_cast(row: Row, weight: Operand, usual: Limit) -> Limit:
    """Return a weight's limit."""
    if _has_usual_limit(row, weight):
        return usual
    passing = min(ONE_CAST * (weight.dtype.epsilon * weight.scale + _underflow(row)), GROSS * weight.scale)
    if weight.scale < _underflow(row):  # all of it may have become zero
        passing = _underflow(row)
    return Limit(0.0, passing / MARGIN, 0.0, weight.scale)


def judge_lone_and_drifted_weights(sides: Sides) -> None:
    """Fail each weight that one side lacks, and each whose replicas differ."""
    for position, pair in enumerate(sides.calls):
        for row in pair.rows:
            if type(row.target) is not StoredWeight or row.unreadable or not (fault := _find_fault(row)):
                continue
            if row.cause:  # its first replica is wrong too
                row.cause.kind, row.cause.reason = fault[0], f"{fault[1]}; {row.cause.reason}"
                row.reason = row.cause.reason
            else:
                fail_together(sides, [(position, pair, row)], *fault, stored_weight.__name__)
                if fault[0] is Kind.REPLICA:
                    sides.table.causes[-1].evidence = Evidence.TENSORS
            row.verdict = Verdict.ERROR


def _has_usual_limit(row: Row, weight: Operand) -> bool:
    """Say whether it is judged as any plain tensor. That holds in float32, where a conversion may compute a little."""
    return weight.dtype.epsilon <= FLOAT32.epsilon or (type(row.target) is StoredWeight and row.target.may_be_computed)


def _find_fault(row: Row) -> tuple[Kind, str] | None:
    for side, other, value in (("target", "bench", row.target), ("bench", "target", row.bench)):
        if type(value) is not StoredWeight:
            continue
        if value.is_required:
            shape = f" of shape {list(value.content.shape)}" if type(value.content) is Tensor else ""
            return Kind.MISSING, f"the {other} lacks this weight{shape}"
        if value.drift and value.drift.error > MIN_DRIFT:
            owners = " and ".join(reversed(value.drift.owners))
            return Kind.REPLICA, f"the {side}'s replicas in {owners} lie {value.drift.error:.1e} apart"
    return None


def _tensors(row: Row) -> list[Tensor]:
    return [value.content for value in (row.target, row.bench) if value and type(value.content) is Tensor]


def _underflow(row: Row) -> float:
    """Return the step between the smallest values. It is float16's even where bfloat16 is the coarser dtype."""
    return max(dtype_of(tensor).smallest for tensor in _tensors(row))
