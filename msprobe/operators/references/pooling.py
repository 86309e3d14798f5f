"""Pooling and interpolation. Those that are linear are one matrix for each axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import along_axes
from msprobe.operators.references.reference import Axes, Gradients, Reference, call_with, followed_by, require
from msprobe.operators.references.windows import Sizes, Windows, per_axis, slide

_MAX_MATRIX = 2**24  # elements
_CUBIC = -0.75  # PyTorch's coefficient of the bicubic kernel


def _separable(matrices: Callable[..., list[Array]], rank: int | None = None) -> Reference:
    """Make a reference from a function that gives a matrix of [result, input] for each of the last axes."""

    def apply(tensor: Array, factors: list[Array]) -> Array:
        for axis, matrix in enumerate(factors, -len(factors)):
            tensor = np.moveaxis(np.tensordot(tensor, matrix, (axis, 1)), -1, axis)
        return tensor

    @wraps(matrices)
    def forward(**arguments: Any) -> Array:
        require(arguments["input"].dtype.kind == "f", "integers, whose results are rounded")
        return apply(arguments["input"], matrices(**arguments))

    def backward(gradient: Array, **arguments: Any) -> Gradients:
        return {"input": apply(gradient, [matrix.T for matrix in call_with(matrices, arguments)])}

    return Reference(forward, backward, partial(_leading_axes, rank), rounds_inside=True)


def _leading_axes(rank: int | None, input: Array) -> Axes:
    return along_axes(input, range(-rank, 0) if rank else range(2, input.ndim))


def _averaging_matrix(starts: Array, ends: Array, size: int, divisors: Any = None) -> Array:
    require(len(starts) * size <= _MAX_MATRIX, "so long an axis")
    is_inside = (np.arange(size) >= starts[:, None]) & (np.arange(size) < ends[:, None])
    return np.asarray(is_inside / np.reshape(is_inside.sum(1) if divisors is None else divisors, (-1, 1)))


def _avg_pool(
    rank: int,
    input: Array,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Array]:
    windows, matrices = slide(input.shape[-rank:], kernel_size, stride or kernel_size, padding, 1, ceil_mode), []
    for kernel, step, _, pad, size, count in zip(*windows, strict=True):
        starts = np.arange(count) * step - pad
        ends = np.minimum(starts + kernel, size + pad)
        divisors = divisor_override ** (1 / rank) if divisor_override else ends - starts if count_include_pad else None
        matrices.append(_averaging_matrix(starts, ends, size, divisors))
    return matrices


def _adaptive_spans(sizes: Sequence[int], output_size: Any) -> list[tuple[Array, Array, int]]:
    """Return the starts and the ends of the windows along each axis, and its length."""
    counts = [count or size for count, size in zip(per_axis(output_size, len(sizes)), sizes, strict=True)]
    return [
        (np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count), size)
        for count, size in zip(counts, sizes, strict=True)
    ]


def _adaptive_avg_pool(rank: int, input: Array, output_size: Any) -> list[Array]:
    return [_averaging_matrix(*span) for span in _adaptive_spans(input.shape[-rank:], output_size)]


def _interpolate(
    input: Array,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> list[Array]:
    require(not antialias, "antialiasing")
    rank, matrices = input.ndim - 2, []
    for length, count, factor in zip(input.shape[2:], per_axis(size, rank), per_axis(scale_factor, rank), strict=True):
        count = count or math.floor(length * factor)
        # Kernels differ here: some copy an axis that keeps its length, and some resample it.
        require(count != length or factor in (None, 1), "a scale that changes no size")
        step = 1 / factor if factor and not recompute_scale_factor else length / count
        matrices.append(_resampling_matrix(length, count, step, mode, bool(align_corners)))
    return matrices


def _resampling_matrix(length: int, count: int, step: float, mode: str, align_corners: bool) -> Array:
    if mode == "area":
        return _averaging_matrix(*_adaptive_spans([length], count)[0])
    require(length * count <= _MAX_MATRIX, "so long an axis")
    rows, matrix = np.arange(count), np.zeros((count, length))
    places: Array = np.linspace(0, length - 1, count) if align_corners else (rows + 0.5) * step - 0.5
    if mode in ("nearest", "nearest-exact"):  # kernels find the neighbour in float32
        places = (rows + (mode != "nearest") / 2).astype(np.float32) * np.float32(step)
        weights: dict[int, Any] = {0: 1.0}
    elif mode == "bicubic":
        weights = {offset: _cubic(abs(places % 1 - offset)) for offset in (-1, 0, 1, 2)}
    else:
        require(mode in ("linear", "bilinear", "trilinear"), f"the mode {mode!r}")
        weights = {0: 1 - places % 1, 1: places % 1}
    for offset, weight in weights.items():
        matrix[rows, np.clip(np.floor(places).astype(int) + offset, 0, length - 1)] += weight
    return matrix


def _cubic(distance: Array) -> Any:
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, _CUBIC * (((distance - 5) * distance + 8) * distance - 4))


def _max_pool(rank: int) -> Reference:
    def place_windows(
        input: Array,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> tuple[Array, Windows]:
        windows = slide(input.shape[-rank:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
        return windows.padded(input, -np.inf), windows

    def backward(gradient: Array, **arguments: Any) -> Gradients:
        padded, windows = call_with(place_windows, arguments)
        largest = _window_maxima(padded, windows)
        # Of equal elements, a kernel may pick any.
        passed_on = np.where(sum(padded[index] == largest for _, index in windows.taps()) > 1, np.nan, gradient)
        total = np.zeros(padded.shape)
        for _, index in windows.taps():
            total[index] += np.where(padded[index] == largest, passed_on, 0.0)
        return {"input": windows.inside(total)}

    forward = followed_by(place_windows, lambda placed: _window_maxima(*placed))
    return Reference(forward, backward, partial(_leading_axes, rank))


def _window_maxima(padded: Array, windows: Windows) -> Array:
    return np.asarray(reduce(np.maximum, (padded[index] for _, index in windows.taps())))


def _adaptive_max_pool(rank: int) -> Reference:
    def forward(input: Array, output_size: Any, return_indices: bool = False) -> Array:
        for axis, (starts, ends, _) in enumerate(_adaptive_spans(input.shape[-rank:], output_size), -rank):
            parts = [input.take(range(start, end), axis).max(axis) for start, end in zip(starts, ends, strict=True)]
            input = np.stack(parts, axis)
        return input

    def backward(gradient: Array, input: Array, output_size: Any) -> Gradients:
        spans, axes = _adaptive_spans(input.shape[-rank:], output_size), tuple(range(-rank, 0))
        total = np.zeros(input.shape)
        for cell in np.ndindex(*gradient.shape[-rank:]):
            window: Any = (..., *(slice(starts[i], ends[i]) for i, (starts, ends, _) in zip(cell, spans, strict=True)))
            is_largest = input[window] == input[window].max(axes, keepdims=True)
            own = np.expand_dims(gradient[(..., *cell)], axes)
            total[window] += np.where(is_largest, np.where(is_largest.sum(axes, keepdims=True) > 1, np.nan, own), 0.0)
        return {"input": total}

    return Reference(forward, backward, partial(_leading_axes, rank))


REFERENCES = {"interpolate": _separable(_interpolate)} | {
    name: reference
    for rank in (1, 2, 3)
    for name, reference in {
        f"avg_pool{rank}d": _separable(partial(_avg_pool, rank), rank),
        f"adaptive_avg_pool{rank}d": _separable(partial(_adaptive_avg_pool, rank), rank),
        f"max_pool{rank}d": _max_pool(rank),
        f"adaptive_max_pool{rank}d": _adaptive_max_pool(rank),
    }.items()
}
