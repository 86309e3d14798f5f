"""Measuring the difference of two tensors block by block: in C where it is compiled and exact, otherwise in NumPy."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from msprobe.core.dtypes import Dtype
from msprobe.core.statistics import numpy_kernel
from msprobe.core.statistics.difference import Difference
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import KernelOptions, Sums, add_sums

try:
    from msprobe.core.statistics._kernel import block_sums as _compiled_sums
except ImportError:
    KERNEL = "NumPy"
else:
    KERNEL = "C"

# The `struct` module's letters, and E for bfloat16.
_CODES = {np.dtype(letter).name: letter for letter in "bBhHiIqQefd"} | {"bool": "B", "bfloat16": "E"}
_PENDING_BLOCKS = 512  # added up this often, so that memory does not grow with the tensor


def measure_blocks(
    target_blocks: Iterable[Array], bench_blocks: Iterable[Array], target_dtype: Dtype, bench_dtype: Dtype
) -> Difference:
    """Measure how two tensors differ. The dtypes are those that the model computed in; the blocks may be wider."""
    options = KernelOptions.for_dtypes(target_dtype, bench_dtype)
    without_masks = options._replace(drop_masks=True)
    whole: list[Sums] = []
    unmasked: list[Sums] = []
    for target, bench in zip(target_blocks, bench_blocks, strict=True):
        sums = block_sums(target, bench, options)
        whole.append(sums)
        # One -3e38 makes every other error look like nothing, so judging needs sums without the masks.
        unmasked.append(block_sums(target, bench, without_masks) if sums.masks else sums)
        if len(whole) == _PENDING_BLOCKS:
            whole, unmasked = [add_sums(whole)], [add_sums(unmasked)]
    total = add_sums(whole)
    return Difference.from_sums(total, add_sums(unmasked) if total.masks else total)


def block_sums(target: Array, bench: Array, options: KernelOptions) -> Sums:
    """Return the sums of two blocks, which are flat, contiguous, in native byte order and equally long."""
    target, bench = _widen_float8(target), _widen_float8(bench)
    if KERNEL == "C" and (target_code := _code(target.dtype)) and (bench_code := _code(bench.dtype)):
        # The buffer protocol refuses ml_dtypes' types, so the bytes go in.
        fields = _compiled_sums(target.view(np.uint8), target_code, bench.view(np.uint8), bench_code, *options)
        if fields is not None:
            return Sums._make(fields)
    return numpy_kernel.block_sums(target, bench, options)


@cache
def _code(dtype: np.dtype[Any]) -> str | None:
    return _CODES.get(dtype.name)


def _widen_float8(block: Array) -> Array:
    if block.itemsize > 1 or _code(block.dtype):
        return block
    return _float8_values(block.dtype).take(block.view(np.uint8))


@cache
def _float8_values(dtype: np.dtype[Any]) -> Array:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
