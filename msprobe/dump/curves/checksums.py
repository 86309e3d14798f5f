"""Checksums of the steps that were read, which show without a second reading that two ranks hold equal tensors."""

from collections.abc import Collection

import numpy as np

from msprobe.dump.curves.model import PARAMETER_QUANTITIES, Block, ChannelKey, Curves, Steps


class ChecksummedCurves:
    """`Curves` that add each step to the checksums of their channels when it is first read."""

    def __init__(self, curves: Curves) -> None:
        self.description, self._curves = curves.description, curves
        self._is_added = np.zeros(len(self.description.steps), bool)
        self._sums = np.zeros(len(self.description.channels), np.uint64)

    def read(self, steps: Steps) -> Block:
        block, places = self._curves.read(steps), np.searchsorted(self.description.steps, steps)
        # The numbers' bits are added as integers, which wrap around and have no NaN.
        sums = block.norms.astype(float).view(np.uint64)
        sums += np.einsum("...k->...", block.sketches.astype(np.float32, copy=False).view(np.uint32))
        self._sums += (sums * (2 * steps.astype(np.uint64)[:, None] + 1))[~self._is_added[places]].sum(0)
        self._is_added[places] = True
        return block

    def has_read(self, steps: Steps) -> bool:
        return bool(np.isin(steps, self.description.steps[self._is_added]).all())

    def checksums(self, parameters: Collection[str]) -> dict[ChannelKey, int]:
        keys = (channel.key for channel in self.description.channels)
        return {
            key: checksum
            for key, checksum in zip(keys, self._sums.tolist(), strict=True)
            if key.quantity in PARAMETER_QUANTITIES and key.name in parameters
        }


def are_known_equal(first: Curves, second: Curves, parameters: Collection[str], steps: Steps) -> bool:
    """Say whether two ranks have been read in these steps, and had the same numbers for these parameters."""
    if not (isinstance(first, ChecksummedCurves) and isinstance(second, ChecksummedCurves)):
        return False
    are_read = first.has_read(steps) and second.has_read(steps)
    return are_read and first.checksums(parameters) == second.checksums(parameters)
