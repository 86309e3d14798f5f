"""Softmax and its logarithm."""

from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import Dims, along_axes, axes_of, reduction_axes, with_kept_axes
from msprobe.operators.references.reference import Axes, Gradients, Reference


def log_softmax(input: Array, dim: int | None = None) -> Any:
    axis = _axis(input, dim)
    shifted = input - input.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(input: Array, dim: int | None = None) -> Any:
    axis = _axis(input, dim)
    powers = np.exp(input - input.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def softmax_gradient(gradient: Array, result: Array, dim: int | None) -> Any:
    return result * (gradient - (gradient * result).sum(_axis(result, dim), keepdims=True))


def _axis(input: Array, dim: int | None) -> int:
    """Choose the axis as `torch.nn.functional` does where none is given."""
    return dim if dim is not None else 0 if input.ndim in (0, 1, 3) else 1


def _softmax_axes(input: Array, dim: int | None) -> Axes:
    return along_axes(input, _axis(input, dim))


def log_softmax_backward(gradient: Array, result: Array, dim: int | None) -> Gradients:
    return {"input": gradient - np.exp(result) * gradient.sum(_axis(result, dim), keepdims=True)}


def _logsumexp(input: Array, dim: Dims, keepdim: bool = False) -> Array:
    axes = axes_of(dim, input.ndim)
    peak = np.nan_to_num(input.max(axes, keepdims=True), posinf=0, neginf=0)
    result = np.asarray(peak + np.log(np.exp(input - peak).sum(axes, keepdims=True)))
    return result if keepdim else result.squeeze(axes)


def _logsumexp_backward(gradient: Array, result: Array, input: Array, dim: Dims) -> Gradients:
    return {"input": with_kept_axes(gradient, input, dim) * np.exp(input - with_kept_axes(result, input, dim))}


REFERENCES = {
    "softmax": Reference(
        softmax, lambda gradient, result, dim: {"input": softmax_gradient(gradient, result, dim)}, _softmax_axes
    ),
    "softmin": Reference(
        lambda input, dim=None: softmax(-input, dim),
        lambda gradient, result, dim: {"input": -softmax_gradient(gradient, result, dim)},
        _softmax_axes,
    ),
    "log_softmax": Reference(log_softmax, log_softmax_backward, _softmax_axes),
    "logsumexp": Reference(_logsumexp, _logsumexp_backward, reduction_axes, rounds_inside=True),
}
