"""Comparing the ranks of the target with each other, where those of the bench hold one and the same tensor."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msprobe.comparison.results import Row, Table
from msprobe.core.text import as_ranges
from msprobe.diagnosis.tolerances import MARGIN
from msprobe.dump.model import Phase, Role, Tensor


@dataclass(slots=True)
class _Replica:
    """What one or more ranks of the target hold."""

    error: float  # the RMS of its distance from the bench
    rank_bits: int = 0

    @property
    def ranks(self) -> list[int]:
        return [rank for rank in range(self.rank_bits.bit_length()) if self.rank_bits >> rank & 1]


class Replicas:
    """The parameters, and the gradients as the optimizer gets them, of all ranks of one step."""

    def __init__(self) -> None:
        # By the name and the identity of the bench's tensor, and then by the identity of the target's.
        self._known = defaultdict[tuple[str, int], dict[int, _Replica]](dict)
        self._of_table: dict[tuple[int, int], dict[int, _Replica]] = {}  # by the ids of a row's two tensors

    def add(self, table: Table) -> None:
        """Note the tensors of the table that is judged next. A rank may come twice."""
        self._of_table = {}
        for name, row, target, bench in _shared_tensors(table):
            replicas = self._of_table.setdefault((id(target), id(bench)), self._known[name, identity(bench)])
            replica = replicas.setdefault(identity(target), _Replica(row.deviation.rms if row.deviation else 0.0))
            replica.rank_bits |= 1 << (table.place.rank or 0)

    def describe_drift(self, row: Row) -> str | None:
        """Say how the target's replicas of this row's tensor differ from each other, if they do."""
        replicas = self._of_table.get((id(row.target.content), id(row.bench and row.bench.content)), {})
        if len(replicas) < 2:
            return None
        best, *others = sorted(replicas.values(), key=lambda replica: (replica.error, -replica.rank_bits.bit_count()))
        drifted = [replica for replica in others if not replica.error <= MARGIN * best.error]
        ranks = as_ranges("rank", sorted(rank for replica in replicas.values() for rank in replica.ranks))
        text = f"the bench's {ranks} hold one and the same tensor, and the target's do not"
        if not drifted:
            return text
        return f"{text}: a drifted replica on {as_ranges('rank', sorted(r for each in drifted for r in each.ranks))}"


def identity(tensor: Tensor) -> int:
    """Return a number that equal tensors share. It holds only within this process."""
    return hash(repr((tensor[:6], tensor.checksum, tensor.sketch)))  # as text, so that NaN equals NaN


def _shared_tensors(table: Table) -> Iterator[tuple[str, Row, Tensor, Tensor]]:
    """Yield the first row of each parameter, and each gradient that an optimizer gets, with its name."""
    seen: set[str] = set()
    for pair in table.calls:
        call = pair.target
        for row in pair.rows if call.phase is Phase.FORWARD or call.is_for_optimizer else ():
            value = row.target
            if call.is_for_optimizer:
                name = value.name
            elif value.role is Role.PARAMETER and value.slot.startswith("parameters."):
                name = f"{call.operator}.{value.slot}"
            elif value.role is Role.INPUT and value.source and value.source.startswith("parameter:"):
                name = value.source
            else:
                continue
            target, bench = value.content, row.bench and row.bench.content
            if name not in seen and type(target) is Tensor and type(bench) is Tensor:
                seen.add(name)
                yield name, row, target, bench
