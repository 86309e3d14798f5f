"""Where a parameter's gradient lies after the backward pass: in `grad`, in FSDP's shards, or in Megatron's buffers."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from msprobe.pytorch.record.storages import storage_of


class HeldGradient(NamedTuple):
    """One parameter's gradient on this rank."""

    module: nn.Module
    name: str
    parameter: torch.Tensor  # the one that an optimizer is given, which under FSDP is not the module's attribute
    values: torch.Tensor | None  # None if this rank has no part of it
    placement: dict[str, Any] | None = None  # if `values` are a range of the flattened gradient
    within_flat: slice | None = (
        None  # the elements of `parameter` that are meant, if FSDP has flattened several into it
    )
    unflattened_shape: torch.Size | None = None  # if FSDP has flattened `parameter`

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.shape if self.unflattened_shape is None else self.unflattened_shape)


def find_gradients(modules: Iterable[nn.Module]) -> list[HeldGradient]:
    """Return the gradients of these modules' own parameters. A tied weight comes once for each owner."""
    modules = list(modules)
    ranges = {key: own for module in modules for key, own in _ranges_of_distributed_optimizer(module)}
    found: dict[tuple[int, str], HeldGradient] = {}
    for module in modules:
        for name, parameter in module._parameters.items():
            if parameter is not None and not hasattr(parameter, "_shard_param_infos"):  # FSDP's flat parameter
                found[id(module), name] = _of_parameter(module, name, parameter, ranges)
    for module in modules:
        for held in (*_of_flat_parameter(module), *_of_fully_shard(module)):
            found[id(held.module), held.name] = held
    return [held for held in found.values() if held.parameter.requires_grad]


def _of_parameter(
    module: nn.Module, name: str, parameter: torch.Tensor, ranges: dict[int, range | None]
) -> HeldGradient:
    held, main_grad = HeldGradient(module, name, parameter, None), getattr(parameter, "main_grad", None)
    if hasattr(parameter, "_hp_mapping"):  # DeepSpeed's ZeRO reduces into buffers of its own
        return held
    if not isinstance(main_grad, torch.Tensor):
        return held._replace(values=parameter.grad)
    if main_grad.numel() != parameter.numel():
        return held
    if id(parameter) not in ranges:
        return held if _may_be_reduced_in_part(parameter) else held._replace(values=main_grad.reshape(parameter.shape))
    if (own := ranges[id(parameter)]) is None:
        return held._replace(values=main_grad.reshape(parameter.shape))
    values = main_grad.reshape(-1)[own.start : own.stop] if own else None
    return held._replace(values=values, placement=_flat_range(parameter.shape, own.start))


def _may_be_reduced_in_part(parameter: torch.Tensor) -> bool:
    """Recognise Megatron's distributed optimizer without its wrapper: it puts all parameters into one buffer."""
    storage = storage_of(parameter)
    is_in_buffer = storage is not None and storage.nbytes() > parameter.numel() * parameter.element_size()
    return is_in_buffer or getattr(parameter, "main_param_sharded", False)


def _ranges_of_distributed_optimizer(wrapper: nn.Module) -> Iterator[tuple[int, range | None]]:
    """Yield the elements of each `main_grad` that Megatron reduces on this rank, by the parameter's id. None is all.

    Each rank gets an equal part of each bucket. The rest of `main_grad` keeps what the rank had before the reduction.
    """
    attributes = vars(wrapper)
    if "ddp_config" not in attributes:
        return
    for group in (*attributes.get("bucket_groups", ()), *attributes.get("expert_parallel_bucket_groups", ())):
        size = getattr(group, "intra_distributed_optimizer_instance_size", None)
        if size is None and getattr(attributes["ddp_config"], "use_distributed_optimizer", False):
            continue  # a version that keeps the size elsewhere
        for bucket in group.buckets:
            for parameter in bucket.params:
                if getattr(group, "grad_reduce_handle", None) is not None:  # the reduction is still running
                    yield id(parameter), range(0)
                elif size is None or size == 1:
                    yield id(parameter), None
                else:
                    length = bucket.grad_data.numel() // size
                    offset = parameter.main_grad.storage_offset() - bucket.grad_data.storage_offset()
                    start = group.intra_distributed_optimizer_instance_rank * length - offset
                    yield id(parameter), range(max(start, 0), min(start + length, parameter.numel()))


def _of_flat_parameter(wrapper: nn.Module) -> Iterator[HeldGradient]:
    """Yield the gradients of the parameters that a `FullyShardedDataParallel` has flattened into one."""
    handle = vars(wrapper).get("_handle")
    flat = getattr(handle, "flat_param", None)
    if handle is None or flat is None:
        return
    is_reduced = flat.grad is None or flat.grad.shape == flat._sharded_size  # it is whole after `no_sync`
    originals = flat._params or [None] * len(flat._shapes)
    found = {}
    for info, shape, part, original in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True
    ):
        held = HeldGradient(
            info.module, info.param_name, flat if original is None else original, None, unflattened_shape=shape
        )
        if original is None:
            first = part.offset_in_shard if part.in_shard else 0
            held = held._replace(within_flat=slice(first, first + part.numel_in_shard if part.in_shard else 0))
        if part.in_shard and handle.uses_sharded_strategy:
            held = held._replace(placement=_flat_range(shape, part.intra_param_start_idx))
        if is_reduced and part.in_shard and (values := held.parameter.grad) is not None:
            values = values[held.within_flat] if held.within_flat else values
            held = held._replace(values=values if held.placement else values.reshape(shape))
        found[id(info.module), info.param_name] = held
        yield held
    for tied in flat._shared_param_infos:
        yield found[id(tied.prim_module), tied.prim_param_name]._replace(module=tied.module, name=tied.param_name)


def _of_fully_shard(module: nn.Module) -> Iterator[HeldGradient]:
    """Yield the gradients of the sharded parameters. After a forward pass, a module may hold the whole ones."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()  # type: ignore[operator]
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        for each in group.fsdp_params:
            info, parameter = each._module_info, each.sharded_param
            owners = zip((info.module, *info.shared_modules), (info.param_name, *info.shared_param_names), strict=True)
            yield from (HeldGradient(owner, name, parameter, parameter.grad) for owner, name in owners)


def _flat_range(shape: torch.Size, start: int) -> dict[str, Any]:
    return {"whole_shape": list(shape), "flat_start": start}
