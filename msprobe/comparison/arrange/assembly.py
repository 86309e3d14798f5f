"""What a logical value keeps of how it was put together, for the diagnosis. Importing this does not import NumPy."""

from dataclasses import dataclass
from typing import NamedTuple

from msprobe.comparison.results import Kind
from msprobe.dump.model import BareValue, Call, Value


class LayoutFault(NamedTuple):
    """A difference that the layout accounts for."""

    reason: str
    kind: Kind
    culprit: Call | None = None  # if it is not the call whose tensor shows it
    is_proven: bool = False  # it is a fault even if the two sides' tensors agree up to rounding


class Assembly(NamedTuple):
    """Where the error of a target's logical tensor lies, in case that it turns out to be a fault."""

    wrong_ranks: tuple[int, ...]  # those that may have it
    group: str  # the ranks that hold it, such as `the tp group of ranks 0-1`; empty for a single process
    fault: LayoutFault | None = None
    column_ranks: tuple[tuple[range, int], ...] = ()  # for a split by features, each rank's columns
    shares: int = 1  # the most ranks that split it on either side
    has_unequal_replicas: bool = False  # so that a call's inputs and results may be taken from different ones

    @property
    def has_culprit(self) -> bool:
        return self.fault is not None and self.fault.culprit is not None


@dataclass(slots=True)
class LogicalValue(BareValue):
    """A tensor that was put together from the pieces of several ranks or passes. Its `remark` says how."""

    assembly: Assembly | None = None  # only the target's value has it


def assembly_of(value: Value) -> Assembly | None:
    return value.assembly if type(value) is LogicalValue else None
