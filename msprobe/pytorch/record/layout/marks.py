"""What a model's parameters and layers say of their places in the whole model, by the marks that Megatron sets."""

from typing import Any

import torch
from torch import nn

from msprobe.pytorch.record.named_model import NamedModel
from msprobe.pytorch.record.storages import local_part


def describe_parameters(model: NamedModel) -> dict[str, dict[str, Any]]:
    """Return each parameter's local shape and marks, by its path. A tied one appears under each of its modules."""
    return {
        model.prefix + (f"{path}.{name}" if path else name): _describe(parameter)
        for path, module in model.modules
        for name, parameter in module._parameters.items()
        if parameter is not None and not (nn.parameter.is_lazy(parameter) or parameter.is_nested)
    }


def layer_numbers(model: NamedModel) -> dict[str, int]:
    """Return the number from 0 that each layer has in the whole model, by its path, where the layer says it."""
    found = {
        model.prefix + path: number - 1
        for path, module in model.modules
        # The attention and the router inside a layer have its number too.
        if path.rpartition(".")[2].isdecimal() and type(number := vars(module).get("layer_number")) is int
    }
    return found if min(found.values(), default=0) >= 0 else {}  # or else it does not count from 1, as Megatron does


def virtual_stage(model: nn.Module) -> int | None:
    """Return which of its rank's chunks of an interleaved pipeline a model is, if it says so."""
    return next((stage for module in model.modules() if type(stage := vars(module).get("vp_stage")) is int), None)


def _describe(parameter: torch.Tensor) -> dict[str, Any]:
    entry: dict[str, Any] = {"shape": list(local_part(parameter).shape)}
    axis, stride = getattr(parameter, "partition_dim", -1), getattr(parameter, "partition_stride", 1)
    if getattr(parameter, "tensor_model_parallel", False) and type(axis) is type(stride) is int and axis >= 0:
        entry.update(partition_dim=axis, partition_stride=stride)
    if getattr(parameter, "sequence_parallel", False):
        entry["sequence_parallel"] = True
    if getattr(parameter, "allreduce", True) is False:
        entry["is_expert"] = True
    return entry
