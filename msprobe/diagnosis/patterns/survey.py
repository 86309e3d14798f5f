"""A second pass over one suspect's tensors, for where in them the error lies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msprobe.comparison.measure.tensor_pairs import Side
from msprobe.comparison.results import ErrorMap
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK, MASK_CEILING

_MAP_ROWS, _MAP_COLUMNS = 64, 96
_KEPT = 17  # of the worst elements, and of each side's extremes
_NARROW_BITS = {"bfloat16": 8, "float16": 11}


class AxisSums(NamedTuple):
    """Sums for each index of an axis, over all other axes. `gap` is target minus bench."""

    gap: Array
    gap_squares: Array
    bench_squares: Array
    target_squares: Array
    gap_times_bench: Array


class Survey:
    """Sums of the error along each axis, in units of `unit` so that no square overflows. Masks count as zeros."""

    def __init__(self, target: Side, bench: Side, deviation: Deviation) -> None:
        self.shape = bench.stored.shape
        self.count = bench.stored.count
        self.unit = max(deviation.peak, deviation.max_abs) or 1.0
        self.last_axis = max((axis for axis, size in enumerate(self.shape) if size > 1), default=0)
        width = self.shape[self.last_axis] if self.shape else 1
        height = self.count // width

        self.worst_gaps, self.worst_places = np.empty(0), np.empty(0, np.int64)  # the largest first
        self.extremes = [np.empty(0), np.empty(0)]  # the target's and the bench's, in rising order
        self.narrow = [set(_NARROW_BITS), set(_NARROW_BITS)]  # dtypes whose precision holds all of a side's values
        by_row, by_column = np.zeros((len(AxisSums._fields), height)), np.zeros((len(AxisSums._fields), width))
        self._steps = math.ceil(height / _MAP_ROWS), math.ceil(width / _MAP_COLUMNS)
        self._cells = np.zeros((math.ceil(height / self._steps[0]), math.ceil(width / self._steps[1])))

        top = 0
        for t, b in read_row_blocks(target, bench, width, deviation):
            self._note_values(t, b)
            t, b = t / self.unit, b / self.unit
            gap = t - b
            for index, terms in enumerate((gap, gap * gap, b * b, t * t, gap * b)):
                by_row[index, top : top + len(gap)] = terms.sum(1)
                by_column[index] += terms.sum(0)
            self._note_gaps(np.abs(gap), top)
            top += len(gap)

        self.rows = AxisSums(*by_row)
        self.total = AxisSums(*by_column.sum(1))
        self.axes = {self.last_axis: AxisSums(*by_column)}
        for axis in range(self.last_axis):
            if self.shape[axis] > 1:
                split = by_row.reshape(len(by_row), math.prod(self.shape[:axis]), self.shape[axis], -1)
                self.axes[axis] = AxisSums(*split.sum((1, 3)))

    def index_of(self, place: int) -> list[int]:
        return [int(index) for index in np.unravel_index(place, self.shape)]

    def error_map(self, scale: float) -> ErrorMap:
        cells = np.minimum(self._cells * (self.unit / (scale or self.unit)), 1e30)
        return ErrorMap(self.shape, *self._steps, tuple(map(tuple, cells.tolist())))

    def _note_gaps(self, gaps: Array, top: int) -> None:
        strips = np.maximum.reduceat(gaps, np.arange(0, gaps.shape[1], self._steps[1]), axis=1)
        np.maximum.at(self._cells, np.arange(top, top + len(gaps)) // self._steps[0], strips)
        flat = gaps.reshape(-1)
        new = np.flatnonzero(flat > (self.worst_gaps[-1] if len(self.worst_gaps) == _KEPT else -1))
        sizes, places = np.append(self.worst_gaps, flat[new]), np.append(self.worst_places, new + top * gaps.shape[1])
        order = np.argsort(-sizes, kind="stable")[:_KEPT]
        self.worst_gaps, self.worst_places = sizes[order], places[order]

    def _note_values(self, *sides: Array) -> None:
        for side, values in enumerate(sides):
            kept, flat = self.extremes[side], values.reshape(-1)
            if len(kept) == 2 * _KEPT:
                flat = flat[(flat < kept[_KEPT - 1]) | (flat > kept[_KEPT])]
            both = np.sort(np.append(kept, flat))
            self.extremes[side] = np.delete(both, np.s_[_KEPT:-_KEPT])
            self.narrow[side] = {
                name for name in self.narrow[side] if not np.any(np.frexp(values)[0] * 2 ** _NARROW_BITS[name] % 1)
            }


def read_row_blocks(target: Side, bench: Side, width: int, deviation: Deviation) -> Iterator[tuple[Array, Array]]:
    """Give both tensors in blocks of whole rows. Where NaN or infinities disagree, give ones there against zeros."""
    length = max(BLOCK // width, 1) * width
    for blocks in zip(target.blocks(length), bench.blocks(length), strict=True):
        t, b = (block.astype(np.float64).reshape(-1, width) for block in blocks)
        finite = np.isfinite(t) & np.isfinite(b)
        is_mask = (np.maximum(t, b) <= MASK_CEILING) & (b < -deviation.peak)
        if deviation.nonfinite_mismatches:
            disagree = ~finite & ~is_mask & (t != b) & ~(np.isnan(t) & np.isnan(b))
            yield disagree * (max(deviation.peak, deviation.max_abs) or 1.0), np.zeros_like(b)
        else:
            yield np.where(finite & ~is_mask, t, 0), np.where(finite & ~is_mask, b, 0)
