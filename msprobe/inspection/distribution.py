"""What one tensor's values are like, from two passes in which memory does not grow with its size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.lazy import Readable


@dataclass(slots=True)
class Distribution:
    """The statistics are those of the finite elements, and of a complex tensor's magnitudes."""

    finite: int = 0
    max: float = -math.inf
    min: float = math.inf
    mean: float = 0.0
    deviation: float = 0.0
    nan: int = 0
    positive_inf: int = 0
    negative_inf: int = 0
    zeros: int = 0

    @property
    def norm(self) -> float:
        return math.hypot(self.mean, self.deviation) * math.sqrt(self.finite)

    def with_nonfinite(self) -> tuple[float, float, float]:
        """Return max, min and mean with NaN and infinities included, as NumPy gives them."""
        if self.nan or not (self.finite or self.positive_inf or self.negative_inf):
            return math.nan, math.nan, math.nan
        high, low = math.inf if self.positive_inf else self.max, -math.inf if self.negative_inf else self.min
        return high, low, self.mean + (math.inf if self.positive_inf else 0) - (math.inf if self.negative_inf else 0)


def describe(tensor: Readable) -> Distribution:
    found = Distribution()
    for block in _real_blocks(tensor):
        high, low = block.max().item(), block.min().item()
        if not (math.isfinite(high) and math.isfinite(low)):
            found.nan += int(np.count_nonzero(np.isnan(block)))
            found.positive_inf += int(np.count_nonzero(block == math.inf))
            found.negative_inf += int(np.count_nonzero(block == -math.inf))
            if not (block := block[np.isfinite(block)]).size:
                continue
            high, low = block.max().item(), block.min().item()
        found.max, found.min = max(found.max, high), min(found.min, low)
        found.zeros += int(np.count_nonzero(block == 0))
        _add_moments(found, block, _safe_divisor(low, high))
    return found


def histogram(tensor: Readable, found: Distribution, bins: int) -> tuple[Array, Array]:
    """Return the counts of the finite elements, and the edges of their bins. Few integers get a bin each."""
    if not found.finite:
        return np.zeros(0, int), np.zeros(0)
    low, high = float(found.min), float(found.max)
    if tensor.dtype.is_exact and high - low < bins and abs(high) < 2**52:
        bins, high = int(high - low) + 1, high + 1
    unit = _safe_divisor(low, high)
    span = high / unit - low / unit
    if not span:
        return np.array([found.finite]), np.array([low, high])
    counts = np.zeros(bins + 1, int)
    for block in _real_blocks(tensor):
        places = _scaled(block if found.finite == tensor.count else block[np.isfinite(block)], unit)
        places -= low / unit - 1e-9 * span  # an integer on an edge must not round into the bin below
        places *= bins / span
        counts += np.bincount(places.astype(np.intp), minlength=bins + 1)[: bins + 1]
    counts[-2] += counts[-1]  # the maximum
    return counts[:-1], np.linspace(low / unit, high / unit, bins + 1) * unit


def _add_moments(found: Distribution, block: Array, unit: float) -> None:
    """Add a block to the mean and the deviation. It works around the block's own mean, as sums of squares cancel."""
    scaled = _scaled(block, unit)
    mean = float(scaled.mean())
    scaled -= mean
    mean, deviation = mean * unit, math.sqrt(float(np.einsum("i,i", scaled, scaled)) / block.size) * unit
    new = block.size / (found.finite + block.size)
    between = (mean / 2 - found.mean / 2) * math.sqrt(4 * new * (1 - new))
    found.deviation = math.hypot(found.deviation * math.sqrt(1 - new), deviation * math.sqrt(new), between)
    found.mean = found.mean * (1 - new) + mean * new
    found.finite += block.size


def _safe_divisor(low: float, high: float) -> float:
    """Return what to divide by, so that no square overflows or underflows. Only float64 can need it."""
    peak = max(abs(low), abs(high))
    return peak if peak and not 1e-100 < peak < 1e100 else 1.0


def _scaled(block: Array, unit: float) -> Array:
    return block.astype(np.float64) if unit == 1 else block / unit


def _real_blocks(tensor: Readable) -> Iterator[Array]:
    for block in tensor.blocks():
        with np.errstate(all="ignore"):
            if block.dtype.kind == "c":
                block = np.abs(block.astype(np.complex128))
            elif block.dtype.kind not in "iu" and block.itemsize < 4:
                block = block.astype(np.uint8 if block.dtype.kind == "b" else np.float32)
        yield block
