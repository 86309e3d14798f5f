"""What each family of operators makes of its inputs' errors, to first order and at the recorded sizes.

This decides only where no reference can be computed, as in a dump of statistics.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import FLOAT32, Dtype
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.tolerances import UNSEEN_STEPS
from msprobe.dump.model import Constant, Phase, Role
from msprobe.operators.entry import Family, Operator
from msprobe.operators.table import find_operator


class CallTensors(NamedTuple):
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

    def operands(call: CallPair | None, wants_results: bool) -> list[Operand]:
        rows = (row for row in call.rows if (row.target.role is Role.OUTPUT) is wants_results) if call else ()
        return [found for row in rows if (found := operand(row))]

    call, number = pair.target, None
    for row in (forward or pair).rows:
        content = row.target.content
        if type(content) is Constant and type(content.value) in (int, float) and abs(content.value) < 1e30:  # type: ignore[arg-type]
            number = float(content.value)  # type: ignore[arg-type]
            break
    operator = find_operator(call.operator)
    if call.phase in (Phase.FORWARD, Phase.SAVED):
        return CallTensors(operator, Phase.FORWARD, operands(pair, False), (), (), number, coarsest)
    inputs, results = operands(forward, False), operands(forward, True)
    return CallTensors(operator, call.phase, inputs, operands(pair, False), results, number, coarsest)


class Response(NamedTuple):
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
    return max([operand.error for operand in operands], default=0.0)


def _pick(call: CallTensors, result: Operand) -> Response:
    """A part of a tensor may hold its small values, whose error is as large as that of the others."""
    larger = [x for x in call.inputs if x.size > result.size]
    worst = max((x.rms * math.sqrt(x.size / result.size) for x in call.inputs), default=0.0)
    return Response(
        largest_error(call.inputs),
        max((x.rms for x in larger), default=0.0),
        min(worst, max(30 * _rms(call), result.scale / 20)),
    )


def _rms(call: CallTensors) -> float:
    return sum(x.rms for x in call.inputs)


def _add(call: CallTensors, result: Operand) -> Response:
    factor = max(1.0, abs(call.number or 1)) if len(call.inputs) > 1 else 1.0
    return Response(0.0, factor * _rms(call), terms=max(x.scale for x in call.inputs))


def _multiply(call: CallTensors, result: Operand) -> Response:
    if len(call.inputs) < 2:
        return Response(call.inputs[0].error)
    x, y = call.inputs[-2:]
    typical = x.rms * y.scale + y.rms * x.scale
    return Response(largest_error(call.inputs), typical / 2, _product_worst(x, y), spikes=_crest(x, y))


def _product_worst(x: Operand, y: Operand) -> float:
    return min(x.rms * y.deviation.peak + y.rms * x.deviation.peak, 16 * (x.rms * y.scale + y.rms * x.scale))


def _crest(*operands: Operand) -> float:
    """Trained models have values far above their RMS, and each magnifies the error that it is multiplied by."""
    return max((x.deviation.peak / x.scale / 4 for x in operands if x.scale), default=1.0)


def _sum(call: CallTensors, result: Operand) -> Response:
    x = call.inputs[0]
    length = x.size / result.size if x.size > result.size else max(x.shape, default=1)
    share = 1 / length if call.operator.family is Family.MEAN else 1.0
    return _summed(x.error, x, length, share)


def _summed(relative: float, x: Operand, length: float, factor: float = 1.0) -> Response:
    """Errors that lean one way add up in full, and the others like a random walk."""
    total = factor * length
    return Response(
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


def _contraction(call: CallTensors, result: Operand) -> Response:
    factors, addends = _factors(call)
    length = _contraction_length(call, factors, result.size)
    terms = math.sqrt(length) * factors[0].scale * factors[1].scale if len(factors) == 2 else 0.0
    typical = max(sum(x.rms for x in addends), _uneven_error(factors, length))
    return Response(largest_error(factors), typical, 0.0, terms, length)


def _uneven_error(factors: Sequence[Operand], length: float) -> float:
    """An error that lies in a few elements of one factor may meet just the largest values of the other."""
    pairs = (factors, factors[::-1]) if len(factors) == 2 else ()
    return max((math.sqrt(length) * x.rms * y.scale * min(_crest(y), 8) for x, y in pairs if x.is_uneven), default=0.0)


def _steepness(call: CallTensors) -> float:
    """Return the largest relative error of an element of the operand that is divided by, or whose root is taken."""
    if not call.inputs or (call.operator.name == "div" and len(call.inputs) == 1 and call.number is not None):
        return 0.0
    x = call.inputs[-1]
    if not x.deviation.estimated:
        return x.deviation.max_relative
    return x.max_abs / x.deviation.nearest_zero if x.deviation.nearest_zero else math.inf if x.rms else 0.0


def _steep(call: CallTensors, result: Operand) -> Response:
    error = largest_error(call.inputs)
    if call.operator.name.startswith("log"):  # relative error becomes absolute error
        return Response(error, error + call.inputs[0].dtype.epsilon, _steepness(call), spikes=math.inf)
    return Response(error, 0.0, _steepness(call) * (result.scale or 1.0), spikes=math.inf)


def _power(call: CallTensors, result: Operand) -> Response:
    if call.number is None or call.number < 1:
        return _steep(call, result)._replace(relative=2 * largest_error(call.inputs) + _rms(call))
    x, relative = call.inputs[0], call.number * largest_error(call.inputs)
    return Response(relative, 0.0, min(_crest(x), 16) * relative * result.scale, spikes=call.number * _crest(x))


def _exponent_error(x: Operand) -> float:
    """The largest inputs decide an exponential, and they carry more than the average error."""
    return max(x.rms, x.max_abs / 4) + min(x.dtype.epsilon, FLOAT32.epsilon) * min(x.scale, 100)


def _exponential(call: CallTensors, result: Operand) -> Response:
    x = call.inputs[0]
    return Response(max(x.error, _exponent_error(x)), length=x.shape[-1] if x.shape else 1, spikes=_crest(result))


def _smooth(call: CallTensors, result: Operand) -> Response:
    x = call.inputs[0]
    # In its tails such a function is a difference of larger numbers, though not without limit.
    tails = min(x.dtype.epsilon, FLOAT32.epsilon) * min(x.scale, 1e4 * result.scale)
    spikes = max(x.deviation.peak / result.scale, 1.0) if result.scale else 1.0
    moved = min(_rms(call), 1e4 * x.error * result.scale) if result.scale else _rms(call)
    return Response(largest_error(call.inputs), moved / 2 + tails, moved, length=x.size / result.size, spikes=spikes)


def _normalization(call: CallTensors, result: Operand) -> Response:
    # Taking off the mean leaves less signal beside the same error. A bias near zero has a large error, and no effect.
    x = call.inputs[0]
    others = [min(other.error, other.rms / result.scale) for other in call.inputs[1:] if result.scale]
    return Response(1.5 * max([x.error, *others]), length=x.size / min(x.shape[:2], default=1), spikes=_crest(result))


def _score_size(inputs: Sequence[Operand]) -> float:
    """The absolute error of attention's scores is the relative error of the weights that they become."""
    return max(1.0, min(inputs[0].scale * inputs[1].scale, 100)) if len(inputs) > 1 else 1.0


