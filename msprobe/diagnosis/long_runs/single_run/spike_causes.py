"""What came just before a spike and may explain it: a large update, replaced weights, or a large output."""

from typing import NamedTuple

import numpy as np

from msprobe.diagnosis.long_runs.single_run.stretches import Stretch, past_of
from msprobe.diagnosis.long_runs.single_run.tolerances import CAUSE_JUMP, REPLACED, RISE_STEPS
from msprobe.dump.curves.model import Numbers, Quantity


class SpikeCause(NamedTuple):
    row: int
    column: int
    text: str


def find_cause(stretch: Stretch, update_growth: Numbers, row: int) -> SpikeCause | None:
    """`update_growth` is each step's update over the largest before it."""
    return _find_update(stretch, update_growth, row) or _find_weight(stretch, row) or _find_output(stretch, row)


def _find_update(stretch: Stretch, growth: Numbers, row: int) -> SpikeCause | None:
    for earlier in range(max(row - RISE_STEPS, 2 * RISE_STEPS), row):  # a warm-up multiplies the first updates
        if CAUSE_JUMP < growth[earlier] < np.inf:
            column = stretch.columns(Quantity.UPDATE)[np.nanargmax(stretch.sizes(Quantity.UPDATE)[earlier])]
            return SpikeCause(earlier, column, f"the update is {growth[earlier]:.3g} times the largest before it")
    return None


def _find_weight(stretch: Stretch, row: int) -> SpikeCause | None:
    """Return a parameter that is not what the last update left, as after a load from a wrong checkpoint."""
    block, updates = stretch.block, stretch.columns(Quantity.UPDATE)
    if not stretch.description.has_sketches or stretch.step(row - 1) != stretch.step(row) - 1:
        return None
    updates_by_name = {stretch.channels[column].key.name: column for column in updates}
    for column in stretch.columns(Quantity.WEIGHT):
        update = updates_by_name.get(stretch.channels[column].key.name)
        if update is not None and block.elements[row - 1 : row + 1, column].all():
            left = block.sketches[row - 1, [column, update], 0].sum()
            if abs(block.sketches[row, column, 0] - left) > REPLACED * block.norms[row - 1 : row + 1, column].max():
                return SpikeCause(row, column, "this weight is not what the last update left")
    return None


def _find_output(stretch: Stretch, row: int) -> SpikeCause | None:
    sizes = stretch.sizes(Quantity.OUTPUT)
    past = past_of(sizes)
    is_usual = (past.count[row] == past.count[row].max(initial=0)) & (past.highest[row] > 0)
    for place in np.flatnonzero(is_usual & (sizes[row] > CAUSE_JUMP * past.highest[row])):
        text = f"this output is {sizes[row, place] / past.mean[row, place]:.3g} times its recent size"
        return SpikeCause(row, stretch.columns(Quantity.OUTPUT)[place], text)
    return None
