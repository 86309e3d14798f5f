"""A recorded call in the form in which a worker can compute it again. Importing this does not import NumPy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from msprobe.comparison.measure.rows import source_of
from msprobe.core.dtypes import find_dtype
from msprobe.dump.model import Call, Constant, Dump, Malformed, Mode, Role, Tensor, Value
from msprobe.operators.arguments import argument_of, is_ignored
from msprobe.operators.entry import Operator

if TYPE_CHECKING:
    from msprobe.comparison.measure.tensor_pairs import Source


class Recorded(NamedTuple):
    """A tensor's values: in a file, or else in its sample."""

    tensor: Tensor
    file: "Source | None"


class SideCall(NamedTuple):
    """One side's call, with the one result or gradient that is to be checked."""

    operator: Operator
    arguments: dict[str, Any]  # by name: a `Recorded`, a plain value, or a list of these
    checked: Recorded
    index: int = 0  # type: ignore[assignment]  # of a forward call's result
    gradient: Recorded | None = None  # for a backward call, the one that arrived
    result: Recorded | None = None  # and the first result of its forward
    candidates: tuple[str, ...] = ()  # the arguments whose gradient `checked` may be, the likeliest first
    is_module: bool = False  # its code may be a formula of several calls, each of which rounds


class EarlierResult(NamedTuple):
    """Among the arguments of a `FormulaStep`, the result of an earlier step."""

    step: int


class FormulaStep(NamedTuple):
    """One of the calls by which one side computes a tensor that the other computes differently."""

    operator: Operator
    arguments: dict[str, Any]
    result: int  # the index of the result that is used


class NotRecorded(Exception):
    """The dump lacks something that the reference needs."""


def recorded(dump: Dump, value: Value) -> Recorded:
    tensor = value.content
    dtype = find_dtype(tensor.dtype) if type(tensor) is Tensor else None
    if type(tensor) is not Tensor or dtype is None or dtype.kind == "complex":
        raise NotRecorded
    file = source_of(dump, value) if dump.mode is Mode.TENSOR else None
    if file is None and tensor.sample is None:
        raise NotRecorded
    return Recorded(tensor, file)


def bind_arguments(call: Call, operator: Operator, load: Callable[[Value], object]) -> dict[str, Any]:
    """Return a forward call's arguments by their names. `load` gives what stands for each tensor."""
    if call.may_depend_on_scale:
        raise NotRecorded
    arguments: dict[str, Any] = {}
    for value in call.values:
        if value.role is Role.OUTPUT:
            continue
        name = _module_argument(value, operator) if call.is_module else argument_of(call, value)
        if name is None or type(value.content) is Malformed or value.slot.count(".") > 2:
            raise NotRecorded
        if type(value.content) is Tensor:
            item = None if is_ignored(call, value) else load(value)
        else:
            item = _plain(value.content) if type(value.content) is Constant else None
        if value.slot.count(".") > 1:
            arguments.setdefault(name, []).append(item)
        else:
            arguments[name] = item
    return arguments


def tensors_of(arguments: dict[str, Any]) -> list[Recorded]:
    items = (item for value in arguments.values() for item in (value if type(value) is list else [value]))
    return [item for item in items if type(item) is Recorded]


def _module_argument(value: Value, operator: Operator) -> str | None:
    if value.role is Role.PARAMETER:
        return value.slot.partition(".")[2]
    return operator.arguments[0] if value.slot == "input.0" else None


def _plain(constant: Constant) -> object:
    if constant.type == "slice" and isinstance(constant.value, tuple):
        return slice(*constant.value)
    return ... if constant.type == "ellipsis" else constant.value
