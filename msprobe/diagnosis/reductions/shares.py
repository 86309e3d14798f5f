"""The shares of a parameter's gradient: what each backward pass of each rank gave it, before any sum."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add

from msprobe.comparison.alignment.renaming import module_path
from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import FLOAT64, Dtype, coarser
from msprobe.core.statistics import sketch
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, Trace
from msprobe.dump.model import Call, Phase, Role, Tensor, Value, dtype_of

Vector = Sequence[float]  # a sketch. That of a sum of tensors is the sum of theirs
_LARGEST = 1e150  # its square is still a float


@dataclass(slots=True)
class Shares:
    """Several shares of one gradient. The sizes are sums of squared RMS values."""

    count: int = 0
    shape: tuple[int, ...] | None = None  # None if they have several
    scales: float = 0.0  # of the bench's shares
    errors: float = 0.0
    terms: float = 0.0  # what `scales` would be if nothing had cancelled within a share
    dtype: Dtype = FLOAT64  # the coarsest
    are_whole: bool = True  # each is all that a backward pass gave, and no call's part of that
    target: Vector | None = None  # the sketches of the two sums; None unless all shares have one
    bench: Vector | None = None
    sketched_scales: float = 0.0  # the sum of the squared lengths of the bench's sketches
    worst: Trace | None = None  # of those that carry a cause, the one with the largest error
    noisiest: Trace | None = None
    by_rank: dict[int, Vector] = field(default_factory=dict)  # the target's, only for gradients in doubt

    def add(self, other: "Shares") -> None:
        if not self.count:
            self.shape, self.target, self.bench = other.shape, other.target, other.bench
        elif self.shape == other.shape and self.target and self.bench and other.target and other.bench:
            self.target, self.bench = added(self.target, other.target), added(self.bench, other.bench)
        else:
            self.shape, self.target, self.bench = self.shape if self.shape == other.shape else None, None, None
        self.count += other.count
        self.scales += other.scales
        self.errors += other.errors
        self.terms += other.terms
        self.sketched_scales += other.sketched_scales
        self.dtype, self.are_whole = coarser(self.dtype, other.dtype), self.are_whole and other.are_whole
        self.worst = max(filter(None, (other.worst, self.worst)), key=absolute_error, default=None)
        self.noisiest = max(filter(None, (other.noisiest, self.noisiest)), key=lambda t: t.noise, default=None)


class OwnShares:
    """Collects the shares of one rank, as its calls are judged."""

    def __init__(self, sides: Sides, traces: dict[int, Trace]) -> None:
        self._sides, self._traces = sides, traces
        self._of_modules = defaultdict[str, Shares](Shares)  # by the parameter's name
        self._of_calls = defaultdict[str, Shares](Shares)

    def note_call(self, pair: CallPair) -> None:
        call = pair.target
        if call.phase is Phase.PARAMETER_GRADIENTS:
            for row in pair.rows:
                self._of_modules[parameter_name(call, row.target)].add(self._share(row, is_whole=True))
        elif call.phase is Phase.BACKWARD and not call.is_module and (forward := self._sides.forward_of(pair)):
            results = [row for row in pair.rows if row.target.role is Role.OUTPUT]
            for value in forward.target.values:
                if value.role is not Role.OUTPUT and (value.source or "").startswith("parameter:"):
                    name = str(value.source).removeprefix("parameter:").replace("_orig_mod.", "")
                    for row in _like(results, value):
                        self._of_calls[name].add(self._share(row, is_whole=False))

    def take(self, name: str) -> Shares | None:
        """Return a parameter's shares since its last optimizer step. Without a module's, API calls show them."""
        of_module, of_calls = self._of_modules.pop(name, None), self._of_calls.pop(name, None)
        return of_module or of_calls

    def _share(self, row: Row, is_whole: bool) -> Shares:
        trace, tensor = self._traces.get(id(row)), row.target.content
        share = Shares(count=1, are_whole=is_whole and trace is not None)
        if type(tensor) is Tensor:
            share.shape, share.dtype = tensor.shape, dtype_of(tensor)
        if trace:
            share.worst, share.noisiest = trace if trace.carried else None, trace
        if trace and (operand := trace.operand) and trace.error < UNBOUNDED and operand.scale + operand.rms < _LARGEST:
            share.scales, share.errors, share.dtype = operand.scale**2, operand.rms**2, operand.dtype
            share.terms = max(operand.scale, operand.rms / trace.error if trace.error else 0.0) ** 2
            if both := sketches_of(row):
                (share.target, share.bench), share.sketched_scales = both, math.hypot(*both[1]) ** 2
        return share


def parameter_name(call: Call, gradient: Value) -> str:
    """Return the name that `named_parameters()` gives the owner of a gradient in a `parameters_grad` record."""
    path = module_path(f"Module.{call.operator.partition('.')[2]}") or ""
    return f"{path.removesuffix('root') if path.rpartition('.')[2] == 'root' else path + '.'}{gradient.slot}"


def sketch_of(value: Value | None) -> Vector | None:
    """Return a tensor's sketch, if that covers all its elements."""
    tensor = value and value.content
    if type(tensor) is not Tensor or not tensor.sketch or any(tensor.sketch[1:5]):
        return None
    try:
        sums = sketch.decode(tensor.sketch.text, math.prod(tensor.shape))
    except ValueError:
        return None
    return sums if sums and math.hypot(*sums) < _LARGEST else None


def sketches_of(row: Row) -> tuple[Vector, Vector] | None:
    """Return the target's and the bench's sketch, if both cover all elements of one shape."""
    target, bench = sketch_of(row.target), sketch_of(row.bench)
    return (target, bench) if target and bench and shape_of(row.target) == shape_of(row.bench) else None


def shape_of(value: Value | None) -> tuple[int, ...] | None:
    return value.content.shape if value and type(value.content) is Tensor else None


def added(first: Vector, second: Vector) -> Vector:
    return tuple(map(add, first, second))


def absolute_error(trace: Trace) -> float:
    return trace.operand.rms if trace.operand and trace.error < UNBOUNDED else trace.error


def _like(rows: list[Row], parameter: Value) -> list[Row]:
    """Return the gradients that may be those of a parameter, which a call may have read transposed."""
    if type(parameter.content) is not Tensor:
        return []
    shape = parameter.content.shape
    tensors = [(row, row.target.content) for row in rows if type(row.target.content) is Tensor]
    return [row for row, tensor in tensors if tensor.shape == shape] or [
        row for row, tensor in tensors if math.prod(tensor.shape) == math.prod(shape)
    ]
