"""What each family of operators makes of its inputs' errors, to first order and at the recorded sizes.

This decides only where no reference can be computed, as in a dump of statistics.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import FLOAT32, Dtype
from msprobe.core.records import Record
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.tolerances import UNSEEN_STEPS
from msprobe.dump.model import Constant, Phase
from msprobe.operators.entry import Family, Operator
from msprobe.operators.table import find_operator

# With these arguments a scatter gives its gradient to the largest or smallest element, and rounding can tip which.
_TAKES_EXTREMES = (Constant("str", "amax"), Constant("str", "amin"))


class CallTensors(Record, frozen=True):
    """One call's float tensors. For a backward call, `inputs` and `results` are those of its forward."""

    operator: Operator
    phase: Phase
    inputs: Sequence[Operand]
    gradients: Sequence[Operand] = ()
    results: Sequence[Operand] = ()
    number: float | None = None  # its first argument that is a plain number, such as an exponent or a factor
    coarsest: Dtype | None = None  # if it computes in less precision than its tensors have


def call_tensors(
    pair: CallPair, forward: CallPair | None, operand: Callable[[Row], Operand | None], coarsest: Dtype | None
) -> CallTensors:
    """Gather a call's tensors. `forward` is the call itself, or the forward of a backward call."""
    call, number = pair.target, None
    for row in (forward or pair).rows:
        content = row.target.content
        if type(content) is Constant and type(content.value) in (int, float) and abs(content.value) < 1e30:  # type: ignore[arg-type]
            number = float(content.value)  # type: ignore[arg-type]
            break
    operator = find_operator(call.operator)
    given = [found for row in pair.rows if not row.target.is_output and (found := operand(row))]
    if call.is_forward or call.phase is Phase.SAVED:
        return CallTensors(operator, Phase.FORWARD, given, (), (), number, coarsest)
    inputs: list[Operand] = []
    results: list[Operand] = []
    for row in forward.rows if forward else ():
        if found := operand(row):
            (results if row.target.is_output else inputs).append(found)
    if forward and [value for value in forward.target.values if value.content in _TAKES_EXTREMES]:
        operator = replace(operator, family=Family.KINK)
        inputs.sort(key=lambda each: -each.error)
    return CallTensors(operator, call.phase, inputs, given, results, number, coarsest)


class ExpectedError(Record, frozen=True):
    """The error that a result inherits, and what its own rounding depends on."""

    relative: float  # the typical error, against the result or its terms
    absolute: float = 0.0  # a second estimate of the same, as RMS; the larger counts
    worst: float = 0.0  # as RMS, where the errors meet the largest values or the steepest slopes
    terms: float = 0.0  # the RMS that the result would have if nothing cancelled
    length: float = 1.0  # terms in each sum
    steps: float = 0.0  # further roundings in the accumulator
    roundings: float = 1.0  # a factor on the call's own rounding
    spikes: float = 1.0  # a factor on the error of the inputs' worst element


def largest_error(operands: Sequence[Operand]) -> float:
    return max([operand.error for operand in operands]) if operands else 0.0


def _error_of_selection(call: CallTensors, result: Operand) -> ExpectedError:
    """Estimate the error of a part of a tensor. It may hold the small values, whose error is as large as any."""
    larger = [x for x in call.inputs if x.size > result.size]
    worst = max((x.rms * math.sqrt(x.size / result.size) for x in call.inputs), default=0.0)
    return ExpectedError(
        largest_error(call.inputs),
        max((x.rms for x in larger), default=0.0),
        min(worst, max(30 * _total_input_error(call), result.scale / 20)),
    )


def _total_input_error(call: CallTensors) -> float:
    return sum(x.rms for x in call.inputs)


def _error_of_addition(call: CallTensors, result: Operand) -> ExpectedError:
    factor = max(1.0, abs(call.number or 1)) if len(call.inputs) > 1 else 1.0
    return ExpectedError(0.0, factor * _total_input_error(call), terms=max(x.scale for x in call.inputs))


def _error_of_multiplication(call: CallTensors, result: Operand) -> ExpectedError:
    if len(call.inputs) < 2:
        return ExpectedError(call.inputs[0].error)
    x, y = call.inputs[-2:]
    typical = x.rms * y.scale + y.rms * x.scale
    return ExpectedError(
        largest_error(call.inputs), typical / 2, _worst_error_of_product(x, y), spikes=_peak_over_rms(x, y)
    )


def _worst_error_of_product(x: Operand, y: Operand) -> float:
    return min(x.rms * y.deviation.peak + y.rms * x.deviation.peak, 16 * (x.rms * y.scale + y.rms * x.scale))


