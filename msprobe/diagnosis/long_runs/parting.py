"""Going through the steps of one pair of ranks, up to the first at which the runs part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.comparison.results import Kind, Verdict
from msprobe.diagnosis.long_runs import tolerances as limit
from msprobe.diagnosis.long_runs.arithmetic import find_arithmetic
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.exact_checks import ExactChecker
from msprobe.diagnosis.long_runs.limits import LimitFinder, Limits
from msprobe.diagnosis.long_runs.optimizer_settings import OptimizerSettings
from msprobe.diagnosis.long_runs.readings import Readings
from msprobe.diagnosis.long_runs.rules import RULES, StepCase
from msprobe.dump.curves.model import Quantity, Steps

_MAX_WARNINGS = 20


@dataclass(slots=True)
class Outcome:
    readings: Readings  # of the step at which the runs part, or else of each tensor's farthest step
    parting: Event | None = None
    warnings: list[Event] = field(default_factory=list)  # the first of each tensor
    drifted_at: int | None = None  # the first step whose limits are too wide to say anything


class PartingSearch:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair, is_chosen: Callable[[Steps], Flags]) -> None:
        """Steps that are not chosen only give the others their past."""
        self._pair, self._is_chosen, self._arithmetic = pair, is_chosen, find_arithmetic(pair)
        self._limits, self._checker = LimitFinder(pair, self._arithmetic), ExactChecker(pair)
        self._settings = OptimizerSettings(pair)
        self._excused_until = -1  # the step up to which distances follow from a tie
        self.outcome = Outcome(Readings(len(pair.columns)))

    def add(self, measured: Distances) -> None:
        if self.outcome.parting:
            return
        rates = self._settings.rates(measured)
        limits = self._limits.find(measured, rates)
        checks = self._checker.check(measured, self._settings.find_differing(measured, rates))
        is_chosen, is_drifted = self._is_chosen(measured.steps), self._find_drifted(limits)
        excess = np.nan_to_num(limits.excess, posinf=1e30)
        is_suspect = checks.find_steps() | (excess > 1).any(1)
        for pooled in (limits.gradient_gain, limits.update_gain, limits.update_distance):
            is_suspect |= pooled.excess > 1
        end = len(measured.steps)
        for row in np.flatnonzero(is_suspect & is_chosen).tolist():
            own = excess[row].copy()
            if is_drifted[row] or measured.steps[row] <= self._excused_until:
                own[self._pair.span(Quantity.BATCH).stop :] = 0
            self._judge(StepCase(self._pair, self._arithmetic, self._settings, measured, limits, checks, row, own))
            if self.outcome.parting:
                self.outcome.readings.keep_step(measured, limits, row)
                end = row
                break
        else:
            self.outcome.readings.keep_farthest(measured, limits, is_chosen)
        if self.outcome.drifted_at is None and (drifted := measured.steps[:end][(is_drifted & is_chosen)[:end]]).size:
            self.outcome.drifted_at = int(drifted[0])

    def _judge(self, case: StepCase) -> None:
        for event in self._apply_rules(case):
            if event.verdict is Verdict.ERROR:
                self.outcome.parting = event
                return
            known = self.outcome.warnings
            if len(known) < _MAX_WARNINGS and all(other.channel != event.channel for other in known):
                known.append(event)
            if event.kind is not Kind.CALLS:  # all that follows a tie differs too
                self._excused_until = event.step + limit.AFTER_A_TIE
                case.excess[:] = 0

    @staticmethod
    def _apply_rules(case: StepCase) -> Iterator[Event]:
        return (event._replace(rule=rule.__name__) for rule in RULES for event in rule(case))

    def _find_drifted(self, limits: Limits) -> Flags:
        """Mark the steps before which the typical gradient lay so far apart that a gross fault would not stand out."""
        span = self._pair.span(Quantity.GRADIENT)
        span = span if span.stop else self._pair.span(Quantity.OUTPUT)
        earlier = np.where(limits.earlier.count[:, span] > 0, limits.earlier.mean[:, span], np.nan)
        return median_of_numbers(earlier, 0) > limit.DRIFTED
