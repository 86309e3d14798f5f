"""The rules for the results of forward calls."""

import math
from collections.abc import Sequence

from msprobe.comparison.sensitivity.operands import (
    Application,
    Operand,
    Response,
    Rule,
    contraction_length,
    factors_of,
    number_argument,
    worst_error,
)
from msprobe.comparison.tolerance import (
    CONTRACTION_MARGIN,
    MARGIN,
    accumulator_epsilon,
)
from msprobe.dump.model import Call
from msprobe.operators.entry import Family
from msprobe.operators.table import bare_name


def _move(a: Application, out: Operand) -> Response:
    # A slice may pick the small values, whose error is as large as that of the others.
    return Response(worst_error(a.inputs), max(x.deviation.rms for x in a.inputs) if _is_part(a.inputs, out) else 0.0)


def _is_part(inputs: Sequence[Operand], out: Operand) -> bool:
    return out.size < max(x.size for x in inputs)


def _add(a: Application, out: Operand) -> Response:
    alpha = max(1.0, abs(number_argument(a.call, "input.alpha") or 1))
    return Response(0.0, alpha * sum(x.deviation.rms for x in a.inputs))


def _multiply(a: Application, out: Operand) -> Response:
    typical = math.prod(x.scale for x in a.inputs) if len(a.inputs) > 1 else 0.0
    absolute = typical * max(min(x.deviation.relative_l2, 1.0) for x in a.inputs)
    return Response(worst_error(a.inputs), absolute, outlier=product_outlier(*a.inputs[:2]) if typical else 0.0)


def product_outlier(x: Operand, y: Operand) -> float:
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
    factors, addends = factors_of(a)
    length = contraction_length(a, factors, out.size)
    terms = math.sqrt(length) * math.prod(x.scale for x in factors) if len(factors) == 2 else 0.0
    is_averaged = min(length, out.size) >= _MANY and not out.deviation.is_partial
    margin = CONTRACTION_MARGIN if is_averaged else MARGIN
    return Response(worst_error(factors), sum(x.deviation.rms for x in addends), terms, length, margin=margin)


def _steepness(operands: Sequence[Operand]) -> float:
    """Near zero the worst element decides. That figure is a bound, so it needs only half of the margin."""
    return max(min(x.deviation.max_relative, 1e3) for x in operands) / 2


def _quotient(a: Application, out: Operand) -> Response:
    name = bare_name(a.call.operator)
    if name == "addcdiv":
        return _update(a, out)
    if name.startswith("log"):
        return _logarithm(a, out)
    is_dividend = len(a.inputs) == 1 and "div" in name and number_argument(a.call, "input.1") is not None
    is_divisor = not is_dividend or name.startswith("r")
    return Response(max(worst_error(a.inputs), _steepness(a.inputs[-1:]) if is_divisor else 0.0))


def _update(a: Application, out: Operand) -> Response:
    # Where a gradient is all rounding, so is the sign of its step.
    x, numerator, divisor = a.inputs[0], a.inputs[-2:][0], a.inputs[-1]
    rate = abs(number_argument(a.call, "input.value", "input.3") or 1)
    step = rate * numerator.scale / divisor.scale if divisor.scale else 0.0
    error = step * min(_steepness([numerator, divisor]), 1.0)
    return Response(0.0, x.deviation.rms + error + step * worst_error([numerator, divisor]), outlier=8 * error)


def exponent_of(call: Call) -> float | None:
    return 2.0 if bare_name(call.operator) == "square" else number_argument(call, "input.1", "input.exponent")


def _power(a: Application, out: Operand) -> Response:
    exponent = exponent_of(a.call)
    if exponent is None or bare_name(a.call.operator) == "rpow":
        # The exponent is a tensor: its absolute error counts, times the logarithm of the base.
        reach = max(1.0, *(x.deviation.peak for x in a.inputs))
        return Response(max(_steepness(a.inputs) * reach, 10 * a.inputs[-1].deviation.rms), gain=4)
    return Response(max(1.0, abs(exponent)) * (worst_error(a.inputs) if exponent >= 1 else _steepness(a.inputs)))


def _logarithm(a: Application, out: Operand) -> Response:
    return Response(0.0, _steepness(a.inputs))


def exponent_error(x: Operand) -> float:
    """The largest inputs decide an exponential, and they carry more than the average error."""
    return max(x.deviation.rms, x.deviation.max_abs / 3) + accumulator_epsilon(x.dtype) * min(x.scale, 100)


def _exponential(a: Application, out: Operand) -> Response:
    x = a.inputs[0]
    return Response(max(x.error, exponent_error(x)), length=x.shape[-1] if x.shape else 1)


def _smooth(a: Application, out: Operand) -> Response:
    x = a.inputs[0]
    # In its tails such a function is a difference of larger numbers, though not without limit.
    absolute = x.deviation.rms / 2 + accumulator_epsilon(x.dtype) * min(x.scale, 1e4 * out.scale)
    return Response(worst_error(a.inputs), absolute, length=x.size / out.size)


def normalization(a: Application, out: Operand) -> Response:
    # Taking off the mean leaves less signal beside the same error, by a factor that the sizes do not tell.
    x = a.inputs[0]
    by_row = bare_name(a.call.operator).endswith(("layernorm", "rmsnorm"))
    length = x.size / min(x.shape[:2]) if not by_row and len(x.shape) > 1 else max(x.shape[-1:], default=1)
    return Response(NORMALIZATION_GAIN * _worst_that_matters(a.inputs, out), length=length)


def _worst_that_matters(inputs: Sequence[Operand], out: Operand) -> float:
    """A bias or a running mean near zero has a large relative error and no effect."""
    others = (min(x.error, x.deviation.rms / out.scale if out.scale else math.inf) for x in inputs[1:])
    return max([inputs[0].error, *others])


def attention_gain(inputs: Sequence[Operand]) -> float:
    """The scores' RMS: their absolute error is the relative error of the weights that they become."""
    return max(1.0, min(inputs[0].scale * inputs[1].scale, 100)) if len(inputs) > 1 else 1.0


def _attention(a: Application, out: Operand) -> Response:
    gain = attention_gain(a.inputs)
    return Response(gain * worst_error(a.inputs), length=max(out.shape, default=1) * 16, gain=math.sqrt(gain))


NORMALIZATION_GAIN = 1.5
_MANY = 32
FORWARD_RULES: dict[Family, Rule] = {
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
    Family.STEEP: _quotient,
    Family.POWER: _power,
    Family.EXPONENTIAL: _exponential,
    **dict.fromkeys((Family.SMOOTH, Family.PERIODIC, Family.LOSS), _smooth),
    Family.KINK: _smooth,
    Family.NORMALIZATION: normalization,
    Family.ATTENTION: _attention,
}
