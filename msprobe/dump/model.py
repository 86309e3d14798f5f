"""The records that hold a dump in memory, whichever program and framework wrote it."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msprobe.core.dtypes import FLOAT32, Dtype, find_dtype
from msprobe.core.errors import TensorFileError

if TYPE_CHECKING:
    from msprobe.formats.lazy import Opener

FORMAT_VERSION = 2  # of the dumps that msprobe writes; mindstudio-probe's have none
UNINITIALIZED = "uninitialized"  # the source of memory from `empty` that no call was seen to write
OPTIMIZER_OMISSION = "an optimizer's foreach or fused kernels are not recorded"  # as `Dump.skipped` says it
OPTIMIZER_PREFIX = "Optimizer."  # in place of `Module.`, for a module's gradients as its optimizer gets them
DISPLACED_SUFFIX = ".before_isolation"  # after a module's operator, for the tensors that the bench's have replaced

Statistic = float | int | bool | None


class Mode(Enum):
    """What a dump keeps of each tensor."""

    TENSOR = "tensor"
    STATISTICS = "statistics"
    CHECKSUM = "checksum"


class Format(Enum):
    """The kind of files that a dump consists of."""

    RECORDS = "a dump.json"
    GRAPH = "a MindSpore graph dump"
    LOOSE = "loose tensors"
    OPERATORS = "Ascend operator dumps"
    CURVES = "a monitored run"


class Phase(Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    PARAMETER_GRADIENTS = "parameters_grad"
    SAVED = "debug"  # a value that the user saved by hand

    __hash__ = object.__hash__  # `Enum` hashes in Python, which is slow for a part of so many keys


class Role(Enum):
    INPUT = "input"
    PARAMETER = "parameter"
    OUTPUT = "output"


# Before Python 3.12, looking a member up on its enum costs as much as a call. Code that runs for each row therefore
# asks `Value.is_output` and `Call.is_forward`, which are worked out once.
_OUTPUT, _FORWARD = Role.OUTPUT, Phase.FORWARD


class Sketch(NamedTuple):
    """What msprobe's own recorder adds to the statistics. The counts are of the elements that the sketch leaves out."""

    text: str  # as `core.statistics.sketch` encodes it
    nan: int
    positive_inf: int
    negative_inf: int
    masked: int
    # From format 2 on:
    lowest: int = 0  # of the `masked`, those that are a dtype's lowest value
    weighted: str | None = None
    low_places: str | None = None  # this and the next two are the fields of `LowSketches`, and None where all zero
    low_values: str | None = None
    half_lowest: str | None = None


class Tensor(NamedTuple):
    """A tensor's description. Readers give equal descriptions as one object, so `id()` makes a cheap key.

    `dump/read/_values.c` makes these too, and knows the number and the order of the fields.
    """

    dtype: str  # as the framework spells it
    shape: tuple[int, ...]
    max: Statistic = None
    min: Statistic = None
    mean: Statistic = None
    norm: Statistic = None
    requires_grad: bool | None = None
    checksum: str | int | None = None  # a CRC-32 in hex, or an XOR as an integer
    sketch: Sketch | None = None
    sample: str | None = None  # the elements at the sampled places, as little-endian bytes of `dtype`, in hex


def dtype_of(tensor: Tensor) -> Dtype:
    """Return a tensor's dtype. One that is not known is held to the tolerance of float32."""
    return find_dtype(tensor.dtype) or FLOAT32


def checksums_compare(target: Tensor, bench: Tensor) -> bool:
    """Say whether equal values would have equal checksums, as they do only in one dtype and kind of checksum."""
    if target.checksum is None or type(target.checksum) is not type(bench.checksum):
        return False
    return target.dtype == bench.dtype or dtype_of(target) == dtype_of(bench)


class Constant(NamedTuple):
    """Any other argument or result: a number, a string, a slice, a process group."""

    type: str
    value: object  # lists are tuples


class Malformed(NamedTuple):
    """A record that breaks the format. It fails its own row and no other."""

    reason: str
    remedy: str = "copy the file again, or save it again"

    @classmethod
    def from_error(cls, error: TensorFileError | OSError) -> "Malformed":
        return cls(error.strerror or str(error)) if isinstance(error, OSError) else cls(error.cause, error.remedy)


Content = Tensor | Constant | Malformed | None


@dataclass(slots=True)
class Value:
    """One argument, parameter or result of a call: one row of the table."""

    name: str
    slot: str  # its place in the call, such as `input.0.1` or `parameters.weight`
    role: Role
    content: Content
    file: str | None = None  # as the dump names it: `names.tensor_path` checks it
    # The row that last wrote its memory or first showed it, or `parameter:NAME` or `buffer:NAME`. It is only a key:
    # values with one source are one tensor, or views of one. None in a dump without edges.
    source: str | None = None
    kept_source: str | None = None  # for a result that fills only a part of its memory, the source of the rest
    is_output: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.is_output = self.role is _OUTPUT


