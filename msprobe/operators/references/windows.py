"""The geometry of a window that slides over the last axes of a tensor, for convolutions and pooling."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array

Sizes = int | Sequence[int]


def per_axis(sizes: Any, count: int) -> tuple[Any, ...]:
    """Spell out an argument that may give one number for all axes."""
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return given * count if len(given) == 1 else given


class Windows(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # the padding ahead of each axis
    sizes: tuple[int, ...]  # of the tensor, without padding
    counts: tuple[int, ...]  # of the windows along each axis

    def taps(self) -> Iterator[tuple[Any, Any]]:
        """Yield the index of each place in the kernel, with that of the padded tensor's elements that it covers."""
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.dilation, self.stride, self.counts, strict=True)
            yield (..., *tap), (..., *(slice(i * gap, i * gap + n * step, step) for i, gap, step, n in axes))

    def blank(self, leading: Sequence[int], fill: float = 0.0) -> Array:
        """Make a tensor that has room for the padding."""
        axes = zip(self.kernel, self.stride, self.dilation, self.before, self.sizes, self.counts, strict=True)
        sizes = [max((n - 1) * step + (k - 1) * gap + 1, before + size) for k, step, gap, before, size, n in axes]
        return np.full((*leading, *sizes), fill)

    def inside(self, padded: Array) -> Array:
        """Return a view without the padding."""
        spans = [slice(start, start + size) for start, size in zip(self.before, self.sizes, strict=True)]
        return padded[(*[slice(None)] * (padded.ndim - len(spans)), *spans)]

    def padded(self, tensor: Array, fill: float = 0.0) -> Array:
        padded = self.blank(tensor.shape[: -len(self.sizes)], fill)
        self.inside(padded)[...] = tensor
        return padded


def slide(
    sizes: Sequence[int], kernel: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes, ceil_mode: bool = False
) -> Windows:
    """Place the windows as PyTorch does. With `ceil_mode` the last may stick out, but must start before the padding."""
    kernels, strides, gaps = (per_axis(each, len(sizes)) for each in (kernel, stride, dilation))
    pads = per_axis([padding] if isinstance(padding, str) else padding, len(sizes))
    befores, counts = [], []
    for size, k, step, gap, pad in zip(sizes, kernels, strides, gaps, pads, strict=True):
        span = (k - 1) * gap + 1
        total = {"same": span - 1, "valid": 0}[pad] if isinstance(pad, str) else 2 * pad
        count = (size + total - span + (step - 1 if ceil_mode else 0)) // step + 1
        befores.append(total // 2)
        counts.append(count - (ceil_mode and (count - 1) * step >= size + total // 2))
    return Windows(kernels, strides, gaps, tuple(befores), tuple(sizes), tuple(counts))
