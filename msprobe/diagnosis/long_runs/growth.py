"""How fast two trainings are moving apart already. Around a spike of the loss, correct runs do so by leaps."""

from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, length, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.history import History, larger
from msprobe.dump.curves.model import Numbers, Quantity


class Growth(NamedTuple):
    """Each is one column, by step. A factor is a distance over its highest so far, or else 1."""

    before: Numbers  # the factor that the last steps and the weights show, ahead of this step's work
    of_outputs: Numbers  # the factor of the typical output
    typical_output: Numbers  # its distance
    of_last_output: Numbers  # the factor of the output from which the backward pass begins
    from_weights: Numbers  # the distance that a leap in the weights may add to any result
    from_weights_in_outputs: Numbers  # the same for outputs, of which a small one may be mostly its new bias


class GrowthFinder:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair) -> None:
        self._pair = pair
        self._outputs, self._gradients, self._weights, self._updates = (History() for _ in range(4))
        self._last_outputs = History()
        self._factors = History(window=tolerances.GROWTH_STEPS)

    def find(self, measured: Distances, distances: Numbers) -> Growth:
        outputs, gradients = (
            median_of_numbers(distances[:, self._pair.span(quantity)])[:, None]
            for quantity in (Quantity.OUTPUT, Quantity.GRADIENT)
        )
        last_output = median_of_numbers(distances[:, self._pair.span(Quantity.OUTPUT)][:, -1:])[:, None]
        recent = self._factors.advance(np.log(_factor(gradients, self._gradients)))
        size = self._pooled(measured.sizes, Quantity.WEIGHT)
        of_weights = _factor(self._pooled(measured.gaps, Quantity.WEIGHT) / size, self._weights)
        # The first difference of weights that were equal gives no factor to go by, so its size has to do.
        is_first_difference = of_weights >= tolerances.MOST_GROWTH
        steady_growth = np.where(is_first_difference, 1, of_weights)
        last_update = self._updates.advance(self._pooled(measured.gaps, Quantity.UPDATE) / size).last
        from_weights = np.where(of_weights > tolerances.LEAP, tolerances.WEIGHTS_GAIN * np.nan_to_num(last_update), 0)
        return Growth(
            np.minimum(larger(np.exp(recent.mean * recent.count), steady_growth), tolerances.MOST_GROWTH),
            _factor(outputs, self._outputs),
            outputs,
            _factor(last_output, self._last_outputs),
            from_weights,
            from_weights * np.where(is_first_difference, tolerances.SMALL_OUTPUT, 1),
        )

    def _pooled(self, norms: Numbers, quantity: Quantity) -> Numbers:
        return length(np.nan_to_num(norms[:, self._pair.span(quantity)]))[:, None]


def _factor(distances: Numbers, history: History) -> Numbers:
    past = history.advance(distances)
    factors: Numbers = np.minimum(larger(distances / past.highest, 1), tolerances.MOST_GROWTH)
    return np.where(past.count > 0, factors, 1)
