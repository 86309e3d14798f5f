"""How much error an operator hands out for the error that it is handed.

Each rule is a first-order estimate from sizes alone. They exist because honest operators amplify: sums cancel,
quotients are steep near zero, and a ReLU gradient jumps where its input changes sign.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msprobe.comparison.operators import Family, bare_name, family_of
from msprobe.comparison.tolerance import (
    CONTRACTION_MARGIN,
    MARGIN,
    SINE_STEPS,
    UNSEEN_GAIN,
    UNSEEN_STEPS,
    Allowance,
    accumulator_epsilon,
    rounding,
    summation_steps,
)
from msprobe.core.difference import Deviation
from msprobe.core.dtypes import Dtype
from msprobe.dump.model import Call, Constant, Phase, Role


class Operand(NamedTuple):
    """A floating-point tensor that a call took or gave."""

    deviation: Deviation
    dtype: Dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return max(math.prod(self.shape), 1)

    @property
    def scale(self) -> float:
        return self.deviation.scale

    @property
    def error(self) -> float:
        return min(max(self.deviation.relative_l2, self.spread_error), 1e3)

    @property
    def spread_error(self) -> float:
        """A few huge values shrink the L2 figure for all others, which a later call may bring forward."""
        # Stretches that hold nothing but noise count as 100% each, hence the cap.
        return min(self.deviation.local, 16 * self.deviation.relative_l2)

    def at_least(self, error: float) -> "Operand":
        """With its error raised to a level that statistics may have missed."""
        old = self.deviation
        if not error or not old.is_partial:
            return self
        rms = max(old.rms, error * old.scale)
        new = old._replace(
            rms=rms,
            max_abs=max(old.max_abs, 3 * rms),
            max_relative=rms / old.nearest_zero if old.nearest_zero else error * self.size,
        )
        return Operand(new, self.dtype, self.shape)


class Application(NamedTuple):
    """One call's tensors. For a backward call `inputs` and `results` are its forward's."""

    call: Call
    inputs: Sequence[Operand]
    gradients: Sequence[Operand] = ()
    results: Sequence[Operand] = ()


class Response(NamedTuple):
    """What a rule expects of one output."""

    relative: float  # the error handed on, relative to the output or its terms
    absolute: float = 0.0  # a second estimate of the same; the larger counts
    terms: float = 0.0  # the RMS that the output would have if nothing cancelled
    length: float = 1.0  # terms in each sum
    gain: float = 1.0  # on the call's own rounding
    margin: float = MARGIN
    outlier: float = 0.0  # a bound on one element's absolute error; trained models have values far above their RMS


Rule = Callable[[Application, Operand], Response]


def allowance(application: Application, output: Operand, backward: bool) -> Allowance | None:
    """None where the operator is unknown, or the tensors that its rule needs were not recorded."""
    family = family_of(application.call.operator)
    if application.call.phase is Phase.PARAMETER_GRADIENTS:
        return None
    rule = (_BACKWARD if backward else _FORWARD).get(family)
    has_inputs = application.inputs or (backward and family in _LINEAR)
    if rule is None or not has_inputs or (backward and not application.gradients):
        return None
    response = rule(application, output)
    scale = max(output.scale, response.terms)
    dtype = coarsest(application, output)
    handed = max(response.relative, response.absolute / scale if scale else 0.0)
    outlier = response.outlier / scale if scale and not output.deviation.estimated else 0.0
    own = rounding(dtype, scale, summation_steps(response.length)) * response.gain
    return Allowance(scale, max(handed, outlier / math.sqrt(output.size) / 2), own, response.margin, outlier)


def unseen_steps(tensor: Operand) -> float:
    may_be_sines = 0.99 < tensor.deviation.peak <= 1 and tensor.scale > 0.5
    return SINE_STEPS if may_be_sines else UNSEEN_STEPS


def opaque_allowance(application: Application, output: Operand, ambient: float) -> Allowance:
    """For work that the dump does not show, whose error may be as large as any seen so far."""
    operands = [*application.inputs, *application.gradients]
    longest = max((max(operand.shape, default=1) for operand in operands), default=1)
    steps = unseen_steps(output) + summation_steps(longest)
    handed = UNSEEN_GAIN * max(_worst(operands), ambient)
    scale = output.scale
    if application.call.phase is Phase.PARAMETER_GRADIENTS and application.gradients:
        rows, terms = _parameter_gradient_terms(application, output)
        scale, steps = max(scale, terms), steps + summation_steps(rows)
    return Allowance(scale, handed, rounding(coarsest(application, output), scale, steps))


def _parameter_gradient_terms(a: Application, out: Operand) -> tuple[float, float]:
    """A sum over the batch. It can cancel to nothing, as for a bias ahead of a softmax or a batch norm."""
    g = a.gradients[0]
    if len(out.shape) < 2:
        rows = max(g.size / out.size, 1)
        return rows, math.sqrt(rows) * g.scale
    rows = max(g.size / max(out.shape[0] if len(out.shape) > 2 else g.shape[-1] if g.shape else 1, 1), 1)
    is_product = family_of(a.call.operator) is Family.CONTRACTION and a.inputs
    return rows, math.sqrt(rows) * g.scale * a.inputs[0].scale if is_product else 0.0


def coarsest(application: Application, output: Operand) -> Dtype:
    operands = (output, *application.inputs, *application.gradients, *application.results)
    return max((operand.dtype for operand in operands), key=lambda dtype: dtype.epsilon)


def _worst(operands: Sequence[Operand]) -> float:
    return max((operand.error for operand in operands), default=0.0)


def _number(call: Call, *slots: str) -> float | None:
    for value in call.values:
        if value.role is Role.INPUT and value.slot in slots and isinstance(value.content, Constant):
            number = value.content.value
            if isinstance(number, int | float) and abs(number) < 1e30:
                return float(number)
    return None


def _factors(a: Application) -> tuple[list[Operand], list[Operand]]:
    """A contraction's two factors in their order, and what is added to their product."""
    order = -1 if bare_name(a.call.operator).startswith(("add", "badd")) else 1  # addmm takes its addend first
    ranked = sorted(range(len(a.inputs)), key=lambda index: (len(a.inputs[index].shape) < 2, order * index))
    return [a.inputs[index] for index in sorted(ranked[:2])], [a.inputs[index] for index in ranked[2:]]


