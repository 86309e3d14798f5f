"""Whether a sudden distance between two trainings has the size and the shape of one that rounding can cause."""

import math

import numpy as np

from msprobe.comparison.long_runs.distances import length
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.pooled_limits import error_through_softmax
from msprobe.diagnosis.long_runs.step_case import StepCase
from msprobe.dump.curves.model import Quantity


def explain_by_choice(case: StepCase, column: int) -> float:
    """Return the distance that a tipped choice explains from this output on, or 0 if the step does not look like one.

    A token that goes to another expert changes its own row in every later output, and leaves the others alone.
    """
    if not (case.arithmetic.has_choices and _follows_choice(case, column)):
        return 0.0
    later, size = case.distances[column : case.pair.span(Quantity.OUTPUT).stop], _size_of_tipped_rows(case)
    return tolerances.TIPPED_GRADIENT * size if np.nanmedian(later) <= size else 0.0


def explain_by_kink(case: StepCase) -> float:
    """Return the distance that a tipped kink explains in the gradients, or 0 if the step does not look like one.

    One element's gradient passes the kink on one side only, and reaches every parameter before it.
    """
    beyond = case.marked(case.excess > 1, Quantity.GRADIENT)
    first_module = case.channel(case.pair.span(Quantity.GRADIENT).stop - 1).module
    # A tipped choice may show in a router or an expert alone. Only the outputs can rule that out.
    may_be_choice = case.arithmetic.has_choices and not case.pair.span(Quantity.OUTPUT).stop
    is_alone = stands_alone(case) and case.channel(beyond[0]).module != first_module and not may_be_choice
    if not case.arithmetic.has_kinks or is_alone or _is_no_kink(case, beyond):
        return 0.0
    size = tolerances.TIPPED_ELEMENTS / math.sqrt(_fewest_elements_of_a_sample(case))
    size = min(max(size, _size_of_tipped_rows(case) * case.arithmetic.has_choices), tolerances.LARGEST_TIE)
    return size if np.median(case.distances[beyond]) <= size else 0.0


def explain_by_softmax(case: StepCase) -> float:
    """Return the distance that the error of the logits explains in all gradients, or 0 if they lie farther apart.

    In an unstable training the logits are large, and a few samples may make up a step's gradient. Their probabilities
    are then off by far more than the outputs' relative distance.
    """
    if not (case.arithmetic.has_softmax and case.pair.span(Quantity.OUTPUT).stop) or stands_alone(case):
        return 0.0
    size = float(error_through_softmax(case.pair, case.measured)[case.row])
    return size if np.median(case.distances[case.marked(case.excess > 1, Quantity.GRADIENT)]) <= size else 0.0


def stands_alone(case: StepCase) -> bool:
    """Say whether one gradient lies far apart, while all others are about as close as before."""
    excess, distances = (each[case.pair.span(Quantity.GRADIENT)] for each in (case.excess, case.distances))
    worst = int(excess.argmax())
    if len(excess) < 2 or distances[worst] < tolerances.ALONE * np.median(np.nan_to_num(np.delete(distances, worst))):
        return False
    return bool(np.delete(excess, worst).max() < max(tolerances.ONSET, excess[worst] / tolerances.ALONE**2))


def _is_no_kink(case: StepCase, beyond: list[int]) -> bool:
    """A tipped element turns the gradients behind its kink. Through clipping, it only puts one factor on the others."""
    if not case.has_full_sketches:
        return False
    sides, row = case.measured.sides, case.row
    target, bench = (side.sketches[row, beyond] / side.norms[row, beyond, None] for side in sides)
    turns = length(target - bench)
    clear = np.maximum(tolerances.CLEAR * case.limits.allowed[row, beyond], tolerances.LEAST_OUTLIER)
    is_ahead = [case.channel(column).key.name in case.arithmetic.ahead_of_kinks for column in beyond]
    if (turns > clear)[is_ahead].any():
        return True
    # The first large gradient to leap must not be merely rescaled, against the one at which the pass begins.
    factors = np.log(sides[0].norms[row] / sides[1].norms[row])
    rescaling = abs(factors[beyond] - factors[case.pair.span(Quantity.GRADIENT).start])
    is_rescaled = (rescaling > clear) & (turns < tolerances.LEAST_TURN * case.distances[beyond])
    return bool(is_rescaled[sides[0].elements[row, beyond] >= tolerances.MANY_ELEMENTS][:1].any())


def _follows_choice(case: StepCase, column: int) -> bool:
    """Say whether a choice lies shortly before an output. Outputs that are not judged do not count."""
    if not case.arithmetic.after_choices:
        return True
    judged = 0
    for earlier in range(column, case.pair.span(Quantity.OUTPUT).start - 1, -1):
        if case.channel(earlier).module in case.arithmetic.after_choices:
            return True
        judged += case.limits.allowed[case.row, earlier] < math.inf
        if judged == tolerances.OUTPUTS_AFTER_A_CHOICE:
            break
    return False


def _fewest_elements_of_a_sample(case: StepCase) -> int:
    """Go by the outputs, or else by the rows of the weights. The model's last result has no kink."""
    outputs, gradients = (
        [
            column.channel.shape
            for column in case.pair.columns[case.pair.span(quantity)]
            if len(column.channel.shape) > 1
        ]
        for quantity in (Quantity.OUTPUT, Quantity.GRADIENT)
    )
    counts = [math.prod(shape[1:]) for shape in outputs[:-1]] or [shape[0] for shape in gradients[1:]]
    return min((count for count in counts if count > 1), default=1)


def _size_of_tipped_rows(case: StepCase) -> float:
    outputs = case.pair.span(Quantity.OUTPUT)
    if not (outputs.stop and (shape := case.channel(outputs.start).shape) and shape[-1]):
        return tolerances.LARGEST_TIE
    rows = max(float(case.measured.target.elements[case.row, outputs.start]) / shape[-1], 1)
    return min(tolerances.TIPPED_ROWS / math.sqrt(rows), tolerances.LARGEST_TIE)
