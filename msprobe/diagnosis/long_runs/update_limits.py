"""What an optimizer's state and update may inherit from the step's gradients, and from the rounding of the weights."""

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, dot, length
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.core.statistics.short_sketch import BUCKETS
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.history import larger
from msprobe.diagnosis.long_runs.optimizer_settings import MEANS_OF_SQUARES, MOMENTA
from msprobe.dump.curves.model import Numbers, Quantity

_MEANS_OF_GRADIENTS = frozenset({*MOMENTA, *MEANS_OF_SQUARES})


class UpdateLimitFinder:
    """Its results are relative L2 distances, by step and by the columns of one quantity."""

    def __init__(self, pair: RankPair, epsilon: float, own_epsilons: Numbers) -> None:
        self._states, self._updates = pair.span(Quantity.STATE), pair.span(Quantity.UPDATE)
        self._epsilon, self._own_epsilons = epsilon, own_epsilons
        self._gradient_of_state = pair.places_of(Quantity.GRADIENT, self._states)
        self._update_of_state = pair.places_of(Quantity.UPDATE, self._states)
        self._gradient_of_update = pair.places_of(Quantity.GRADIENT, self._updates)
        self._weight_of_update = pair.places_of(Quantity.WEIGHT, self._updates)
        self._is_flat = np.array([len(column.channel.shape) < 2 for column in pair.columns[self._updates]], bool)
        states = {column.channel.key.state for column in pair.columns[self._states]}
        settings = {setting.name for setting in pair.target.description.settings}
        self._is_sgd = "dampening" in settings and states <= {"momentum_buffer"}  # its update is linear in the gradient
        # RMSprop keeps the momentum of its updates under the name that SGD has for that of its gradients.
        means = _MEANS_OF_GRADIENTS - {"momentum_buffer"} if "square_avg" in states else _MEANS_OF_GRADIENTS
        self._is_mean_of_gradients = np.array([each.channel.key.state in means for each in pair.columns[self._states]])

    def for_states(self, distances: Numbers, for_updates: Numbers) -> Numbers:
        """A state that is no mean of gradients may be one of updates, and then varies as they do."""
        gradients = self._of_gradients(distances, self._gradient_of_state)
        of_updates = np.full((len(distances), distances.shape[1] + 1), np.inf)  # column -1 is for unwatched updates
        of_updates[:, self._updates] = for_updates
        return larger(
            tolerances.STATE_GAIN * gradients,
            self._own_epsilons[self._states],
            np.where(self._is_mean_of_gradients, 0, of_updates[:, self._update_of_state]),
        )

    def for_updates(self, measured: Distances, distances: Numbers, is_new: Flags, rates: Numbers) -> Numbers:
        span, gradients = self._updates, self._of_gradients(distances, self._gradient_of_update)
        few_elements = tolerances.FLIPPED / np.sqrt(measured.target.elements[:, span])
        rounding = self.rounding_of_weights(measured) * np.where(is_new[:, span], 1, np.minimum(few_elements, 1))
        allowed = larger(
            tolerances.STATE_GAIN * gradients, rounding, self.of_weights(measured, tolerances.SKETCH_ERROR)
        )
        if self._is_sgd:
            return allowed
        # Adam moves an element whose gradient is near zero by the whole learning rate, to whichever side rounding puts
        # it. A bias may have many such elements, as that of an attention's keys does.
        flipped = larger(tolerances.FLIPPED * rates[:, span] / measured.sizes[:, span], few_elements)
        first = np.where(self._is_flat, np.inf, self.for_first_update(gradients))
        is_idle = np.minimum(*(side.norms[:, span] for side in measured.sides)) == 0
        is_no_flip = is_idle | self._find_decayed(measured)
        return np.where(is_no_flip, allowed, larger(allowed, flipped, np.where(is_new[:, span], first, 0)))

    def _find_decayed(self, measured: Distances) -> Flags:
        """Mark the updates whose difference lies along the weights, as that of another weight decay does."""
        target, bench = measured.sides
        weights, updates = bench.sketches[:, self._weight_of_update], bench.sketches[:, self._updates]
        differences = target.sketches[:, self._updates] - updates
        is_along: Flags = _cosines(differences, weights) > tolerances.PARALLEL
        is_along &= (_cosines(updates, weights) < tolerances.PARALLEL) & (bench.elements[:, self._updates] > BUCKETS)
        return is_along

    def for_first_update(self, gradients: Numbers) -> Numbers:
        """Return what follows from the gradients' distance while the optimizer has no past to average over."""
        return gradients if self._is_sgd else tolerances.FIRST_UPDATE * np.sqrt(gradients)

    def rounding_of_weights(self, measured: Distances) -> Numbers:
        """Return how far two updates lie apart if each weight is rounded once, in another direction."""
        return self.of_weights(measured, larger(2 * self._own_epsilons[self._updates], tolerances.SKETCH_ERROR))

    def of_weights(self, measured: Distances, share: Numbers | float) -> Numbers:
        """Express a share of the weights' norm as a distance of their updates."""
        distances: Numbers = share * measured.sizes[:, self._weight_of_update] / measured.sizes[:, self._updates]
        return distances

    def _of_gradients(self, distances: Numbers, places: Numbers) -> Numbers:
        """Return the distances of these columns. One that is -1 stands for a gradient that was not watched."""
        unknown = tolerances.FIRST_GRADIENT * self._epsilon
        return np.where(places < 0, unknown, larger(distances[:, places], self._epsilon))


def _cosines(first: Numbers, second: Numbers) -> Numbers:
    cosines: Numbers = abs(dot(first, second)) / length(first) / length(second)
    return cosines
