"""The pairs of weights that have been found so far, and the weights that are still alone."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe.formats.checkpoints.contents import Checkpoint, Weight
from msprobe.formats.checkpoints.pieces import JoinedTensor

SIDES = ("target", "bench")


class Named(NamedTuple):
    name: str
    weight: Weight
    fused_name: str | None = None  # that of the fused weight, if it is one of the parts

    @property
    def tensor(self) -> JoinedTensor:
        return self.weight.tensor

    def with_tensor(self, tensor: JoinedTensor) -> "Named":
        return self._replace(weight=self.weight._replace(tensor=tensor))


@dataclass(slots=True)
class WeightPairs:
    """Whatever has two entries here has the target's first."""

    checkpoints: tuple[Checkpoint, Checkpoint]
    alone: tuple[dict[str, Named], dict[str, Named]]
    paired: list[list[Named]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @classmethod
    def unpaired(cls, target: Checkpoint, bench: Checkpoint) -> "WeightPairs":
        own, other = ({name: Named(name, weight) for name, weight in side.weights.items()} for side in (target, bench))
        return cls((target, bench), (own, other))

    def pair(self, target_name: str, bench_name: str) -> None:
        self.paired.append([self.alone[0].pop(target_name), self.alone[1].pop(bench_name)])

    def add(self, side: int, own: Named, other: Named) -> None:
        """Add the pair of a weight of this side, and one of the other."""
        self.paired.append([other, own] if side else [own, other])
