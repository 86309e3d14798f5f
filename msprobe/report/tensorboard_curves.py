"""A monitored run's curves for TensorBoard, with a folder for each rank."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from msprobe.diagnosis.long_runs.single_run.stretches import losses_of, step_blocks
from msprobe.dump.curves.model import Block, Curves, Description, Quantity, Ranks
from msprobe.report.tensorboard_events import write_scalar_events

MAX_POINTS = 1000  # of one tensor's curve, which is as many as TensorBoard shows by default
_Point = tuple[str, int, float]


def write_curves(folder: Path, ranks: Ranks) -> None:
    for rank, curves in ranks.items():
        write_scalar_events(folder / f"rank{rank}", _points_of(curves))


def _points_of(curves: Curves) -> Iterator[_Point]:
    description = curves.description
    stride = -(-len(description.steps) // MAX_POINTS)
    for steps in step_blocks(description.steps, len(description.channels)):
        block = curves.read(steps)
        yield from _points_of_whole(description, block)
        yield from _points_of_tensors(description, block, stride)


def _points_of_whole(description: Description, block: Block) -> Iterator[_Point]:
    """Yield, for every step, the loss, its scale, the learning rates and the norm of all gradients together."""
    quantities = np.array([channel.key.quantity for channel in description.channels])
    is_present, is_gradient = block.elements > 0, quantities == Quantity.GRADIENT
    lines = {  # each with the steps that have it
        "loss": (losses_of(description, block), is_present[:, quantities == Quantity.LOSS].any(1)),
        "loss_scale": (block.loss_scales, block.loss_scales != 1),
        "gradient_norm": (
            np.hypot.reduce(block.norms[:, is_gradient].astype(float), 1),
            is_present[:, is_gradient].any(1),
        ),
    }
    for (group, name), values in zip(description.settings, block.settings.T, strict=True):
        if name == "lr":
            lines[f"lr/group{group}"] = values, ~np.isnan(values)
    for row, step in enumerate(block.steps.tolist()):
        yield from ((tag, step, float(values[row])) for tag, (values, has) in lines.items() if has[row])


def _points_of_tensors(description: Description, block: Block, stride: int) -> Iterator[_Point]:
    """Yield each tensor's largest norm in every `stride` steps, so that a spike or a NaN still shows."""
    keys = [channel.key for channel in description.channels]
    tags = ["/".join(filter(None, (quantity.value, name or "(model)", state))) for quantity, name, state in keys]
    for first in range(0, len(block.steps), stride):
        norms, step = block.norms[first : first + stride].max(0).tolist(), int(block.steps[first])
        for column in np.flatnonzero(block.elements[first : first + stride].any(0)).tolist():
            if keys[column].quantity is not Quantity.LOSS:
                yield tags[column], step, norms[column]