def _contraction_length(a: Application, factors: list[Operand], result_size: int) -> float:
    first, second = factors[0], factors[-1]
    name = bare_name(a.call.operator)
    if "conv" in name and len(second.shape) > 2:
        return second.size / max(second.shape[0], 1)
    if name in ("einsum", "tensordot"):
        return max(1.0, min(math.sqrt(first.size * second.size / result_size), max(first.shape, default=1) ** 2))
    return first.shape[-1] if first.shape else 1


# Forward


def _move(a: Application, out: Operand) -> Response:
    # A slice may pick the small values, whose error is as large as that of the others.
    return Response(_worst(a.inputs), max(x.deviation.rms for x in a.inputs) if _is_part(a.inputs, out) else 0.0)


def _is_part(inputs: Sequence[Operand], out: Operand) -> bool:
    return out.size < max(x.size for x in inputs)


def _add(a: Application, out: Operand) -> Response:
    alpha = max(1.0, abs(_number(a.call, "input.alpha") or 1))
    return Response(0.0, alpha * sum(x.deviation.rms for x in a.inputs))


def _multiply(a: Application, out: Operand) -> Response:
    typical = math.prod(x.scale for x in a.inputs) if len(a.inputs) > 1 else 0.0
    absolute = typical * max(min(x.deviation.relative_l2, 1.0) for x in a.inputs)
    return Response(_worst(a.inputs), absolute, outlier=_product_outlier(*a.inputs[:2]) if typical else 0.0)


