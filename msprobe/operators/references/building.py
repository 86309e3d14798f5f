"""The parts that references share: passing arguments by name, broadcasting, and labelling axes."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.reference import RESULT, Axes, NotComputable, Reference

Labels = tuple[Hashable | None, ...]
Gradients = dict[str, Array]
Dims = int | Sequence[int] | None


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a function with those of the arguments that it names, or with all if it takes `**`."""
    names = _parameter_names(function)
    return function(**(arguments if names is None else {name: arguments[name] for name in names if name in arguments}))


def followed_by(first: Callable[..., Any], second: Callable[[Any], Any]) -> Callable[..., Any]:
    """Chain two functions into one that has the parameters and the defaults of the first."""

    @wraps(first)
    def both(**arguments: Any) -> Any:
        return second(first(**arguments))

    return both


def require(is_covered: object, what: str) -> None:
    if not is_covered:
        raise NotComputable(f"the reference does not cover {what}")


def is_tensor(value: object) -> bool:
    """Say whether this is an array, or what stands for one where only its shape is known."""
    return hasattr(value, "shape")


def pointwise(forward: Callable[..., Any], **slopes: Callable[..., Any]) -> Reference:
    """Make the reference of an elementwise operator, from its slope along each input. A slope may use `result`."""

    def backward(gradient: Array, **arguments: Any) -> Gradients:
        names = [name for name in slopes if name not in arguments or is_tensor(arguments[name])]
        return {name: _chained(gradient, call_with(slopes[name], arguments)) for name in names}

    return Reference(followed_by(forward, np.asarray), backward if slopes else None, broadcast_axes)


def broadcast_axes(**arguments: Any) -> Axes:
    """Label the axes of tensors that are broadcast against each other."""
    shapes = {name: value.shape for name, value in arguments.items() if is_tensor(value)}
    shape = np.broadcast_shapes(*shapes.values())
    labels = tuple(range(len(shape)))
    return {RESULT: labels} | {name: broadcast_labels(own, shape, labels) for name, own in shapes.items()}


def broadcast_labels(shape: Sequence[int], whole: Sequence[int], labels: Labels) -> Labels:
    """Label a tensor that is broadcast to the shape `whole`, whose axes have `labels`. A stretched axis gets none."""
    start = len(whole) - len(shape)
    return tuple(labels[start + axis] if size == whole[start + axis] else None for axis, size in enumerate(shape))


def labels_except(ndim: int, whole_axes: Sequence[int]) -> Labels:
    return tuple(None if axis in whole_axes else axis for axis in range(ndim))


def axes_of(dim: Dims, ndim: int) -> tuple[int, ...]:
    """Count PyTorch's `dim` from the front. None and an empty list both mean all axes."""
    dims = [dim] if isinstance(dim, int) else dim or range(ndim)
    return tuple(range(ndim)[axis] for axis in dims) if ndim else ()


def along_axes(input: Array, dim: Dims) -> Axes:
    """Label an operator that works along `dim`, and keeps that axis."""
    return dict.fromkeys(("input", RESULT), labels_except(input.ndim, axes_of(dim, input.ndim)))


def reduction_axes(input: Array, dim: Dims, keepdim: bool = False) -> Axes:
    labels = labels_except(input.ndim, axes_of(dim, input.ndim))
    return {"input": labels, RESULT: labels if keepdim else tuple(label for label in labels if label is not None)}


def with_kept_axes(reduced: Array, input: Array, dim: Dims) -> Array:
    """Reshape the result of a reduction as if `keepdim` had been set."""
    axes = axes_of(dim, input.ndim)
    return np.reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(input.shape)])


def sum_to_shape(gradient: Array, shape: Sequence[int]) -> Array:
    """Sum a gradient over the axes along which a tensor of `shape` was broadcast."""
    extra = gradient.ndim - len(shape)
    axes = [axis for axis, size in enumerate(gradient.shape) if axis < extra or shape[axis - extra] != size]
    return np.reshape(gradient.sum(tuple(axes)) if axes else gradient, shape)


def _chained(gradient: Array, slope: Any) -> Array:
    # A boolean slope selects, as PyTorch does: an infinite gradient that is cut off gives 0, and not NaN.
    return np.where(slope, gradient, 0.0) if np.result_type(slope) == np.bool_ else np.asarray(gradient * slope)


@cache
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...] | None:
    parameters = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else tuple(parameters)
