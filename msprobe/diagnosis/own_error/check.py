"""Computing one recorded result again from each side's own inputs. This runs in a worker process."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from msprobe.comparison.results import Evidence, OwnError, Residual
from msprobe.core.dtypes import FLOAT32, Dtype, find_dtype
from msprobe.core.statistics import sample
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.diagnosis import tolerances
from msprobe.diagnosis.own_error import residual
from msprobe.diagnosis.own_error.bound_calls import Recorded, SideCall, tensors_of
from msprobe.diagnosis.own_error.parts import Chosen, Labels, choose_indices, read_arguments
from msprobe.operators import references
from msprobe.operators.entry import Family
from msprobe.operators.references.reference import RESULT, Axes, NotComputable

# What a reference raises for arguments that it was not written for. The check then has no answer.
CANNOT_COMPUTE = (NotComputable, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
_NUDGE = 1e-7  # small enough for the response to be linear
_SMALLEST_NORMAL = 1.2e-38  # of float32; devices flush what lies below it


def check_result(sides: Sequence[SideCall], dtype: Dtype) -> OwnError | None:
    """Return each side's own error, or None if the reference does not cover the call.

    `sides` holds the target's call and, if it has a partner, the bench's. `dtype` is the coarsest that either uses.
    """
    best: OwnError | None = None
    # Slots do not say whose gradient a tensor is, so the argument that it fits on the bench decides.
    for place in range(max(min(len(side.candidates) for side in sides), 1)):
        try:
            with np.errstate(all="ignore"):
                found = _check_both_sides(sides, place, dtype)
        except CANNOT_COMPUTE:
            continue
        if found and (best is None or _badness_of_fit(found) < _badness_of_fit(best)):
            best = found
        if best and not any(_badness_of_fit(best)[:2]):
            break
    return best


def _badness_of_fit(own: OwnError) -> tuple[bool, bool, float]:
    last = own.bench or own.target
    return last.excess > 1, own.target.excess > 1, min(last.excess, own.target.excess)


def _check_both_sides(sides: Sequence[SideCall], place: int, dtype: Dtype) -> OwnError | None:
    shape = sides[0].checked.tensor.shape
    is_sampled = any(side.checked.file is None for side in sides) and math.prod(shape) > sample.SIZE
    axes = [{} if is_sampled else _axes(side) for side in sides]
    labels = [_checked_labels(side, own, place) for side, own in zip(sides, axes, strict=True)]
    can_be_cut = [all(own[axis] is not None for own in labels) for axis in range(len(shape))]
    indices = {} if is_sampled else choose_indices([side.checked for side in sides], can_be_cut)
    residuals, expected = [], []
    for side, own_axes, own_labels in zip(sides, axes, labels, strict=True):
        chosen = None if is_sampled else {own_labels[axis]: (shape[axis], kept) for axis, kept in indices.items()}
        if is_sampled and not side.operator.is_elementwise:
            return None
        found, values = _check_side(side, place, own_axes, own_labels, chosen, dtype)
        if found is None:
            return None
        residuals.append(found)
        expected.append(values)
    evidence = Evidence.SAMPLES if is_sampled else Evidence.REFERENCE
    return OwnError(evidence, residuals[0], residuals[1] if len(sides) > 1 else None, _relative_gap(expected))


def _check_side(
    side: SideCall, place: int, axes: Axes, labels: Labels, chosen: Chosen | None, dtype: Dtype
) -> tuple[Residual | None, Array]:
    reference, family = references.load(side.operator), side.operator.family
    given = dict(side.arguments)
    if side.gradient:
        given |= {"gradient": side.gradient, "result": side.result}
        axes = {**axes, "gradient": axes.get(RESULT, ())}
    arguments = read_arguments(given, axes, chosen)
    found = read_arguments({"": side.checked}, {"": labels}, chosen)[""]

    def compute(arguments: dict[str, Any]) -> Array:
        if side.gradient and reference.backward:
            rest = {name: value for name, value in arguments.items() if name not in ("gradient", "result")}
            values: Array | None = reference.backward(arguments["gradient"], arguments["result"], **rest)[
                side.candidates[place]
            ]
        else:
            results = reference.forward(**arguments)
            values = (results if isinstance(results, tuple) else (results,))[side.index]
        if values is None:
            raise NotComputable("the reference does not give this result")
        return _in_recorded_shape(
            np.asarray(values), found.shape, may_sum=bool(side.gradient and side.operator.is_elementwise)
        )

    expected, floats = compute(arguments), _float_dtypes(given)
    if reference.ranking and reference.ranking[0] == side.index and not side.gradient:
        scores, axis = reference.ranking[1](**arguments)
        epsilon = tolerances.rounding(dtype, tolerances.UNSEEN_STEPS) if floats else 0.0
        is_ordered = arguments.get("sorted", True) is not False
        return residual.ranking_residual(found, expected, np.asarray(scores), axis, epsilon, is_ordered), expected
    if reference.ranking and not side.gradient and arguments.get("sorted", True) is False:
        found = np.sort(found, reference.ranking[1](**arguments)[1])
        expected = np.sort(expected, reference.ranking[1](**arguments)[1])
    if family is Family.STEP and side.operator.is_elementwise:
        # A kernel may round its threshold or its quotient to the dtype, which tips a value that lies next to it.
        first = next(iter(floats), None)
        factors = (1 - dtype.epsilon, 1 + dtype.epsilon) if first else ()
        nearby = [compute(arguments | {first: arguments[first] * factor}) for factor in factors if first]
        return residual.step_residual(found, [expected, *nearby]), expected
    if found.dtype.kind != "f":
        expected = np.trunc(expected) if family is Family.MOVE and expected.dtype.kind == "f" else expected
        return residual.integer_residual(
            found, expected.astype(found.dtype) if found.dtype == bool else expected, bool(floats)
        ), expected

    terms = _summed_terms(side, axes, labels)
    unit = tolerances.rounding(dtype, tolerances.UNSEEN_STEPS + math.sqrt(terms))
    fine = tolerances.rounding(FLOAT32, tolerances.UNSEEN_STEPS + math.sqrt(terms)) / unit
    rounds_all = reference.rounds_inside or side.gradient is not None
    shares = {
        name: 1.0 if rounds_all or own.epsilon < dtype.epsilon else min(fine, 1.0) for name, own in floats.items()
    }
    if family in (Family.KINK, Family.SELECTION):  # any nudge would break exact ties, which is no rounding
        shares = {name: share for name, share in shares.items() if name == "gradient"}
    spread = _sensitivity(compute, arguments, expected, shares)
    if family is Family.SMOOTH and side.operator.is_elementwise:
        # In its tails such a function, and its slope, is a small difference of numbers near 1.
        share = max(min(fine, 1.0), 1 / 8 if side.is_module else 0.0)
        near_one = arguments["gradient"] / 4 if side.gradient else arguments[next(iter(floats))] * share
        spread = np.maximum(spread, np.abs(near_one)) if near_one.shape == spread.shape else spread
    forward = tolerances.OWN_PRODUCT if family is Family.CONTRACTION else tolerances.OWN_FORWARD
    epsilons = tolerances.OWN_BACKWARD if side.gradient else forward
    floor = max(dtype.smallest, _SMALLEST_NORMAL if dtype.size < 8 else 0) * (math.sqrt(terms) if side.gradient else 1)
    is_product = family is Family.CONTRACTION and not side.gradient
    wide = expected.astype(np.float64)
    return residual.float_residual(found, wide, spread, epsilons * unit, floor, is_product), expected


def _sensitivity(
    compute: Callable[[dict[str, Any]], Array], arguments: dict[str, Any], expected: Array, shares: dict[str, float]
) -> Array:
    """Return how far each element moves for each relative step of the inputs, which is large where terms cancel."""
    nudged = {
        name: arguments[name] * (1 + _NUDGE * share * _signs(arguments[name].shape, number))
        for number, (name, share) in enumerate(shares.items())
    }
    moved: Array = np.abs(compute(arguments | nudged) - expected) if nudged else np.zeros(expected.shape)
    return moved / (_NUDGE * math.sqrt(2))


def _signs(shape: tuple[int, ...], number: int) -> Array:
    return np.resize(_random_signs(number), shape)


@cache
def _random_signs(number: int) -> Array:
    """Return fixed random numbers. Their count is prime, so that repeats do not line up with a tensor's rows."""
    return np.random.default_rng(number).standard_normal(65_521).clip(-2, 2)


