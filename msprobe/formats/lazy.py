"""Tensors that are computed from others as they are read: slices, permutations, unpacked device layouts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from msprobe.core.dtypes import Dtype
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.formats.stored import Box, StoredTensor, contiguous_strides, regroup

_SLAB_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A tensor that holds no elements, only a function that computes any part of it."""

    dtype: Dtype
    shape: tuple[int, ...]
    read_box: Callable[[Box], Array]
    spread: int = 1  # how many stored elements may have to be read for each of its own

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def blocks(self, length: int = BLOCK) -> Iterator[Array]:
        return regroup(slabs(self, self.spread), length)

    def read(self) -> Array:
        return self.read_box(tuple(map(range, self.shape)))


Readable = StoredTensor | LazyTensor  # both have `dtype`, `shape`, `count`, `blocks`, `read` and `read_box`
Opener = Callable[[], Readable]  # a `partial` of one can be sent to a worker


def slabs(tensor: Readable, spread: int = 1) -> Iterator[Array]:
    """Yield the elements in C order, as flat arrays of a few megabytes. Unlike `blocks`, it never reuses an array."""
    most = max(_SLAB_BYTES // max(tensor.dtype.size, 2) // spread, 1)
    pending = [tuple(map(range, tensor.shape))] if tensor.count else []
    while pending:
        box = pending.pop()
        if math.prod(map(len, box)) <= most:
            yield np.ascontiguousarray(tensor.read_box(box)).reshape(-1)
            continue
        axis = next(axis for axis, indices in enumerate(box) if len(indices) > 1)
        cut = 1 << (len(box[axis]) - 1).bit_length() - 1  # a power of two, so that it falls between a device's tiles
        pending += [(*box[:axis], part, *box[axis + 1 :]) for part in (box[axis][cut:], box[axis][:cut])]


def from_array(array: Array, dtype: Dtype) -> LazyTensor:
    return LazyTensor(dtype, array.shape, lambda box: np.asarray(array[tuple(map(as_slice, box))]))


def sliced(tensor: Readable, kept: Box) -> LazyTensor:
    def read_box(box: Box) -> Array:
        return tensor.read_box(tuple(indices[as_slice(part)] for indices, part in zip(kept, box, strict=True)))

    spread = max((abs(indices.step) for indices in kept if len(indices) > 1), default=1)
    return LazyTensor(tensor.dtype, tuple(map(len, kept)), read_box, min(spread, 1024))


def permuted(tensor: Readable, axes: tuple[int, ...]) -> Readable:
    def read_box(box: Box) -> Array:
        return tensor.read_box(tuple(box[axes.index(axis)] for axis in range(len(axes)))).transpose(axes)

    if list(axes) == sorted(axes):
        return tensor
    return LazyTensor(tensor.dtype, tuple(tensor.shape[axis] for axis in axes), read_box)


def reshaped(tensor: Readable, shape: tuple[int, ...]) -> Readable:
    """Return the tensor in another shape. Unless its elements lie in order in their file, this reads all of it."""
    if shape == tensor.shape:
        return tensor
    if isinstance(tensor, StoredTensor) and tensor.strides == contiguous_strides(tensor.shape):
        return replace(tensor, shape=shape, strides=contiguous_strides(shape))
    return from_array(tensor.read().reshape(shape), tensor.dtype)


def with_unit_axes(tensor: Readable, shape: tuple[int, ...]) -> Readable:
    """Return the tensor in a shape that differs from its own only in axes of size 1, without reading it."""
    if shape == tensor.shape or not tensor.count:
        return reshaped(tensor, shape)

    def read_box(box: Box) -> Array:
        parts = (part for part, size in zip(box, shape, strict=True) if size > 1)
        inner = tensor.read_box(tuple(next(parts) if size > 1 else range(1) for size in tensor.shape))
        return inner.reshape(-1)[: math.prod(map(len, box))].reshape(tuple(map(len, box)))

    return LazyTensor(tensor.dtype, shape, read_box, getattr(tensor, "spread", 1))


def as_slice(indices: range) -> slice:
    if not indices:
        return slice(0, 0)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)
