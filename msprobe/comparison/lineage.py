"""Where a tensor came from. Dumps do not record that, so it is inferred from what was seen before."""

import math
from typing import NamedTuple

from msprobe.comparison.results import Cause, Row, Verdict
from msprobe.comparison.sensitivity.operands import Operand
from msprobe.comparison.tolerance import AFTER_A_FAULT, MARGIN, UNSEEN_GAIN
from msprobe.dump.model import Tensor

ANY = math.inf  # the level of a mismatch: after other indices, another shape or a NaN, any error may follow
_SAME_ERROR = 1.5


class Trace(NamedTuple):
    """What is known of one value's error."""

    operand: Operand | None  # None unless it is a floating-point tensor that could be measured
    level: float  # its relative error, taken against the terms of a sum where they cancelled
    cause: Cause | None = None
    shows: bool = False  # a cause's error can fade below the noise and come up again later

    def reshaped(self, shape: tuple[int, ...]) -> "Trace":
        if self.operand is None or self.operand.shape == shape:
            return self
        return Trace(Operand(self.operand.deviation, self.operand.dtype, shape), self.level, self.cause, self.shows)


def fingerprint(target: Tensor, bench: Tensor) -> tuple[object, ...]:
    """Max and min, on both sides, recognise a tensor even after a reshape or a transpose that was not recorded."""
    return target.max, target.min, bench.max, bench.min


class Lineage:
    def __init__(self, ambient: float = 0.0) -> None:
        self.ambient = ambient  # the largest error so far that rounding explains
        self.ambient_spike = 0.0
        self._seen: dict[tuple[object, ...], tuple[Row, Trace]] = {}
        self._loudest: dict[Verdict, Trace] = {}

    def recall(self, row: Row, key: tuple[object, ...]) -> Trace | None:
        """The trace of the same tensor in an earlier row. Extremes can agree by chance, so the error must too."""
        earlier, trace = self._seen.get(key) or (None, None)
        if earlier is None or trace is None:
            return None
        now, then = row.deviation, earlier.deviation
        if now is then:
            return trace
        if now is None or then is None or bool(now.nonfinite_mismatches) != bool(then.nonfinite_mismatches):
            return None
        is_same = (
            then.rms / _SAME_ERROR <= now.rms <= then.rms * _SAME_ERROR and now.max_abs <= then.max_abs * _SAME_ERROR
        )
        return trace if is_same else None

    def remember(self, row: Row, key: tuple[object, ...], trace: Trace, spreads: bool = True) -> None:
        """`spreads` is false for an error that cannot reach other tensors unseen."""
        self._seen[key] = row, trace
        if trace.cause is None:
            self.ambient = max(self.ambient, trace.level)
            if trace.operand and trace.operand.error:
                spike = trace.operand.deviation.spike * trace.level / trace.operand.error
                self.ambient_spike = max(self.ambient_spike, spike)
        elif spreads:
            self._note_cause(trace)

    def absorb(self, other: "Lineage") -> None:
        """Take on another's noise and loudest causes, but not its tensors."""
        self.ambient = max(self.ambient, other.ambient)
        self.ambient_spike = max(self.ambient_spike, other.ambient_spike)
        for trace in other._loudest.values():
            self._note_cause(trace)

    def likely_cause(self, level: float) -> Cause | None:
        """An earlier cause that is large enough to account for an error whose path was not recorded."""
        for verdict in (Verdict.ERROR, Verdict.WARNING):
            loudest = self._loudest.get(verdict)
            if loudest and level <= loudest.level * AFTER_A_FAULT * MARGIN * UNSEEN_GAIN:
                return loudest.cause
        return None

    def _note_cause(self, trace: Trace) -> None:
        assert trace.cause
        loudest = self._loudest.get(trace.cause.verdict)
        if loudest is None or trace.level > loudest.level:
            self._loudest[trace.cause.verdict] = trace
