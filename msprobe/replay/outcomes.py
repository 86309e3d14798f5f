"""What a replay is asked for, and what it finds."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from msprobe.comparison.results import ErrorMap, Pattern, Residual
from msprobe.core.statistics.difference import Difference
from msprobe.dump.model import Phase, Tensor


class Status(str, Enum):
    """The original's words, from the best to the worst."""

    PASS = "pass"
    SKIP = "SKIP"
    WARNING = "warning"
    ERROR = "error"

    __str__ = str.__str__


def worst_status(statuses: list[Status]) -> Status:
    return max(statuses, key=list(Status).index)


class ReplayOptions(NamedTuple):
    devices: tuple[str, ...] = ()  # the workers share these; with none, only what the dump recorded is judged
    threads: int = 1
    uses_jit: bool = False
    with_columns: bool = False
    with_evidence: bool = False
    error_folder: str | None = None


class Evidence(NamedTuple):
    """What a comparison's table and page show of a tensor and its reference."""

    reference: Tensor
    difference: Difference
    pattern: Pattern | None = None
    error_map: ErrorMap | None = None


class OutputCheck(NamedTuple):
    slot: str  # `output.0`
    status: Status
    reason: str = ""
    allowed: float | None = None  # the relative L2 error that rounding explains
    columns: dict[str, object] | None = None  # of the details table
    evidence: Evidence | None = None
    is_nonfinite: bool = False
    residual: Residual | None = None  # None unless its values were held against the reference's


@dataclass(slots=True)
class PhaseCheck:
    outputs: list[OutputCheck] = field(default_factory=list)
    remark: tuple[Status, str] | None = None  # of the call as a whole: why it was skipped, or that it raised

    @property
    def status(self) -> Status:
        return worst_status([status for status, _ in self._verdicts()] or [Status.SKIP])

    @property
    def reason(self) -> str:
        return next((reason for status, reason in self._verdicts() if status is self.status), "it has no result")

    def _verdicts(self) -> list[tuple[Status, str]]:
        own = [(output.status, output.reason and f"{output.slot}: {output.reason}") for output in self.outputs]
        return [*filter(None, [self.remark]), *own]


CallCheck = dict[Phase, PhaseCheck]  # the forward, and the backward if the dump has one


def not_checked(has_backward: bool, status: Status, reason: str) -> CallCheck:
    return {phase: PhaseCheck(remark=(status, reason)) for phase in (Phase.FORWARD, Phase.BACKWARD)[: 1 + has_backward]}
