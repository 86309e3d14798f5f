"""The step at which a process goes on, when its folder holds steps already."""

import logging
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.dump.curves.read_parts import open_parts

log = logging.getLogger("msprobe")


class Beginning(NamedTuple):
    """What a process knows in its first step."""

    weights: int  # the checksums that the step's record will have; 0 if there is nothing to sum
    batch: int
    updates: int  # the earlier ones, as the optimizer counts them


def find_first_step(folder: Path, beginning: Beginning) -> int:
    """Return the step that began with the same weights. If none did, return the one after the earlier updates."""
    same_weights: list[int] = []
    same_batch: list[int] = []
    skipped: list[int] = []
    try:
        for records in (records for part in open_parts(folder) for records in part.read_all()):
            steps, began_so = records["step"], records["weights_before"] == beginning.weights
            ended_so = records["weights_after"] == beginning.weights
            same_weights += [*steps[began_so].tolist(), *(steps[ended_so] + 1).tolist()]
            same_batch += steps[began_so & (records["batch"] == beginning.batch)].tolist()
            skipped += steps[records["is_skipped"] > 0].tolist()
    except UserError as error:  # the steps ahead of the damage still count
        log.warning("%s", error.cause)
    counted = beginning.updates
    for step in skipped:
        counted += step < counted
    if not (beginning.weights and same_weights):
        return counted
    # Several steps begin with the same weights where updates were skipped, or the learning rate was 0.
    candidates = same_batch or same_weights
    is_counted_right = counted in candidates and (counted == 0 or counted not in skipped)
    return counted if is_counted_right else max(candidates)


def is_continued_at(folder: Path, step: int) -> bool:
    """Say whether the run in a folder has steps ahead of this one. If not, what begins here is another run."""
    try:
        parts = open_parts(folder)
    except UserError:  # new steps would not open beside the damaged ones
        return False
    return bool(parts) and parts[0].steps.start < step
