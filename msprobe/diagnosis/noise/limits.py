"""How large a tensor's error may be, given the measured errors of the tensors that it comes from."""

import math
from collections.abc import Sequence
from functools import reduce

from msprobe.core.dtypes import Dtype, coarser
from msprobe.core.records import Record
from msprobe.diagnosis import tolerances
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.noise.slopes import BACKWARD, FORWARD, CallTensors, ExpectedError, largest_error
from msprobe.diagnosis.tolerances import (
    CLEAR,
    MARGIN,
    NEGLIGIBLE,
    OPAQUE_GAIN,
    SKETCH_SPREAD,
    SPIKE_HEIGHT,
    UNSEEN_STEPS,
)
from msprobe.dump.model import Call, InnerCalls, Phase, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


class Limit(Record, frozen=True):
    """The error that a tensor may have. All but `spike` are absolute, as RMS."""

    inherited: float  # what the errors of its ancestors typically come to
    rounding: float
    worst: float  # what they come to if they meet the largest values or the steepest slopes
    scale: float  # the tensor's size, or that of the terms that cancelled in it
    spike: float = math.inf  # for its worst element, against the values around it

    @property
    def passing(self) -> float:
        return MARGIN * (self.inherited + self.rounding)

    @property
    def failing(self) -> float:
        """The error from which the tensor fails. Between `passing` and this, it is undecided."""
        return max(MARGIN * CLEAR * self.inherited, SKETCH_SPREAD * self.worst) + MARGIN * self.rounding


def limit_of_result(call: CallTensors, result: Operand) -> Limit:
    """Return the limit for a result of a call, by the slope of its operator's family."""
    is_forward = call.phase is Phase.FORWARD
    slope = (FORWARD if is_forward else BACKWARD).get(call.operator.family)
    ancestors = [*call.inputs, *call.gradients, *call.results]
    if slope is None or not (call.inputs if is_forward else call.gradients):
        terms = _channel_mean_terms(call, result) if is_forward else _gradient_terms(call, result)
        return limit_of_unseen_work(ancestors, result, terms, call.coarsest)
    expected = slope(call, result)
    if is_forward and call.operator.family is Family.NORMALIZATION:
        expected = expected._replace(terms=_channel_mean_terms(call, result))
    return _limit(expected, ancestors, result, call.coarsest)


def limit_of_linear_module(call: CallTensors, result: Operand) -> Limit:
    """Return the limit for the result of a linear layer or a convolution, whose bias may cancel most of its product."""
    bias = max([each.scale for each in call.inputs[1:] if len(each.shape) == 1], default=0.0)
    return limit_of_unseen_work(call.inputs, result, bias, call.coarsest)


def limit_of_unseen_work(
    ancestors: Sequence[Operand], tensor: Operand, terms: float = 0.0, coarsest: Dtype | None = None
) -> Limit:
    """Return the limit for the result of a module, of an unknown operator, or of calls that only one side makes."""
    longest = max((max(operand.shape, default=1) for operand in (tensor, *ancestors)), default=1)
    expected = ExpectedError(
        OPAQUE_GAIN * largest_error(ancestors), terms=terms, length=longest, steps=_unseen_steps(tensor)
    )
    return _limit(expected._replace(spikes=2 * MARGIN), ancestors, tensor, coarsest)


def limit_of_cancelled_norm(given: Operand, terms: float, result: Operand) -> Limit:
    """Return the limit for the norm of a sum of which only rounding is left. `terms` is the RMS of what cancelled.

    Two norms differ by the norm of their tensors' difference at most.
    """
    factor = max(math.sqrt(given.size / result.size), result.scale / (given.scale or math.inf))  # more for a 1-norm
    return _limit(ExpectedError(0.0, factor * given.rms, terms=factor * terms, spikes=math.inf), [given], result, None)


