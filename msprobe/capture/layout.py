"""What `layout.json` says of one rank in one step: its groups, its part of the model, and the model's passes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

LAYOUT_VERSION = 1


class Group(NamedTuple):
    name: str  # such as "tp", or empty where nothing says what the group is for
    ranks: tuple[int, ...]  # global ones, in the group's order


@dataclass(slots=True)
class Pass:
    """One call of a model that was given to `start()`."""

    name: str
    model: str  # the prefix of its modules' paths
    record: dict[str, Any]
    first: int  # the index in `data` of the first record that was made during the call
    end: int | None = None  # None while it runs


@dataclass(slots=True)
class Layout:
    rank: int
    world_size: int | None  # None where the user gave the rank by hand
    groups: list[Group] = field(default_factory=list)
    layers: dict[str, int] = field(default_factory=dict)  # by the module's path
    stages: dict[str, int] = field(default_factory=dict)  # by the model's prefix
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    loss_scale: float = 1.0

    def to_json(self, recorded: int) -> dict[str, Any]:
        """Return the file's content. A pass that still runs ends after all `recorded` records."""
        return {
            "version": LAYOUT_VERSION,
            "rank": self.rank,
            "world_size": self.world_size,
            "loss_scale": self.loss_scale,
            "groups": [group._asdict() for group in self.groups],
            "layers": self.layers,
            "stages": self.stages,
            "parameters": self.parameters,
            "passes": [
                {
                    "name": each.name,
                    "model": each.model,
                    "first": each.first,
                    "end": recorded if each.end is None else each.end,
                    "record": each.record,
                }
                for each in self.passes
            ],
        }