def _peak_over_rms(*operands: Operand) -> float:
    """Return how far the largest values stand out. In trained models they magnify the errors that they meet."""
    return max((x.deviation.peak / x.scale / 4 for x in operands if x.scale), default=1.0)


def _error_of_reduction(call: CallTensors, result: Operand) -> ExpectedError:
    x = call.inputs[0]
    length = x.size / result.size if x.size > result.size else max(x.shape, default=1)
    share = 1 / length if call.operator.family is Family.MEAN else 1.0
    return _error_of_sum(x.error, x, length, share)


def _error_of_sum(relative: float, x: Operand, length: float, factor: float = 1.0) -> ExpectedError:
    """Estimate the error of a sum. Errors of one sign add up in full, and the others like a random walk."""
    total = factor * length
    return ExpectedError(
        relative, total * abs(x.deviation.offset), total * x.rms / 4, factor * math.sqrt(length) * x.scale, length
    )


def _factors(call: CallTensors) -> tuple[list[Operand], list[Operand]]:
    """Return a contraction's two factors in their order, and what is added to their product."""
    order = -1 if call.operator.name.startswith(("add", "badd")) else 1  # addmm takes its addend first
    ranked = sorted(range(len(call.inputs)), key=lambda index: (len(call.inputs[index].shape) < 2, order * index))
    return [call.inputs[index] for index in sorted(ranked[:2])], [call.inputs[index] for index in ranked[2:]]


def _contraction_length(call: CallTensors, factors: list[Operand], result_size: int) -> float:
    first, second = factors[0], factors[-1]
    if call.operator.name.startswith("conv") and len(second.shape) > 2:
        return second.size / max(second.shape[0], 1)
    if call.operator.name in ("einsum", "tensordot"):
        return max(1.0, min(math.sqrt(first.size * second.size / result_size), max(first.shape, default=1) ** 2))
    return first.shape[-1] if first.shape else 1


def _error_of_contraction(call: CallTensors, result: Operand) -> ExpectedError:
    factors, addends = _factors(call)
    length = _contraction_length(call, factors, result.size)
    terms = math.sqrt(length) * factors[0].scale * factors[1].scale if len(factors) == 2 else 0.0
    typical = max(sum(x.rms for x in addends), _uneven_error(factors, length))
    return ExpectedError(largest_error(factors), typical, 0.0, terms, length)


def _uneven_error(factors: Sequence[Operand], length: float) -> float:
    """Return the error of a product if one factor's error lies in a few elements, and meets the other's largest."""
    pairs = (factors, factors[::-1]) if len(factors) == 2 else ()
    return max(
        (math.sqrt(length) * x.rms * y.scale * min(_peak_over_rms(y), 8) for x, y in pairs if x.is_uneven), default=0.0
    )


def _steepness(call: CallTensors) -> float:
    """Return the largest relative error of an element of the operand that is divided by, or whose root is taken."""
    if not call.inputs or (call.operator.name == "div" and len(call.inputs) == 1 and call.number is not None):
        return 0.0
    x = call.inputs[-1]
    if not x.deviation.estimated:
        return x.deviation.max_relative
    return x.max_abs / x.deviation.nearest_zero if x.deviation.nearest_zero else math.inf if x.rms else 0.0


def _error_of_steep_function(call: CallTensors, result: Operand) -> ExpectedError:
    error = largest_error(call.inputs)
    if call.operator.name.startswith("log"):  # relative error becomes absolute error
        return ExpectedError(error, error + call.inputs[0].dtype.epsilon, _steepness(call), spikes=math.inf)
    return ExpectedError(error, 0.0, _steepness(call) * (result.scale or 1.0), spikes=math.inf)


def _error_of_power(call: CallTensors, result: Operand) -> ExpectedError:
    if call.number is None or call.number < 1:
        return _error_of_steep_function(call, result)._replace(
            relative=2 * largest_error(call.inputs) + _total_input_error(call)
        )
    x, relative = call.inputs[0], call.number * largest_error(call.inputs)
    return ExpectedError(
        relative, 0.0, min(_peak_over_rms(x), 16) * relative * result.scale, spikes=call.number * _peak_over_rms(x)
    )


def _exponent_error(x: Operand) -> float:
    """Return the absolute error of the largest inputs, which decide an exponential and carry more than the average."""
    return max(x.rms, x.max_abs / 4) + min(x.dtype.epsilon, FLOAT32.epsilon) * min(x.scale, 100)


def _error_of_exponential(call: CallTensors, result: Operand) -> ExpectedError:
    x = call.inputs[0]
    return ExpectedError(
        max(x.error, _exponent_error(x)), length=x.shape[-1] if x.shape else 1, spikes=_peak_over_rms(result)
    )


