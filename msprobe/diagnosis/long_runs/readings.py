"""One step's measurements of each tensor, kept for the rows of the result table."""

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags
from msprobe.diagnosis.long_runs.limits import Limits
from msprobe.dump.curves.model import Steps


class Readings:
    """By column. A step of -1 says that the tensor was never compared."""

    def __init__(self, columns: int) -> None:
        self.steps = np.full(columns, -1)
        self.distances, self.allowed = np.full(columns, -1.0), np.zeros(columns)
        self.norms, self.elements = np.zeros((2, columns)), np.zeros((2, columns))  # the target's and the bench's

    def keep_step(self, measured: Distances, limits: Limits, row: int) -> None:
        self._keep(measured, limits, np.full(len(self.steps), row), np.arange(len(self.steps)))

    def keep_farthest(self, measured: Distances, limits: Limits, is_chosen: Flags) -> None:
        distances = np.where(is_chosen[:, None], np.nan_to_num(limits.distances, nan=-1), -1)
        columns = np.flatnonzero(distances.max(0) > self.distances)
        self._keep(measured, limits, distances.argmax(0)[columns], columns)

    def _keep(self, measured: Distances, limits: Limits, rows: Steps, columns: Steps) -> None:
        self.steps[columns] = measured.steps[rows]
        self.distances[columns], self.allowed[columns] = limits.distances[rows, columns], limits.allowed[rows, columns]
        for side, block in enumerate((measured.target, measured.bench)):
            self.norms[side, columns] = block.norms[rows, columns]
            self.elements[side, columns] = block.elements[rows, columns]
