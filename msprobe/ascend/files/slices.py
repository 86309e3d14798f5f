"""Reading and joining slices: in FFTS+ mode, an operator runs as several threads, and each dumps its own slice."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msprobe.ascend.files.axis_letters import fitting_axes
from msprobe.ascend.files.container import OperatorDump, read_container
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.dump_names import DumpName
from msprobe.ascend.files.layouts import PACKINGS, Shape
from msprobe.core.errors import TensorFileError

_DAMAGED = (ValueError, LookupError, TypeError, RecursionError)


def read_operator(path: str, name: DumpName | None) -> OperatorDump:
    """Read a dump file, and give the tensors of a slice their own shapes in place of the whole tensor's."""
    dump = read_container(path)
    if not (name and name.is_slice and (plan := _read_slice_plan(dump))):
        return dump
    thread = (name.thread or 0) if plan.get("threadMode") else 0
    try:
        inputs, outputs = (
            _with_slice_shapes(tensors, plan.get(f"{side}_tensor_slice"), thread)
            for side, tensors in (("input", dump.inputs), ("output", dump.outputs))
        )
    except _DAMAGED:
        raise TensorFileError(f"its table of FFTS+ slices is damaged, or lacks thread {thread}") from None
    return replace(dump, inputs=inputs, outputs=outputs)


def drop_shape_of_whole(tensor: DeviceTensor) -> DeviceTensor:
    """Return a slice without its logical shape, if that is the whole tensor's and does not fit it."""
    is_of_whole = tensor.layout in PACKINGS and not fitting_axes(tensor, tensor.logical_shape or ())
    return replace(tensor, logical_shape=None) if is_of_whole else tensor


def join_slices(slices: Sequence[OperatorDump]) -> OperatorDump:
    """Join the outputs of slices that are given in order. The inputs may overlap, and are left out."""
    first = slices[0]
    plan = _read_slice_plan(first)
    expected = plan.get("slice_instance_num", len(slices))
    if len(slices) != expected or any(len(other.outputs) != len(first.outputs) for other in slices):
        raise TensorFileError(f"it ran as {expected!s:.20} FFTS+ slices, and {len(slices)} that fit together are there")
    if len(slices) == 1:
        return first
    try:
        cuts = [[axis for axis, pieces in enumerate(cut) if pieces != 1] for cut in plan["outputCutList"]]
        outputs = [_join_tensor([dump.outputs[i] for dump in slices], cuts[i]) for i in range(len(first.outputs))]
    except _DAMAGED:
        raise TensorFileError("its FFTS+ slices do not say along which axis they fit together") from None
    return replace(first, inputs=[], outputs=outputs)


def _read_slice_plan(dump: OperatorDump) -> dict[str, Any]:
    try:
        plan = json.loads(dump.first_attribute)
    except _DAMAGED:
        return {}
    return plan if isinstance(plan, dict) else {}


def _with_slice_shapes(tensors: list[DeviceTensor], table: Any, thread: int) -> list[DeviceTensor]:
    if not table:
        return tensors
    shapes = [tuple(int(axis["higher"]) - int(axis["lower"]) for axis in axes) for axes in table[thread]]
    return [
        replace(tensor, shape=shapes[i]) if i < len(shapes) and len(shapes[i]) == len(tensor.shape) else tensor
        for i, tensor in enumerate(tensors)
    ]


def _join_tensor(parts: list[DeviceTensor], cut_axes: list[int]) -> DeviceTensor:
    first = parts[0]
    if not cut_axes:
        return replace(first, slices=tuple(parts))
    axis = cut_axes[0]
    if len({(part.dtype_name, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError
    shape = _concatenated_shape([part.shape for part in parts], axis)
    whole = replace(first, shape=shape, slices=tuple(parts), sliced_axis=axis)
    if first.layout not in PACKINGS:
        is_whole = first.logical_shape and math.prod(first.logical_shape) > math.prod(first.shape)
        return whole if is_whole else replace(whole, logical_shape=None)
    # The header's logical shape is either the whole tensor's or the slice's.
    own = [part.logical_shape or () for part in parts]
    shapes = [own[0], *(_concatenated_shape(own, logical_axis) for logical_axis in range(len(own[0])))]
    return replace(whole, logical_shape=next((shape for shape in shapes if fitting_axes(whole, shape)), None))


def _concatenated_shape(shapes: list[Shape], axis: int) -> Shape:
    return *shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]
