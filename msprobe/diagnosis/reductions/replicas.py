"""Comparing the ranks of the target with each other, where those of the bench hold one and the same tensor."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import CallPair, Row, Table, Verdict
from msprobe.core.text import as_ranges
from msprobe.diagnosis.tolerances import MARGIN, MIN_DRIFT
from msprobe.dump.model import Phase, Role, Tensor, dtype_of

_MAX_TENSORS = 100_000  # about 100 MB. The shards of a large job would otherwise grow with its ranks


class SharedTensor(NamedTuple):
    """A tensor that other ranks may hold too."""

    name: str
    pair: CallPair
    row: Row
    target: Tensor
    bench: Tensor

    @property
    def is_weight(self) -> bool:
        return not self.pair.target.is_for_optimizer


@dataclass(slots=True)
class _Replica:
    """What one or more ranks of the target hold."""

    tensor: Tensor
    error: float  # the RMS of its distance from the bench
    ranks: set[int] = field(default_factory=set)
    is_flagged: bool = False  # its row has not passed


# By the name and the identity of the bench's tensor, and then by the identity of the target's.
KnownReplicas = dict[tuple[str, int], dict[int, _Replica]]


def merge_replicas(known: KnownReplicas, others: KnownReplicas) -> None:
    for key, own in others.items():
        replicas = known.setdefault(key, {}) if len(known) < _MAX_TENSORS else known.get(key, {})
        for target, replica in own.items():
            merged = replicas.setdefault(target, replica)
            merged.ranks |= replica.ranks
            merged.is_flagged |= replica.is_flagged


def ranks_that_meet_drift(known: KnownReplicas) -> set[int]:
    """Return the ranks that hold a tensor whose replicas differ, from the first that differs from an earlier one."""
    found: set[int] = set()
    for replicas in (each.values() for each in known.values() if len(each) > 1):
        second = sorted(min(replica.ranks) for replica in replicas)[1]
        found.update(rank for replica in replicas for rank in replica.ranks if rank >= second)
    return found


class Replicas:
    """One rank's parameters, and its gradients as the optimizer gets them, beside those of the other ranks."""

    def __init__(self, known: KnownReplicas) -> None:
        self._known = known
        self._of_table: dict[tuple[int, int], dict[int, _Replica]] = {}  # by the ids of a row's two tensors

    def add(self, rank: int, tensors: Iterable[SharedTensor]) -> None:
        """Note the tensors of the rank, which may be among the known ones already."""
        for name, _, row, target, bench in tensors:
            key = name, identity(bench)
            replicas = self._of_table.setdefault((id(target), id(bench)), self._known.get(key, {}))
            self._known[key] = replicas
            replica = _Replica(target._replace(sample=None), row.deviation.rms if row.deviation else 0.0)
            replicas.setdefault(identity(target), replica).ranks.add(rank)

    def describe_drift(self, row: Row) -> str | None:
        """Say how the target's replicas of this row's tensor differ from each other, if they do."""
        replicas = self._of_table.get((id(row.target.content), id(row.bench and row.bench.content)), {})
        if len(replicas) < 2:
            return None
        best, *others = sorted(replicas.values(), key=lambda replica: (replica.error, -len(replica.ranks)))
        has_majority = len(best.ranks) > sum(len(other.ranks) for other in others)
        drifted = [other for other in others if has_majority or not other.error <= MARGIN * best.error]
        ranks = as_ranges("rank", sorted(rank for replica in replicas.values() for rank in replica.ranks))
        text = f"the bench's {ranks} hold one and the same tensor, and the target's do not"
        if not drifted:
            return text
        return f"{text}: a drifted replica on {as_ranges('rank', sorted(r for each in drifted for r in each.ranks))}"

    def find_hidden_drift(self, table: Table) -> Iterator[tuple[SharedTensor, float]]:
        """Yield the weights whose replicas lie apart although each has passed, with their relative distance.

        Rounding may take a weight a few steps from the bench's, but it takes all its replicas the same way.
        """
        for shared in shared_tensors(table):
            replicas = self._of_table[id(shared.target), id(shared.bench)]
            own = replicas[identity(shared.target)]
            own.is_flagged |= shared.row.verdict is not Verdict.PASS
            if shared.is_weight and len(replicas) > 1 and not any(each.is_flagged for each in replicas.values()):
                others = (each.tensor for each in replicas.values() if each.tensor.shape == own.tensor.shape)
                gaps = filter(None, (estimate_deviation(own.tensor, other) for other in others))
                distance = max((gap.relative_l2 for gap in gaps), default=0.0)
                if distance > max(dtype_of(shared.target).epsilon / 2, MIN_DRIFT):
                    yield shared, distance


def identity(tensor: Tensor) -> int:
    """Return a number that equal tensors share, in all processes."""
    text = repr((tensor[:6], tensor.checksum, tensor.sketch))  # so that NaN equals NaN
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def shared_tensors(table: Table) -> Iterator[SharedTensor]:
    """Yield the first row of each parameter, and each gradient that an optimizer gets."""
    seen: set[str] = set()
    for pair in table.calls:
        call = pair.target
        for row in pair.rows if call.phase is Phase.FORWARD or call.is_for_optimizer else ():
            value = row.target
            if value.role is Role.PARAMETER and value.slot.startswith("parameters."):
                name = f"{call.operator}.{value.slot}"
            elif value.role is Role.INPUT and value.source and value.source.startswith("parameter:"):
                name = value.source
            elif call.phase is not Phase.FORWARD:
                name = value.name
            else:
                continue
            target, bench = value.content, row.bench and row.bench.content
            if name not in seen and type(target) is Tensor and type(bench) is Tensor:
                seen.add(name)
                yield SharedTensor(name, pair, row, target, bench)
