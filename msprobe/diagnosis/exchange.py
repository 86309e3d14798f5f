"""What the ranks of one step tell each other, and how the records of many ranks become one."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from msprobe.comparison.packing import KnownCauses, pack
from msprobe.comparison.results import Cause
from msprobe.core.statistics.difference import Deviation
from msprobe.diagnosis.dataflow.traces import Recent, Trace
from msprobe.diagnosis.model_parallel import ShownRows, merge_shown
from msprobe.diagnosis.reductions.replicas import KnownReplicas, merge_replicas
from msprobe.diagnosis.reductions.shares import Shares


@dataclass(slots=True)
class Exchange:
    """The errors of one rank or of several. Only the worst input of each collective is kept, to bound memory."""

    sent: dict[str, tuple[Deviation, Trace]] = field(default_factory=dict)  # by the tensors' extremes
    collectives: dict[Hashable, Trace] = field(default_factory=dict)
    shares: dict[Hashable, Shares] = field(default_factory=dict)
    adders: dict[Hashable, tuple[int, int]] = field(default_factory=dict)  # of each sum: how many tables, and the last
    replicas: KnownReplicas = field(default_factory=dict)
    shown: ShownRows = field(default_factory=dict)
    shared_causes: dict[str, Cause] = field(default_factory=dict)  # by their rule
    late_fault: Trace | None = None
    finished: Recent = field(default_factory=Recent)  # the last tensors and the worst fault of ranks that are final
    # The series of the causes whose ranks are judged again. The errors that those ranks sent were measured, and hold.
    withdrawn: set[int] = field(default_factory=set)
    has_all_ranks: bool = False

    def is_withdrawn(self, cause: Cause) -> bool:
        return cause.series in self.withdrawn

    def has_firm_cause(self, trace: Trace) -> bool:
        return not all(self.is_withdrawn(cause) for cause, _ in trace.carried)

    def merge(self, later: "Exchange") -> None:
        """Add what later ranks have told."""
        self.sent |= later.sent
        self.shared_causes |= later.shared_causes
        for key, trace in later.collectives.items():
            self.add_to_collective(key, trace)
        for key, shares in later.shares.items():
            self.add_shares(key, shares)
        for key, (count, last) in later.adders.items():
            self.adders[key] = self.adders.get(key, (0, 0))[0] + count, last
        if later.late_fault:
            self.add_late_fault(later.late_fault)
        merge_shown(self.shown, later.shown, self.has_firm_cause)
        merge_replicas(self.replicas, later.replicas)

    def add_to_collective(self, key: Hashable, trace: Trace) -> None:
        known = self.collectives.get(key, trace)
        self.collectives[key] = max(trace, known, key=lambda each: (self.has_firm_cause(each), each.error))

    def add_shares(self, key: Hashable, own: Shares) -> None:
        """Add a rank's shares to the sum. When the rank comes a second time, only their cause can be new."""
        known = self.shares.get(key) or self.shares.setdefault(key, Shares())
        if not self.has_all_ranks:
            known.add(own)
            known.by_rank |= own.by_rank
        elif own.worst and not (known.worst and self.has_firm_cause(known.worst)):
            known.worst = own.worst

    def add_late_fault(self, trace: Trace) -> None:
        known = self.late_fault
        if not (known and self.has_firm_cause(known) and known.error >= trace.error):
            self.late_fault = trace

    def for_ranks(self) -> "Exchange":
        """Return the part that a rank needs to be told. Replicas that are all alike change no verdict."""
        return replace(self, adders={}, replicas={key: each for key, each in self.replicas.items() if len(each) > 1})


def gather(told: Mapping[int, bytes], withdrawn: set[int]) -> bytes:
    """Merge the packed records of some tables, which are given by their numbers. A worker can do this."""
    causes, gathered = KnownCauses(), Exchange(withdrawn=withdrawn)
    for number, packed in told.items():
        own: Exchange = causes.unpack(packed)
        own.adders = dict.fromkeys(own.shares, (1, number))
        gathered.merge(own)
    return pack(gathered)
