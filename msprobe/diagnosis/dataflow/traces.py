"""What is known of a tensor's error once its row has been judged, and what it passes on to later calls."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

from msprobe.comparison.results import Cause, Verdict
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.tolerances import GROSS

UNBOUNDED = math.inf  # the error of a mismatch: after other indices, another shape or a NaN, any error may follow
_MAX_CARRIED = 4
_RECENT = 16
_CLEARLY_LARGER = 3.0  # by which a later cause must outweigh an earlier one to come first


class Carried(NamedTuple):
    """A cause that a tensor descends from."""

    cause: Cause
    noise: float  # the error that the tensor would have without it


@dataclass(slots=True, eq=False)
class Trace:
    """The error of a tensor whose row has been judged, and the causes that it descends from."""

    operand: Operand | None  # None unless it is a float tensor that could be measured
    error: float  # relative, against the terms of a sum where these cancelled
    noise: float  # the part of that which rounding explains
    carried: tuple[Carried, ...] = ()  # the one with the largest share first
    is_mixed: bool = False  # it or an ancestor has a narrower dtype on one side
    is_read: bool = False  # by a later call that gives floats
    is_result: bool = False  # no recorded module encloses the call that gave it


def carried_from(parents: Sequence[Trace]) -> tuple[Carried, ...]:
    """Return the causes that a tensor inherits. Errors come before warnings, and then larger before smaller."""
    affected = [parent for parent in parents if parent.carried]
    if not affected:
        return ()
    shares: dict[Cause, float] = {}
    for parent in affected:
        for place, (cause, _) in enumerate(parent.carried):
            shares[cause] = max(shares.get(cause, 0.0), min(parent.error, 1e3) / _CLEARLY_LARGER ** (2 * place))
    earliest = min(shares, key=lambda cause: cause.number)
    shares[earliest] *= _CLEARLY_LARGER
    causes = sorted(shares, key=lambda cause: (cause.verdict is not Verdict.ERROR, -shares[cause]))

    def noise(parent: Trace, cause: Cause) -> float:
        return next((each.noise for each in parent.carried if each.cause is cause), parent.error)

    return trimmed([Carried(cause, max(noise(parent, cause) for parent in parents)) for cause in causes])


def trimmed(carried: list[Carried]) -> tuple[Carried, ...]:
    """Keep the first few, and the earliest of the rest: one fault in every layer must not crowd out its first call."""
    if len(carried) <= _MAX_CARRIED:
        return tuple(carried)
    rest = carried[_MAX_CARRIED - 1 :]
    earliest = min(rest, key=lambda each: (each.cause.verdict is not Verdict.ERROR, each.cause.number))
    return *carried[: _MAX_CARRIED - 1], earliest


@dataclass(slots=True, eq=False)
class Recent:
    """The latest tensors of a rank. They stand in for the ancestors of a tensor that no recorded call gave."""

    earlier: InitVar[Iterable["Recent"]] = ()
    traces: deque[Trace] = field(default_factory=lambda: deque(maxlen=_RECENT))
    worst_fault: Trace | None = None
    _noisy_gradients: dict[tuple[int, ...], Trace] = field(default_factory=dict)

    def __post_init__(self, earlier: Iterable["Recent"]) -> None:
        for other in earlier:
            self.absorb(other)

    def absorb(self, other: "Recent") -> None:
        self.traces += other.traces
        self._noisy_gradients |= other._noisy_gradients
        if other.worst_fault:
            self._note_fault(other.worst_fault)

    def add(self, trace: Trace, is_gradient: bool = False) -> None:
        self.traces.append(trace)
        if trace.carried:
            self._note_fault(trace)
        elif is_gradient and (operand := trace.operand) and operand.error > 8 * trace.error:
            noisiest = self._noisy_gradients.get(operand.shape)
            if not (noisiest and noisiest.operand and noisiest.operand.error > operand.error):
                self._noisy_gradients[operand.shape] = trace

    def noise(self) -> tuple[float, float]:
        """Return the typical and the largest error that rounding explains. One noisy tensor does not move the first."""
        levels = [trace.noise for trace in self.traces if 0 < trace.noise < GROSS]
        return (statistics.median_low(levels), max(levels)) if levels else (0.0, 0.0)

    def noisy_gradient(self, shape: tuple[int, ...]) -> Trace | None:
        """Return a gradient of this shape whose terms cancelled. It comes back in clipping and in the optimizer."""
        return self._noisy_gradients.get(shape)

    def _note_fault(self, trace: Trace) -> None:
        is_fault = trace.carried[0].cause.verdict is Verdict.ERROR
        if is_fault and (self.worst_fault is None or trace.error > self.worst_fault.error):
            self.worst_fault = trace
