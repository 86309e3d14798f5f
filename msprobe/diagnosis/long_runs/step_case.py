"""One step of two monitored runs, as the rules see it."""

from dataclasses import dataclass

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.comparison.results import Kind, Verdict
from msprobe.core.statistics.short_sketch import BUCKETS
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.arithmetic import Arithmetic
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.exact_checks import ExactChecks
from msprobe.diagnosis.long_runs.limits import Limits
from msprobe.diagnosis.long_runs.optimizer_settings import OptimizerSettings
from msprobe.diagnosis.long_runs.pooled_limits import Pooled
from msprobe.dump.curves.model import Channel, Numbers, Quantity

SIDES = ("target", "bench")


@dataclass(slots=True)
class StepCase:
    pair: RankPair
    arithmetic: Arithmetic
    settings: OptimizerSettings
    measured: Distances  # of a block of steps, as are the next two
    limits: Limits
    checks: ExactChecks
    row: int  # of the step in its block
    excused: float  # the distance that a recent tie explains in any tensor; infinite once the runs have drifted apart

    @property
    def distances(self) -> Numbers:
        distances: Numbers = self.limits.distances[self.row]
        return distances

    @property
    def excess(self) -> Numbers:
        """Each column's distance over its limit, or 0 where it is not judged."""
        allowed = self.limits.allowed[self.row].copy()
        after_batch = slice(self.pair.span(Quantity.BATCH).stop, None)
        allowed[after_batch] = np.fmax(allowed[after_batch], self.excused)
        excess: Numbers = np.nan_to_num(self.distances / allowed)
        return excess

    @property
    def has_full_sketches(self) -> bool:
        """False for norms alone, and for the sketches that `grad_compare` makes up, which give only a distance."""
        return bool(self.measured.target.sketches.shape[-1] == BUCKETS)

    def is_beyond(self, pooled: Pooled) -> bool:
        return bool(pooled.values[self.row] > max(pooled.allowed[self.row], self.excused))

    def channel(self, column: int) -> Channel:
        return self.pair.columns[column].channel

    def norms(self, column: int) -> tuple[float, float]:
        return float(self.measured.target.norms[self.row, column]), float(self.measured.bench.norms[self.row, column])

    def marked(self, flags: Flags, quantity: Quantity | None = None) -> list[int]:
        """Return the columns that are marked, of one quantity or of all."""
        span = self.pair.span(quantity) if quantity else slice(0, None)
        return [span.start + place for place in np.flatnonzero(flags[span]).tolist()]

    def first_beyond(self, quantity: Quantity) -> int | None:
        """Return the column at which a quantity begins to differ. That may be just before it passes its limit."""
        excess = self.excess
        peak = excess[self.pair.span(quantity)].max(initial=0)
        level = min(max(peak * tolerances.ONSET_SHARE, tolerances.ONSET), 1)
        return self.marked(excess >= level, quantity)[0] if peak > 1 else None

    def describe_distance(self, column: int) -> str:
        earlier, text = self.limits.earlier, f"relative error {self.distances[column]:.1e}"
        if count := int(earlier.count[self.row, column]):
            steps = f"the {count} steps" if count > 1 else "the step"
            return f"{text}, after at most {earlier.highest[self.row, column]:.1e} in {steps} before"
        return f"{text}, where rounding explains {self.limits.allowed[self.row, column]:.1e}"

    def error(self, column: int, kind: Kind, reason: str) -> Event:
        return Event(int(self.measured.steps[self.row]), self.pair.rank, self.channel(column), kind, "", reason)

    def warning(self, column: int, reason: str, explains: float = 0.0) -> Event:
        """Return an event that correct runs may have too, and that `explains` such a distance in what follows."""
        return self.error(column, Kind.UNEXPLAINED, reason)._replace(verdict=Verdict.WARNING, explains=explains)

    def error_if_clear(self, column: int, quantity: Quantity, kind: Kind, reason: str) -> Event:
        """Among the many parameters and steps of a training, one may just pass its limit by chance."""
        if self.excess[self.pair.span(quantity)].max() >= tolerances.CLEAR:
            return self.error(column, kind, reason)
        return self.warning(column, f"{reason}, but only just", float(self.distances[column]))