@dataclass(slots=True)
class BareValue(Value):
    """A value that no `dump.json` describes. Its `file` is a whole path."""

    key: str | None = None  # in a file of several tensors
    opener: "Opener | None" = None  # for a tensor that must be unpacked into the layout in which it is compared
    remark: str = ""  # why it has no partner, if its reader knows


class InnerCalls(NamedTuple):
    """The calls inside a module that is compared as a whole, because the other side has compiled it."""

    count: int  # type: ignore[assignment]
    coarsest: Dtype | None  # of their float tensors
    parameter_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # all of the module's, by slot, paired or not


@dataclass(slots=True)
class Call:
    name: str  # `Functional.linear.3.forward`
    operator: str  # `Functional.linear`, or `Module.h.0.mlp.Linear`
    number: int
    phase: Phase
    values: list[Value]
    recomputed: bool = False
    parent: str | None = None  # the name of the enclosing module's call
    stack: tuple[str, ...] = ()  # innermost frame first
    unlike_original: tuple[str, ...] = ()  # the sections in which mindstudio-probe would have recorded other gradients
    argument_names: tuple[str, ...] = ()  # of the positional arguments, where the recorder knew them
    first_run: str | None = None  # the name of the forward call that this one recomputes; alignment sets it
    is_compiled: bool = False  # the forward call of a compiled module, whose inner calls are not recorded
    lacks_inputs: bool = False  # a logical call whose inputs have no form that both sides share
    inner: InnerCalls | None = None  # for the eager twin of such a module; pairing sets it
    is_isolated: bool = False  # the module was given the bench's inputs or gradients, and its record shows those
    not_isolated: str | None = None  # why a module that was chosen for that could not be given them
    # It reads a tensor that carries the loss scale, and its rescaled results need not follow from its rescaled inputs.
    may_depend_on_scale: bool = False
    is_forward: bool = field(init=False, repr=False)
    is_module: bool = field(init=False, repr=False)
    # It holds a module's gradients as the optimizer gets them, after all sums and any clipping.
    is_for_optimizer: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.is_forward = self.phase is _FORWARD
        self.is_for_optimizer = self.operator.startswith(OPTIMIZER_PREFIX) and self.phase is Phase.PARAMETER_GRADIENTS
        self.is_module = self.is_for_optimizer or self.operator.startswith(("Module.", "Cell."))

    @property
    def is_displaced(self) -> bool:
        """Whether it holds the inputs or gradients that an isolated module would have got, and no call."""
        return self.is_module and self.operator.endswith(DISPLACED_SUFFIX)


def enclosing_modules(call: Call, calls_by_name: dict[str, Call]) -> tuple[str, ...]:
    """Return the names of the module calls that a call runs inside, outermost first."""
    chain: dict[str, None] = {}
    parent = call.parent
    while parent is not None and parent not in chain:  # a damaged file may hold a cycle
        chain[parent] = None
        parent = calls_by_name[parent].parent if parent in calls_by_name else None
    return tuple(reversed(chain))


SourceAndShape = tuple[str, tuple[int, ...]]


class ModuleSpan(NamedTuple):
    """A module call that has no record of its own. `calls[first:end]` of its dump ran inside it."""

    class_name: str
    parent: int | None  # the index of the span around it
    first: int
    end: int
    inputs: list[SourceAndShape | None]  # for each of its tensors; None where these two do not identify it
    outputs: list[SourceAndShape | None]
    parameters: dict[str, str]  # their sources by their names, for an outermost module if `start()` had no model


@dataclass(slots=True)
class Dump:
    """One rank's record of one step."""

    path: Path
    mode: Mode
    calls: list[Call]  # in the order in which they finished
    tensor_folder: Path
    framework: str = "pytorch"
    level: str | None = None
    is_original_v1: bool = False  # written by mindstudio-probe 1.x
    damage: str | None = None  # why calls are missing from the end
    notes: list[str] = field(default_factory=list)
    format: Format = Format.RECORDS
    skipped: list[str] = field(default_factory=list)  # a sentence for each thing that cannot be compared
    environment: dict[str, Any] | None = None  # None in mindstudio-probe's dumps
    config: dict[str, Any] | None = None
    format_version: int | None = None  # None in mindstudio-probe's dumps
    has_edges: bool = False  # its values have a `source`
    has_dtensors: bool = False  # their calls run collectives that have no record
    module_spans: Any = None  # as `dump.json` has them, since few comparisons need `read_module_spans`
    is_isolated: bool = False  # the run gave modules the inputs of a bench
    first_rank_file: Path | None = None  # of a logical run, whose `path` is the folder of all its ranks

    @property
    def is_original(self) -> bool:
        """Whether mindstudio-probe wrote it."""
        return self.environment is None

    @property
    def jitter(self) -> Dtype | None:
        """The dtype by whose rounding the recorder moved each result on purpose, if it did."""
        settings = (self.config or {}).get("jitter")
        return find_dtype(str(settings.get("dtype"))) if isinstance(settings, dict) else None

    @property
    def is_format_2(self) -> bool:
        return (self.format_version or 0) >= 2
