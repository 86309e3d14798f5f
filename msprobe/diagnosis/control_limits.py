"""The limit that a control's measured noise gives a result, in place of the one that is derived from its inputs.

A control's error in one tensor is one draw of the noise, so it decides only where it is clear. Each limit is scaled by
how much noisier than the control's the call's inputs already were: the call is judged, and not its ancestors.
"""

import math
import statistics

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import CallPair, Row
from msprobe.diagnosis.case import Case, Link
from msprobe.diagnosis.isolation.gain import find_gain
from msprobe.diagnosis.noise.operands import Operand, operand_of
from msprobe.diagnosis.tolerances import (
    CONTROL_EXCESS,
    CONTROL_INPUT_EXCESS,
    CONTROL_MARGIN,
    CONTROL_WIDEST,
    GROSS,
    INDEPENDENT_ERRORS,
    LASTING_EXCESS,
    LASTING_RESULTS,
    LASTING_ROWS,
    MARGIN,
    MIN_NOISE_ELEMENTS,
    NEGLIGIBLE,
    ONE_ROUNDING,
)
from msprobe.dump.model import Phase, Role, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


def measured_limit(case: Case) -> float | None:
    """Return the RMS error that the control allows the row, or None where the derived limit stands."""
    return tighter_limit(case) or wider_limit(case)


def tighter_limit(case: Case) -> float | None:
    """Return the control's limit for a call's own result, if it is below the error at which the derived one fails."""
    operand, limit, noise, bench = case.operand, case.limit, case.row.noise, case.pair.bench
    if not (operand and limit and noise and bench) or case.link is not Link.RESULT or case.carried or case.doubts:
        return None
    if bench.operator != case.pair.target.operator or case.target_calls or case.bench_calls:
        return None  # the control ran the bench's calls, and other ones round in other places
    if _depends_on_a_few_ties(case):
        return None
    inputs = _inputs_of(case)
    # An input that the control has bit for bit as the bench has it says nothing of what its error does to the result.
    if not _is_comparable(case.row, operand) or any(not each.control_rms and _is_noisy(each) for each in inputs):
        return None
    before = max([1.0, *map(_excess, inputs)])
    if before > CONTROL_INPUT_EXCESS:
        return None
    if noise.lasting_excess:
        return LASTING_EXCESS * _typical_noise(operand) if before < LASTING_EXCESS else None
    # The error of the largest element alone may be most of the whole, and one element's is often thrice another run's.
    relative = max([operand.dtype.epsilon, *(_typical_noise(each) / each.scale for each in inputs if each.scale)])
    largest = relative * operand.deviation.peak / math.sqrt(operand.size)
    # The elements of one row share much of their error, as the scores of one token do.
    excess = CONTROL_EXCESS * (1 + 1 / _row_count(operand))
    allowed = max(excess * before * math.hypot(_typical_noise(operand), MARGIN * largest), limit.rounding)
    return allowed if allowed < limit.failing else None


def wider_limit(case: Case) -> float | None:
    """Return the control's limit if it is above the derived one, as it is for a call that amplifies noise."""
    operand, limit, noise, tensor = case.operand, case.limit, case.row.noise, case.row.target.content
    if not (operand and limit and noise) or type(tensor) is not Tensor or case.link is Link.WEIGHT:
        return None
    if noise.epsilon > operand.dtype.epsilon and not any(each.error > NEGLIGIBLE for each in _inputs_of(case)):
        return None  # the control rounds more coarsely than the target does
    # Where the control's inputs were the noisier, its result is no measure of what the call may add.
    parents = [parent.operand for parent in case.parents if parent.operand and parent.operand.control_rms]
    noisiest = max(parents, key=lambda each: each.control_rms / (each.scale or math.inf), default=None)
    share = min(noisiest.rms / noisiest.control_rms, CONTROL_INPUT_EXCESS) if noisiest else 1.0
    widest = min(CONTROL_WIDEST * limit.passing, GROSS * limit.scale)
    allowed = min(CONTROL_MARGIN * share * noise.deviation.rms, widest)
    if allowed <= limit.passing:
        return None
    if operand.size >= MIN_NOISE_ELEMENTS and find_gain(case.row, operand, noise.epsilon, limit.passing / limit.scale):
        return None  # noise has no direction, however much a call amplifies it
    if tensor is not noise.tensor:  # it is the same one while the control itself is judged
        apart = estimate_deviation(tensor, noise.tensor)
        if apart is None or apart.is_partial or apart.rms < INDEPENDENT_ERRORS * operand.rms:
            return None  # the two are off in the same way, as they are if they share a fault
    return allowed


