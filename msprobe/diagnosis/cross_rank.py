"""The error that the ranks of one step pass to each other."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from msprobe.comparison.results import Cause, Row, Table
from msprobe.core.statistics.difference import Deviation
from msprobe.diagnosis.dataflow.traces import Recent, Trace
from msprobe.diagnosis.model_parallel import ModelParallelRanks
from msprobe.diagnosis.reductions.replicas import Replicas, shared_tensors
from msprobe.diagnosis.reductions.shares import Shares
from msprobe.dump.model import Call, Constant, Tensor

_SAME_ERROR = 1.5


class CrossRankErrors:
    """The errors that ranks send to each other. Only the worst input of each collective is kept, to bound memory."""

    def __init__(self, rank_count: int) -> None:
        self.rank_count = rank_count
        self.replicas = Replicas()
        self.model_parallel = ModelParallelRanks(self._has_firm_cause)
        self.has_open_question = False  # the rank in hand has an error that later ranks may explain
        self._shared_causes: dict[str, Cause] = {}
        self._shares: dict[Hashable, Shares] = {}
        self._has_heard_all = False
        self._late_fault: Trace | None = None
        self.finished = Recent()  # the last tensors and the worst fault of the ranks that were judged for good
        self._sent: dict[tuple[object, ...], tuple[Deviation, Trace]] = {}
        self._collectives: dict[tuple[object, ...], Trace] = {}
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._withdrawn: set[Cause] = set()
        self._trusted_a_peer = False

    def start_rank(self, table: Table) -> None:
        self._counts.clear()
        self._trusted_a_peer = self.has_open_question = False
        tensors = list(shared_tensors(table))
        self.replicas.add(table.place.rank or 0, tensors)
        self.model_parallel.start_rank(table, tensors)

    def finish_rank(self, recent: Recent) -> None:
        # What this rank took for a peer's noise may be that peer's fault, and must not come back to excuse it.
        if not self._trusted_a_peer:
            self.finished.absorb(recent)

    def withdraw(self, causes: Iterable[Cause]) -> None:
        """Forget causes whose ranks will be judged again. The errors that those ranks sent were measured, and hold."""
        self._withdrawn.update(causes)
        self._has_heard_all = True

    def join_shares(self, key: Hashable, own: Shares | None) -> Shares | None:
        """Add a rank's shares of a gradient, and return those of all ranks so far."""
        known = self._shares.setdefault(key, Shares()) if own else self._shares.get(key, Shares())
        if own and not self._has_heard_all:
            known.add(own)
        elif own and own.worst and not (known.worst and self._has_firm_cause(known.worst)):
            known.worst = own.worst
        return known if known.count else None

    def offer_late_fault(self, trace: Trace) -> None:
        """Note a faulty result from after the backward pass began. It may be what its rank sends into a reduction."""
        known = self._late_fault
        if not (known and self._has_firm_cause(known) and known.error >= trace.error):
            self._late_fault = trace

    @property
    def late_fault(self) -> Trace | None:
        """The worst such result, once it is known which causes stand."""
        known = self._late_fault
        return known if known and self._has_heard_all and self._has_firm_cause(known) else None

    def share_cause(self, cause: Cause) -> None:
        """Let a finding stand for all ranks on which its rule fires, as they all get one wrong sum."""
        self._shared_causes[cause.rule] = cause

    def shared_cause(self, rule: str) -> Cause | None:
        cause = self._shared_causes.get(rule)
        return None if cause in self._withdrawn else cause

    def join_collective(self, call: Call, inputs: Sequence[Trace]) -> list[Trace]:
        """Return the worst input of this collective on any rank so far. A group makes its calls in one order."""
        contents = (value.content for value in call.values)
        group = next((c.value for c in contents if type(c) is Constant and c.type.endswith("ProcessGroup")), None)
        self._counts[call.operator, group] += 1
        key = call.operator, group, self._counts[call.operator, group]
        known = [self._collectives[key]] if key in self._collectives else []
        if not inputs and not known:
            return []
        self._collectives[key] = max([*inputs, *known], key=lambda trace: (self._has_firm_cause(trace), trace.error))
        return [self.without_withdrawn(self._collectives[key])]

    def send(self, row: Row, trace: Trace) -> None:
        if row.deviation:
            self._sent[_extremes(row)] = row.deviation, trace

    def receive(self, row: Row) -> Trace | None:
        """Return the trace of the same tensor where another rank sent it, by its extremes and its error."""
        sent, trace = self._sent.get(_extremes(row), (None, None))
        if sent is None or trace is None or row.deviation is None:
            return None
        if not sent.rms / _SAME_ERROR <= row.deviation.rms <= sent.rms * _SAME_ERROR:
            return None
        if any(cause in self._withdrawn and cause.row.target == row.target for cause, _ in trace.carried):
            return None  # no tensor vouches for itself
        return self.without_withdrawn(trace)

    def _has_firm_cause(self, trace: Trace) -> bool:
        return any(cause not in self._withdrawn for cause, _ in trace.carried)

    def without_withdrawn(self, trace: Trace) -> Trace:
        carried = tuple(each for each in trace.carried if each.cause not in self._withdrawn)
        if trace.carried and not carried:
            carried = self.finished.worst_fault.carried if self.finished.worst_fault else ()
            self._trusted_a_peer |= not carried
        return replace(trace, carried=carried)


def _extremes(row: Row) -> tuple[object, ...]:
    sides = (value.content for value in (row.target, row.bench) if value)
    return tuple(extreme for tensor in sides if type(tensor) is Tensor for extreme in (tensor.max, tensor.min))
