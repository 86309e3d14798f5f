"""How alike two calls are, judged by their records alone."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Call, Constant, Role, Tensor
from msprobe.operators.arguments import argument_of, is_weight
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator

ALIKE = 0.1  # statistics further apart than this share of the largest magnitude belong to different tensors


class CallFeatures(NamedTuple):
    """What alignment compares of a call."""

    call: Call
    operator: Hashable  # the same for every spelling of one operator
    scope: Hashable  # the enclosing module, if the other side has it too
    shapes: Hashable
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


def extract_features(call: Call, operator: Hashable, scope: Hashable) -> CallFeatures:
    given = [value for value in call.values if value.role is Role.INPUT]
    is_attention = family_of(call.operator) is Family.ATTENTION
    if is_attention:  # one kernel takes a mask, and another a flag
        given = [value for value in given if argument_of(call, value) in ("query", "key", "value")]
        operator = operator, _attention_layout(call)
    inputs = tuple(value.content for value in given if type(value.content) is Tensor)
    outputs = tuple(v.content for v in call.values if v.role is Role.OUTPUT and type(v.content) is Tensor)
    # Operands may come in either order, and only one side may return extras such as a saved mean.
    # Attention may be given fewer heads of keys than of queries, or copies of them.
    shapes = sorted(tensor.shape[-2:] if is_attention else tensor.shape for tensor in inputs)
    return CallFeatures(call, operator, scope, (tuple(shapes), outputs[0].shape if outputs else None), inputs, outputs)


def _attention_layout(call: Call) -> object:
    """Return the order of an attention call's axes. That of PyTorch is batch, heads, sequence and head size."""
    for value in call.values:
        if type(value.content) is Constant and argument_of(call, value) == "input_layout":
            return value.content.value
    first = call.values[0].content if call.values else None
    return "BSH" if call.operator.startswith("NPU.") and type(first) is Tensor and len(first.shape) == 3 else "BNSD"


def form_key(call: CallFeatures) -> Hashable:
    """Return the call's operator, enclosing module and shapes."""
    return call.operator, call.scope, call.shapes


def place_key(call: CallFeatures) -> Hashable:
    """Return a key for the call's place in the model, or None if neither a module nor its weights fix that."""
    if call.call.is_module or call.scope:
        return form_key(call)
    if not find_operator(call.call.operator).weights:
        return None
    weights = [v.content for v in call.call.values if type(v.content) is Tensor and is_weight(call.call, v)]
    return (form_key(call), _rounded_extremes(weights)) if weights else None


def values_key(call: CallFeatures) -> Hashable:
    """Return the call's operator and shapes, with its tensors' maxima and minima to two digits."""
    return call.operator, call.shapes, _rounded_extremes((*call.inputs, *call.outputs[:1]))


def make_scorer(by_name: bool) -> Callable[[CallFeatures, CallFeatures], float]:
    """Return a function that scores how well two calls match, and gives 0 if they must not pair."""

    def score(target: CallFeatures, bench: CallFeatures) -> float:
        if target.operator != bench.operator or (target.scope and bench.scope and target.scope != bench.scope):
            return 0.0
        if target.shapes != bench.shapes:
            # Other shapes are a fault in a call that is the same otherwise, and a sign of another call if not.
            shares_a_shape = any(t.shape == b.shape for t in target.outputs[:1] for b in bench.outputs[:1])
            return 0.5 if target.call.is_module or (shares_a_shape and outputs_gap(target, bench) < ALIKE) else 0.0
        # Logarithmic, so that of two candidates the closer wins however close both are.
        closeness = -math.log10(max(inputs_gap(target, bench), outputs_gap(target, bench), 1e-6))
        same_name = by_name and target.call.name == bench.call.name
        return 2 + min(closeness, 2) + closeness / 10 + (target.scope == bench.scope) + same_name / 100

    return score


def largest_gap(target: CallFeatures, bench: CallFeatures) -> float:
    return max(inputs_gap(target, bench), outputs_gap(target, bench))


def inputs_gap(target: CallFeatures, bench: CallFeatures) -> float:
    """Return the largest gap from an input to the closest of the bench's, so that their order does not matter."""
    if len(target.inputs) > 8 or not bench.inputs:
        return max(map(statistics_gap, target.inputs, bench.inputs), default=0.0)
    return max((min(statistics_gap(t, b) for b in bench.inputs[:8]) for t in target.inputs), default=0.0)


def outputs_gap(target: CallFeatures, bench: CallFeatures) -> float:
    return statistics_gap(target.outputs[0], bench.outputs[0]) if target.outputs and bench.outputs else 0.0


def statistics_gap(target: Tensor, bench: Tensor) -> float:
    """Return how far the extremes lie apart, from 0 to 1. Masks, NaN and missing statistics count as agreeing."""
    if target.shape != bench.shape:
        return 1.0
    extremes = [
        (t, b)
        for t, b in ((target.max, bench.max), (target.min, bench.min))
        if t is not None and b is not None and math.isfinite(t + b) and max(t, b) > MASK_CEILING
    ]
    peak = max((max(abs(t), abs(b)) for t, b in extremes), default=0.0)
    return min(max(abs(t - b) for t, b in extremes) / peak, 1.0) if peak else 0.0


def _rounded_extremes(tensors: Sequence[Tensor]) -> Hashable:
    return tuple(f"{tensor.max or 0:.1e}{tensor.min or 0:.1e}" for tensor in tensors)
