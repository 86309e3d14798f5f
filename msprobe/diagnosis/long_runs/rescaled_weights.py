"""Weights that shrink faster on one side, as they do under another weight decay.

No single update shows so little in a coarse dtype. But drift turns a matrix and keeps its norm, which is kept exactly.
"""

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.dump.curves.model import Numbers, Quantity


class RescaledWeightFinder:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair) -> None:
        self._span, self._is_done = pair.span(Quantity.WEIGHT), not pair.has_sketches

    def find(self, measured: Distances) -> Numbers:
        """Return the factor between the two sides' weights at the first step that shows one, and NaN at all others."""
        found = np.full(len(measured.steps), np.nan)
        if self._is_done:
            return found
        span, (target, bench) = self._span, measured.sides
        is_large = target.elements[:, span] >= tolerances.STEADY_ELEMENTS
        target_norms, bench_norms = (np.where(is_large, side.norms[:, span], np.nan) for side in (target, bench))
        factors = median_of_numbers(target_norms / bench_norms)
        shares = median_of_numbers(abs(target_norms - bench_norms) / measured.gaps[:, span])
        rows = np.flatnonzero((shares > tolerances.SCALE_SHARE) & (abs(factors - 1) > tolerances.LEAST_SHRINKING))[:1]
        found[rows], self._is_done = factors[rows], bool(rows.size)
        return found
