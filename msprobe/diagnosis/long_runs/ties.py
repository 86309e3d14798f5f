"""Whether a sudden distance between two trainings has the size and the shape of a tie that rounding has tipped."""

import math

import numpy as np

from msprobe.diagnosis.long_runs import tolerances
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
    if not case.arithmetic.has_kinks or (stands_alone(case) and case.channel(beyond[0]).module != first_module):
        return 0.0
    size = tolerances.TIPPED_ELEMENTS / math.sqrt(_fewest_elements_of_a_sample(case))
    size = min(max(size, _size_of_tipped_rows(case) * case.arithmetic.has_choices), tolerances.LARGEST_TIE)
    return size if np.median(case.distances[beyond]) <= size else 0.0


def stands_alone(case: StepCase) -> bool:
    """Say whether one gradient lies far apart, while all others are about as close as before."""
    excess, distances = (each[case.pair.span(Quantity.GRADIENT)] for each in (case.excess, case.distances))
    worst = int(excess.argmax())
    if len(excess) < 2 or distances[worst] < tolerances.ALONE * np.median(np.nan_to_num(np.delete(distances, worst))):
        return False
    return bool(np.delete(excess, worst).max() < max(tolerances.ONSET, excess[worst] / tolerances.ALONE**2))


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
