"""The step at which two `grad_probe` runs leap apart and stay apart, as they do after a wrong update.

A gradient's norm, maximum and minimum are kept exactly, so they show a distance at which no direction flips yet.
"""

import numpy as np

from msprobe.comparison.long_runs.distances import median_of_numbers
from msprobe.comparison.results import Verdict
from msprobe.diagnosis.long_runs.history import History
from msprobe.dump.curves.model import Numbers
from msprobe.gradients.gradient_pairs import Divergence, GradientPair, Gradients, Summary

_ABSENT = GradientPair(Summary(), Summary())
_ROUNDING = 3e-7  # the most by which rounding to float32 moves the ratio of two numbers that share a factor
_CLOSE = 1e-5  # stable runs in float32 measure up to 6e-6, and runs in 16 bits 1e-3 or more
_LEAP = 30.0  # on the highest distance in the steps before. Stable runs measure up to 10, apart from ties
_LARGE = 3e-4  # a smaller leap may come from another kernel of the optimizer
_LASTING_STEPS = 4
_LASTING_SHARE = 0.3  # of the leap, that each of those steps keeps. After a difference in one pass, about 0.1 is left
_STEADY_STEPS = 8  # before them, Adam's steps on gradients near zero may part correct runs


def find_lasting_leap(gradients: Gradients, rank: str, has_router: bool) -> Divergence | None:
    """Return the first such leap of two runs that were very close. It is an error if no rounding can explain it."""
    steps, names = list(gradients), {name for step in gradients.values() for name in step}
    errors = np.array([[step.get(name, _ABSENT).errors for name in names] for step in gradients.values()])
    distances = median_of_numbers(np.sqrt((errors**2).mean(2)))
    past = History().advance(distances)
    leaps = (past.count > 0) & (past.highest < _CLOSE) & (distances > _LEAP * past.highest.clip(_ROUNDING))
    for row in np.flatnonzero(leaps[:-_LASTING_STEPS]).tolist():
        is_lasting = distances[row : row + _LASTING_STEPS + 1].min() >= _LASTING_SHARE * distances[row]
        is_large = distances[row] > _LARGE
        # Runs in 16 bits may agree for long, up to the factor of clipping, and then begin to round differently.
        if not is_lasting or not _is_float32(errors[: row if is_large else row + 1]):
            continue
        reason = (
            f"their distance leaps from {past.highest[row]:.1e} to {distances[row]:.1e} and stays there, "
            f"as after another update in step {steps[row - 1]}, or with a fault from this step on"
        )
        may_be_tie = has_router or _leaves_one_alone(errors[row])
        is_fault = is_large and past.count[row] >= _STEADY_STEPS and not may_be_tie
        return Divergence(steps[row], rank, "most parameters", reason, Verdict.ERROR if is_fault else Verdict.WARNING)
    return None


def _is_float32(errors: Numbers) -> bool:
    """Say whether most gradients have differed by more than a factor, and yet by less than 16 bits can."""
    spreads = abs(errors[..., 1] - errors[..., 2])
    return bool(((spreads > _ROUNDING) & (spreads < _LARGE)).any(0).mean() > 0.5)


def _leaves_one_alone(errors: Numbers) -> bool:
    """Say whether a gradient differs only by a factor, as those ahead of a tipped kink in the backward pass do."""
    return bool((np.ptp(errors, axis=1) < _CLOSE).any())