def _error_of_smooth_function(call: CallTensors, result: Operand) -> ExpectedError:
    x = call.inputs[0]
    # In its tails such a function is a difference of larger numbers, though not without limit.
    tails = min(x.dtype.epsilon, FLOAT32.epsilon) * min(x.scale, 1e4 * result.scale)
    spikes = max(x.deviation.peak / result.scale, 1.0) if result.scale else 1.0
    moved = min(_total_input_error(call), 1e4 * x.error * result.scale) if result.scale else _total_input_error(call)
    return ExpectedError(
        largest_error(call.inputs), moved / 2 + tails, moved, length=x.size / result.size, spikes=spikes
    )


def _error_of_normalization(call: CallTensors, result: Operand) -> ExpectedError:
    # Taking off the mean leaves less signal beside the same error. A bias near zero has a large error, and no effect.
    x = call.inputs[0]
    others = [min(other.error, other.rms / result.scale) for other in call.inputs[1:] if result.scale]
    return ExpectedError(
        1.5 * max([x.error, *others]), length=x.size / min(x.shape[:2], default=1), spikes=_peak_over_rms(result)
    )


def _score_size(inputs: Sequence[Operand]) -> float:
    """Return the size of attention's scores. Their absolute error is the relative error of the weights."""
    return max(1.0, min(inputs[0].scale * inputs[1].scale, 100)) if len(inputs) > 1 else 1.0


def _error_of_attention(call: CallTensors, result: Operand) -> ExpectedError:
    gain, error = _score_size(call.inputs), largest_error([*call.inputs[:3], *call.gradients])
    length = max(result.shape, default=1) * 16
    return ExpectedError(gain * error, length=length, roundings=math.sqrt(gain), spikes=math.inf)


def _all_errors(call: CallTensors) -> float:
    return largest_error([*call.gradients, *call.inputs, *call.results])


def _error_of_broadcast_gradient(
    call: CallTensors, gradient: Operand, relative: float, factor: float = 1.0
) -> ExpectedError:
    """Estimate the error of an operand's gradient, which is a sum over its copies if it was broadcast."""
    arriving = call.gradients[0]
    length = arriving.size / gradient.size
    return _error_of_sum(relative, arriving, length, factor) if length > 1 else ExpectedError(relative)


def _error_of_linear_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    arriving = call.gradients[0]
    if call.operator.family is Family.MOVE and gradient.size < arriving.size and len(call.inputs) != 1:
        return _error_of_selection(call._replace(inputs=call.gradients), gradient)  # its part of a concatenation
    return _error_of_broadcast_gradient(call, gradient, largest_error(call.gradients))


def _error_of_lookup_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    # Repeated indices are added up in any order, and on some devices in the gradient's own dtype.
    arriving = call.gradients[0]
    rows = arriving.size / max(arriving.shape[-1], 1) if arriving.shape else 1
    terms = arriving.scale * math.sqrt(arriving.size / gradient.size)
    return ExpectedError(arriving.error, terms=terms, length=rows, roundings=1 + 0.1 * math.sqrt(rows), spikes=math.inf)


def _error_of_bilinear_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    arriving = call.gradients[0]
    is_elementwise = call.operator.family is Family.MULTIPLY
    factors = list(call.inputs[-2:]) if is_elementwise else _factors(call)[0]
    relative = largest_error([*call.gradients, *factors])
    # Slots do not tell whose gradient this is, since mindstudio-probe records only the last autograd node. Sizes do.
    others = (
        [other for own, other in (factors, factors[::-1]) if own.size == gradient.size] if len(factors) == 2 else []
    )
    if not others:
        return _error_of_broadcast_gradient(call, gradient, relative)
    other = max(others, key=lambda operand: operand.scale)
    products = arriving.size * (1 if is_elementwise else _contraction_length(call, factors, arriving.size))
    length = max(products / gradient.size, 1)
    terms = math.sqrt(length) * arriving.scale * min(x.scale for x in others)
    worst = math.sqrt(length) * _worst_error_of_product(arriving, other) if is_elementwise else 0.0
    typical = relative * math.sqrt(length) * arriving.scale * other.scale / 2
    typical = max(typical, _uneven_error([arriving, other], length))
    return ExpectedError(relative, typical, worst, terms, length, spikes=_peak_over_rms(arriving, other))


def _error_of_steep_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    divisor = call.inputs[-1].scale if call.inputs else 0.0
    factor = call.results[0].scale / divisor if call.results and divisor else 0.0
    expected = _error_of_broadcast_gradient(call, gradient, 2 * _all_errors(call), factor)
    if call.operator.family is Family.POWER and call.inputs and (call.number or 0) >= 2:
        steepness = min(_peak_over_rms(call.inputs[0], call.gradients[0]), 16) * expected.relative
    else:
        steepness = 2 * _steepness(call)
    worst = steepness * (max(gradient.scale, expected.terms) or 1.0)
    return expected._replace(worst=max(expected.worst, worst), roundings=2, spikes=math.inf)


