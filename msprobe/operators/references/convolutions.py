"""Convolutions of any rank, as one matrix product for each place in the kernel."""

import math
from functools import partial
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, call_with
from msprobe.operators.references.windows import Sizes, Windows, per_axis, slide


def _in_groups(tensor: Array, groups: int, rank: int) -> Array:
    """Reshape to [batch, group, channel, position]. An input without a batch axis is a batch of one."""
    return tensor.reshape(-1, groups, tensor.shape[-rank - 1] // groups, math.prod(tensor.shape[-rank:]))


def _tap_weights(weight: Array, tap: Any, groups: int) -> Array:
    # BLAS takes only contiguous rows, and NumPy's own loop is a hundred times slower.
    return np.ascontiguousarray(weight[tap]).reshape(groups, -1, weight.shape[1])


def _convolve(input: Array, weight: Array, windows: Windows, groups: int) -> Array:
    rank, padded = weight.ndim - 2, windows.padded(input)
    total = sum(_tap_weights(weight, tap, groups) @ _in_groups(padded[i], groups, rank) for tap, i in windows.taps())
    return np.reshape(total, (*input.shape[: -rank - 1], len(weight), *windows.counts))


def _convolve_transposed(sums: Array, weight: Array, windows: Windows, groups: int) -> Array:
    """Add each element, times the weights, to its window."""
    rank = weight.ndim - 2
    padded = windows.blank((*sums.shape[: -rank - 1], weight.shape[1] * groups))
    grouped = _in_groups(sums, groups, rank)
    for tap, index in windows.taps():
        padded[index] += (_tap_weights(weight, tap, groups).swapaxes(1, 2) @ grouped).reshape(padded[index].shape)
    return windows.inside(padded)


def _weight_gradient(windowed: Array, sums: Array, weight: Array, windows: Windows, groups: int) -> Array:
    rank, padded, gradient = weight.ndim - 2, windows.padded(windowed), np.empty(weight.shape)
    grouped = _in_groups(sums, groups, rank)
    for tap, index in windows.taps():
        products = grouped @ _in_groups(padded[index], groups, rank).swapaxes(2, 3)
        gradient[tap] = products.sum(0).reshape(weight.shape[:2])
    return gradient


def _with_bias(result: Array, bias: Array | None, rank: int) -> Array:
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _bias_gradient(gradient: Array, bias: Array | None, rank: int) -> Gradients:
    return {} if bias is None else {"bias": _in_groups(gradient, 1, rank).sum((0, 1, 3))}


def _windows(input: Array, weight: Array, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Windows:
    return slide(input.shape[2 - weight.ndim :], weight.shape[2:], stride, padding, dilation)


def _conv(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Array:
    windows = _windows(input, weight, stride, padding, dilation)
    return _with_bias(_convolve(input, weight, windows, groups), bias, weight.ndim - 2)


def _conv_backward(gradient: Array, input: Array, weight: Array, bias: Any, groups: int, **others: Any) -> Gradients:
    windows = call_with(_windows, {"input": input, "weight": weight, **others})
    return {
        "input": _convolve_transposed(gradient, weight, windows, groups),
        "weight": _weight_gradient(input, gradient, weight, windows, groups),
        **_bias_gradient(gradient, bias, weight.ndim - 2),
    }


def _transposed_windows(
    input: Array, weight: Array, stride: Sizes, padding: Sizes, output_padding: Sizes, dilation: Sizes
) -> Windows:
    """Place the windows on the result: there is one for each element of the input."""
    rank, kernel = weight.ndim - 2, weight.shape[2:]
    strides, pads, extras, gaps = (per_axis(each, rank) for each in (stride, padding, output_padding, dilation))
    axes = zip(input.shape[-rank:], kernel, strides, pads, extras, gaps, strict=True)
    sizes = tuple((n - 1) * step - 2 * pad + (k - 1) * gap + extra + 1 for n, k, step, pad, extra, gap in axes)
    return Windows(kernel, strides, gaps, pads, sizes, input.shape[-rank:])


def _conv_transpose(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Array:
    windows = _transposed_windows(input, weight, stride, padding, output_padding, dilation)
    return _with_bias(_convolve_transposed(input, weight, windows, groups), bias, weight.ndim - 2)


def _conv_transpose_backward(
    gradient: Array, input: Array, weight: Array, bias: Any, groups: int, **others: Any
) -> Gradients:
    windows = call_with(_transposed_windows, {"input": input, "weight": weight, **others})
    return {
        "input": _convolve(gradient, weight, windows, groups),
        "weight": _weight_gradient(gradient, input, weight, windows, groups),
        **_bias_gradient(gradient, bias, weight.ndim - 2),
    }


def _axes(input: Array, weight: Array, bias: Array | None, groups: int, step: int = 1) -> Axes:
    """Label the axes. `step` is -1 for a transposed convolution, whose weight has the result's channels second."""
    batch, space = ("batch",) if input.ndim == weight.ndim else (), (None,) * (weight.ndim - 2)
    channel = "channel" if groups == 1 else None
    return {
        "input": (*batch, None, *space),
        "weight": (*(channel, None)[::step], *space),
        **({} if bias is None else {"bias": (channel,)}),
        RESULT: (*batch, channel, *space),
    }


REFERENCES = {
    "conv": Reference(_conv, _conv_backward, _axes, rounds_inside=True),
    "conv_transpose": Reference(_conv_transpose, _conv_transpose_backward, partial(_axes, step=-1), rounds_inside=True),
}