def _attention(call: CallTensors, result: Operand) -> Response:
    gain, error = _score_size(call.inputs), largest_error([*call.inputs[:3], *call.gradients])
    length = max(result.shape, default=1) * 16
    return Response(gain * error, length=length, roundings=math.sqrt(gain), spikes=math.inf)


def _all_errors(call: CallTensors) -> float:
    return largest_error([*call.gradients, *call.inputs, *call.results])


def _over_copies(call: CallTensors, gradient: Operand, relative: float, factor: float = 1.0) -> Response:
    """The gradient of a broadcast operand is a sum over its copies."""
    arriving = call.gradients[0]
    length = arriving.size / gradient.size
    return _summed(relative, arriving, length, factor) if length > 1 else Response(relative)


def _linear_backward(call: CallTensors, gradient: Operand) -> Response:
    arriving = call.gradients[0]
    if call.operator.family is Family.MOVE and gradient.size < arriving.size and len(call.inputs) != 1:
        return _pick(call._replace(inputs=call.gradients), gradient)  # its part of a concatenation
    return _over_copies(call, gradient, largest_error(call.gradients))


def _lookup_backward(call: CallTensors, gradient: Operand) -> Response:
    # Repeated indices are added up in any order, and on some devices in the gradient's own dtype.
    arriving = call.gradients[0]
    rows = arriving.size / max(arriving.shape[-1], 1) if arriving.shape else 1
    terms = arriving.scale * math.sqrt(arriving.size / gradient.size)
    return Response(arriving.error, terms=terms, length=rows, roundings=1 + 0.1 * math.sqrt(rows), spikes=math.inf)


def _bilinear_backward(call: CallTensors, gradient: Operand) -> Response:
    arriving = call.gradients[0]
    is_elementwise = call.operator.family is Family.MULTIPLY
    factors = list(call.inputs[-2:]) if is_elementwise else _factors(call)[0]
    relative = largest_error([*call.gradients, *factors])
    # Slots do not tell whose gradient this is, since mindstudio-probe records only the last autograd node. Sizes do.
    others = (
        [other for own, other in (factors, factors[::-1]) if own.size == gradient.size] if len(factors) == 2 else []
    )
    if not others:
        return _over_copies(call, gradient, relative)
    other = max(others, key=lambda operand: operand.scale)
    products = arriving.size * (1 if is_elementwise else _contraction_length(call, factors, arriving.size))
    length = max(products / gradient.size, 1)
    terms = math.sqrt(length) * arriving.scale * min(x.scale for x in others)
    worst = math.sqrt(length) * _product_worst(arriving, other) if is_elementwise else 0.0
    typical = relative * math.sqrt(length) * arriving.scale * other.scale / 2
    typical = max(typical, _uneven_error([arriving, other], length))
    return Response(relative, typical, worst, terms, length, spikes=_crest(arriving, other))