def limit_of_inner_calls(
    ancestors: Sequence[Operand], tensor: Operand, inner: InnerCalls, coarsest: Dtype | None, largest: float | None
) -> Limit:
    """Return the limit for a result of a module that one side has compiled, so that its inner calls are not compared.

    It passes as the result of any module does. It is undecided as far as the rounding of all those calls can reach.
    For a gradient, `largest` is the RMS of the largest one that the call gives.
    """
    dtype = reduce(coarser, filter(None, (inner.coarsest, coarsest)), tensor.dtype)
    unit = tolerances.rounding(dtype, UNSEEN_STEPS)
    # Some gradients are zero but for rounding, as that of the keys' bias is. Their terms are like the other gradients.
    is_noise = largest is not None and tensor.scale < MARGIN * unit * largest
    limit = limit_of_unseen_work(ancestors, tensor, largest or 0.0 if is_noise and unit < NEGLIGIBLE else 0.0, dtype)
    reach = math.sqrt(inner.count) / 2 * unit
    if largest is not None:  # as in `limit_of_untraced`, a kink may have tipped
        reach = max(reach, math.sqrt(max(largest_error(ancestors), dtype.epsilon)) / 2)
    worst = min(reach, tolerances.GROSS / SKETCH_SPREAD) * tensor.scale + (
        unit * largest if is_noise and largest else 0
    )
    spike = math.inf if largest is not None else limit.spike * max(1.0, reach / unit / MARGIN)
    return limit._replace(worst=worst, spike=spike)


def limit_of_other_calls(
    ancestors: Sequence[Operand], tensor: Operand, coarsest: Dtype | None, calls: Sequence[Call]
) -> Limit:
    """Return the limit for a tensor that the two sides compute by different calls, each of which rounds."""
    limit = limit_of_unseen_work(ancestors, tensor, coarsest=coarsest)
    gain = 1.0
    for call in calls:
        if family_of(call.operator) is Family.ATTENTION and call.phase is Phase.FORWARD:
            query, key, *_ = [_rms(value.content) for value in call.values if type(value.content) is Tensor] + [
                1.0,
                1.0,
            ]
            gain = max(gain, min(query * key, 100))
    return limit._replace(inherited=gain * limit.inherited, rounding=gain * limit.rounding, spike=math.inf)


def limit_of_view(parents: Sequence[Operand], tensor: Operand, coarsest: Dtype | None = None) -> Limit:
    """Return the limit for a view or a copy of its parents, which may hold just the elements with the most error."""
    typical = max((parent.rms for parent in parents if parent.size > tensor.size), default=0.0)
    worst = max((parent.rms * math.sqrt(max(parent.size / tensor.size, 1)) for parent in parents), default=0.0)
    relative = largest_error(parents) / 2  # with the margin, that covers the spread of two sketches
    return _limit(ExpectedError(relative, typical, worst, spikes=math.inf), parents, tensor, coarsest)


def limit_of_sum(shares: Sequence[Operand], gradient: Operand) -> Limit:
    """Return the limit for a gradient that autograd summed from the shares of the calls that read its tensor."""
    # A share may be that of a slice, or of a tensor that was expanded, and is then summed over its copies.
    weights = [math.sqrt(share.size / gradient.size) for share in shares]
    typical = sum(weight * share.rms for weight, share in zip(weights, shares, strict=True))
    terms = math.hypot(*(weight * share.scale for weight, share in zip(weights, shares, strict=True)))
    expected = ExpectedError(
        largest_error(shares) / 2, typical, typical * max([1, *weights]), terms, len(shares), spikes=math.inf
    )
    return _limit(expected, shares, gradient, None)


def limit_of_untraced(tensor: Operand, typical: float, largest: float, saved: Sequence[Operand] = ()) -> Limit:
    """Return the limit for a tensor that no recorded call gave, from the errors of the tensors shortly before it.

    A gradient may also have passed a kink, at which the error of its forward's `saved` tensors tipped some elements.
    """
    largest = max(largest, math.sqrt(largest_error(saved)) / 2)
    worst = min(MARGIN * largest * tensor.scale, tolerances.GROSS * tensor.scale / SKETCH_SPREAD)
    expected = ExpectedError(OPAQUE_GAIN * typical, worst=worst, steps=_unseen_steps(tensor))
    return _limit(expected._replace(spikes=math.inf if largest else 1.0), (), tensor, None)