def _product_outlier(x: Operand, y: Operand) -> float:
    return x.deviation.max_abs * y.deviation.peak + y.deviation.max_abs * x.deviation.peak


def _sum(a: Application, out: Operand) -> Response:
    x = a.inputs[0]
    length = x.size / out.size if x.size > out.size else max(x.shape, default=1)
    return Response(x.error, length * abs(x.deviation.offset), math.sqrt(length) * x.scale, length)


def _mean(a: Application, out: Operand) -> Response:
    x = a.inputs[0]
    length = max(x.size / out.size, 1)
    return Response(x.error, abs(x.deviation.offset), x.scale / math.sqrt(length), length)


def _contraction(a: Application, out: Operand) -> Response:
    factors, addends = _factors(a)
    length = _contraction_length(a, factors, out.size)
    terms = math.sqrt(length) * math.prod(x.scale for x in factors) if len(factors) == 2 else 0.0
    is_averaged = min(length, out.size) >= _MANY and not out.deviation.is_partial
    margin = CONTRACTION_MARGIN if is_averaged else MARGIN
    return Response(_worst(factors), sum(x.deviation.rms for x in addends), terms, length, margin=margin)


def _steepness(operands: Sequence[Operand]) -> float:
    """Near zero the worst element decides. That figure is a bound, so it needs only half of the margin."""
    return max(min(x.deviation.max_relative, 1e3) for x in operands) / 2


def _quotient(a: Application, out: Operand) -> Response:
    is_divisor = len(a.inputs) > 1 or "div" not in bare_name(a.call.operator) or _number(a.call, "input.1") is None
    is_divisor |= bare_name(a.call.operator).startswith("r")
    return Response(max(_worst(a.inputs), _steepness(a.inputs[-1:]) if is_divisor else 0.0))


def _update(a: Application, out: Operand) -> Response:
    # Where a gradient is all rounding, so is the sign of its step.
    x, numerator, divisor = a.inputs[0], a.inputs[-2:][0], a.inputs[-1]
    rate = abs(_number(a.call, "input.value", "input.3") or 1)
    step = rate * numerator.scale / divisor.scale if divisor.scale else 0.0
    error = step * min(_steepness([numerator, divisor]), 1.0)
    return Response(0.0, x.deviation.rms + error + step * _worst([numerator, divisor]), outlier=8 * error)


def _exponent(call: Call) -> float | None:
    return 2.0 if bare_name(call.operator) == "square" else _number(call, "input.1", "input.exponent")


def _power(a: Application, out: Operand) -> Response:
    exponent = _exponent(a.call)
    if exponent is None or bare_name(a.call.operator) == "rpow":
        # The exponent is a tensor: its absolute error counts, times the logarithm of the base.
        reach = max(1.0, *(x.deviation.peak for x in a.inputs))
        return Response(max(_steepness(a.inputs) * reach, 10 * a.inputs[-1].deviation.rms), gain=4)
    return Response(max(1.0, abs(exponent)) * (_worst(a.inputs) if exponent >= 1 else _steepness(a.inputs)))


def _logarithm(a: Application, out: Operand) -> Response:
    return Response(0.0, _steepness(a.inputs))


def _exponent_error(x: Operand) -> float:
    """The largest inputs decide an exponential, and they carry more than the average error."""
    return max(x.deviation.rms, x.deviation.max_abs / 3) + accumulator_epsilon(x.dtype) * min(x.scale, 100)


def _exponential(a: Application, out: Operand) -> Response:
    x = a.inputs[0]
    return Response(max(x.error, _exponent_error(x)), length=x.shape[-1] if x.shape else 1)


def _smooth(a: Application, out: Operand) -> Response:
    x = a.inputs[0]
    # In its tails such a function is a difference of larger numbers, though not without limit.
    absolute = x.deviation.rms / 2 + accumulator_epsilon(x.dtype) * min(x.scale, 1e4 * out.scale)
    return Response(_worst(a.inputs), absolute, length=x.size / out.size)


