"""How far rounding explains that two trainings lie apart, for each step and tensor.

Two correct runs drift apart, but gradually. So a tensor's limit is a multiple of its own distance in the steps before.
Where it has no such past, the limit follows from the dtype, and from the tensors that the step computed before it.
"""

from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, length, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.arithmetic import Arithmetic, epsilon_of
from msprobe.diagnosis.long_runs.comparable import find_comparable, find_routed
from msprobe.diagnosis.long_runs.growth import Growth, GrowthFinder
from msprobe.diagnosis.long_runs.history import History, Past, larger
from msprobe.diagnosis.long_runs.outliers import OutlierFinder
from msprobe.diagnosis.long_runs.pooled_limits import Pooled, PooledLimitFinder
from msprobe.diagnosis.long_runs.rescaled_outputs import RescaledOutputFinder
from msprobe.diagnosis.long_runs.rescaled_weights import RescaledWeightFinder
from msprobe.diagnosis.long_runs.update_limits import UpdateLimitFinder
from msprobe.dump.curves.model import Numbers, Quantity


class Limits(NamedTuple):
    """Relative L2 distances by step and column. A distance is NaN where the tensor is not judged."""

    distances: Numbers  # for gradients, without the factor that they all share
    allowed: Numbers
    earlier: Past  # of `distances`
    is_outlier: Flags
    weight_factors: Numbers  # by step, and NaN except where the weights first differ mostly by a factor
    gradient_gain: Pooled
    update_gain: Pooled
    update_distance: Pooled

    def find_steps(self) -> Flags:
        """Mark the steps in which anything lies beyond its limit."""
        pooled = self.gradient_gain, self.update_gain, self.update_distance
        is_beyond = (self.distances > self.allowed) | self.is_outlier
        marks = [is_beyond.any(1), ~np.isnan(self.weight_factors), *(each.values > each.allowed for each in pooled)]
        found: Flags = np.any(marks, axis=0)
        return found


