"""What a policy knows of a row. A running comparison and a saved table give the same record, and so the same ruling."""

from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect


class ErrorSizes(NamedTuple):
    """How far two floating-point tensors lie apart, under the names that a policy's limits have."""

    relative_l2: float | None = None
    max_abs: float | None = None
    cosine: float | None = None


IDENTICAL = ErrorSizes(0.0, 0.0, 1.0)


class RowFacts(NamedTuple):
    name: str
    verdict: Verdict
    reason: str = ""
    is_compared: bool = False  # a tensor whose values were compared with its partner's
    sizes: ErrorSizes | None = None  # None for indices, masks and arguments, where any difference is a fault
    defect: Defect | None = None
    is_incomplete: bool = False  # it should have been compared and could not be
