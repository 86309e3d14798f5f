"""Normalization layers. Each is described as a `_Norm`, from which its result and its gradients follow."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import Dims, along_axes, axes_of, sum_to_shape
from msprobe.operators.references.reductions import norm_slope, vector_norm
from msprobe.operators.references.reference import Axes, Gradients, Reference, call_with, require

Shape = int | Sequence[int] | None
_FLOAT32_EPSILON = 2.0**-23


class _Norm(NamedTuple):
    values: Array  # the input, in a shape in which `axes` are those of the statistics
    axes: tuple[int, ...]
    eps: float
    weight: Array | None  # like `bias`, in a shape that broadcasts against the input
    bias: Array | None = None
    is_centered: bool = True
    statistics: tuple[Array, Array] | None = None  # the mean and variance, where they do not come from the input

    def standardize(self) -> tuple[Array, Array]:
        """Return the values at a variance of 1, and the factor that brought them there."""
        if self.statistics:
            centered, variance = self.values - self.statistics[0], self.statistics[1]
        else:
            centered = self.values - self._mean(self.values) if self.is_centered else self.values
            variance = self._mean(np.square(centered))
        factor = 1 / np.sqrt(variance + self.eps)
        return centered * factor, factor

    def result(self, shape: Sequence[int]) -> Array:
        standard = self.standardize()[0].reshape(shape)
        scaled = standard if self.weight is None else standard * self.weight
        return scaled if self.bias is None else scaled + self.bias

    def gradients(self, gradient: Array) -> Gradients:
        """Return the gradients, with those of the weight and the bias still in the shapes that broadcast."""
        standard, factor = self.standardize()
        inner = (gradient if self.weight is None else gradient * self.weight).reshape(standard.shape)
        if not self.statistics:
            inner = inner - standard * self._mean(inner * standard) - (self._mean(inner) if self.is_centered else 0)
        gradients = {"input": (inner * factor).reshape(gradient.shape)}
        if self.weight is not None:
            gradients["weight"] = sum_to_shape(gradient * standard.reshape(gradient.shape), self.weight.shape)
        if self.bias is not None:
            gradients["bias"] = sum_to_shape(gradient, self.bias.shape)
        return gradients

    def _mean(self, values: Array) -> Any:
        return values.mean(self.axes, keepdims=True)


def _norm_reference(describe: Callable[..., _Norm], axes: Callable[..., Axes]) -> Reference:
    @wraps(describe)
    def forward(**arguments: Any) -> Array:
        return describe(**arguments).result(arguments["input"].shape)

    def backward(gradient: Array, **arguments: Any) -> Gradients:
        gradients = call_with(describe, arguments).gradients(gradient)
        return {name: values.reshape(arguments[name].shape) for name, values in gradients.items()}

    return Reference(forward, backward, axes, rounds_inside=True)


def _last_axes(input: Array, normalized_shape: Shape, weight: Array | None) -> tuple[int, ...]:
    """Return the normalized axes. A module's record lacks `normalized_shape`, but its weight has that shape."""
    shape = weight.shape if weight is not None else normalized_shape
    return tuple(range(input.ndim)[-(len(shape) if isinstance(shape, Sequence) else 1) :])


def _row_axes(input: Array, weight: Array | None, normalized_shape: Shape = None) -> Axes:
    return along_axes(input, _last_axes(input, normalized_shape, weight))


def _layer_norm(
    input: Array,
    normalized_shape: Shape = None,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> _Norm:
    return _Norm(input, _last_axes(input, normalized_shape, weight), eps, weight, bias)


def rms_norm(
    input: Array, normalized_shape: Shape = None, weight: Array | None = None, eps: float | None = None
) -> _Norm:
    # The default is the epsilon of the dtype that the kernel computes in.
    axes = _last_axes(input, normalized_shape, weight)
    return _Norm(input, axes, _FLOAT32_EPSILON if eps is None else eps, weight, is_centered=False)


def _by_channel(values: Any, input: Array) -> Any:
    return None if values is None else values.reshape(-1, *[1] * (input.ndim - 2))


def _group_norm(
    input: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> _Norm:
    groups = input.reshape(len(input), num_groups, -1)
    return _Norm(groups, (2,), eps, _by_channel(weight, input), _by_channel(bias, input))


def _batch_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> _Norm:
    require(training or running_mean is not None, "evaluation without running statistics")
    statistics = None if training else (_by_channel(running_mean, input), _by_channel(running_var, input))
    axes = (0, *range(2, input.ndim))
    return _Norm(input, axes, eps, _by_channel(weight, input), _by_channel(bias, input), statistics=statistics)


def _instance_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> _Norm:
    norm = _batch_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return norm._replace(axes=norm.axes[1:])


def _channel_axes(input: Array, **others: Any) -> Axes:
    names = [name for name in ("running_mean", "running_var", "weight", "bias") if others[name] is not None]
    return {**along_axes(input, (0, *range(2, input.ndim))), **dict.fromkeys(names, (1,))}


def _normalize(input: Array, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Any:
    return input / np.maximum(vector_norm(input, p, dim, keepdim=True), eps)


def _normalize_backward(gradient: Array, input: Array, p: float, dim: Dims, eps: float) -> Gradients:
    norm = vector_norm(input, p, dim, keepdim=True)
    along = np.where(norm < eps, 0.0, (gradient * input).sum(axes_of(dim, input.ndim), keepdims=True) / norm)
    return {"input": (gradient - along * norm_slope(input, p, dim)) / np.maximum(norm, eps)}


REFERENCES = {
    "layer_norm": _norm_reference(_layer_norm, _row_axes),
    "rms_norm": _norm_reference(rms_norm, _row_axes),
    "rms_norm_module": _norm_reference(
        lambda input, weight=None, eps=1e-6: rms_norm(input, None, weight, eps), _row_axes
    ),
    "group_norm": _norm_reference(_group_norm, lambda input: along_axes(input, range(1, input.ndim))),
    "batch_norm": _norm_reference(_batch_norm, _channel_axes),
    "instance_norm": _norm_reference(_instance_norm, _channel_axes),
    "normalize": Reference(_normalize, _normalize_backward, along_axes, rounds_inside=True),
}
