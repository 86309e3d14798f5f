"""What a policy knows of a row. A running comparison and a saved table give the same record, so they get one ruling."""

from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect


class Sizes(NamedTuple):
    """How far two floating-point tensors lie apart, under the names that a policy's limits have."""

    relative_l2: float | None = None
    max_abs: float | None = None
    cosine: float | None = None


IDENTICAL = Sizes(0.0, 0.0, 1.0)


class Evidence(NamedTuple):
    name: str
    verdict: Verdict
    reason: str = ""
    is_compared: bool = False  # a tensor whose values were held against its partner's
    sizes: Sizes | None = None  # None for indices, masks and arguments, where a small error is no smaller a fault
    defect: Defect | None = None
    is_incomplete: bool = False  # it should have been compared and could not be

    @property
    def is_left_out(self) -> bool:
        """Whether its values mean nothing, such as those of a buffer that its call only fills."""
        return self.verdict is Verdict.PASS and self.reason.startswith("not compared")
