"""Measuring the difference of two tensors in one pass, block by block."""

from collections.abc import Iterable

from msprobe.core.dtypes import Dtype
from msprobe.core.statistics.difference import Difference
from msprobe.core.statistics.kernel import block_sums
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import KernelOptions, Sums, add_sums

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
