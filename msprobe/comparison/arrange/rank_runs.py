"""What one rank ran, reduced to its module calls and grouped into passes through the model."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msprobe.core.dtypes import Dtype
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Call, Dump, Role, Tensor, dtype_of
from msprobe.dump.read.layout_file import RankLayout

if TYPE_CHECKING:  # the workers that read dumps do without NumPy
    from msprobe.core.statistics.numpy_kernel import Array

ROOT = ""  # the path of the model itself


class Record(Enum):
    """The kinds of record that a module has."""

    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENTS = "gradients of one backward pass"
    REDUCED = "gradients as the optimizer gets them"


class Stream(Enum):
    """The sequences that a pass works on."""

    MAIN = "main"
    DECODER = "decoder"  # beside an encoder, whose sequences are then the main ones


class Grid(NamedTuple):
    """The batch of one stream."""

    tokens: "Array"  # the logical token at each (row, column), or -1
    has_token_axis: bool  # False for a batch of pictures, which has one column


class Placement(NamedTuple):
    """Where a rank's tensor lies in the whole, as its recorder knew it."""

    whole_shape: tuple[int, ...]
    start: tuple[int, ...] | None  # None if the part is no box
    flat_start: int | None = None  # for a range of the flattened whole
    factor: float | None = None  # if the ranks' parts add up to the whole, the factor on each


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """One tensor as one rank recorded it."""

    slot: str
    name: str  # of its argument or parameter, or else its slot
    role: Role
    tensor: Tensor
    content: int  # equal for tensors with equal values
    folder: str  # the rank's
    file: str | None
    row_sums: tuple[int, int] | None  # their offset in `row_sums.bin`, and the number of axes that the rows run over
    placement: Placement | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def is_float(self) -> bool:
        return not dtype_of(self.tensor).is_exact

    @property
    def is_index(self) -> bool:
        """Whether it may hold token ids or positions."""
        return dtype_of(self.tensor).kind == "int" and len(self.shape) in (1, 2) and not self.is_mask

    @property
    def is_mask(self) -> bool:
        """Whether it may be an attention mask, whose shape and constants follow from the layout."""
        tensor = self.tensor
        is_additive = self.is_float and tensor.max == 0 and (tensor.min or 0) <= MASK_CEILING
        return is_additive or dtype_of(tensor).kind == "bool" or (self.role is Role.INPUT and "mask" in self.name)


def is_of_expert(path: str) -> bool:
    """Say whether a module lies in a list of experts, so that it gets only some of the tokens."""
    return "experts." in path and "shared_experts." not in path


def looks_up_ids(parts: list[Part]) -> bool:
    """Say whether these are the tensors of an embedding: integers, and a table."""
    has_table = any(part.role is Role.PARAMETER and len(part.shape) == 2 for part in parts)
    return has_table and parts[0].role is Role.INPUT and parts[0].is_index


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One record of one module on one rank."""

    record: Record
    path: str  # as recorded, until `stages.give_global_paths` has run
    class_name: str
    parts: list[Part]
    within: "Pass"
    occurrence: int = 0  # among the module's calls in its pass, or for gradients among its records
    parent: "ModuleCall | None" = None
    forward: "ModuleCall | None" = None  # of a backward call
    stack: tuple[str, ...] = ()
    wire: Dtype | None = None  # the narrowest float that a collective inside it carries

    @property
    def rank(self) -> int:
        return self.within.stage.rank

    def tensors(self, role: Role) -> list[Part]:
        return [part for part in self.parts if part.role is role]


@dataclass(slots=True, eq=False)
class Pass:
    """One call of a model: a batch, a micro-batch, or one step of decoding."""

    stage: "Stage"
    forward: list[ModuleCall] = field(default_factory=list)  # in the order in which they ended
    backward: list[ModuleCall] = field(default_factory=list)
    loss: Call | None = None  # the last loss function that it called
    grids: dict[Stream, Grid] = field(default_factory=dict)
    batch: int = 0  # equal for the passes in which several ranks work on one batch

    @property
    def root(self) -> ModuleCall | None:
        return next((call for call in reversed(self.forward) if call.path == ROOT), None)


@dataclass(slots=True, eq=False)
class Stage:
    """One model on one rank: the whole, a pipeline's stage, or one chunk of a stage."""

    rank: int
    prefix: str
    layout: RankLayout
    passes: list[Pass] = field(default_factory=list)
    gradients: list[ModuleCall] = field(default_factory=list)  # of its parameters
    source: "Stage | None" = None  # the stage before it
    senders: tuple[int, ...] = ()  # the ranks that its rank receives from
    wire: Dtype | None = None  # the narrowest float that its rank receives

    @property
    def depth(self) -> int:
        return self.source.depth + 1 if self.source else 0

    @property
    def first(self) -> "Stage":
        """The stage that is given the batch."""
        return self.source.first if self.source else self


class RankRun(NamedTuple):
    dump: Dump  # without its calls
    stages: list[Stage]


@dataclass(slots=True)
class SideRun:
    """All ranks of the target or the bench."""

    name: str
    path: Path
    dumps: list[Dump]
    stages: list[Stage]  # by rank

    @property
    def passes(self) -> list[Pass]:
        return [each for stage in self.stages for each in stage.passes]

    @property
    def has_backward(self) -> bool:
        return any(each.backward for each in self.passes) or any(stage.gradients for stage in self.stages)

    @property
    def loss_scale(self) -> float:
        return next((stage.layout.loss_scale for stage in self.stages if stage.layout.loss_scale != 1), 1.0)

    @property
    def data_parallel_size(self) -> int:
        """The number of ranks, or groups of ranks, that get batches of their own."""
        return len({tuple(each.batch for each in stage.passes) for stage in self.stages if stage.passes}) or 1
