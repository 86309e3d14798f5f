"""Whether an optimizer's momentum follows from its last value and the gradient.

Sketches are linear, so each run shows that by itself, however far it has drifted from the other.
"""

import numpy as np

from msprobe.comparison.long_runs.distances import length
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
        last = _direction(earlier.sketches[:, self._momenta].astype(float))
        gradient = _direction(_without(side.sketches[:, self._gradients].astype(float), last))
        rest = _without(_without(side.sketches[:, self._momenta].astype(float), last), gradient)
        norms, shares = side.norms[:, self._momenta], np.full(side.norms.shape, np.nan)
        is_large = (side.elements[:, self._momenta] >= tolerances.MANY_ELEMENTS) & (norms > tolerances.UNDERFLOWING)
        shares[:, self._momenta] = np.where(is_large & ~side.is_skipped[:, None], length(rest) / norms, np.nan)
        return shares


def _direction(sketches: Numbers) -> Numbers:
    directions: Numbers = sketches / length(sketches).clip(np.finfo(float).tiny)[..., None]
    return directions


def _without(sketches: Numbers, directions: Numbers) -> Numbers:
    rest: Numbers = sketches - np.einsum("...k,...k->...", sketches, directions)[..., None] * directions
    return rest
