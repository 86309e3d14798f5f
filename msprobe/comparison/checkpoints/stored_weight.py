"""What a row of two checkpoints keeps for the diagnosis. Importing this does not import NumPy."""

from dataclasses import dataclass
from typing import NamedTuple

from msprobe.dump.model import BareValue, Value


class Drift(NamedTuple):
    """The replica of a weight that lies furthest from the first one."""

    error: float  # relative L2
    owners: tuple[str, str]  # its rank's folder, and the first one's


@dataclass(slots=True)
class StoredWeight(BareValue):
    """A weight of a checkpoint. Without `content`, it stands for one that only the other side has."""

    drift: Drift | None = None
    is_required: bool = False  # it has no partner, and the other side should have one
    may_be_computed: bool = False  # it may be a gradient or an activation, which more than a cast has rounded
    fused_name: str | None = None  # that of the fused weight, if it is paired as one of its parts


def is_absent(value: Value) -> bool:
    return value.content is None and type(value) is StoredWeight
