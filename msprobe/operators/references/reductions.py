"""Sums, means, spreads, norms, extremes and counts along axes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import Dims, along_axes, axes_of, reduction_axes, with_kept_axes
from msprobe.operators.references.reference import Axes, Gradients, Reference, call_with, followed_by, require

Order = float | str | None


def vector_norm(input: Array, p: Order = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    order, axes, sizes = _order(p), axes_of(dim, input.ndim), np.abs(input)
    if np.isinf(order):
        return np.asarray((np.max if order > 0 else np.min)(sizes, axes, keepdims=keepdim))
    if order == 0:
        return np.asarray((sizes != 0).sum(axes, dtype=np.float64, keepdims=keepdim))
    return np.asarray((sizes**order).sum(axes, keepdims=keepdim) ** (1 / order))


def norm_slope(input: Array, p: Order, dim: Dims) -> Any:
    order, norm = _order(p), vector_norm(input, p, dim, keepdim=True)
    if np.isinf(order):
        return np.sign(input) * share_of_extreme(np.abs(input), norm, dim)
    return np.where((input == 0) | (order == 0), 0.0, np.sign(input) * (np.abs(input) / norm) ** (order - 1))


def share_of_extreme(input: Array, extreme: Array, dim: Dims) -> Any:
    """Share a slope of 1 evenly among the elements that equal the extreme."""
    is_extreme = input == extreme
    return is_extreme / np.sum(is_extreme, axes_of(dim, input.ndim), keepdims=True)


def _order(p: Order) -> float:
    require(p != "nuc", "the nuclear norm")
    return 2.0 if p is None or p == "fro" else float(p)


def _of_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Restrict a function of `vector_norm` to the arguments for which `torch.norm` is sure to mean the same."""

    def restricted(input: Array, p: Order = None, dim: Dims = None, keepdim: bool = False) -> Any:
        require(p in (None, "fro") or len(axes_of(dim, input.ndim)) != 2, "what may be the operator norm of a matrix")
        return call_with(function, {"input": input, "p": p, "dim": dim, "keepdim": keepdim})

    return restricted


def _reduction(forward: Callable[..., Any], slope: Callable[..., Any] | None = None) -> Reference:
    """Make the reference of a reduction, from the slope of its result along each element."""

    def backward(gradient: Array, input: Array, dim: Dims, **others: Any) -> Gradients:
        slopes = call_with(slope, {"input": input, "dim": dim, **others}) if slope else 0
        return {"input": np.broadcast_to(with_kept_axes(gradient, input, _dims(dim)) * slopes, input.shape)}

    def axes(input: Array, dim: Dims, keepdim: bool = False) -> Axes:
        return reduction_axes(input, _dims(dim), keepdim)

    return Reference(forward, backward if slope else None, axes)


def _numpy_reduction(function: Callable[..., Any], slope: Callable[..., Any] | None = None) -> Reference:
    def forward(input: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return np.asarray(function(input, axis=axes_of(dim, input.ndim), keepdims=keepdim))

    return _reduction(forward, slope)


def _amax_or_amin(function: Callable[..., Any]) -> Reference:
    def slope(input: Array, dim: Dims) -> Any:
        return share_of_extreme(input, function(input, axes_of(dim, input.ndim), keepdims=True), dim)

    return _numpy_reduction(function, slope)


def _dims(dim: Dims) -> Dims:
    return None if isinstance(dim, bool) else dim  # in `var(x, False)`, the flag is `unbiased`


def _count(input: Array, dim: Dims) -> int:
    return math.prod(input.shape[axis] for axis in axes_of(dim, input.ndim))


def _mean(input: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    return np.true_divide(input.sum(axis, keepdims=keepdims), math.prod(input.shape[each] for each in axis))


def _deviations(input: Array, dim: Dims, unbiased: bool, correction: float | None) -> tuple[Array, float]:
    """Return the distances from the mean, and the number that the sum of their squares is divided by."""
    lost = correction if correction is not None else dim if isinstance(dim, bool) else unbiased
    return input - _mean(input, axes_of(_dims(dim), input.ndim), True), max(_count(input, _dims(dim)) - lost, 0)


def _var(
    input: Array, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: float | None = None
) -> Array:
    deviations, divisor = _deviations(input, dim, unbiased, correction)
    return np.asarray(np.square(deviations).sum(axes_of(_dims(dim), input.ndim), keepdims=keepdim) / divisor)


def _var_slope(input: Array, dim: Dims, unbiased: bool, correction: float | None) -> Array:
    deviations, divisor = _deviations(input, dim, unbiased, correction)
    return np.asarray(2 * deviations / divisor)


def _std_slope(input: Array, dim: Dims, unbiased: bool, correction: float | None) -> Array:
    std = np.sqrt(_var(input, dim, unbiased, True, correction))
    return np.where(std == 0, 0.0, _var_slope(input, dim, unbiased, correction) / (2 * std))


REFERENCES = {
    "sum": _numpy_reduction(np.sum, lambda: 1),
    "mean": _numpy_reduction(_mean, lambda input, dim: 1 / _count(input, dim)),
    "amax": _amax_or_amin(np.max),
    "amin": _amax_or_amin(np.min),
    "any": _numpy_reduction(np.any),
    "all": _numpy_reduction(np.all),
    "count_nonzero": _numpy_reduction(np.count_nonzero),
    "var": _reduction(_var, _var_slope),
    "std": _reduction(followed_by(_var, lambda variance: np.asarray(np.sqrt(variance))), _std_slope),
    "norm": _reduction(_of_vectors(vector_norm), _of_vectors(norm_slope)),
    "vector_norm": _reduction(vector_norm, norm_slope),
    "cumsum": Reference(
        lambda input, dim: np.cumsum(input, dim).reshape(input.shape),
        lambda gradient, dim: {"input": np.flip(np.cumsum(np.flip(gradient, dim), dim), dim)},
        along_axes,
    ),
}
