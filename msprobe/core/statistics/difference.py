"""Measurements of a tensor pair. They carry no verdict, and importing them does not import NumPy."""

import math
from typing import NamedTuple

from msprobe.core.statistics.sums import Sums


class Deviation(NamedTuple):
    """The size and shape of the target's error against the bench, for diagnosis. Mask constants are left out."""

    rms: float  # of target minus bench
    scale: float  # RMS of the bench
    peak: float  # the bench's largest magnitude
    max_abs: float
    max_relative: float
    differing: int  # elements
    nonfinite_mismatches: int = 0
    target_nonfinite: int = 0
    bench_nonfinite: int = 0
    local: float = 0.0  # the mean relative L2 error of short stretches: a few huge values cannot hide it
    spike: float = 0.0  # the worst element's error against the values around it
    gain: float = 1.0  # the factor on the bench that comes closest to the target
    offset: float = 0.0  # the mean of target minus bench
    estimated: bool = False  # from statistics, which see only part of an error
    sketched: bool = False  # an estimate that sees all of the error's size, though nothing of its shape
    nearest_zero: float = 0.0  # for an estimate: the bench's smallest magnitude, or 0 where it spans zero

    @property
    def is_partial(self) -> bool:
        """Whether this is an estimate that the true error may far exceed."""
        return self.estimated and not self.sketched

    @property
    def relative_l2(self) -> float:
        """The L2 error over the bench's norm. Infinite when the bench is all zeros and the target is not."""
        return self.rms / self.scale if self.scale else math.inf if self.rms else 0.0

    @classmethod
    def from_sums(cls, sums: Sums) -> "Deviation":
        count = max(sums.kept, 1)
        scale = sums.bench_peak * math.sqrt(sums.bench_squares / count)
        return cls(
            rms=sums.max_abs * math.sqrt(sums.gap_squares / count),
            scale=scale,
            peak=sums.bench_peak,
            max_abs=sums.max_abs,
            max_relative=sums.max_relative,
            differing=sums.differing,
            nonfinite_mismatches=sums.nonfinite_mismatches,
            target_nonfinite=sums.target_nonfinite,
            bench_nonfinite=sums.bench_nonfinite,
            local=sums.segment_errors / max(sums.live_segments, 1),
            # A block knows only its own RMS, which is no scale at all where the whole block is close to zero.
            spike=min(sums.spike, sums.spike_abs / scale) if scale else sums.spike,
            gain=sums.product / sums.bench_squares * sums.target_peak / sums.bench_peak if scale else 1.0,
            offset=sums.max_abs * (sums.gap_sum / count),
        )


class Difference(NamedTuple):
    """The table's metrics, over all elements that are finite on both sides, and the deviation to judge by."""

    cosine: float | None  # None when just one side is all zeros
    distance: float
    max_abs: float
    max_relative: float
    within_thousandth: float  # share of the elements
    within_five_thousandths: float
    nonfinite_mismatches: int
    deviation: Deviation

    @classmethod
    def from_sums(cls, whole: Sums, unmasked: Sums) -> "Difference":
        cosine: float | None = None
        if not whole.max_abs:
            cosine = 1.0
        elif whole.target_peak and whole.bench_peak:
            cosine = max(-1.0, min(1.0, whole.product / math.sqrt(whole.target_squares * whole.bench_squares)))
        return cls(
            cosine=cosine,
            distance=whole.max_abs * math.sqrt(whole.gap_squares),
            max_abs=float(whole.max_abs),
            max_relative=float(whole.max_relative),
            within_thousandth=whole.within_thousandth / whole.kept if whole.kept else 1.0,
            within_five_thousandths=whole.within_five_thousandths / whole.kept if whole.kept else 1.0,
            nonfinite_mismatches=whole.nonfinite_mismatches,
            deviation=Deviation.from_sums(unmasked),
        )
