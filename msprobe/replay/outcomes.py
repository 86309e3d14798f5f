"""The options of a replay, and the records of what it finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from msprobe.comparison.results import ErrorMap, Pattern, Residual
from msprobe.core.statistics.difference import Difference
from msprobe.dump.model import Phase, Tensor


class Status(str, Enum):
    """The outcome of a check, spelled as mindstudio-probe does. The order is from best to worst."""

    PASS = "pass"
    SKIP = "SKIP"
    WARNING = "warning"
    ERROR = "error"

    __str__ = str.__str__


def worst_checked(statuses: Iterable[Status]) -> Status:
    """Return the worst status apart from `SKIP`, or `SKIP` if there is no other."""
    return max(set(statuses) - {Status.SKIP}, key=list(Status).index, default=Status.SKIP)


class ReplayOptions(NamedTuple):
    devices: tuple[str, ...] = ()  # the workers share these; with none, only what the dump recorded is judged
    threads: int = 1
    uses_jit: bool = False
    with_columns: bool = False  # compute the columns of the details table
    with_measurements: bool = False
    error_folder: str | None = None  # where to save the tensors of calls that do not pass


class Measurements(NamedTuple):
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
    measurements: Measurements | None = None
    is_nonfinite: bool = False
    residual: Residual | None = None  # None unless its values were compared with the reference's


@dataclass(slots=True)
class PhaseCheck:
    outputs: list[OutputCheck] = field(default_factory=list)
    remark: tuple[Status, str] | None = None  # about the whole phase: why it was skipped, or what it raised

    @property
    def status(self) -> Status:
        return max((status for status, _ in self._verdicts()), key=list(Status).index, default=Status.SKIP)

    @property
    def reason(self) -> str:
        return next((reason for status, reason in self._verdicts() if status is self.status), "it has no result")

    def _verdicts(self) -> list[tuple[Status, str]]:
        own = [(output.status, output.reason and f"{output.slot}: {output.reason}") for output in self.outputs]
        return [*filter(None, [self.remark]), *own]


CallCheck = dict[Phase, PhaseCheck]  # the forward, and the backward if the dump has one


def check_without_outputs(has_backward: bool, status: Status, reason: str) -> CallCheck:
    """Return a check that has no outputs, and the same status and reason for each phase of the call."""
    phases = [Phase.FORWARD, Phase.BACKWARD] if has_backward else [Phase.FORWARD]
    return {phase: PhaseCheck(remark=(status, reason)) for phase in phases}
