"""One rank's view of the other ranks while it is judged: what it asks of them, and what it tells them."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from msprobe.comparison.results import Cause, Row, Table
from msprobe.diagnosis.dataflow.traces import Recent, Trace
from msprobe.diagnosis.exchange import Exchange
from msprobe.diagnosis.model_parallel import ModelParallelRanks
from msprobe.diagnosis.reductions.replicas import Replicas, shared_tensors
from msprobe.diagnosis.reductions.shares import Shares
from msprobe.dump.model import Call, Constant, Tensor

_SAME_ERROR = 1.5


class CrossRankErrors:
    """The errors that reach one rank from the others, and those that it passes to them."""

    def __init__(self, table: Table, heard: Exchange, rank_count: int) -> None:
        """`heard` is this rank's own copy of what is known of the others, and what the rank tells is added to it."""
        self.rank_count, self._heard = rank_count, heard
        self.has_open_question = False  # it has an error that other ranks may explain
        self.listens = False  # it has a row that another rank's error can reach, other than by a send
        self.awaited: set[str] = set()  # the keys of the tensors that another rank may have sent it
        self.has_trusted_a_peer = False  # it took an error for a peer's noise, although that may be the peer's fault
        tensors = list(shared_tensors(table))
        self.replicas = Replicas(heard.replicas)
        self.replicas.add(table.place.rank or 0, tensors)
        self.model_parallel = ModelParallelRanks(table, tensors, heard.shown, heard.has_firm_cause)
        self.told = Exchange(shown=self.model_parallel.own)
        if not heard.has_all_ranks:  # then these hold nothing of other ranks
            self.told.shares, self.told.replicas = heard.shares, heard.replicas
        self._counts: Counter[tuple[object, ...]] = Counter()

    def finished(self) -> Recent:
        """Return the last tensors and the worst fault of the ranks that were judged for good."""
        self.listens = True
        return self._heard.finished

    def find_shown(self, row: Row, error: float) -> Trace | None:
        """Return the same row of another part of the model, if its fault is large enough to account for `error`."""
        self.listens = True
        return self.model_parallel.find(row, error)

    def join_shares(self, key: Hashable, own: Shares | None) -> Shares | None:
        """Add this rank's shares of a gradient, and return those of all ranks that were heard."""
        self.listens = True
        if own:
            self._heard.add_shares(key, own)
        known = self._heard.shares.get(key)
        if self._heard.has_all_ranks and own and known and own.worst and known.worst is own.worst:
            self.told.shares[key] = Shares(worst=own.worst)
        return known if known and known.count else None

    def offer_late_fault(self, trace: Trace) -> None:
        """Note a faulty result from after the backward pass began. It may be what its rank sends into a reduction."""
        self._heard.add_late_fault(trace)
        self.told.add_late_fault(trace)

    @property
    def late_fault(self) -> Trace | None:
        """The worst such result, once it is known which causes stand."""
        known = self._heard.late_fault
        return known if known and self._heard.has_all_ranks and self._heard.has_firm_cause(known) else None

    def share_cause(self, cause: Cause) -> None:
        """Let a finding stand for all ranks on which its rule fires, as they all get one wrong sum."""
        self._heard.shared_causes[cause.rule] = self.told.shared_causes[cause.rule] = cause

    def shared_cause(self, rule: str) -> Cause | None:
        cause = self._heard.shared_causes.get(rule)
        return None if cause and self._heard.is_withdrawn(cause) else cause

    def join_collective(self, call: Call, inputs: Sequence[Trace]) -> list[Trace]:
        """Return the worst input of this collective on any rank that was heard. A group calls in one order."""
        self.listens = True
        contents = (value.content for value in call.values)
        group = next((c.value for c in contents if type(c) is Constant and c.type.endswith("ProcessGroup")), None)
        self._counts[call.operator, group] += 1
        key = call.operator, group, self._counts[call.operator, group]
        for trace in reversed(inputs):  # of two that are equal, the one that is added later is kept
            self._heard.add_to_collective(key, trace)
            self.told.add_to_collective(key, trace)
        worst = self._heard.collectives.get(key)
        return [self.without_withdrawn(worst)] if worst else []

    def send(self, row: Row, trace: Trace) -> None:
        if row.deviation:
            key = _extremes(row)
            self._heard.sent[key] = self.told.sent[key] = row.deviation, trace

    def receive(self, row: Row) -> Trace | None:
        """Return the trace of the same tensor where another rank sent it, by its extremes and its error."""
        self.awaited.add(key := _extremes(row))
        sent, trace = self._heard.sent.get(key, (None, None))
        if sent is None or trace is None or row.deviation is None:
            return None
        if not sent.rms / _SAME_ERROR <= row.deviation.rms <= sent.rms * _SAME_ERROR:
            return None
        if any(self._heard.is_withdrawn(cause) and cause.row.target == row.target for cause, _ in trace.carried):
            return None  # no tensor vouches for itself
        return self.without_withdrawn(trace)

    def without_withdrawn(self, trace: Trace) -> Trace:
        carried = tuple(each for each in trace.carried if not self._heard.is_withdrawn(each.cause))
        if trace.carried and not carried:
            worst = self._heard.finished.worst_fault
            carried = worst.carried if worst else ()
            self.has_trusted_a_peer |= not carried
        return replace(trace, carried=carried)


def _extremes(row: Row) -> str:
    """Return what recognises a row's two tensors on another rank. It is text, so that NaN equals NaN."""
    sides = (value.content for value in (row.target, row.bench) if value)
    return repr([extreme for tensor in sides if type(tensor) is Tensor for extreme in (tensor.max, tensor.min)])
