"""Outputs whose norm leaps on one side.

Rounding and drift change an output's direction far more than its norm, and norms are kept exactly. So a wrong factor
shows in the norm while the distance is still within its usual limit.
"""

import numpy as np

from msprobe.comparison.long_runs.distances import Distances
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.growth import Growth
from msprobe.diagnosis.long_runs.history import WINDOW, History, larger
from msprobe.dump.curves.model import Numbers, Quantity


class RescaledOutputFinder:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair) -> None:
        self._span, self._norm_gaps = pair.span(Quantity.OUTPUT), History()

    def find_limits(self, measured: Distances, distances: Numbers, growth: Growth) -> Numbers:
        """Return, by step and output, the limit that its norm has passed, or else infinity."""
        span, (target, bench) = self._span, measured.sides
        norm_gaps = abs(target.norms[:, span] - bench.norms[:, span]) / measured.sizes[:, span]
        past = self._norm_gaps.advance(np.where(np.isnan(distances[:, span]), np.nan, norm_gaps))
        limits = larger(
            tolerances.JUMP_OF_NORMS * past.highest * growth.before, growth.from_weights, tolerances.LEAST_OUTLIER
        )
        is_rescaled = (
            (norm_gaps > larger(limits, tolerances.SCALE_SHARE * distances[:, span]))
            & (past.count >= WINDOW // 2)
            & (target.elements[:, span] >= tolerances.STEADY_ELEMENTS)
        )
        return np.where(is_rescaled, limits, np.inf)