def _steep_backward(call: CallTensors, gradient: Operand) -> Response:
    divisor = call.inputs[-1].scale if call.inputs else 0.0
    factor = call.results[0].scale / divisor if call.results and divisor else 0.0
    response = _over_copies(call, gradient, 2 * _all_errors(call), factor)
    if call.operator.family is Family.POWER and call.inputs and (call.number or 0) >= 2:
        steepness = min(_crest(call.inputs[0], call.gradients[0]), 16) * response.relative
    else:
        steepness = 2 * _steepness(call)
    worst = steepness * (max(gradient.scale, response.terms) or 1.0)
    return response._replace(worst=max(response.worst, worst), roundings=2, spikes=math.inf)


def _smooth_backward(call: CallTensors, gradient: Operand) -> Response:
    arriving = call.gradients[0]
    if call.operator.family is Family.EXPONENTIAL:
        terms = arriving.scale * call.results[0].scale if call.results else 0.0
        return Response(_all_errors(call), terms=terms, length=max(gradient.shape, default=1), spikes=math.inf)
    x = call.inputs[0] if call.inputs else arriving
    relative = max(_all_errors(call), x.rms)
    if call.operator.family is Family.LOSS and gradient.scale:  # prediction minus label
        relative *= max(1.0, x.scale * arriving.scale * arriving.size / gradient.size / gradient.scale / 8)
    terms = arriving.scale / 2 if arriving.size == gradient.size else 0.0  # a saturated slope is 1 less nearly 1
    length = max(gradient.shape, default=1)
    return Response(relative, terms=terms, length=length, steps=UNSEEN_STEPS, spikes=math.inf)


def _kink_backward(call: CallTensors, gradient: Operand) -> Response:
    """Each input that rounding moves across the kink moves one whole element of the gradient."""
    arriving, x = call.gradients[0], call.inputs[0] if call.inputs else call.gradients[0]
    flips = 2 + 4 * arriving.size * (x.error + x.dtype.epsilon)  # equal values tie too, which devices break their way
    peak = arriving.deviation.peak
    moved = min(math.sqrt(flips) * peak, math.sqrt(flips) * arriving.scale + peak) / math.sqrt(gradient.size)
    response = _over_copies(call, gradient, arriving.error, x.scale)
    return response._replace(absolute=max(response.absolute, moved / 2), spikes=math.inf)


def _normalization_backward(call: CallTensors, gradient: Operand) -> Response:
    arriving = call.gradients[0]
    x = call.inputs[0] if call.inputs else arriving
    relative = 1.5 * largest_error([arriving, x, *call.results[:1]])
    if gradient.size != x.size:
        return _over_copies(call, gradient, relative)._replace(spikes=math.inf)
    # The parts of the gradient along the mean and along the input itself are taken out, and little may be left.
    slope = call.results[0].scale / x.scale if call.results and x.scale and arriving.size == x.size else 0.0
    return Response(
        relative, terms=arriving.scale * slope, length=x.size / min(x.shape[:2], default=1), spikes=math.inf
    )


def _attention_backward(call: CallTensors, gradient: Operand) -> Response:
    response = _attention(call, gradient)
    return response._replace(relative=2 * response.relative, roundings=2 * response.roundings)


Slope = Callable[[CallTensors, Operand], Response]
FORWARD: dict[Family, Slope] = {
    **dict.fromkeys((Family.MOVE, Family.LOOKUP, Family.SELECTION, Family.RANDOM), _pick),
    **dict.fromkeys((Family.SMOOTH, Family.KINK, Family.LOSS, Family.PERIODIC), _smooth),
    Family.STEP: lambda call, result: Response(0.0),
    Family.ADD: _add,
    Family.MULTIPLY: _multiply,
    Family.SUM: _sum,
    Family.MEAN: _sum,
    Family.CONTRACTION: _contraction,
    Family.STEEP: _steep,
    Family.POWER: _power,
    Family.EXPONENTIAL: _exponential,
    Family.NORMALIZATION: _normalization,
    Family.ATTENTION: _attention,
}
BACKWARD: dict[Family, Slope] = {
    **dict.fromkeys((Family.MOVE, Family.ADD, Family.SUM, Family.MEAN, Family.RANDOM), _linear_backward),
    **dict.fromkeys((Family.SMOOTH, Family.EXPONENTIAL, Family.LOSS, Family.PERIODIC), _smooth_backward),
    **dict.fromkeys((Family.MULTIPLY, Family.CONTRACTION), _bilinear_backward),
    **dict.fromkeys((Family.STEEP, Family.POWER), _steep_backward),
    **dict.fromkeys((Family.KINK, Family.SELECTION), _kink_backward),
    Family.LOOKUP: _lookup_backward,
    Family.NORMALIZATION: _normalization_backward,
    Family.ATTENTION: _attention_backward,
}
