"""The records of a comparison of two `grad_probe` runs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from msprobe.comparison.results import Verdict
from msprobe.dump.curves.model import Numbers


class Summary(NamedTuple):
    """A gradient's row in `grad_summary_N.csv`. The default stands for a side that has no gradient."""

    norm: float = 0.0
    max: float = math.nan
    min: float = math.nan


class GradientPair(NamedTuple):
    """One parameter's gradient in one step."""

    target: Summary
    bench: Summary
    flipped: int = 0  # the elements whose directions differ
    shape: tuple[int, ...] = ()

    @property
    def similarity(self) -> float:
        count = math.prod(self.shape)
        return (count - self.flipped) / count if count else 1.0

    @property
    def errors(self) -> Numbers:
        """The signed relative errors of the numbers of the `Summary`, with NaN for those that are zero or absent."""
        target, bench = np.array([self.target, self.bench])
        errors: Numbers = (target - bench) / np.maximum(abs(target), abs(bench))
        return errors

    def __str__(self) -> str:
        norms = f"its norm is {self.target.norm:.4g}, against {self.bench.norm:.4g}"
        return f"{1 - self.similarity:.1%} of its directions differ, and {norms}" if self.flipped else norms


Gradients = Mapping[int, Mapping[str, GradientPair]]  # by step, and then by parameter in the model's order


class Divergence(NamedTuple):
    step: int
    rank: str
    parameter: str
    reason: str
    verdict: Verdict = Verdict.ERROR  # a warning for what correct runs may do as well

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"step {self.step}", self.rank, f"{self.parameter}: {self.reason}"]))
