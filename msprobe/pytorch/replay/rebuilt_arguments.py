"""Rebuilding a call's arguments and gradients from its records."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.dump.model import Malformed
from msprobe.dump.names import tensor_path
from msprobe.formats.tensor_files.registry import locate_tensor
from msprobe.operators.entry import Operator
from msprobe.operators.table import bare_name, find_operator
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.record.writes import updated_statistics
from msprobe.pytorch.replay.find_function import TorchFunction, Unreplayable, find_function
from msprobe.pytorch.replay.synthetic_tensors import synthesize_tensor
from msprobe.replay.recorded_calls import Record, RecordedCall, tensor_leaves

MAX_ELEMENTS = 2**30  # of one tensor: the reference takes 8 bytes for each, several times over
_SEED = 1234
_NUMBERS = {"int": int, "uint": int, "float": float, "bool": bool}


class UnreadableTensor(Exception):
    """A tensor file that the dump names cannot be read."""


@dataclass(slots=True)
class RebuiltCall:
    """A call that is ready to run. Its tensors are on the CPU, in their recorded dtypes, and are never changed."""

    name: str  # as `bare_name` gives it
    entry: Operator
    operator: TorchFunction
    args: list[Any]
    kwargs: dict[str, Any]
    gradients: list[torch.Tensor]  # those that arrived at its results
    gradient_places: list[int]  # the first result that each can belong to
    has_real_inputs: bool  # whether all its tensors come from files
    written: tuple[int, ...]  # the places in `inputs` of the tensors that the record lists after its results

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensors_in([self.args, self.kwargs])


def rebuild_call(call: RecordedCall) -> RebuiltCall:
    # `type` is `to` for a dtype. It also takes the name of a class, which a dump is not to choose.
    operator, record = find_function("Tensor.to" if call.operator == "Tensor.type" else call.operator), call.forward
    if not isinstance(record.get("input_args"), list) or not isinstance(record.get("input_kwargs", {}), dict):
        raise Unreplayable("the dump does not hold its inputs")
    builder, name = _ArgumentBuilder(call), bare_name(call.operator)
    try:
        args = [builder.value(node) for node in record["input_args"]]
        kwargs = {key: builder.value(node) for key, node in record.get("input_kwargs", {}).items() if key != "out"}
        arrived = list(tensor_leaves((call.backward or {}).get("input")))
        gradients = [builder.tensor(leaf).detach() for _, leaf in arrived]
        places = [int(slot.partition(".")[0]) for slot, _ in arrived]
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise Unreplayable(f"its record cannot be rebuilt ({error!r:.100})") from None
    if name in ("getitem", "setitem") and len(args) > 1 and isinstance(args[1], list):
        if name == "setitem" and all(type(index) is int for index in args[1]):
            raise Unreplayable("the dump does not say whether its indices are a list or a tuple")
        # JSON has no tuples. A tuple of integers gives a view, which msprobe does not record.
        if not (call.is_msprobe_dump and all(type(index) in (int, bool) for index in args[1])):
            args[1] = tuple(args[1])
    if name == "to" and len(args) > 1 and type(args[1]) in (str, int):  # each run puts its own device in these places
        args[1] = torch.device("cpu")
    if type(kwargs.get("device")) in (str, int):
        kwargs["device"] = torch.device("cpu")
    if name == "rmsnorm" and [*args[3:], kwargs.get("eps")][0] is None:  # by default it goes by the dtype
        args, kwargs = args[:3], kwargs | {"eps": torch.finfo(torch.float32).eps}
    written = _written_places(call, args, kwargs)
    return RebuiltCall(
        name, find_operator(call.operator), operator, args, kwargs, gradients, places, builder.has_real_inputs, written
    )


def _written_places(call: RecordedCall, args: list[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    if not any("source" in leaf for _, leaf in tensor_leaves(call.forward.get("output"))):  # before dump format 2
        return ()
    places = {id(tensor): place for place, tensor in enumerate(tensors_in([args, kwargs]))}
    written = updated_statistics(call.operator.partition(".")[0], call.api, args, kwargs)
    return tuple(places[id(tensor)] for tensor in written)


def load_tensor(leaf: Record, folder: str) -> torch.Tensor:
    """Read a recorded tensor with msprobe's own reader, which runs no pickle."""
    name = str(leaf["data_name"])
    try:
        stored = locate_tensor(tensor_path(folder, name), find_dtype(str(leaf["dtype"])))
        if stored.count != math.prod(leaf["shape"]):
            raise TensorFileError(f"it has shape {list(stored.shape)}, but the dump records {leaf['shape']}")
        array = stored.read().reshape(-1)
    except (TensorFileError, OSError) as error:
        cause = Malformed.from_error(error).reason
        raise UnreadableTensor(f"cannot read {name}: {cause}") from None
    if not array.size:
        return torch.empty(leaf["shape"], dtype=dtype_named(leaf["dtype"]))
    flat = torch.from_numpy(array.copy().view(np.uint8)).view(dtype_named(array.dtype.name))
    return flat.view(leaf["shape"]).to(dtype_named(leaf["dtype"]))


