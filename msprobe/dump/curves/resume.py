"""The step at which a process goes on, when its folder holds steps already."""

from pathlib import Path

from msprobe.dump.curves.read_parts import open_parts


def find_first_step(folder: Path, weights: int, batch: int, updates: int) -> int:
    """Return the number of a process's first step, given the checksums of its weights and of its batch.

    That is the step which began with these weights. If none did, it follows the `updates` that the optimizer counts.
    """
    same_weights: list[int] = []
    same_batch: list[int] = []
    skipped: list[int] = []
    for part in open_parts(folder):
        for records in part.read_all():
            steps, began_so = records["step"], records["weights_before"] == weights
            same_weights += [*steps[began_so].tolist(), *(steps[records["weights_after"] == weights] + 1).tolist()]
            same_batch += steps[began_so & (records["batch"] == batch)].tolist()
            skipped += steps[records["is_skipped"] > 0].tolist()
    if weights and same_weights:  # several steps begin with the same weights where updates were skipped
        return min(same_batch) if same_batch else 0 if 0 in same_weights and not updates else max(same_weights)
    for step in skipped:
        updates += step < updates
    return updates