def _normalization(a: Application, out: Operand) -> Response:
    # Taking off the mean leaves less signal beside the same error, by a factor that the sizes do not tell.
    x = a.inputs[0]
    by_row = bare_name(a.call.operator).endswith(("layernorm", "rmsnorm"))
    length = x.size / min(x.shape[:2]) if not by_row and len(x.shape) > 1 else max(x.shape[-1:], default=1)
    return Response(_NORMALIZATION_GAIN * _worst_that_matters(a.inputs, out), length=length)


def _worst_that_matters(inputs: Sequence[Operand], out: Operand) -> float:
    """A bias or a running mean near zero has a large relative error and no effect."""
    others = (min(x.error, x.deviation.rms / out.scale if out.scale else math.inf) for x in inputs[1:])
    return max([inputs[0].error, *others])


def _attention_gain(inputs: Sequence[Operand]) -> float:
    """The scores' RMS: their absolute error is the relative error of the weights that they become."""
    return max(1.0, min(inputs[0].scale * inputs[1].scale, 100)) if len(inputs) > 1 else 1.0


def _attention(a: Application, out: Operand) -> Response:
    gain = _attention_gain(a.inputs)
    return Response(gain * _worst(a.inputs), length=max(out.shape, default=1) * 16, gain=math.sqrt(gain))


_NORMALIZATION_GAIN = 1.5
_MANY = 32
_FORWARD: dict[Family, Rule] = {
    Family.MOVE: _move,
    Family.LOOKUP: _move,
    Family.SELECTION: _move,
    Family.RANDOM: _move,
    Family.STEP: lambda a, out: Response(0.0),
    Family.ADD: _add,
    Family.MULTIPLY: _multiply,
    Family.SUM: _sum,
    Family.MEAN: _mean,
    Family.CONTRACTION: _contraction,
    Family.QUOTIENT: _quotient,
    Family.UPDATE: _update,
    Family.POWER: _power,
    Family.LOGARITHM: _logarithm,
    Family.EXPONENTIAL: _exponential,
    Family.SMOOTH: _smooth,
    Family.KINK: _smooth,
    Family.NORMALIZATION: _normalization,
    Family.ATTENTION: _attention,
}


# Backward


def _all_handed(a: Application) -> float:
    return max(_worst(a.gradients), _worst(a.inputs), _worst(a.results))


def _broadcast_sum(a: Application, out: Operand, relative: float, factor: float = 1.0) -> Response:
    """The gradient of a broadcast operand is a sum over its copies."""
    g = a.gradients[0]
    length = max(g.size / out.size, 1)
    terms = math.sqrt(length) * g.scale * factor if length > 1 else 0.0
    return Response(relative, length * factor * abs(g.deviation.offset) if length > 1 else 0.0, terms, length)


def _linear_backward(a: Application, out: Operand) -> Response:
    return _broadcast_sum(a, out, _worst(a.gradients))


def _lookup_backward(a: Application, out: Operand) -> Response:
    # Repeated indices are added up in any order, and on some devices in the gradient's own dtype.
    g = a.gradients[0]
    rows = g.size / max(g.shape[-1], 1) if g.shape else 1
    return Response(_worst(a.gradients), length=rows, gain=1 + 0.1 * math.sqrt(rows))


def _bilinear_backward(a: Application, out: Operand) -> Response:
    g = a.gradients[0]
    if family_of(a.call.operator) is Family.MULTIPLY:
        factors, products = list(a.inputs[:2]), float(g.size)
    else:
        factors = _factors(a)[0]
        products = g.size * _contraction_length(a, factors, g.size)
    handed = max(_worst(a.gradients), _worst(factors))
    if len(factors) < 2:
        return Response(handed, length=products / out.size)
    # Slots do not tell whose gradient this is, since the original records only the last autograd node. Sizes do.
    others = [other for own, other in (factors, factors[::-1]) if own.size == out.size]
    if not others:
        return _broadcast_sum(a, out, handed)
    length = max(products / out.size, 1)
    terms = math.sqrt(length) * g.scale * max(other.scale for other in others)
    return Response(handed, 0.0, terms, length, outlier=max(_product_outlier(g, other) for other in others))


