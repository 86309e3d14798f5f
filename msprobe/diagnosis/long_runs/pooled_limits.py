"""Measures of all parameters together, with their limits. A fault that they share shows far below the noise of one."""

import math
from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.growth import Growth
from msprobe.diagnosis.long_runs.history import History, larger
from msprobe.diagnosis.long_runs.update_limits import UpdateLimitFinder
from msprobe.dump.curves.model import Numbers, Quantity


class Pooled(NamedTuple):
    """By step. A gain is measured as the size of its logarithm."""

    values: Numbers
    allowed: Numbers


def error_through_softmax(pair: RankPair, measured: Distances) -> Numbers:
    """Return each step's relative error of a probability, if the last watched output is the logits of a softmax."""
    last = pair.span(Quantity.OUTPUT).stop - 1
    errors: Numbers = (
        tolerances.LARGEST_LOGIT_ERROR * measured.gaps[:, last] / np.sqrt(measured.target.elements[:, last])
    )
    return errors


class PooledLimitFinder:
    def __init__(self, pair: RankPair, epsilon: float, jump: float, updates: UpdateLimitFinder) -> None:
        self._pair, self._epsilon, self._jump, self._updates = pair, epsilon, jump, updates
        self._histories = History(), History(), History()

    def find(self, measured: Distances, distances: Numbers, growth: Growth) -> list[Pooled]:
        """Return the gain of the gradients, the gain of the updates, and the typical distance of the updates."""
        gradients, gradient_gain = self._measure(measured, distances, Quantity.GRADIENT)
        updates, update_gain = self._measure(measured, distances, Quantity.UPDATE)
        noise = larger(gradients, self._epsilon)
        passed_on = tolerances.STATE_GAIN * larger(noise, gradient_gain)
        rounding = median_of_numbers(self._updates.rounding_of_weights(measured), 0)
        # The gain of the updates comes from their sketches, so the rest of their distance makes it uncertain.
        span = self._pair.span(Quantity.UPDATE)
        rest = np.sqrt((updates**2 - np.expm1(-update_gain) ** 2).clip(0))
        rest = larger(rest, median_of_numbers(self._updates.of_weights(measured, tolerances.SKETCH_ERROR), 0))
        spread = tolerances.GAIN_SPREAD * rest / math.sqrt(max(span.stop - span.start, 1))
        through_loss = self._gain_through_loss(measured, distances)
        measures = (  # each with its least limit, and its limit for a first step
            (gradient_gain, tolerances.GAIN_NOISE * larger(noise, through_loss), tolerances.FIRST_GAIN * noise),
            (update_gain, larger(noise, 2 * gradient_gain, spread), passed_on),
            (updates, passed_on, larger(self._updates.for_first_update(noise), rounding)),
        )
        pooled, jump = [], self._jump * (growth.before * growth.of_outputs)[:, 0]
        for history, (values, least, first) in zip(self._histories, measures, strict=True):
            past = history.advance(values)
            if_new = np.where(past.count < tolerances.SHORTEST_PAST, first, 0)
            allowed = larger(jump * past.highest, least, if_new, growth.from_weights[:, 0], tolerances.NEGLIGIBLE)
            pooled.append(Pooled(values, allowed))
        return pooled

    def _gain_through_loss(self, measured: Distances, distances: Numbers) -> Numbers | float:
        """A softmax turns the absolute error of the last output into a factor on a small loss, and on its gradients."""
        outputs, loss = self._pair.span(Quantity.OUTPUT), self._pair.span(Quantity.LOSS)
        if not (outputs.stop or loss.stop):
            return tolerances.UNSEEN_LOGITS * median_of_numbers(distances[:, self._pair.span(Quantity.GRADIENT)])
        if not (outputs.stop and loss.stop):
            return 0.0
        target, bench = (side.norms[:, loss.start] for side in measured.sides)
        of_loss = np.where(np.isnan(distances[:, loss.start]), np.nan, abs(np.log(target / bench)))
        gains: Numbers = np.minimum(error_through_softmax(self._pair, measured), of_loss)
        return gains

    def _measure(self, measured: Distances, distances: Numbers, quantity: Quantity) -> tuple[Numbers, Numbers]:
        typical = median_of_numbers(distances[:, self._pair.span(quantity)])
        return typical, np.where(np.isnan(typical), np.nan, abs(np.log(measured.gains[quantity])))
