"""One rank's steps in overlapping stretches, so that a rule can look some steps back and ahead."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from msprobe.comparison.long_runs.distances import Flags
from msprobe.diagnosis.long_runs.history import WINDOW, History, Past
from msprobe.dump.curves.model import Block, Description, Numbers, Quantity, Setting, Steps

BEHIND, AHEAD = 2 * WINDOW, WINDOW  # steps
_VALUES_AT_ONCE = 1 << 18  # steps times channels


class Stretch:
    """A rule judges the rows in `own`. The others are there to look at, and belong to the neighbouring stretches."""

    def __init__(self, description: Description, block: Block, own: slice) -> None:
        self.description, self.block, self.own = description, block, own
        self.channels = description.channels
        self._columns: dict[Quantity, list[int]] = {quantity: [] for quantity in Quantity}
        for column, channel in enumerate(self.channels):
            self._columns[channel.key.quantity].append(column)

    def columns(self, *quantities: Quantity) -> list[int]:
        return [column for quantity in quantities for column in self._columns[quantity]]

    def own_rows(self, flags: Flags) -> list[int]:
        """Return the rows of this stretch that are marked."""
        return [self.own.start + int(row) for row in np.flatnonzero(flags[self.own])]

    def step(self, row: int) -> int:
        return int(self.block.steps[row])

    def sizes(self, quantity: Quantity) -> Numbers:
        """Return norms by step and channel, with NaN for a skipped step and for a tensor that is absent or not finite.

        An output has its root mean square instead, which does not depend on the size of the batch.
        """
        norms, elements = (values[:, self._columns[quantity]] for values in (self.block.norms, self.block.elements))
        is_known = (elements > 0) & np.isfinite(norms) & ~self.block.is_skipped[:, None]
        sizes: Numbers = np.where(is_known, norms, np.nan).astype(float)
        return sizes / np.sqrt(elements.clip(1)) if quantity is Quantity.OUTPUT else sizes

    @cached_property
    def losses(self) -> Numbers:
        return np.where(self.block.is_skipped, np.nan, losses_of(self.description, self.block))

    def rates(self, quantity: Quantity) -> Numbers:
        """Return the learning rate by step and channel, or NaN where it is not known."""
        places = {setting: place for place, setting in enumerate(self.description.settings)}
        groups = (self.channels[column].group for column in self._columns[quantity])
        wanted = [-1 if group is None else places.get(Setting(group, "lr"), -1) for group in groups]
        return np.column_stack([self.block.settings, np.full(len(self.block.steps), np.nan)])[:, wanted]


def losses_of(description: Description, block: Block) -> Numbers:
    """Return the loss of each step, or NaN where there is none."""
    for column, channel in enumerate(description.channels):
        if channel.key.quantity is Quantity.LOSS:
            losses = block.sketches[:, column, 0] if block.sketches.shape[-1] else block.norms[:, column]
            return np.where(block.elements[:, column] > 0, losses, np.nan).astype(float)
    return np.full(len(block.steps), np.nan)


def past_of(values: Numbers) -> Past:
    return History().advance(values)


def pooled(norms: Numbers) -> Numbers:
    """Return the norm of all channels together in each step, or NaN where none has one."""
    return np.where(np.isnan(norms).all(1), np.nan, np.sqrt(np.nansum(norms**2, 1)))


def step_blocks(steps: Steps, channels: int) -> Iterator[Steps]:
    """Cut the steps into blocks whose sketches take some tens of megabytes."""
    count = min(max(_VALUES_AT_ONCE // max(channels, 1), 16), 1024)
    return (steps[first : first + count] for first in range(0, len(steps), count))


def as_stretches(description: Description, blocks: Iterable[Block]) -> Iterator[Stretch]:
    """Yield stretches whose own rows cover each step once. Of the sketches they keep the bucket that holds a loss."""
    held, first = None, 0
    for block in blocks:
        block = block._replace(sketches=block.sketches[..., :1])
        held = block if held is None else Block(*map(np.concatenate, zip(held, block, strict=True)))
        if (end := len(held.steps) - AHEAD) > first:
            yield Stretch(description, held, slice(first, end))
            first = min(end, BEHIND)
            held = Block._make(values[end - first :] for values in held)
    if held is not None:
        yield Stretch(description, held, slice(first, len(held.steps)))
