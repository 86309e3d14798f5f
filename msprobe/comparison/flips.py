"""Honest flips: rounding that tips a comparison or a ranking, and so changes a result by far more than rounding."""

import math
from collections.abc import Sequence

from msprobe.comparison.estimate import estimate_deviation
from msprobe.comparison.results import CallPair, Row
from msprobe.comparison.sensitivity.operands import Operand
from msprobe.dump.model import Call, Constant, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import bare_name, family_of

_CAN_FLIP = (Family.STEP, Family.SELECTION, Family.KINK, Family.MOVE, Family.OPAQUE)
_ROUNDS_TO_INTEGERS = ("round", "floor", "ceil", "trunc", "floordiv", "floordivide")
_NEAR_THRESHOLD = 16.0  # values within one error of a threshold, as a multiple of the relative error


def excuse_flip(call: Call, row: Row, inputs: Sequence[Operand], noise: float) -> str | None:
    """Why the differing elements of a discrete output are nobody's fault, if they are not.

    `noise` is the relative error that statistics may have missed in the inputs.
    """
    family, deviation, tensor = family_of(call.operator), row.deviation, row.target.content
    if family not in _CAN_FLIP or deviation is None or not isinstance(tensor, Tensor):
        return None
    if row.score_gap is not None:
        if row.score_gap > 2 * max((x.deviation.max_abs for x in inputs), default=0.0):
            return None
        what = "indices" if family is Family.SELECTION else "elements"
        return f"{deviation.differing:,} {what} differ, all among scores that are tied to within their error"
    error = max(noise, *(x.error for x in inputs)) if inputs else 0.0
    if not error:
        return None
    if deviation.estimated:
        return "not checked: rounding may have tipped a comparison, and statistics cannot tell"
    if family is Family.MOVE or bare_name(call.operator) in _ROUNDS_TO_INTEGERS:
        error *= max(1.0, inputs[0].scale)  # a threshold at each integer
    elif bare_name(call.operator).endswith("quant") and deviation.max_abs <= 1:
        error *= max(1.0, deviation.scale)
    if deviation.differing > 2 + _NEAR_THRESHOLD * error * math.prod(tensor.shape):
        return None
    return f"{deviation.differing:,} elements differ, no more than rounding near a threshold explains"


def is_ordered(pair: CallPair) -> bool:
    """With `sorted=False`, a device may give the top k in any order."""
    return not any(
        value.slot in ("input.sorted", "input.4") and value.content == Constant("bool", False)
        for value in pair.target.values
    )


def is_reordered(pair: CallPair, row: Row, allowed: float) -> bool:
    """Whether the row holds unordered top values whose statistics, which no order changes, agree."""
    target, bench = row.target.content, row.bench and row.bench.content
    if family_of(pair.target.operator) is not Family.SELECTION or is_ordered(pair):
        return False
    estimate = estimate_deviation(target, bench) if type(target) is Tensor and type(bench) is Tensor else None
    return estimate is not None and estimate.relative_l2 <= allowed
