"""Operators that rank elements. Of equal ones the first wins here, but a kernel may pick any."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references import elementwise
from msprobe.operators.references.axes import along_axes, broadcast_axes, reduction_axes, sum_to_shape, with_kept_axes
from msprobe.operators.references.reductions import share_of_extreme
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, is_tensor, require


def ranked(scores: Array, dim: int, descending: bool) -> Array:
    """Return the indices of a stable sort. NaN is the largest, as in PyTorch."""
    if not descending:
        return np.argsort(scores, dim, kind="stable")
    return np.asarray(scores.shape[dim] - 1 - np.flip(np.argsort(np.flip(scores, dim), dim, kind="stable"), dim))


def _scores(input: Array, dim: Any) -> tuple[Array, int]:
    return (input.ravel(), 0) if dim is None else (input, dim)


def _sort(input: Array, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Array, Array]:
    order = ranked(input, dim, descending)
    return np.take_along_axis(input, order, dim), order


def _topk(input: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    values, indices = (each.take(range(k), dim) for each in _sort(input, dim, largest))
    return (values if sorted or k == 1 else np.full(values.shape, np.nan)), indices


def _sort_backward(gradient: Array, input: Array, dim: int, descending: bool) -> Gradients:
    """Pass each gradient to the element of its rank. An element that ties with a chosen one may get any."""
    values, order = (np.moveaxis(each, dim, -1) for each in _sort(input, dim, descending))
    count, by_rank = gradient.shape[dim], np.zeros(values.shape)
    by_rank[..., :count] = np.moveaxis(gradient, dim, -1)
    is_tied = np.zeros(values.shape, bool)
    is_tied[..., 1:] = values[..., 1:] == values[..., :-1]
    is_tied[..., :-1] |= is_tied[..., 1:].copy()
    is_tied[..., count:] &= values[..., count:] == values[..., count - 1 : count]
    total = np.empty(values.shape)
    np.put_along_axis(total, order, np.where(is_tied, np.nan, by_rank), -1)
    return {"input": np.moveaxis(total, -1, dim)}


def _topk_backward(gradient: Array, input: Array, k: int, dim: int, largest: bool, sorted: bool) -> Gradients:
    return _sort_backward(gradient if sorted or k == 1 else gradient * np.nan, input, dim, largest)


def _max_or_min(values_of: Callable[..., Any], indices_of: Callable[..., Any], of_two: Reference) -> Reference:
    """Make the reference of `max` or `min`: over all elements, along `dim`, or of two tensors."""

    def second_tensor(dim: Any, other: Array | None) -> dict[str, Any]:
        return {"dim": dim} if is_tensor(dim) else {} if other is None else {"other": other}

    def forward(input: Array, dim: Any = None, keepdim: bool = False, other: Array | None = None) -> Any:
        for tensor in second_tensor(dim, other).values():
            return of_two.forward(input=input, other=tensor)
        values = np.asarray(values_of(input, dim, keepdims=keepdim))
        return values if dim is None else (values, np.asarray(indices_of(input, dim, keepdims=keepdim)))

    def backward(gradient: Array, input: Array, dim: Any, other: Array | None) -> Gradients:
        for name, tensor in second_tensor(dim, other).items():
            assert of_two.backward
            both = of_two.backward(gradient, input=input, other=tensor)
            return {"input": sum_to_shape(both["input"], input.shape), name: sum_to_shape(both["other"], tensor.shape)}
        shares = share_of_extreme(input, values_of(input, dim, keepdims=True), dim)
        if dim is not None:  # along an axis, one of the equal elements gets it all
            shares = np.where(shares % 1 == 0, shares, np.nan)
        return {"input": with_kept_axes(gradient, input, dim) * shares}

    def axes(input: Array, dim: Any, keepdim: bool, other: Array | None) -> Axes:
        tensors = second_tensor(dim, other)
        return broadcast_axes(input=input, **tensors) if tensors else reduction_axes(input, dim, keepdim)

    def scores(input: Array, dim: Any) -> tuple[Array, int]:
        require(isinstance(dim, int), "indices where the call gives none")
        return input, dim

    return Reference(forward, backward, axes, ranking=(1, scores))


def _argmax_or_argmin(function: Callable[..., Any]) -> Reference:
    def forward(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return np.asarray(function(input, dim, keepdims=keepdim))

    return Reference(forward, None, reduction_axes, ranking=(0, _scores))


def _searchsorted(
    sorted_sequence: Array, input: Any, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Array:
    search = partial(np.searchsorted, side="right" if right or side == "right" else "left")
    if sorted_sequence.ndim == 1:
        return np.asarray(search(sorted_sequence, input))
    rows = zip(sorted_sequence.reshape(-1, sorted_sequence.shape[-1]), input.reshape(-1, input.shape[-1]), strict=True)
    return np.reshape([search(*row) for row in rows], input.shape)


REFERENCES = {
    "max": _max_or_min(np.max, np.argmax, elementwise.REFERENCES["maximum"]),
    "min": _max_or_min(np.min, np.argmin, elementwise.REFERENCES["minimum"]),
    "argmax": _argmax_or_argmin(np.argmax),
    "argmin": _argmax_or_argmin(np.argmin),
    "topk": Reference(_topk, _topk_backward, along_axes, ranking=(1, _scores)),
    "sort": Reference(_sort, _sort_backward, along_axes, ranking=(1, _scores)),
    "argsort": Reference(
        lambda input, dim=-1, descending=False, stable=False: ranked(input, dim, descending),
        axes=along_axes,
        ranking=(0, _scores),
    ),
    "searchsorted": Reference(_searchsorted),
    "bucketize": Reference(
        lambda input, boundaries, out_int32=False, right=False: _searchsorted(boundaries, input, right=right),
        axes=lambda input: dict.fromkeys(("input", RESULT), tuple(range(input.ndim))),
    ),
}