def mark_lasting_excess(calls: list[CallPair]) -> None:
    """Mark the forward result from which the target stays noisier than the control, if there is one.

    The median of many results is far steadier than any one of them. Gradients are left out: they all follow the error
    of the loss, which is a single number.
    """
    has_api_calls = any(not pair.target.is_module for pair in calls)
    results: dict[tuple[float, float], tuple[Row, float]] = {}  # one for all copies of a tensor
    for pair in calls:
        if pair.target.phase is not Phase.FORWARD or (pair.target.is_module and has_api_calls):
            continue
        for row in pair.rows:
            operand = operand_of(row) if row.noise and row.target.role is Role.OUTPUT else None
            if operand is None or not _is_comparable(row, operand) or _row_count(operand) < LASTING_ROWS:
                continue
            # A control that rounds most elements as the bench does takes some layers to reach the usual noise.
            if operand.control_rms >= _one_rounding(operand) / 2:
                results.setdefault((operand.rms, operand.scale), (row, _excess(operand)))
    excesses = [excess for _, excess in results.values()]
    for index, (row, excess) in enumerate(results.values()):
        following = excesses[index : index + LASTING_RESULTS] if excess > LASTING_EXCESS else []
        if len(following) == LASTING_RESULTS and (median := statistics.median(following)) > LASTING_EXCESS:
            assert row.noise
            row.noise = row.noise._replace(lasting_excess=median)
            return


def describe_excess_over_control(case: Case) -> str:
    operand, noise = case.operand, case.row.noise
    assert operand and noise
    size = "sketches show a relative error of" if operand.deviation.estimated else "relative error"
    text = f"{size} {operand.deviation.relative_l2:.1e}, where the control has {noise.deviation.relative_l2:.1e}"
    if noise.lasting_excess:
        return f"{text}; from here on the target stays {noise.lasting_excess:.1f} times as noisy as the control"
    return f"{text}, although the call's inputs were about as close to the bench as the control's"


def _is_comparable(row: Row, operand: Operand) -> bool:
    """Say whether the control's error in this tensor shows how large the target's should be.

    In float32 it does not: the order of a sum changes the error many times over, and the derived limit is small.
    """
    if row.noise is None or row.noise.epsilon < operand.dtype.epsilon or operand.deviation.is_partial:
        return False
    return operand.size >= MIN_NOISE_ELEMENTS and row.noise.deviation.relative_l2 > NEGLIGIBLE


def _depends_on_a_few_ties(case: Case) -> bool:
    """Say whether the error may lie in the few elements at which rounding tipped a choice in just one run.

    That is also so for all gradients of a run in float32: their error comes from a ReLU's input that was almost 0.
    """
    call = case.pair.target
    family = family_of(call.operator)
    if call.phase is Phase.FORWARD:
        return family in (Family.STEP, Family.SELECTION)
    has_fine_rounding = any(parent.operand and 0 < parent.operand.error < NEGLIGIBLE for parent in case.parents)
    return has_fine_rounding or family in (Family.KINK, Family.STEP, Family.SELECTION)


def _inputs_of(case: Case) -> list[Operand]:
    """Return the tensors that the row comes from, without those whose error is too small to matter beside its own."""
    least = min(NEGLIGIBLE, case.operand.error / 100) if case.operand else 0.0
    return [parent.operand for parent in case.parents if parent.operand and parent.operand.error > least]


def _row_count(operand: Operand) -> int:
    return operand.size // (operand.shape[-1] or 1) if operand.shape else 1


def _is_noisy(operand: Operand) -> bool:
    return operand.rms > 2 * _one_rounding(operand)


def _one_rounding(operand: Operand) -> float:
    return ONE_ROUNDING * operand.dtype.epsilon * operand.scale + operand.dtype.smallest / 2


def _typical_noise(operand: Operand) -> float:
    return max(operand.control_rms, _one_rounding(operand))


def _excess(operand: Operand) -> float:
    return operand.rms / _typical_noise(operand)