def _steep_backward(a: Application, out: Operand) -> Response:
    forward = _FORWARD[family_of(a.call.operator)](a, out)
    handed = max(_all_handed(a), 3 * max(forward.relative, forward.absolute))
    divisor = a.inputs[-1].scale
    factor = a.results[0].scale / divisor if a.results and divisor else 0.0
    x, exponent = a.inputs[0], _exponent(a.call) if family_of(a.call.operator) is Family.POWER else None
    slope = exponent * min(x.deviation.peak, 1e9) ** (exponent - 1) if exponent and 1 <= exponent <= 8 else 0.0
    return _broadcast_sum(a, out, handed, factor)._replace(gain=2, outlier=slope * a.gradients[0].deviation.max_abs)


def _exponential_backward(a: Application, out: Operand) -> Response:
    terms = a.gradients[0].scale * a.results[0].scale if a.results else 0.0
    return Response(_all_handed(a), 0.0, terms, out.shape[-1] if out.shape else 1)


def _smooth_backward(a: Application, out: Operand) -> Response:
    g = a.gradients[0]
    terms = g.scale / 2 if g.size == out.size else 0.0  # a saturated slope is a difference of two numbers near 1
    relative = max(_all_handed(a), _exponent_error(a.inputs[0]))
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
    summed = _broadcast_sum(a, out, _worst(a.gradients), x.scale)
    return summed._replace(absolute=max(summed.absolute, flip_error(g, flips) * math.sqrt(g.size / out.size)))


def flip_error(gradient: Operand, flips: float) -> float:
    """The RMS error where each flip at a kink moves one whole element. As a bound, it needs half of the margin."""
    peak = gradient.deviation.peak
    return min(math.sqrt(flips) * peak, 2 * math.sqrt(flips) * gradient.scale + peak) / math.sqrt(gradient.size) / 2


def _normalization_backward(a: Application, out: Operand) -> Response:
    g, x = a.gradients[0], a.inputs[0]
    handed = _NORMALIZATION_GAIN * max(_worst(a.gradients), x.error, _worst(a.results))
    if out.size != x.size:
        return _broadcast_sum(a, out, handed)
    # The parts of the gradient along the mean and along the input itself are taken out, and little may be left.
    slope = a.results[0].scale / x.scale if a.results and x.scale and g.size == x.size else 0.0
    return Response(handed, 0.0, g.scale * slope, _normalization(a, out).length)


def _attention_backward(a: Application, out: Operand) -> Response:
    gain = _attention_gain(a.inputs)
    return Response(2 * gain * _all_handed(a), length=max(out.shape, default=1) * 16, gain=2 * gain)


_LINEAR = frozenset({Family.MOVE, Family.ADD, Family.SUM, Family.MEAN, Family.LOOKUP})
_BACKWARD: dict[Family, Rule] = {
    **dict.fromkeys(_LINEAR, _linear_backward),
    Family.RANDOM: _linear_backward,
    Family.LOOKUP: _lookup_backward,
    Family.MULTIPLY: _bilinear_backward,
    Family.CONTRACTION: _bilinear_backward,
    Family.QUOTIENT: _steep_backward,
    Family.POWER: _steep_backward,
    Family.LOGARITHM: _steep_backward,
    Family.EXPONENTIAL: _exponential_backward,
    Family.SMOOTH: _smooth_backward,
    Family.KINK: _kink_backward,
    Family.SELECTION: _kink_backward,
    Family.NORMALIZATION: _normalization_backward,
    Family.ATTENTION: _attention_backward,
}
