"""Going through the steps of one pair of ranks, up to the first at which the runs part."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, median_of_numbers
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.comparison.results import Verdict
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.arithmetic import find_arithmetic
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.exact_checks import ExactChecker
from msprobe.diagnosis.long_runs.limits import LimitFinder, Limits
from msprobe.diagnosis.long_runs.optimizer_settings import OptimizerSettings
from msprobe.diagnosis.long_runs.readings import Readings
from msprobe.diagnosis.long_runs.rules import RULES
from msprobe.diagnosis.long_runs.step_case import StepCase
from msprobe.dump.curves.model import Numbers, Quantity, Steps

_MAX_WARNINGS = 20


@dataclass(slots=True)
class PairOutcome:
    """What the search has found in one pair of ranks."""

    readings: Readings  # of the step at which the runs part, or else of each tensor's farthest step
    parting: Event | None = None
    warnings: list[Event] = field(default_factory=list)  # the first of each tensor
    drifted_at: int | None = None  # the first step whose limits are too wide for a pass
    last_limit: float = math.nan  # that of the typical gradient, in the last step


class PartingSearch:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair, is_chosen: Callable[[Steps], Flags]) -> None:
        """Steps that are not chosen only give the others their past."""
        self._pair, self._is_chosen, self._arithmetic = pair, is_chosen, find_arithmetic(pair)
        self._limits, self._checker = LimitFinder(pair, self._arithmetic), ExactChecker(pair)
        self._settings = OptimizerSettings(pair)
        self._tie: Event | None = None  # the latest warning that explains a distance
        self.outcome = PairOutcome(Readings(len(pair.columns)))

    def add(self, measured: Distances) -> None:
        if self.outcome.parting:
            return
        rates = self._settings.rates(measured)
        limits = self._limits.find(measured, rates)
        checks = self._checker.check(measured, self._settings.find_differing(measured, rates), self._limits.is_routed)
        is_chosen, drift = self._is_chosen(measured.steps), self._typical(limits, limits.earlier.mean)
        end = len(measured.steps)
        for row in np.flatnonzero((checks.find_steps() | limits.find_steps()) & is_chosen).tolist():
            excused = math.inf if drift[row] > tolerances.UNRELATED else self._excused_at(measured.steps[row])
            self._judge(StepCase(self._pair, self._arithmetic, self._settings, measured, limits, checks, row, excused))
            if self.outcome.parting:
                self.outcome.readings.keep_step(measured, limits, row)
                end = row
                break
        else:
            self.outcome.readings.keep_farthest(measured, limits, is_chosen)
        drifted = measured.steps[:end][((drift > tolerances.DRIFTED) & is_chosen)[:end]]
        if drifted.size and self.outcome.drifted_at is None:
            self.outcome.drifted_at = int(drifted[0])
        self.outcome.last_limit = float(self._typical(limits, limits.allowed)[-1])

    def _judge(self, case: StepCase) -> None:
        for event in (event._replace(rule=rule.__name__) for rule in RULES for event in rule(case)):
            if event.verdict is Verdict.ERROR:
                self.outcome.parting = event
                return
            known = self.outcome.warnings
            if len(known) < _MAX_WARNINGS and all(other.channel != event.channel for other in known):
                known.append(event)
            if event.explains > case.excused:
                self._tie, case.excused = event, event.explains

    def _excused_at(self, step: int) -> float:
        return self._tie.explains if self._tie and step <= self._tie.step + tolerances.AFTER_A_TIE else 0.0

    def _typical(self, limits: Limits, values: Numbers) -> Numbers:
        """Return each step's median over the gradients that have a past, or else over the outputs."""
        span = self._pair.span(Quantity.GRADIENT)
        span = span if span.stop else self._pair.span(Quantity.OUTPUT)
        is_judged = (limits.earlier.count[:, span] > 0) & ~self._limits.is_routed[span]
        return median_of_numbers(np.where(is_judged, values[:, span], np.nan))
