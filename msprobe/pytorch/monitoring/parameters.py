"""What an optimizer holds of each parameter on this rank: its weights, its gradient and its state."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe.pytorch.record.bare_names import bare_modules
from msprobe.pytorch.record.held_gradients import HeldGradient, find_gradients
from msprobe.pytorch.record.optimizer_gradients import unmarked_masters


class WatchedParameter(NamedTuple):
    """This rank's part of a parameter. Its tensors are plain ones, and are the optimizer's own: never write them."""

    name: str
    class_name: str  # of its module
    shape: tuple[int, ...]  # of the whole
    start: int | None  # the flat index of the part's first element; None if the part is no such range
    group: int  # in the optimizer's `param_groups`
    weight: torch.Tensor  # the master copy, if the optimizer has one
    gradient: torch.Tensor | None  # a scaler may have left it to the optimizer to divide it by `gradient_scale`
    state: dict[str, torch.Tensor]  # those with a value for each element


class ModelParameters:
    """The parameters of a model, or of the chunks of a virtual pipeline, whose names then begin with `0.`, `1.`."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._with_wrappers = [module for model in models for module in model.modules()]
        prefixes = [str(index) if len(models) > 1 else "" for index in range(len(models))]
        bare = [each for model, prefix in zip(models, prefixes, strict=True) for each in bare_modules(model, prefix)]
        self.modules = {id(each.module): each for each in reversed(bare)}  # a shared one goes by its first name

    def of_optimizer(self, optimizer: Optimizer) -> list[WatchedParameter]:
        """Return the parameters that an optimizer updates, in the model's order. A tied one comes once."""
        groups = {id(given): index for index, group in enumerate(optimizer.param_groups) for given in group["params"]}
        held = find_gradients(self._with_wrappers)
        if not any(id(_master_of(each)) in groups or id(each.parameter) in groups for each in held):
            masters = unmarked_masters(held, [given for group in optimizer.param_groups for given in group["params"]])
        else:
            masters = {id(each.parameter): _master_of(each) for each in held}
        found: dict[tuple[int, int], WatchedParameter] = {}
        for each in held:
            given = each.parameter if id(each.parameter) in groups else masters.get(id(each.parameter))
            if given is not None and id(given) in groups and id(each.module) in self.modules:
                key = id(given), each.within_flat.start if each.within_flat else 0
                if key not in found:
                    found[key] = self._describe(each, given, groups[id(given)], optimizer.state.get(given, {}))
        return [parameter for parameter in found.values() if parameter.weight.numel()]

    def _describe(self, held: HeldGradient, given: torch.Tensor, group: int, state: dict[str, Any]) -> WatchedParameter:
        def own_part(tensor: torch.Tensor) -> torch.Tensor:
            local = local_part(tensor)
            return local[held.within_flat] if held.within_flat else local

        owner = self.modules[id(held.module)]
        gradient = given.grad if given is not held.parameter and given.grad is not None else held.values
        shape, start = _place_of(held, given)
        return WatchedParameter(
            f"{owner.path}.{held.name}" if owner.path else held.name,
            owner.class_name,
            shape,
            start,
            group,
            own_part(given),
            None if gradient is None else local_part(gradient),
            {str(key): own_part(tensor) for key, tensor in _elementwise_state(state, given)},
        )


def gradient_scale(optimizer: Optimizer) -> torch.Tensor | None:
    """Return the factor that is still on the gradients, where a scaler leaves it to a fused optimizer to remove it."""
    scale = getattr(optimizer, "grad_scale", None)
    return scale if isinstance(scale, torch.Tensor) else None


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return a DTensor's part on this rank, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def _master_of(held: HeldGradient) -> torch.Tensor | None:
    return getattr(held.parameter, "main_param", None)


def _elementwise_state(state: dict[str, Any], given: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in state.items():
        if (
            key != "step"
            and isinstance(value, torch.Tensor)
            and value.shape == given.shape
            and value.is_floating_point()
        ):
            yield key, value


def _place_of(held: HeldGradient, given: torch.Tensor) -> tuple[tuple[int, ...], int | None]:
    """Return the whole parameter's shape, and where this rank's part begins in it."""
    if held.placement:
        return tuple(held.placement["whole_shape"]), held.placement["flat_start"]
    shape = tuple(held.parameter.shape)
    if not hasattr(given, "placements"):
        return shape, None if getattr(held.parameter, "tensor_model_parallel", False) else 0
    mesh, placements = given.device_mesh, given.placements  # type: ignore[attr-defined]
    split = [(axis, placement) for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if not split:
        return shape, 0
    (axis, placement), *others = split
    if others or type(placement).__name__ != "Shard" or placement.dim:
        return shape, None
    rows = -(-shape[0] // mesh.size(axis))  # as `torch.chunk` cuts them
    return shape, rows * mesh.get_coordinate()[axis] * math.prod(shape[1:])
