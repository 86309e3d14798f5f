"""What an optimizer holds of each parameter on this rank: its weights, its gradient and its state."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe.pytorch.record.bare_names import BareModule, bare_modules
from msprobe.pytorch.record.held_gradients import HeldGradient, find_gradients
from msprobe.pytorch.record.optimizer_gradients import unmarked_masters
from msprobe.pytorch.record.storages import local_part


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
        self.prefixes = {model: str(index) if len(models) > 1 else "" for index, model in enumerate(models)}
        self.modules: dict[int, BareModule] = {}  # by their ids. It stays the same dictionary
        self._with_wrappers: list[nn.Module] = []
        self.refresh()

    def add(self, model: nn.Module, prefix: str) -> None:
        self.prefixes[model] = prefix
        self.refresh()

    def refresh(self) -> None:
        """Take in the modules that were added, replaced or wrapped since the last call."""
        present = [module for model in self.prefixes for module in model.modules()]
        if present != self._with_wrappers:
            self._with_wrappers = present
            bare = [each for model, prefix in self.prefixes.items() for each in bare_modules(model, prefix)]
            self.modules.clear()
            self.modules.update((id(each.module), each) for each in reversed(bare))  # a shared one has its first name

    def of_optimizer(self, optimizer: Optimizer) -> list[WatchedParameter]:
        """Return the parameters that an optimizer updates, in the model's order. A tied one comes once."""
        groups = {id(given): index for index, group in enumerate(optimizer.param_groups) for given in group["params"]}
        found: dict[tuple[int, int], WatchedParameter] = {}
        for held, given in self._match(optimizer):
            key = id(given), held.within_flat.start if held.within_flat else 0
            if key not in found:
                parameter = self._describe(held, given, groups[id(given)], optimizer.state.get(given, {}))
                if parameter.weight.numel():  # FSDP may have left this rank nothing of it
                    found[key] = parameter
        return list(found.values())

    def count_foreign(self, optimizer: Optimizer) -> int:
        """Count the tensors that an optimizer is about to update, and that stand for no parameter of the model."""
        matched = {id(given) for _, given in self._match(optimizer)}
        return sum(
            given.grad is not None and not _is_frozen(given) and id(given) not in matched
            for given in _tensors_of(optimizer)
        )

    def _match(self, optimizer: Optimizer) -> Iterator[tuple[HeldGradient, torch.Tensor]]:
        """Yield each parameter with the tensor that the optimizer has for it: itself, a master copy or a view."""
        tensors = {id(given): given for given in _tensors_of(optimizer)}
        all_held = [held for held in find_gradients(self._with_wrappers) if id(held.module) in self.modules]
        stand_ins = {id(held.parameter): _master_of(held) for held in all_held} | _views_of(all_held, tensors.values())
        if not any(id(held.parameter) in tensors or id(stand_ins[id(held.parameter)]) in tensors for held in all_held):
            stand_ins = unmarked_masters(all_held, list(tensors.values()))
        for held in all_held:
            given = held.parameter if id(held.parameter) in tensors else stand_ins.get(id(held.parameter))
            if given is not None and id(given) in tensors:
                yield held, given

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


def _tensors_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [given for group in optimizer.param_groups for given in group["params"]]


def _is_frozen(given: torch.Tensor) -> bool:
    """A master copy needs no gradient from autograd either, but is no `Parameter`."""
    return isinstance(given, nn.Parameter) and not given.requires_grad


def _views_of(all_held: list[HeldGradient], tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Find the views that Megatron's distributed optimizer has of float32 parameters, by each parameter's id."""
    if not (in_buffers := [held for held in all_held if hasattr(held.parameter, "main_grad")]):
        return {}
    by_address, views = {given.data_ptr(): given for given in tensors}, {}
    for held in in_buffers:
        start = held.placement["flat_start"] if held.placement else 0
        address = held.parameter.data_ptr() + start * held.parameter.element_size()
        if held.values is not None and address in by_address:
            views[id(held.parameter)] = by_address[address]
    return views


def _master_of(held: HeldGradient) -> torch.Tensor | None:
    return getattr(held.parameter, "main_param", None)


def _elementwise_state(state: dict[str, Any], given: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in state.items():
        is_elementwise = key != "step" and isinstance(value, torch.Tensor) and value.shape == given.shape
        if is_elementwise and (value.is_floating_point() or value.is_complex()):  # not the codes of 8-bit optimizers
            yield key, value


def _place_of(held: HeldGradient, given: torch.Tensor) -> tuple[tuple[int, ...], int | None]:
    """Return the whole parameter's shape, and where this rank's part begins in it."""
    if held.placement:
        return tuple(held.placement["whole_shape"]), held.placement["flat_start"]
    shape = held.whole_shape
    if not hasattr(given, "placements"):
        is_whole = held.within_flat or given.numel() == held.parameter.numel()
        return shape, 0 if is_whole and not getattr(held.parameter, "tensor_model_parallel", False) else None
    mesh, placements = given.device_mesh, given.placements  # type: ignore[attr-defined]
    split = [(axis, placement) for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if not split:
        return shape, 0
    (axis, placement), *others = split
    if others or type(placement).__name__ != "Shard" or placement.dim:
        return shape, None
    rows = -(-shape[0] // mesh.size(axis))  # as `torch.chunk` cuts them
    return shape, rows * mesh.get_coordinate()[axis] * math.prod(shape[1:])