def describe_excess(operand: Operand, limit: Limit) -> str:
    """Say how large a tensor's error is, and how much of that rounding explains."""
    deviation = operand.deviation
    if not operand.scale:
        return f"the bench is all zeros, and the target reaches {deviation.max_abs:.1e}"
    if operand.rms <= limit.passing and deviation.spike > limit.spike:
        return (
            f"an element is off by {deviation.spike:.1e} of the values around it, "
            f"where rounding explains {limit.spike:.1e}"
        )
    if operand.rms <= limit.passing < operand.judged_rms:
        return (
            f"its typical part is off by {operand.error:.1e}, which a few large values hide, "
            f"where rounding in {operand.dtype.name} explains {2 * limit.passing / operand.scale:.1e}"
        )
    source = "sketches" if deviation.sketched else "statistics"
    size = f"{source} show a relative error of" if deviation.estimated else "relative error"
    allowed = min(limit.passing / operand.scale, tolerances.GROSS)
    return f"{size} {deviation.relative_l2:.1e}, where rounding in {operand.dtype.name} explains {allowed:.1e}"


def _limit(expected: ExpectedError, ancestors: Sequence[Operand], tensor: Operand, coarsest: Dtype | None) -> Limit:
    dtype = tensor.dtype if coarsest is None or coarsest.epsilon < tensor.dtype.epsilon else coarsest
    spike = 0.0
    for ancestor in ancestors:
        if ancestor.dtype.epsilon > dtype.epsilon:
            dtype = ancestor.dtype
        if ancestor.deviation.spike > spike:
            spike = ancestor.deviation.spike
    scale = max(tensor.scale, expected.terms)
    inherited = max(expected.relative * scale, expected.absolute)
    steps = expected.steps + tolerances.summation_steps(expected.length)
    # Below its normal range a dtype keeps a fixed absolute step, so small float16 gradients lose most of their bits.
    rounding = tolerances.rounding(dtype, steps) * scale * expected.roundings + dtype.smallest / 2
    if expected.spikes == math.inf or not tensor.scale:
        return Limit(inherited, rounding, expected.worst, scale)
    height = SPIKE_HEIGHT * max(MARGIN * (inherited + rounding), expected.worst) / tensor.scale
    return Limit(inherited, rounding, expected.worst, scale, height + MARGIN * expected.spikes * spike)


def _rms(tensor: Tensor) -> float:
    return tensor.norm / math.sqrt(math.prod(tensor.shape)) if tensor.norm and math.isfinite(tensor.norm) else 1.0


def _unseen_steps(tensor: Operand) -> float:
    may_be_sines = 0.99 < tensor.deviation.peak <= 1 and tensor.scale > 0.5
    return tolerances.SINE_STEPS if may_be_sines else UNSEEN_STEPS


def _channel_mean_terms(call: CallTensors, result: Operand) -> float:
    """Return the RMS that a running mean would have if nothing cancelled. After another norm, the mean is zero."""
    x = call.inputs[0] if call.inputs else None
    is_per_channel = x is not None and len(x.shape) > 1 and result.shape == x.shape[1:2]
    return x.scale * math.sqrt(result.size / x.size) if x and is_per_channel else 0.0


def _gradient_terms(call: CallTensors, gradient: Operand) -> float:
    """Return the RMS that a parameter's gradient would have if nothing in its sum over the batch cancelled."""
    if call.phase is not Phase.PARAMETER_GRADIENTS or not call.gradients:
        return 0.0
    arriving = call.gradients[0]
    if len(gradient.shape) < 2:
        return math.sqrt(max(arriving.size / gradient.size, 1)) * arriving.scale
    width = gradient.shape[0] if len(gradient.shape) > 2 or not arriving.shape else arriving.shape[-1]
    inputs = [operand for operand in call.inputs if operand.shape != gradient.shape]
    return math.sqrt(max(arriving.size / max(width, 1), 1)) * arriving.scale * inputs[0].scale if inputs else 0.0