def _float_dtypes(arguments: dict[str, Any]) -> dict[str, Dtype]:
    dtypes = {name: find_dtype(value.tensor.dtype) for name, value in arguments.items() if type(value) is Recorded}
    return {name: dtype for name, dtype in dtypes.items() if dtype and dtype.kind == "float"}


def _axes(side: SideCall) -> Axes:
    shapes = {name: value.tensor.shape for name, value in side.arguments.items() if type(value) is Recorded}
    if side.operator.is_elementwise:
        shapes[RESULT] = (side.result or side.checked).tensor.shape
        return {name: tuple(range(-len(shape), 0)) for name, shape in shapes.items()}
    label = references.load(side.operator).axes
    empty = {name: np.broadcast_to(0.0, shape) for name, shape in shapes.items()}
    return label(**(side.arguments | empty)) if label else {}


def _checked_labels(side: SideCall, axes: Axes, place: int) -> Labels:
    shape = side.checked.tensor.shape
    labels = axes.get(side.candidates[place] if side.gradient else RESULT, ())
    return labels if len(labels) == len(shape) else (None,) * len(shape)


def _summed_terms(side: SideCall, axes: Axes, labels: Labels) -> float:
    """Return about how many terms go into one element of the checked tensor."""
    tensors = {name: value for name, value in side.arguments.items() if type(value) is Recorded}
    tensors |= {RESULT: side.gradient} if side.gradient else {}
    kept = set(labels) - {None}
    count = max(math.prod(side.checked.tensor.shape), 1)
    if not kept:
        sizes = [each.tensor.shape for each in (*tensors.values(), *tensors_of(side.arguments))]
        return (
            1.0
            if side.operator.is_elementwise and not side.gradient
            else max(1, *(max(math.prod(s) / count, *s, 1) for s in sizes))
        )
    return max(
        math.prod(
            size for size, label in zip(value.tensor.shape, axes.get(name, ()), strict=False) if label not in kept
        )
        for name, value in tensors.items()
    )


def _in_recorded_shape(values: Array, shape: tuple[int, ...], may_sum: bool) -> Array:
    """Give a reference's result the recorded shape. The gradient of a broadcast operand is a sum over its copies."""
    if may_sum and values.size > math.prod(shape):
        values = values.sum(tuple(range(values.ndim - len(shape))))
        values = values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    if [size for size in values.shape if size != 1] == [size for size in shape if size != 1]:
        return values.reshape(shape)
    return np.broadcast_to(values, shape)


def _relative_gap(expected: list[Array]) -> float:
    """Return the error that the two sides' inputs explain."""
    if len(expected) < 2:
        return 0.0
    target, bench = (values.astype(np.float64) for values in expected)
    is_finite = np.isfinite(target - bench)
    gap, size = np.linalg.norm((target - bench)[is_finite]), np.linalg.norm(bench[is_finite])
    return float(gap / size) if size and np.isfinite(size + gap) else 0.0
