"""How far rounding explains that two trainings lie apart, for each step and tensor.

Two correct runs drift apart, but gradually. So a tensor's limit is a multiple of its own distance in the steps before.
Where it has no such past, the limit follows from the dtype, and from the tensors that the step computed before it.
"""

import math
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, exact_columns, length, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances as limit
from msprobe.diagnosis.long_runs.arithmetic import Arithmetic, epsilon_of
from msprobe.diagnosis.long_runs.history import History, Past
from msprobe.dump.curves.model import Numbers, Quantity


class Pooled(NamedTuple):
    """A measure of all parameters together, by step."""

    values: Numbers
    allowed: Numbers

    @property
    def excess(self) -> Numbers:
        return self.values / self.allowed


class Limits(NamedTuple):
    """Relative L2 distances by step and column. A distance is NaN where the tensor is not judged."""

    distances: Numbers  # for gradients, without the factor that they all share
    allowed: Numbers
    earlier: Past  # of `distances`
    gradient_gain: Pooled  # as the size of a logarithm, as is the next
    update_gain: Pooled
    update_distance: Pooled

    @property
    def excess(self) -> Numbers:
        return self.distances / self.allowed


class LimitFinder:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair, arithmetic: Arithmetic) -> None:
        self._pair, self._epsilon, self._has_choices = pair, arithmetic.epsilon, arithmetic.has_choices
        self._span = {quantity: pair.span(quantity) for quantity in Quantity}
        self._own_epsilons = np.array([epsilon_of(column) for column in pair.columns])
        self._exact = exact_columns(pair)
        self._is_flat = np.array([len(column.channel.shape) < 2 for column in pair.columns], bool)
        self._gradient_of = {
            q: pair.places_of(Quantity.GRADIENT, self._span[q]) for q in (Quantity.STATE, Quantity.UPDATE)
        }
        self._weight_of = pair.places_of(Quantity.WEIGHT, self._span[Quantity.UPDATE])
        states = {column.channel.key.state for column in pair.columns[self._span[Quantity.STATE]]}
        self._divides_by_gradient = states != {"momentum_buffer"}  # as Adam does
        self._histories: defaultdict[str, History] = defaultdict(History)
        self._jump = limit.JUMP if pair.has_sketches else limit.JUMP_OF_NORMS
        self.is_routed = np.zeros(len(pair.columns), bool)  # of an expert, which gets the tokens that a router chooses

    def find(self, measured: Distances, rates: Numbers) -> Limits:
        raw = np.where(self._find_comparable(measured), measured.relative, np.nan)
        distances = self._without_gradient_gain(measured, raw)
        past = self._histories["distances"].advance(distances)
        # A small tensor's terms may cancel in one step, which leaves its error as it was.
        usual_gaps = self._histories["gaps"].advance(distances * measured.sizes).mean
        allowed = np.fmax(self._jump * np.fmax(past.highest, usual_gaps / measured.sizes), limit.NEGLIGIBLE)
        is_new = past.count < limit.SHORTEST_PAST

        def widen(quantity: Quantity, further: Numbers | float) -> None:
            span = self._span[quantity]
            allowed[:, span] = np.fmax(allowed[:, span], further)

        inherited = self._from_last_update(measured)
        outputs = distances[:, self._span[Quantity.OUTPUT]]
        widen(Quantity.BATCH, self._own_epsilons[self._span[Quantity.BATCH]])
        allowed[:, self._exact] = limit.EXACT
        # Later weights follow from the updates, and `exact_checks` finds those that do not.
        weights = self._span[Quantity.WEIGHT]
        widen(Quantity.WEIGHT, np.where(past.count[:, weights] > 0, np.inf, self._own_epsilons[weights]))
        widen(Quantity.OUTPUT, np.fmax(self._for_outputs(outputs, is_new), inherited))
        widen(
            Quantity.LOSS, np.fmax(inherited, is_new[:, self._span[Quantity.LOSS]] * limit.FIRST_LOSS * self._epsilon)
        )
        is_new[self._has_begun_to_differ(outputs)] = True
        widen(Quantity.GRADIENT, np.fmax(self._for_gradients(measured, distances, is_new), inherited))
        widen(Quantity.STATE, self._for_states(raw))
        widen(Quantity.UPDATE, self._for_updates(measured, raw, is_new, rates))
        pooled = self._pooled(measured, distances, raw, inherited[:, 0])
        allowed[:, self.is_routed] = np.inf
        return Limits(distances, allowed, past, *pooled)

    def _find_comparable(self, measured: Distances) -> Flags:
        """Mark the tensors whose sketches have their elements in the same order on both sides."""
        target, bench = measured.target, measured.bench
        is_comparable = np.ones(measured.gaps.shape, bool)
        is_split_alike = (target.passes == bench.passes) | (target.passes * bench.passes == 0)
        is_comparable[:, self._span[Quantity.LOSS]] = is_split_alike[:, None] & (self._pair.rank is not None)
        for quantity in (Quantity.BATCH, Quantity.OUTPUT, Quantity.LOSS):
            span = self._span[quantity]
            is_comparable[:, span] &= target.elements[:, span] == bench.elements[:, span]
            # Micro-batches follow each other in the sketch as in a whole batch, unless the sequence's axis comes first.
            is_reordered = (
                abs(target.norms[:, span] - bench.norms[:, span]) <= limit.SAME_NORM * measured.sizes[:, span]
            )
            is_reordered &= (measured.relative[:, span] > limit.GROSS) | self._exact[span] & (
                measured.gaps[:, span] > 0
            ) & (target.norms[:, span] == bench.norms[:, span])
            is_comparable[:, span] &= is_split_alike[:, None] | ~is_reordered
        self._find_routed(measured, is_split_alike)
        is_comparable[target.is_skipped | bench.is_skipped, self._span[Quantity.GRADIENT]] = False
        return is_comparable

    def _find_routed(self, measured: Distances, is_split_alike: Flags) -> None:
        span = self._span[Quantity.OUTPUT]
        if not (self._has_choices and span.stop):
            return
        target, bench = measured.target.elements[:, span], measured.bench.elements[:, span]
        shares = target / target[:, :1]
        varies = (abs(shares - shares[:1]) > 1e-3 * shares).any(0) | (target != bench)[is_split_alike].any(0)
        modules = {column.channel.module for column, own in zip(self._pair.columns[span], varies, strict=True) if own}
        self.is_routed |= [column.channel.module in modules - {""} for column in self._pair.columns]
        self.is_routed[self._span[Quantity.WEIGHT]] = False

    def _without_gradient_gain(self, measured: Distances, raw: Numbers) -> Numbers:
        """Clipping spreads the error of one gradient over all, as a factor. That factor is judged by itself."""
        span, gains = self._span[Quantity.GRADIENT], measured.gains[Quantity.GRADIENT][:, None]
        target, bench = measured.target, measured.bench
        sizes = np.maximum(target.norms[:, span] / gains, bench.norms[:, span])
        if self._pair.has_sketches:
            gaps = length(target.sketches[:, span] / gains[..., None].astype(np.float32) - bench.sketches[:, span])
        else:
            gaps = abs(target.norms[:, span] / gains - bench.norms[:, span])
        distances = raw.copy()
        distances[:, span] = np.where(gaps / sizes < raw[:, span], gaps / sizes, raw[:, span])
        return distances

    def _from_last_update(self, measured: Distances) -> Numbers:
        """Return, as a column, what the difference between the last two updates may add to any result."""
        gaps = np.nansum(measured.gaps[:, self._span[Quantity.UPDATE]] ** 2, axis=1, keepdims=True)
        weights = np.nansum(measured.sizes[:, self._span[Quantity.WEIGHT]] ** 2, axis=1, keepdims=True)
        past = self._histories["last update"].advance(np.sqrt(gaps / weights))
        # Once the weights have drifted, each tensor's own past shows what it makes of that.
        drift = np.sqrt(np.nansum(measured.gaps[:, self._span[Quantity.WEIGHT]] ** 2, axis=1, keepdims=True) / weights)
        is_leap = drift > limit.LEAP * self._histories["drift"].advance(drift).highest
        return np.where(is_leap, limit.WEIGHTS_GAIN * np.nan_to_num(past.last), 0)

    def _has_begun_to_differ(self, outputs: Numbers) -> Flags:
        """Mark the steps in which outputs that were mostly equal begin to round differently."""
        typical = median_of_numbers(outputs)
        has_begun: Flags = typical > limit.LEAP * self._histories["outputs"].advance(typical).highest
        return has_begun & (typical < limit.FIRST_OUTPUT * self._epsilon)

    def _for_outputs(self, outputs: Numbers, is_new: Flags) -> Numbers:
        first = np.fmax(
            limit.FIRST_GAIN * _highest_before(outputs),
            max(limit.FIRST_OUTPUT * self._epsilon, limit.LEAST_FIRST_OUTPUT),
        )
        return np.where(is_new[:, self._span[Quantity.OUTPUT]], first, limit.LEAST_OUTPUT * self._epsilon)

    def _for_gradients(self, measured: Distances, distances: Numbers, is_new: Flags) -> Numbers:
        span = self._span[Quantity.GRADIENT]
        root_counts = np.sqrt(np.maximum(measured.target.elements[:, span], measured.bench.elements[:, span]))
        rms = measured.sizes[:, span] / root_counts
        # What is left where the terms of a gradient cancel, as those of a bias before a norm do.
        typical = np.sqrt(median_of_numbers(np.where(rms > 0, rms, np.nan) ** 2, 0))[:, None]
        cancelled = np.fmax(typical / rms, 1)
        outputs = np.fmax.reduce(distances[:, self._span[Quantity.OUTPUT]], axis=1, initial=0)[:, None]
        noise = np.fmax(
            np.minimum(outputs, limit.FIRST_OUTPUT * self._epsilon + limit.LEAST_FIRST_OUTPUT), self._epsilon
        )
        least = np.fmax(
            limit.FIRST_GAIN * _highest_before(np.where(cancelled < 10, distances[:, span], 0)),
            limit.LEAST_FIRST_GRADIENT,
        )
        first = np.fmax(limit.FIRST_GRADIENT * noise * np.sqrt(cancelled), least)
        first = np.fmax(first, limit.CANCELLED * noise * cancelled)
        return np.where(is_new[:, span], first, limit.LEAST_GRADIENT * self._epsilon)

    def _of_gradients(self, quantity: Quantity, raw: Numbers) -> Numbers:
        """Return the distance of each parameter's gradient, for the columns of another quantity."""
        places = self._gradient_of[quantity]
        unknown = limit.FIRST_GRADIENT * self._epsilon
        return np.where(places < 0, unknown, np.fmax(raw[:, places], self._epsilon)) if len(places) else raw[:, :0]

    def _for_states(self, raw: Numbers) -> Numbers:
        own = self._own_epsilons[self._span[Quantity.STATE]]
        return _larger(limit.STATE_GAIN * self._of_gradients(Quantity.STATE, raw), own)

    def _for_updates(self, measured: Distances, raw: Numbers, is_new: Flags, rates: Numbers) -> Numbers:
        span, gradients = self._span[Quantity.UPDATE], self._of_gradients(Quantity.UPDATE, raw)
        sizes, is_new = measured.sizes[:, span], is_new[:, span]
        weights = measured.sizes[:, self._weight_of] * self._own_epsilons[span] / sizes
        few_elements = limit.FLIPPED / np.sqrt(measured.target.elements[:, span])
        allowed = _larger(limit.STATE_GAIN * gradients, weights * np.where(is_new, 2, np.minimum(few_elements, 2)))
        if not self._divides_by_gradient:
            return allowed
        # An element whose gradient is near zero moves by the whole learning rate, to whichever side rounding puts it.
        first = np.where(self._is_flat[span], np.inf, limit.FIRST_UPDATE * np.sqrt(gradients))
        flips = np.fmax(limit.FLIPPED * rates[:, span] / sizes, few_elements)
        return _larger(allowed, flips, np.where(is_new, first, 0))

    def _pooled(self, measured: Distances, distances: Numbers, raw: Numbers, inherited: Numbers) -> list[Pooled]:
        def limited(name: str, values: Numbers, least: Numbers, first: Numbers) -> Pooled:
            past = self._histories[name].advance(values)
            least = np.fmax(np.where(past.count < limit.SHORTEST_PAST, np.fmax(first, least), least), inherited)
            return Pooled(values, np.fmax(np.fmax(self._jump * past.highest, least), limit.NEGLIGIBLE))

        span = self._span[Quantity.UPDATE]
        gradients, updates = (median_of_numbers(distances[:, own]) for own in (self._span[Quantity.GRADIENT], span))
        gradient_gain, update_gain = (
            np.where(np.isnan(own), np.nan, abs(np.log(measured.gains[quantity])))
            for quantity, own in ((Quantity.GRADIENT, gradients), (Quantity.UPDATE, updates))
        )
        noise = np.fmax(gradients, self._epsilon)
        rounded = median_of_numbers(
            measured.sizes[:, self._weight_of] * self._own_epsilons[span] / measured.sizes[:, span], 0
        )
        first_update = limit.FIRST_UPDATE * np.sqrt(noise) if self._divides_by_gradient else noise
        shared = limit.STATE_GAIN * np.fmax(noise, gradient_gain)
        parameters = math.sqrt(max(span.stop - span.start, 1))
        # What the factor leaves of the updates' distance makes its estimate uncertain.
        uncertainty = np.sqrt((updates**2 - np.expm1(-update_gain) ** 2).clip(0)) * limit.GAIN_SPREAD / parameters
        return [
            limited("gradient gain", gradient_gain, limit.GAIN_NOISE * noise, limit.FIRST_GAIN * noise),
            limited(
                "update gain",
                update_gain,
                np.fmax(np.fmax(noise, 2 * gradient_gain), uncertainty),
                np.fmax(shared, rounded),
            ),
            limited("update distance", updates, shared, np.fmax(first_update, 2 * rounded)),
        ]


def _larger(first: Numbers, *others: Numbers | float) -> Numbers:
    """Return the largest of each element, leaving out NaN."""
    return reduce(np.fmax, others, first)


def _highest_before(values: Numbers) -> Numbers:
    """Return, for each column, the highest value in the columns to its left."""
    shifted = np.concatenate([np.zeros((len(values), 1)), values], axis=1)[:, :-1]
    return np.fmax.accumulate(shifted, axis=1)
