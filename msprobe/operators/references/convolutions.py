"""Convolutions of any rank, as one matrix product for each place in the kernel."""

import math
from collections.abc import Callable
from functools import wraps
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


def _windows(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Windows:
    return slide(input.shape[2 - weight.ndim :], weight.shape[2:], stride, padding, dilation)


def _transposed_windows(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Windows:
    """Place the windows on the result: there is one for each element of the input."""
    rank, kernel = weight.ndim - 2, weight.shape[2:]
    strides, pads, extras, gaps = (per_axis(each, rank) for each in (stride, padding, output_padding, dilation))
    axes = zip(input.shape[-rank:], kernel, strides, pads, extras, gaps, strict=True)
    sizes = tuple((n - 1) * step - 2 * pad + (k - 1) * gap + extra + 1 for n, k, step, pad, extra, gap in axes)
    return Windows(kernel, strides, gaps, pads, sizes, input.shape[-rank:])


def _convolution(place_windows: Callable[..., Windows], is_transposed: bool) -> Reference:
    """Make a reference with the arguments of `place_windows`. Each kind of convolution is the other's backward."""
    apply, reverse = (_convolve_transposed, _convolve) if is_transposed else (_convolve, _convolve_transposed)

    @wraps(place_windows)
    def forward(input: Array, weight: Array, bias: Array | None, groups: int, **others: Any) -> Array:
        result = apply(input, weight, place_windows(input, weight, **others), groups)
        return result if bias is None else result + bias.reshape(-1, *[1] * (weight.ndim - 2))

    def backward(gradient: Array, input: Array, weight: Array, bias: Any, groups: int, **others: Any) -> Gradients:
        windows = call_with(place_windows, {"input": input, "weight": weight, **others})
        windowed, sums = (gradient, input) if is_transposed else (input, gradient)
        return {
            "input": reverse(gradient, weight, windows, groups),
            "weight": _weight_gradient(windowed, sums, weight, windows, groups),
            **({} if bias is None else {"bias": _in_groups(gradient, 1, weight.ndim - 2).sum((0, 1, 3))}),
        }

    def axes(input: Array, weight: Array, bias: Array | None, groups: int) -> Axes:
        batch, space = ("batch",) if input.ndim == weight.ndim else (), (None,) * (weight.ndim - 2)
        channel = "channel" if groups == 1 else None
        return {
            "input": (*batch, None, *space),
            "weight": (None, channel, *space) if is_transposed else (channel, None, *space),
            **({} if bias is None else {"bias": (channel,)}),
            RESULT: (*batch, channel, *space),
        }

    return Reference(forward, backward, axes, rounds_inside=True)


REFERENCES = {
    "conv": _convolution(_windows, is_transposed=False),
    "conv_transpose": _convolution(_transposed_windows, is_transposed=True),
}
