"""Filling one step's `Layout` from the models that `start()` was given, and from what calls them."""

import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.layout import Group, Layout
from msprobe.capture.step import Rank
from msprobe.pytorch.record.device import backends
from msprobe.pytorch.record.layout import groups, marks
from msprobe.pytorch.record.named_model import NamedModel


class LayoutFacts:
    """Its caller switches torch function and dispatch modes off."""

    def __init__(self, rank: Rank, earlier: Layout | None) -> None:
        """Begin a layout, or go on with the `earlier` one of a step that had moved to another folder."""
        # A rank that was given by hand may be another than the process group's, whose ranks then mean nothing here.
        self._has_groups = dist.is_available() and dist.is_initialized() and dist.get_rank() == rank.number
        world_size = dist.get_world_size() if self._has_groups else rank.world_size
        self.layout = earlier or Layout(rank.number or 0, world_size)
        self._named = {group: None for group in self.layout.groups if group.name}
        self._of_meshes: dict[Group, None] = {}

    def add_models(self, models: Sequence[NamedModel]) -> None:
        """Note the parameters, layers, groups and stages of the models."""
        for position, model in enumerate(models):
            self.layout.parameters |= marks.describe_parameters(model)
            self.layout.layers |= marks.layer_numbers(model)
            if self._is_distributed():
                self._add_groups_of(model.root, model.prefix, position)

    def add_callers(self, prefix: str, frame: FrameType | None) -> None:
        """Note the DDP wrapper and the pipeline stage that are calling a model, which has no reference to them."""
        if not self._is_distributed():
            return
        if wrapper := nn.parallel.DistributedDataParallel._active_ddp_module:
            self._add_named(groups.groups_of_wrappers([wrapper]))
        if stage := _pipeline_stage(frame):
            self.layout.stages[prefix] = stage.stage_index
            self._add_named([Group("pp", groups.ranks_of(stage.group or dist.distributed_c10d._get_default_group()))])

    def add_meshes(self, meshes: Iterable[Any]) -> None:
        """Note the dimensions of device meshes."""
        if self._is_distributed():
            for mesh in {id(mesh): mesh for mesh in meshes}.values():
                self._of_meshes |= dict.fromkeys(groups.groups_of_mesh(mesh))
            self._add_named([])

    def add_loss_scale(self, scale: torch.Tensor | None) -> None:
        if scale is not None and not backends.is_any_capturing():
            self.layout.loss_scale = float(scale)

    def _is_distributed(self) -> bool:
        return self._has_groups and dist.is_initialized()  # stop() may come after the groups were destroyed

    def _add_groups_of(self, model: nn.Module, prefix: str, position: int) -> None:
        of_libraries = groups.groups_of_libraries(model)
        for name, ranks in of_libraries:
            if name == "pp" and self.layout.rank in ranks:
                chunk = marks.virtual_stage(model)
                if chunk is None:  # older versions of Megatron only keep their chunks in order
                    chunk = position if _is_interleaved() else 0
                self.layout.stages[prefix] = chunk * len(ranks) + ranks.index(self.layout.rank)
        self._add_named([*of_libraries, *groups.groups_of_wrappers(model.modules())])
        self.add_meshes(getattr(parameter, "device_mesh", None) for parameter in model.parameters())

    def _add_named(self, found: Iterable[Group]) -> None:
        self._named |= dict.fromkeys(found)
        self.layout.groups = groups.join_groups(self._named, self._of_meshes)


def _is_interleaved() -> bool:
    megatron = sys.modules.get("megatron.core.parallel_state")
    return bool(getattr(megatron, "get_virtual_pipeline_model_parallel_world_size", bool)())


def _pipeline_stage(frame: FrameType | None) -> Any:
    """Return the stage of `torch.distributed.pipelining` inside which a frame runs, if any."""
    while frame and "torch.distributed.pipelining" in sys.modules:
        if frame.f_code.co_name == "forward_one_chunk" and hasattr(stage := frame.f_locals.get("self"), "stage_index"):
            return stage
        frame = frame.f_back
    return None
