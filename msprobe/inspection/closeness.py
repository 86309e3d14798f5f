"""Two tensors side by side: the elements beyond a tolerance, the worst ones, and what kind of difference it is."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from msprobe.comparison.measure.tensor_pairs import Source
from msprobe.comparison.results import Kind
from msprobe.core.dtypes import coarser
from msprobe.core.statistics.difference import Deviation, Difference
from msprobe.core.statistics.elements import Element, WorstElements, compare_elements
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.diagnosis.noise.limits import describe_excess, limit_of_untraced
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.patterns.examine import can_be_examined
from msprobe.diagnosis.patterns.fits import examine_pair
from msprobe.formats.lazy import Readable


class Closeness(NamedTuple):
    count: int  # type: ignore[assignment]  # after the shorter tensor has been padded with zeros
    failing: int
    first: list[Element]
    first_failing: list[Element]
    worst: list[Element]
    difference: Difference
    kind: str


def measure_closeness(target: Readable, bench: Readable, absolute: float, relative: float, listed: int) -> Closeness:
    """Compare two tensors. An element fails if it is NaN, or off by more than `absolute + relative * |bench|`."""
    count, failing, worst = max(target.count, bench.count), 0, WorstElements(listed)
    first: list[Element] = []
    first_failing: list[Element] = []
    for compared in compare_elements(_zero_padded_blocks(target, count), _zero_padded_blocks(bench, count)):
        with np.errstate(all="ignore"):
            sizes = np.abs(compared.bench.astype(np.result_type(compared.bench, float)))
            limits = absolute + relative * np.nan_to_num(sizes, posinf=0)
        fails = np.flatnonzero(~(compared.gaps <= limits) | (compared.bench != compared.bench))
        failing += len(fails)
        first += compared.take(np.arange(min(listed - len(first), len(limits)))).elements()
        first_failing += compared.take(fails[: listed - len(first_failing)]).elements()
        worst.offer(compared, compared.gaps)
    difference = measure_blocks(
        _zero_padded_blocks(target, count), _zero_padded_blocks(bench, count), target.dtype, bench.dtype
    )
    differing = [element for element in worst.elements() if element.gap != 0]
    kind = _describe_difference(target, bench, difference.deviation, is_equal=not differing)
    return Closeness(count, failing, first, first_failing, differing, difference, kind)


def _describe_difference(target: Readable, bench: Readable, deviation: Deviation, is_equal: bool) -> str:
    """Name the kind of difference. Rounding has the diagnosis's limit for a tensor of unknown origin."""
    if target.shape != bench.shape:
        return f"{Kind.SHAPE}: {list(target.shape)} against {list(bench.shape)}"
    if is_equal:
        return "none: the values are the same"
    dtype = coarser(target.dtype, bench.dtype)
    operand = Operand(deviation, dtype, bench.shape, bench.count, deviation.scale, deviation.rms, deviation.relative_l2)
    limit = limit_of_untraced(operand, 0.0, 0.0)
    if deviation.nonfinite_mismatches:
        size = f"NaN or infinities disagree at {deviation.nonfinite_mismatches:,} of the elements"
    elif dtype.is_exact:
        size = f"{deviation.differing:,} of {bench.count:,} integers differ"
    elif operand.rms <= limit.passing and deviation.spike <= limit.spike:
        return f"rounding: a relative error of {deviation.relative_l2:.1e}, which {dtype.name} explains"
    else:
        size = describe_excess(operand, limit)
    pattern = None
    if can_be_examined(dtype, bench.shape):
        allowed = limit.passing / (limit.scale or 1)
        pattern, _ = examine_pair(_as_source(target), _as_source(bench), deviation, allowed, False)
    plain = Kind.NONFINITE if deviation.nonfinite_mismatches else Kind.UNEXPLAINED
    return f"{pattern.kind}: {size}; {pattern.text}" if pattern else f"{plain}: {size}"


def _as_source(tensor: Readable) -> Source:
    return None, "tensor", tensor.dtype.name, tensor.shape, lambda: tensor


def _zero_padded_blocks(tensor: Readable, count: int) -> Iterator[Array]:
    dtype = tensor.read_box(tuple(range(min(size, 1)) for size in tensor.shape)).dtype
    blocks = chain(tensor.blocks(), repeat(np.empty(0, dtype)))
    for start, block in zip(range(0, count, BLOCK), blocks, strict=False):
        missing = min(BLOCK, count - start) - len(block)
        yield np.concatenate([block, np.zeros(missing, dtype)]) if missing else block
