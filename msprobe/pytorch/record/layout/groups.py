"""The process groups that this rank is in, and what each is for.

A library is asked only if the script has imported it. A question that it cannot answer, as before its groups are
made or in another version, leaves a group without a name.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from msprobe.capture.layout import Group
from msprobe.pytorch.record.layout.meshes import ranks_along

log = logging.getLogger("msprobe")

_MEGATRON_GETTERS = {
    "tp": "get_tensor_model_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "dp": "get_data_parallel_group",
    "cp": "get_context_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "etp": "get_expert_tensor_parallel_group",
    "edp": "get_expert_data_parallel_group",
}
_MEGATRON_FIELDS = {"tp": "tp", "pp": "pp", "dp": "dp", "cp": "cp", "ep": "ep", "etp": "expt_tp", "edp": "expt_dp"}
_VLLM_GETTERS = {
    "tp": "get_tp_group",
    "pp": "get_pp_group",
    "dp": "get_dp_group",
    "cp": "get_pcp_group",
    "ep": "get_ep_group",
}


def groups_of_libraries(model: nn.Module) -> list[Group]:
    """Return the groups that Megatron or vLLM has made. Those that a model was given come before the global ones."""
    megatron, vllm = sys.modules.get("megatron.core.parallel_state"), sys.modules.get("vllm.distributed.parallel_state")
    own = next(filter(None, (vars(module).get("pg_collection") for module in model.modules())), None)
    found = _answers(_MEGATRON_FIELDS, lambda field: ranks_of(getattr(own, field))) if own else {}
    if megatron:
        found = _answers(_MEGATRON_GETTERS, lambda getter: ranks_of(getattr(megatron, getter)())) | found
    if vllm:
        found = _answers(_VLLM_GETTERS, lambda getter: tuple(getattr(vllm, getter)().ranks)) | found
    return [Group(name, ranks) for name, ranks in found.items()]


def groups_of_wrappers(modules: Iterable[nn.Module]) -> list[Group]:
    """Return the groups over which DDP and FSDP reduce the gradients of these modules, the largest first."""
    found: dict[tuple[int, ...], None] = {}
    meshes: dict[int, tuple[int, ...]] = {}  # most modules share one
    for module in modules:
        try:
            found |= dict.fromkeys(_data_parallel_ranks(module, meshes))
        except Exception:
            log.debug("cannot find the group of a %s", type(module).__name__, exc_info=True)
    return [Group("dp", ranks) for ranks in sorted(found, key=len, reverse=True)]


def groups_of_mesh(mesh: Any) -> list[Group]:
    """Return a group for each named dimension of a device mesh, and of the mesh that it was cut from."""
    meshes: tuple[Any, ...] = (mesh, getattr(mesh, "_root_mesh", None))
    return [
        Group(name, ranks_along(each, [dimension]))
        for each in meshes
        if getattr(each, "mesh_dim_names", None) and each.get_coordinate() is not None
        for dimension, name in enumerate(each.mesh_dim_names)
    ]


def join_groups(named: Iterable[Group], of_meshes: Iterable[Group]) -> list[Group]:
    """List each group once. One whose ranks have no name from a library gets a mesh's, or else none."""
    groups = dict.fromkeys(named)
    known = {group.ranks for group in groups}
    # Two dimensions may have the same ranks, as "dp" and "ep" often do.
    groups |= {group: None for group in of_meshes if group.ranks not in known or group.name in _MEGATRON_GETTERS}
    known = {group.ranks for group in groups}
    others = (tuple(ranks) for ranks in dist.distributed_c10d._world.pg_group_ranks.values())
    groups |= {Group("", ranks): None for ranks in others if ranks not in known}
    return [group for group in groups if dist.get_rank() in group.ranks]


def ranks_of(group: "dist.ProcessGroup") -> tuple[int, ...]:
    return tuple(dist.distributed_c10d._world.pg_group_ranks[group])


def _answers(questions: dict[str, str], ask: Callable[[str], tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    found = {}
    for name, question in questions.items():
        try:
            found[name] = ask(question)
        except Exception as error:
            log.debug("no %s group: %r", name, error)
    return found


def _data_parallel_ranks(module: Any, meshes: dict[int, tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if isinstance(module, nn.parallel.DistributedDataParallel):
        yield ranks_of(module.process_group)
    elif fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        yield from map(ranks_of, filter(None, (module.process_group, getattr(module, "_inter_node_pg", None))))
    elif hasattr(type(module), "_get_fsdp_state"):  # `fully_shard`
        state = module._get_fsdp_state()
        several = getattr(state, "_fsdp_param_groups", None)
        for parameters in filter(None, [state._fsdp_param_group] if several is None else several):
            # With replicas of the shards, the data differs along both dimensions.
            mesh = parameters.mesh_info.mesh
            if id(mesh) not in meshes:
                meshes[id(mesh)] = ranks_along(mesh, range(mesh.ndim))
            yield meshes[id(mesh)]