def dtype_named(spelling: object) -> torch.dtype:
    dtype = vars(torch).get(str(spelling).removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise Unreplayable(f"this PyTorch has no dtype {spelling!s:.40}")
    return dtype


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class _ArgumentBuilder:
    def __init__(self, call: RecordedCall) -> None:
        self.has_real_inputs = True
        self._call = call
        # By name, so that a call gets the same inputs on any machine and in any worker.
        self._generator = torch.Generator().manual_seed(_SEED + zlib.crc32(call.name.encode(errors="replace")))

    def value(self, node: Any) -> Any:
        if node is None:
            return None
        if isinstance(node, list):
            return list(map(self.value, node))
        if node == {}:  # mindstudio-probe's record of a positional dtype or device
            results = [leaf for _, leaf in tensor_leaves(self._call.forward.get("output"))]
            return dtype_named(results[0]["dtype"]) if results else None
        if not isinstance(kind := node.get("type"), str):
            raise Unreplayable("an argument is an object that the dump does not describe")
        return self.tensor(node) if "shape" in node else _rebuild_constant(kind, node)

    def tensor(self, leaf: Record) -> torch.Tensor:
        dtype, count = dtype_named(leaf["dtype"]), math.prod(leaf["shape"])
        if count > MAX_ELEMENTS:
            raise Unreplayable(f"a tensor has more than {MAX_ELEMENTS:,} elements")
        if leaf["type"].endswith("DTensor"):
            raise Unreplayable("the dump holds only this rank's part of a DTensor")
        if leaf.get("data_name"):
            tensor = load_tensor(leaf, self._call.tensor_folder)
        else:
            self.has_real_inputs &= not count
            tensor = synthesize_tensor(leaf, dtype, self._call.operator, self._generator)
        return tensor.requires_grad_(leaf.get("requires_grad") is True and is_inexact(dtype))


def _rebuild_constant(kind: str, leaf: Record) -> Any:
    value = leaf.get("value")
    match kind:
        case "str" if isinstance(value, str):
            return value
        case "ellipsis":
            return ...
        case "slice":
            return slice(*(None if end is None else int(end) for end in leaf["value"]))
        case "torch.Size":
            return list(map(int, leaf["value"]))
        case "complex":
            return complex(*map(float, leaf["value"]))
        case "torch.dtype":
            return dtype_named(value)
        case "torch.device":
            return torch.device("cpu")  # each run puts its own in this place
        case "torch.memory_format" if isinstance(layout := vars(torch).get(str(leaf["format"])), torch.memory_format):
            return layout
    if convert := _NUMBERS.get(kind.rstrip("0123456789_")):  # NumPy's scalars too
        return convert(value)
    raise Unreplayable(f"an argument is a {kind:.60}")