def _error_of_smooth_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    arriving = call.gradients[0]
    if call.operator.family is Family.EXPONENTIAL:
        terms = arriving.scale * call.results[0].scale if call.results else 0.0
        return ExpectedError(_all_errors(call), terms=terms, length=max(gradient.shape, default=1), spikes=math.inf)
    x = call.inputs[0] if call.inputs else arriving
    relative = max(_all_errors(call), x.rms)
    if call.operator.family is Family.LOSS and gradient.scale:  # prediction minus label
        relative *= max(1.0, x.scale * arriving.scale * arriving.size / gradient.size / gradient.scale / 8)
    terms = arriving.scale / 2 if arriving.size == gradient.size else 0.0  # a saturated slope is 1 less nearly 1
    if not (call.inputs or call.results):  # without the forward call, nothing shows that it is saturated
        terms = min(terms, 16 * gradient.scale)
    length = max(gradient.shape, default=1)
    return ExpectedError(relative, terms=terms, length=length, steps=UNSEEN_STEPS, spikes=math.inf)


def _error_of_kink_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    """Estimate the error where each input that rounding moves across the kink changes a whole element."""
    arriving, x = call.gradients[0], call.inputs[0] if call.inputs else call.gradients[0]
    flips = 2 + 4 * arriving.size * (x.error + x.dtype.epsilon)  # equal values tie too, which devices break their way
    peak = arriving.deviation.peak
    moved = min(math.sqrt(flips) * peak, math.sqrt(flips) * arriving.scale + peak) / math.sqrt(gradient.size)
    expected = _error_of_broadcast_gradient(call, gradient, arriving.error, x.scale)
    return expected._replace(absolute=max(expected.absolute, moved / 2), spikes=math.inf)


def _error_of_normalization_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    arriving = call.gradients[0]
    x = call.inputs[0] if call.inputs else arriving
    relative = 1.5 * largest_error([arriving, x, *call.results[:1]])
    if gradient.size != x.size:
        return _error_of_broadcast_gradient(call, gradient, relative)._replace(spikes=math.inf)
    # The parts of the gradient along the mean and along the input itself are taken out, and little may be left.
    slope = call.results[0].scale / x.scale if call.results and x.scale and arriving.size == x.size else 0.0
    return ExpectedError(
        relative, terms=arriving.scale * slope, length=x.size / min(x.shape[:2], default=1), spikes=math.inf
    )


def _error_of_attention_gradient(call: CallTensors, gradient: Operand) -> ExpectedError:
    expected = _error_of_attention(call, gradient)
    return expected._replace(relative=2 * expected.relative, roundings=2 * expected.roundings)


Slope = Callable[[CallTensors, Operand], ExpectedError]
FORWARD: dict[Family, Slope] = {
    **dict.fromkeys((Family.MOVE, Family.LOOKUP, Family.SELECTION, Family.RANDOM), _error_of_selection),
    **dict.fromkeys((Family.SMOOTH, Family.KINK, Family.LOSS, Family.PERIODIC), _error_of_smooth_function),
    Family.STEP: lambda call, result: ExpectedError(0.0),
    Family.ADD: _error_of_addition,
    Family.MULTIPLY: _error_of_multiplication,
    Family.SUM: _error_of_reduction,
    Family.MEAN: _error_of_reduction,
    Family.CONTRACTION: _error_of_contraction,
    Family.STEEP: _error_of_steep_function,
    Family.POWER: _error_of_power,
    Family.EXPONENTIAL: _error_of_exponential,
    Family.NORMALIZATION: _error_of_normalization,
    Family.ATTENTION: _error_of_attention,
}
BACKWARD: dict[Family, Slope] = {
    **dict.fromkeys((Family.MOVE, Family.ADD, Family.SUM, Family.MEAN, Family.RANDOM), _error_of_linear_gradient),
    **dict.fromkeys((Family.SMOOTH, Family.EXPONENTIAL, Family.LOSS, Family.PERIODIC), _error_of_smooth_gradient),
    **dict.fromkeys((Family.MULTIPLY, Family.CONTRACTION), _error_of_bilinear_gradient),
    **dict.fromkeys((Family.STEEP, Family.POWER), _error_of_steep_gradient),
    **dict.fromkeys((Family.KINK, Family.SELECTION), _error_of_kink_gradient),
    Family.LOOKUP: _error_of_lookup_gradient,
    Family.NORMALIZATION: _error_of_normalization_gradient,
    Family.ATTENTION: _error_of_attention_gradient,
}
