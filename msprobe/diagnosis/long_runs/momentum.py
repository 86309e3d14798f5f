"""Whether an optimizer's momentum follows from its last value and the gradient.

Sketches are linear, so each run shows that by itself, however far it has drifted from the other.
"""

import numpy as np

from msprobe.comparison.long_runs.distances import dot
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.optimizer_settings import MOMENTA
from msprobe.dump.curves.model import Block, Numbers, Quantity


class MomentumChecker:
    def __init__(self, pair: RankPair) -> None:
        gradients = pair.places_of(Quantity.GRADIENT, slice(None))
        is_momentum = np.array([column.channel.key.state in MOMENTA for column in pair.columns], bool)
        self._momenta = np.flatnonzero(is_momentum & (gradients >= 0))
        self._gradients = gradients[self._momenta]

    def measure_rest(self, side: Block, earlier: Block) -> Numbers:
        """Return, by step and column, the share of a momentum that no weighted sum of those two gives, or else NaN."""
        momentum, last, gradient = (
            block.sketches.take(columns, axis=1).astype(float)
            for block, columns in ((side, self._momenta), (earlier, self._momenta), (side, self._gradients))
        )
        # Least squares, by taking away the part along the last value, and then that along the rest of the gradient.
        last_square, shared, along_last = dot(last, last), dot(last, gradient), dot(momentum, last)
        gradient_square = dot(gradient, gradient) - _ratio(shared**2, last_square)
        along_gradient = dot(momentum, gradient) - _ratio(shared * along_last, last_square)
        explained = _ratio(along_last**2, last_square) + _ratio(along_gradient**2, gradient_square)
        rest = np.sqrt(abs(dot(momentum, momentum) - explained))
        norms, shares = side.norms[:, self._momenta], np.full(side.norms.shape, np.nan)
        is_large = (side.elements[:, self._momenta] >= tolerances.MANY_ELEMENTS) & (norms > tolerances.UNDERFLOWING)
        shares[:, self._momenta] = np.where(is_large & ~side.is_skipped[:, None], rest / norms, np.nan)
        return shares


def _ratio(numerator: Numbers, denominator: Numbers) -> Numbers:
    return np.where(denominator > 0, numerator / denominator, 0)
