"""A large tensor's statistics and sketches, by PyTorch's operators on its device. Nothing here waits for the device.

The operators avoid float64, which NPUs lack, and matrix products, which TF32 and HF32 round. They do not leave out
NaN, infinities and masks, as that would take several times the launches. `read_sums` tells when they met any.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch

from msprobe.core.statistics import sketch
from msprobe.core.statistics.sample import stored_places
from msprobe.core.statistics.sketch import BUCKETS, PERIOD, ROWS, WEIGHTED_SUMS, TensorStatistics
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.pytorch.record.device.piecewise import copy_elements

_PLANES = 2 + WEIGHTED_SUMS  # the values, the values with their signs, and with each of their weights
_CHUNK_BLOCKS = 100  # of `PERIOD` elements. Their planes take 48 MiB
_SAFE_PEAKS = (1e-15, 1e15)  # between these, sums of squares stay within the range of float32
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # not every dtype can be indexed


def can_reduce(dtype: torch.dtype) -> bool:
    """Say whether 32 bits hold the sums: roughly for floats, and exactly for integers."""
    return dtype.itemsize <= 4 if dtype.is_floating_point else dtype.itemsize == 1


def launch_sums(tensor: torch.Tensor, spare: int = 0) -> torch.Tensor:
    """Queue the work, and return the flat tensor that will hold its results. `_split` says how they lie in it.

    After them it has room for `spare` more numbers of 4 bytes, which must be cut off before it is read.
    """
    dtype = torch.float32 if tensor.is_floating_point() else torch.int32
    signs, weights = tables(tensor.device, dtype)
    blocks, chunks = _blocks_and_chunks(tensor.numel())
    size = 2 * chunks + blocks * (1 + _PLANES * BUCKETS)
    results = tensor.new_empty(size + spare, dtype=dtype)
    extremes, norms, sums = _split(results[:size], tensor.numel())
    scratch = tensor.new_empty(_PLANES * min(blocks, _CHUNK_BLOCKS) * PERIOD, dtype=dtype)
    for chunk, first in enumerate(range(0, blocks, _CHUNK_BLOCKS)):
        count = min(_CHUNK_BLOCKS, blocks - first)
        planes = scratch[: _PLANES * count * PERIOD].view(_PLANES, count, ROWS, BUCKETS)
        used = min(count * PERIOD, tensor.numel() - first * PERIOD)
        values, padding = scratch[:used], scratch[used : count * PERIOD]
        copy_elements(values, tensor, first * PERIOD)
        if padding.numel():
            padding.zero_()
        torch.aminmax(values, out=(extremes[chunk, 0], extremes[chunk, 1]))
        if dtype is torch.float32:
            torch.linalg.vector_norm(planes[0].view(count, PERIOD), dim=1, out=norms[first : first + count])
        torch.mul(planes[0], signs, out=planes[1])
        for start, end in _runs_of_shifts(first, count):  # each block's weights are shifted by one more
            shape, strides = (WEIGHTED_SUMS, end - start, ROWS, BUCKETS), (PERIOD + ROWS, 1, BUCKETS, 1)
            shifted = weights.as_strided(shape, strides, (first + start) % ROWS)
            torch.mul(planes[0, start:end], shifted, out=planes[2:, start:end])
        torch.sum(planes, 2, dtype=dtype, out=sums[chunk])
    return results


def read_extremes(results: torch.Tensor, elements: int) -> tuple[float, float]:
    """Return the max and the min, given the host's copy of what `launch_sums` returned."""
    extremes = _split(results, elements)[0].numpy()
    return extremes[:, 1].max().item(), extremes[:, 0].min().item()


def read_sums(results: torch.Tensor, elements: int) -> TensorStatistics | None:
    """Return the statistics, or None if the tensor holds NaN, infinities, a mask, or values of an extreme size."""
    high, low = read_extremes(results, elements)
    peak = max(high, -low)
    if not (low > MASK_CEILING and (peak == 0 or _SAFE_PEAKS[0] < peak < _SAFE_PEAKS[1])):
        return None
    _, norms, parts = _split(results, elements)
    norm = math.hypot(*norms.tolist()) if results.is_floating_point() else 0.0
    planes = torch.cat(parts, 1).double().numpy()
    outer = np.asarray(sketch.signs())[PERIOD:].reshape(ROWS, BUCKETS)[np.arange(len(norms)) % ROWS]
    signed = (planes[1:] * outer).sum(1)
    sums = [*signed[0].tolist(), *signed[1:].sum(1).tolist()]
    return sketch.make_statistics((high, low, float(planes[0].sum()), norm), [0] * 5, sums, elements, None)


def launch_gather(tensor: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Queue a copy of the bits of the elements at `offsets`, which `sample_offsets` gives. `out` has any dtype."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    bits = tensor.as_strided((span,), (1,)).view(_BITS[tensor.element_size()])
    return torch.index_select(bits, 0, offsets, out=None if out is None else out.view(bits.dtype))


def sample_offsets(tensor: torch.Tensor, *shapes: Sequence[int]) -> torch.Tensor:
    """Return, on the tensor's device, where its sample would lie in its memory if it had each of the shapes."""
    return _offsets(tensor.device, tensor.shape, tensor.stride(), shapes)


@lru_cache(maxsize=4096)
def _offsets(
    device: torch.device, shape: torch.Size, strides: tuple[int, ...], shapes: tuple[tuple[int, ...], ...]
) -> torch.Tensor:
    indices = np.unravel_index(np.concatenate([stored_places(tuple(each)) for each in shapes]), shape)
    return torch.from_numpy(np.dot(strides, indices)).to(device)  # a blocking copy, so any stream may read it


@cache
def tables(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the inner signs by row and bucket, and the weights, on the device."""
    signs = torch.tensor(sketch.signs()[:PERIOD], device="cpu").view(ROWS, BUCKETS)
    return signs.to(dtype).to(device), torch.tensor(sketch.weights(), device="cpu").to(dtype).to(device)


def _split(results: torch.Tensor, elements: int) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """Return each chunk's min and max, each block's norm, and each chunk's sums by plane, block and bucket."""
    blocks, chunks = _blocks_and_chunks(elements)
    sums = results[2 * chunks + blocks :].split(_CHUNK_BLOCKS * _PLANES * BUCKETS)  # type: ignore[no-untyped-call]
    extremes, norms = results[: 2 * chunks].view(chunks, 2), results[2 * chunks : 2 * chunks + blocks]
    return extremes, norms, [part.view(_PLANES, -1, BUCKETS) for part in sums]


def _blocks_and_chunks(elements: int) -> tuple[int, int]:
    blocks = -(-elements // PERIOD)
    return blocks, -(-blocks // _CHUNK_BLOCKS)


def _runs_of_shifts(first: int, count: int) -> list[tuple[int, int]]:
    """Split a chunk's blocks where the shift of the weights returns to 0."""
    turn = ROWS - first % ROWS
    return [(0, turn), (turn, count)] if turn < count else [(0, count)]
