"""Single gradients that break their own records, however far the runs have drifted apart.

Drift moves all gradients together, and a large one keeps its place among them very steadily. So one that leaves its
place alone, in its distance and in its norm at once, shows a fault far below its usual limit.
"""

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.history import History, Past, larger
from msprobe.dump.curves.model import Numbers, Quantity


class OutlierFinder:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair, least_distance: float) -> None:
        self._span, self._least_distance = pair.span(Quantity.GRADIENT), least_distance
        self._places, self._norm_gaps = History(tolerances.RECORD_STEPS), History(tolerances.RECORD_STEPS)

    def find(self, measured: Distances, distances: Numbers, past: Past) -> Flags:
        """Mark the outliers by step and column."""
        span, (target, bench) = self._span, measured.sides
        rises = distances[:, span] / past.mean[:, span]
        shared_rise = larger(median_of_numbers(rises), 1)[:, None]
        places = np.where(past.count[:, span] >= tolerances.RECORD_STEPS // 16, rises / shared_rise, np.nan)
        norm_gaps = abs(np.log(target.norms[:, span] / bench.norms[:, span]))
        records, norm_records = self._places.advance(places), self._norm_gaps.advance(norm_gaps)
        excess = places / larger(records.highest, tolerances.LEAST_RECORD)
        is_outlier = np.zeros(distances.shape, bool)
        is_outlier[:, span] = (
            (excess > tolerances.BEYOND_RECORD)
            & (norm_gaps > tolerances.BEYOND_RECORD * norm_records.highest)
            & ((excess > 1).sum(1, keepdims=True) == 1)
            & (shared_rise < tolerances.LEAP)
            & (records.count >= tolerances.RECORD_STEPS // 2)
            & (target.elements[:, span] >= tolerances.STEADY_ELEMENTS)
            & (distances[:, span] > self._least_distance)
        )
        return is_outlier
