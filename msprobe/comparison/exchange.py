"""The error that the ranks of one step hand to each other."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msprobe.comparison.lineage import Lineage, Trace
from msprobe.comparison.results import Cause, Row
from msprobe.dump.model import Call, Constant


class Exchange:
    """It keeps only the worst that went into each collective, so it does not grow with the number of ranks."""

    def __init__(self) -> None:
        self.finished = Lineage()  # the noise and the loudest causes of the ranks that were traced for good
        self._sent = Lineage()
        self._meetings: dict[tuple[object, ...], Trace] = {}
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._withdrawn: set[Cause] = set()
        self._trusted_a_peer = False

    def start_rank(self) -> None:
        self._counts.clear()
        self._trusted_a_peer = False

    def finish_rank(self, lineage: Lineage) -> None:
        # What this rank took for a peer's noise may be that peer's fault, and must not come back to excuse it.
        if not self._trusted_a_peer:
            self.finished.absorb(lineage)

    def withdraw(self, causes: Iterable[Cause]) -> None:
        """Their ranks will be traced again. The errors that those ranks sent were measured, and still hold."""
        self._withdrawn.update(causes)

    def meet(self, call: Call, inputs: Sequence[Trace]) -> list[Trace]:
        """The worst input of this collective on any rank so far. A group's members make their calls in one order."""
        contents = (value.content for value in call.values)
        group = next((c.value for c in contents if type(c) is Constant and c.type.endswith("ProcessGroup")), None)
        self._counts[call.operator, group] += 1
        key = call.operator, group, self._counts[call.operator, group]
        known = [self._meetings[key]] if key in self._meetings else []
        if not inputs and not known:
            return []
        self._meetings[key] = max([*inputs, *known], key=lambda trace: (self._has_firm_cause(trace), trace.level))
        return [self._vouch(self._meetings[key])]

    def send(self, row: Row, key: tuple[object, ...], trace: Trace) -> None:
        self._sent.remember(row, key, trace)

    def receive(self, row: Row, key: tuple[object, ...]) -> Trace | None:
        """The trace of the same tensor where another rank sent it."""
        trace = self._sent.recall(row, key)
        if trace is None or (trace.cause in self._withdrawn and _is_about(trace.cause, row)):
            return None  # no tensor vouches for itself
        return self._vouch(trace)

    def _has_firm_cause(self, trace: Trace) -> bool:
        return trace.cause is not None and trace.cause not in self._withdrawn

    def _vouch(self, trace: Trace) -> Trace:
        if trace.cause not in self._withdrawn:
            return trace
        cause = self.finished.likely_cause(trace.level)
        self._trusted_a_peer |= cause is None
        return trace._replace(cause=cause)


def _is_about(cause: Cause | None, row: Row) -> bool:
    return cause is not None and cause.row.target == row.target
