"""Working with the axes of tensors: PyTorch's `dim`, broadcasting, and the labels of `Reference.axes`."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.reference import RESULT, Axes, is_tensor

Labels = tuple[Hashable | None, ...]
Dims = int | Sequence[int] | None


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
