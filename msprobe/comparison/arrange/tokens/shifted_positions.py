"""Positions that differ by a constant for each sequence, which a rotary embedding turns into the same attention.

Left padding and packing give such positions unless the script corrects them. Whether they do harm shows further on.
"""

import numpy as np

from msprobe.comparison.arrange.shards.fit import Fit
from msprobe.comparison.arrange.shards.layout import Held
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import SUM
from msprobe.dump.model import Role


class ShiftedPositions:
    def __init__(self, sequences: Array) -> None:
        """`sequences` has the number of each logical token's sequence."""
        self.modules: set[str] = set()  # those that were given such positions
        self._results: set[int] = set()
        self._sequences = sequences

    def begins(self, held: Held, fit: Fit) -> bool:
        """Say whether these are such positions, given to a module without parameters, and note the module."""
        call, part = held
        has_parameters = any(each.slot.startswith("parameters.") for each in call.parts)
        if part.is_float or part.role is not Role.INPUT or has_parameters or not fit.error or fit.disagreement:
            return False
        target, bench = fit.sums()
        if fit.is_coarse or fit.target.layout.width != 1:
            return False
        shifts, sequences = (target - bench)[:, SUM], self._sequences[fit.rows]
        if np.diff(shifts)[np.diff(sequences) == 0].any():
            return False
        self.modules.add(call.path)
        return True

    def follows(self, held: Held) -> bool:
        """Say whether the tensor is a result of such a module."""
        if held.call.path in self.modules and held.part.role is Role.OUTPUT:
            self._results.add(held.part.content)
        return held.part.content in self._results
