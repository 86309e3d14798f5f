"""What the pattern of a step's gradients says about the place and the cause of their difference."""

import numpy as np

from msprobe.comparison.long_runs.distances import length
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.step_case import SIDES, StepCase
from msprobe.dump.curves.model import Quantity


def find_end_of_shared_factor(case: StepCase, first: int) -> int | None:
    """Return the gradient that ends the factor by which the `first` that differs and those after it lie apart.

    Clipping turns a fault in the middle of the pass into a factor on the right gradients ahead of it. The result
    is None unless at least two modules have that factor.
    """
    target, bench = case.measured.sides
    columns = [column for column in _gradients_of_both_sides(case) if column >= first]
    if first not in columns or not case.pair.has_sketches:
        return None
    target_norm, bench_norm = case.norms(first)
    rest = target.sketches[case.row, columns] * (bench_norm / target_norm) - bench.sketches[case.row, columns]
    is_apart = length(rest) > tolerances.ONSET_SHARE * case.distances[first] * bench.norms[case.row, columns]
    # One gradient by itself may be mere noise, as that of the bias of an attention's keys is.
    places = np.flatnonzero(is_apart[:-1] & is_apart[1:])
    end = int(places[0]) if places.size else 0
    modules = {case.channel(column).module for column in columns[:end]}
    return columns[end] if len(modules) > 1 and is_apart[:end].mean() < tolerances.NOISY_SHARE else None


def find_start_of_factor(case: StepCase) -> int | None:
    """Return the first gradient with the factor that most have, if a whole module ahead of it has none."""
    factor, columns = case.measured.gains[Quantity.GRADIENT][case.row], _gradients_of_both_sides(case)
    if not (columns and case.is_beyond(case.limits.gradient_gain)):
        return None
    target, bench = (side.norms[case.row, columns] for side in case.measured.sides)
    place = int((abs(np.log(target / bench)) > tolerances.ONSET_SHARE * abs(np.log(factor))).argmax())
    is_later = case.channel(columns[place]).module != case.channel(columns[0]).module
    return columns[place] if is_later else None


def describe_loop_fault(case: StepCase) -> str | None:
    """Name a fault of the training loop that shows in all gradients at once, if there is evidence of one."""
    passes = [int(side.passes[case.row]) for side in case.measured.sides]
    earlier = [int(side.passes[case.row]) for side in case.checks.step_before]
    if all(passes + earlier) and passes[0] * earlier[1] != passes[1] * earlier[0]:
        return (
            f"the model's calls ahead of this update number {passes[0]} against {passes[1]}, after {earlier[0]} "
            f"against {earlier[1]} in the step before, as when one side leaves out optimizer.step()"
        )
    for side, name in enumerate(SIDES):
        if _keeps_earlier_gradients(case, side):
            return f"the {name}'s gradients still hold those of the step before, as they do without zero_grad()"
    return None


def _gradients_of_both_sides(case: StepCase) -> list[int]:
    target, bench = (side.norms[case.row] for side in case.measured.sides)
    return case.marked((np.minimum(target, bench) > 0) & np.isfinite(case.distances), Quantity.GRADIENT)


def _keeps_earlier_gradients(case: StepCase, side: int) -> bool:
    """Say whether a side's own last gradients explain the difference. Clipping leaves both factors open."""
    span = case.pair.span(Quantity.GRADIENT)
    own, other, earlier = (
        block.sketches[case.row, span].astype(float).ravel()
        for block in (case.measured.sides[side], case.measured.sides[1 - side], case.checks.step_before[side])
    )
    if not (case.has_full_sketches and np.isfinite([own, other, earlier]).all()):
        return False
    factors, left_with, *_ = np.linalg.lstsq(np.stack([other, earlier], 1), own, rcond=None)
    _, left_without, *_ = np.linalg.lstsq(other[:, None], own, rcond=None)
    return bool(left_with.size and (factors > 0).all() and left_with[0] < tolerances.UNEXPLAINED**2 * left_without[0])