class LimitFinder:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair, arithmetic: Arithmetic) -> None:
        self._pair, self._epsilon, self._has_choices = pair, arithmetic.epsilon, arithmetic.has_choices
        self._own_epsilons = np.array([epsilon_of(column) for column in pair.columns])
        self._jump = tolerances.JUMP if pair.has_sketches else tolerances.JUMP_OF_NORMS
        self._updates = UpdateLimitFinder(pair, self._epsilon, self._own_epsilons)
        self._pooled = PooledLimitFinder(pair, self._epsilon, self._jump, self._updates)
        self._outliers = OutlierFinder(pair, max(tolerances.LEAST_GRADIENT * self._epsilon, tolerances.LEAST_OUTLIER))
        self._growth, self._distances, self._gaps = GrowthFinder(pair), History(), History()
        self._rescaled_outputs, self._rescaled_weights = RescaledOutputFinder(pair), RescaledWeightFinder(pair)
        self._sizes = History(window=1)
        self.is_routed = np.zeros(len(pair.columns), bool)  # of an expert, which gets the tokens that a router chooses

    def find(self, measured: Distances, rates: Numbers) -> Limits:
        span = self._pair.span
        whole = np.where(find_comparable(self._pair, measured), measured.relative, np.nan)
        distances = self._without_gradient_gain(measured, whole)
        past, growth = self._distances.advance(distances), self._growth.find(measured, distances)
        allowed = self._from_past(measured, distances, past, growth)

        leaves_zero = self._find_leaving_zero(measured, past)
        is_new, inherited = (past.count < tolerances.SHORTEST_PAST) | leaves_zero, growth.from_weights
        outputs = distances[:, span(Quantity.OUTPUT)]
        # Outputs that were mostly equal may begin to round differently at any step.
        is_new_behind_outputs = is_new | (
            (growth.of_outputs > tolerances.LEAP) & (growth.typical_output < tolerances.FIRST_OUTPUT * self._epsilon)
        )
        for_updates = self._updates.for_updates(measured, whole, is_new_behind_outputs, rates)
        further = {
            Quantity.BATCH: self._own_epsilons[span(Quantity.BATCH)],
            # Later weights follow from the updates, and `exact_checks` finds those that do not.
            Quantity.WEIGHT: np.where(past.count > 0, np.inf, self._own_epsilons)[:, span(Quantity.WEIGHT)],
            Quantity.OUTPUT: larger(
                self._for_outputs(outputs, is_new[:, span(Quantity.OUTPUT)]), growth.from_weights_in_outputs
            ),
            Quantity.LOSS: larger(is_new[:, span(Quantity.LOSS)] * tolerances.FIRST_LOSS * self._epsilon, inherited),
            Quantity.GRADIENT: larger(
                self._for_gradients(measured, distances, is_new_behind_outputs),
                np.where(growth.of_outputs > tolerances.LEAP, tolerances.FIRST_GRADIENT * growth.typical_output, 0),
                inherited,
            ),
            Quantity.STATE: self._updates.for_states(whole, for_updates),
            Quantity.UPDATE: for_updates,
        }
        for quantity, limits in further.items():
            allowed[:, span(quantity)] = larger(allowed[:, span(quantity)], limits)
        of_norms = self._rescaled_outputs.find_limits(measured, distances, growth)
        allowed[:, span(Quantity.OUTPUT)] = np.minimum(allowed[:, span(Quantity.OUTPUT)], of_norms)
        for own in map(span, (Quantity.OUTPUT, Quantity.GRADIENT)):
            allowed[:, own] = larger(allowed[:, own], np.where(leaves_zero[:, own], self._for_leaving_zero(whole), 0))
        for own in map(span, (Quantity.GRADIENT, Quantity.STATE, Quantity.UPDATE) if self._pair.has_sketches else ()):
            allowed[:, own] *= larger(tolerances.FEW_ELEMENTS / np.sqrt(measured.target.elements[:, own].clip(1)), 1)
        if self._has_choices:
            self.is_routed |= find_routed(self._pair, measured)
        allowed[:, self.is_routed], allowed[:, self._pair.is_exact] = np.inf, tolerances.EXACT
        is_outlier = self._outliers.find(measured, distances, past) & ~self.is_routed & self._pair.has_sketches
        pooled = self._pooled.find(measured, distances, growth)
        return Limits(distances, allowed, past, is_outlier, self._rescaled_weights.find(measured), *pooled)

    def _from_past(self, measured: Distances, distances: Numbers, past: Past, growth: Growth) -> Numbers:
        # A small tensor's terms may cancel in one step, which leaves its error as it was.
        usual = self._gaps.advance(distances * measured.sizes).mean / measured.sizes
        allowed = self._jump * larger(past.highest, usual)
        for quantity in (Quantity.OUTPUT, Quantity.LOSS, Quantity.GRADIENT):
            allowed[:, self._pair.span(quantity)] *= growth.before
        for quantity in (Quantity.GRADIENT, Quantity.STATE, Quantity.UPDATE):
            allowed[:, self._pair.span(quantity)] *= larger(growth.of_outputs, growth.of_last_output)
        return larger(allowed, tolerances.NEGLIGIBLE)

    def _find_leaving_zero(self, measured: Distances, past: Past) -> Flags:
        """Mark the tensors that were zero on both sides in the step before, and are so on neither now."""
        was_zero = (self._sizes.advance(measured.sizes).last == 0) & (past.last == 0)
        leaves_zero: Flags = was_zero & (measured.target.norms > 0) & (measured.bench.norms > 0)
        return leaves_zero

    def _for_leaving_zero(self, distances: Numbers) -> Numbers:
        """A weight that begins at zero, as one of LoRA does, is then all update, and passes that error on in full."""
        weights = distances[:, self._pair.span(Quantity.WEIGHT)]
        farthest = np.fmax.reduce(weights, axis=1, initial=np.nan, keepdims=True)
        return np.where(np.isnan(farthest), np.inf, tolerances.JUMP * farthest)

    def _without_gradient_gain(self, measured: Distances, whole: Numbers) -> Numbers:
        """Clipping spreads the error of one gradient over all, as a factor. That factor is judged by itself."""
        span, gains = self._pair.span(Quantity.GRADIENT), measured.gains[Quantity.GRADIENT][:, None]
        target, bench = measured.sides
        if self._pair.has_sketches:
            gaps = length(target.sketches[:, span] / gains[..., None].astype(np.float32) - bench.sketches[:, span])
        else:
            gaps = abs(target.norms[:, span] / gains - bench.norms[:, span])
        rest = gaps / np.maximum(target.norms[:, span] / gains, bench.norms[:, span])
        distances = whole.copy()
        distances[:, span] = np.where(rest < whole[:, span], rest, whole[:, span])
        return distances

    def _for_outputs(self, outputs: Numbers, is_new: Flags) -> Numbers:
        first = larger(tolerances.FIRST_GAIN * _highest_before(outputs), self._first_output)
        return np.where(is_new, first, tolerances.LEAST_OUTPUT * self._epsilon)

    def _for_gradients(self, measured: Distances, distances: Numbers, is_new: Flags) -> Numbers:
        span = self._pair.span(Quantity.GRADIENT)
        rms = measured.sizes[:, span] / np.sqrt(np.maximum(*(side.elements[:, span] for side in measured.sides)))
        # A gradient far below the typical one may be what is left of terms that cancel, as for a bias before a norm.
        cancelled = larger(median_of_numbers(np.where(rms > 0, rms, np.nan), 0)[:, None] / rms, 1)
        outputs = np.fmax.reduce(distances[:, self._pair.span(Quantity.OUTPUT)], axis=1, initial=0, keepdims=True)
        noise = larger(np.minimum(outputs, self._first_output), self._epsilon)
        earlier = _highest_before(np.where(cancelled < tolerances.MOSTLY_CANCELLED, distances[:, span], 0))
        first = larger(
            tolerances.FIRST_GRADIENT * noise * cancelled,
            tolerances.FIRST_GAIN * earlier,
            tolerances.LEAST_FIRST_GRADIENT,
        )
        return np.where(is_new[:, span], first, tolerances.LEAST_GRADIENT * self._epsilon)

    @property
    def _first_output(self) -> float:
        return max(tolerances.FIRST_OUTPUT * self._epsilon, tolerances.LEAST_FIRST_OUTPUT)


def _highest_before(values: Numbers) -> Numbers:
    """Return, for each column, the highest value in the columns to its left."""
    shifted = np.concatenate([np.zeros((len(values), 1)), values], axis=1)[:, :-1]
    return np.fmax.accumulate(shifted, axis=1)
