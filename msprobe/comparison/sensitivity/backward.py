"""The rules for gradients."""

import math

from msprobe.comparison.sensitivity.forward import (
    FORWARD_RULES,
    NORMALIZATION_GAIN,
    attention_gain,
    exponent_error,
    exponent_of,
    normalization,
    product_outlier,
)
from msprobe.comparison.sensitivity.operands import (
    Application,
    Operand,
    Response,
    Rule,
    contraction_length,
    factors_of,
    worst_error,
)
from msprobe.operators.entry import Family
from msprobe.operators.table import bare_name, family_of


def _all_handed(a: Application) -> float:
    return max(worst_error(a.gradients), worst_error(a.inputs), worst_error(a.results))


def _broadcast_sum(a: Application, out: Operand, relative: float, factor: float = 1.0) -> Response:
    """The gradient of a broadcast operand is a sum over its copies."""
    g = a.gradients[0]
    length = max(g.size / out.size, 1)
    terms = math.sqrt(length) * g.scale * factor if length > 1 else 0.0
    return Response(relative, length * factor * abs(g.deviation.offset) if length > 1 else 0.0, terms, length)


def _linear_backward(a: Application, out: Operand) -> Response:
    return _broadcast_sum(a, out, worst_error(a.gradients))


def _lookup_backward(a: Application, out: Operand) -> Response:
    # Repeated indices are added up in any order, and on some devices in the gradient's own dtype.
    g = a.gradients[0]
    rows = g.size / max(g.shape[-1], 1) if g.shape else 1
    return Response(worst_error(a.gradients), length=rows, gain=1 + 0.1 * math.sqrt(rows))


def _bilinear_backward(a: Application, out: Operand) -> Response:
    g = a.gradients[0]
    if family_of(a.call.operator) is Family.MULTIPLY:
        factors, products = list(a.inputs[:2]), float(g.size)
    else:
        factors = factors_of(a)[0]
        products = g.size * contraction_length(a, factors, g.size)
    handed = max(worst_error(a.gradients), worst_error(factors))
    if len(factors) < 2:
        return Response(handed, length=products / out.size)
    # Slots do not tell whose gradient this is, since the original records only the last autograd node. Sizes do.
    others = [other for own, other in (factors, factors[::-1]) if own.size == out.size]
    if not others:
        return _broadcast_sum(a, out, handed)
    length = max(products / out.size, 1)
    terms = math.sqrt(length) * g.scale * max(other.scale for other in others)
    return Response(handed, 0.0, terms, length, outlier=max(product_outlier(g, other) for other in others))


def _steep_backward(a: Application, out: Operand) -> Response:
    forward = FORWARD_RULES[family_of(a.call.operator)](a, out)
    handed = max(_all_handed(a), 3 * max(forward.relative, forward.absolute))
    divisor = a.inputs[-1].scale
    factor = a.results[0].scale / divisor if a.results and divisor else 0.0
    x, exponent = a.inputs[0], exponent_of(a.call) if family_of(a.call.operator) is Family.POWER else None
    slope = exponent * min(x.deviation.peak, 1e9) ** (exponent - 1) if exponent and 1 <= exponent <= 8 else 0.0
    return _broadcast_sum(a, out, handed, factor)._replace(gain=2, outlier=slope * a.gradients[0].deviation.max_abs)


def _exponential_backward(a: Application, out: Operand) -> Response:
    terms = a.gradients[0].scale * a.results[0].scale if a.results else 0.0
    return Response(_all_handed(a), 0.0, terms, out.shape[-1] if out.shape else 1)


def _smooth_backward(a: Application, out: Operand) -> Response:
    g = a.gradients[0]
    terms = g.scale / 2 if g.size == out.size else 0.0  # a saturated slope is a difference of two numbers near 1
    relative = max(_all_handed(a), exponent_error(a.inputs[0]))
    if "loss" in bare_name(a.call.operator) and len(a.inputs) > 1:  # prediction minus label
        relative *= max(1.0, a.inputs[0].scale * g.scale / out.size / out.scale if out.scale else 1.0)
    outlier = g.deviation.max_abs + g.deviation.peak * out.dtype.epsilon if terms else 0.0
    if a.call.is_module and "gelu" in bare_name(a.call.operator) and bare_name(a.call.operator) != "gelu":
        # Written out with tanh, whose slope is all rounding where it saturates, and is then multiplied by 0.05 x^3.
        outlier += g.deviation.peak * out.dtype.epsilon * 0.05 * min(a.inputs[0].deviation.peak, 1e9) ** 3
    return Response(relative, 0.0, terms, max(out.shape, default=1), outlier=outlier)


def _kink_backward(a: Application, out: Operand) -> Response:
    g, x = a.gradients[0], a.inputs[0]
    if bare_name(a.call.operator) in ("relu", "leakyrelu", "prelu", "abs") and not x.deviation.estimated:
        flips = float(x.deviation.sign_flips)
    else:  # where the kink lies is not known; equal values may tie too, and devices break ties differently
        flips = 2 + 4 * g.size * (x.error + x.dtype.epsilon)
    summed = _broadcast_sum(a, out, worst_error(a.gradients), x.scale)
    return summed._replace(absolute=max(summed.absolute, flip_error(g, flips) * math.sqrt(g.size / out.size)))


def flip_error(gradient: Operand, flips: float) -> float:
    """The RMS error where each flip at a kink moves one whole element. As a bound, it needs half of the margin."""
    peak = gradient.deviation.peak
    return min(math.sqrt(flips) * peak, 2 * math.sqrt(flips) * gradient.scale + peak) / math.sqrt(gradient.size) / 2


def _normalization_backward(a: Application, out: Operand) -> Response:
    g, x = a.gradients[0], a.inputs[0]
    handed = NORMALIZATION_GAIN * max(worst_error(a.gradients), x.error, worst_error(a.results))
    if out.size != x.size:
        return _broadcast_sum(a, out, handed)
    # The parts of the gradient along the mean and along the input itself are taken out, and little may be left.
    slope = a.results[0].scale / x.scale if a.results and x.scale and g.size == x.size else 0.0
    return Response(handed, 0.0, g.scale * slope, normalization(a, out).length)


def _attention_backward(a: Application, out: Operand) -> Response:
    gain = attention_gain(a.inputs)
    return Response(2 * gain * _all_handed(a), length=max(out.shape, default=1) * 16, gain=2 * gain)


LINEAR = frozenset({Family.MOVE, Family.ADD, Family.SUM, Family.MEAN, Family.LOOKUP})
BACKWARD_RULES: dict[Family, Rule] = {
    **dict.fromkeys(LINEAR, _linear_backward),
    Family.RANDOM: _linear_backward,
    Family.LOOKUP: _lookup_backward,
    Family.MULTIPLY: _bilinear_backward,
    Family.CONTRACTION: _bilinear_backward,
    Family.STEEP: _steep_backward,
    Family.POWER: _steep_backward,
    Family.EXPONENTIAL: _exponential_backward,
    **dict.fromkeys((Family.SMOOTH, Family.PERIODIC, Family.LOSS), _smooth_backward),
    Family.KINK: _kink_backward,
    Family.SELECTION: _kink_backward,
    Family.NORMALIZATION: _normalization_backward,
    Family.ATTENTION: _attention_backward,
}
