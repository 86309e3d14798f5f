"""Tensor and sequence parallelism, by layers of the job's own or by `parallelize_module`."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from layouts.groups import CopyToRegion, Gather, Group, ReduceFromRegion, ReduceScatter

COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


@dataclass
class Region:
    """How activations enter and leave the layers that are split over `group`."""

    group: Group
    sequence_axis: int | None = None  # along which they are split outside those layers

    def enter(self, x):
        if self.sequence_axis is not None:
            return Gather.apply(x, self.group, self.sequence_axis, True)
        return CopyToRegion.apply(x, self.group) if self.group.size > 1 else x

    def leave(self, x):
        if self.sequence_axis is not None:
            return ReduceScatter.apply(x, self.group, self.sequence_axis)
        return ReduceFromRegion.apply(x, self.group) if self.group.size > 1 else x

    def gather_features(self, x):
        return Gather.apply(x, self.group, -1, False) if self.group.size > 1 else x

    def shard(self, whole, axis):
        return None if whole is None else nn.Parameter(self.group.own_part(whole.detach(), axis).clone())


class ColumnParallelLinear(nn.Module):
    def __init__(self, region, weight, bias=None, gather_output=False):
        super().__init__()
        self.weight, self.bias = region.shard(weight, 0), region.shard(bias, 0)
        self.enter, self.finish = region.enter, region.gather_features if gather_output else lambda x: x

    def forward(self, input_):
        return self.finish(F.linear(self.enter(input_), self.weight, self.bias))


class RowParallelLinear(nn.Module):
    def __init__(self, region, weight):
        super().__init__()
        self.weight, self.leave = region.shard(weight, 1), region.leave

    def forward(self, input_):
        return self.leave(F.linear(input_, self.weight))


class VocabParallelEmbedding(nn.Module):
    def __init__(self, region, weight):
        super().__init__()
        self.weight, self.leave = region.shard(weight, 0), region.leave
        self.first_id = region.group.rank * len(self.weight)

    def forward(self, input_):
        local = input_ - self.first_id
        elsewhere = (local < 0) | (local >= len(self.weight))
        found = F.embedding(local.masked_fill(elsewhere, 0), self.weight)
        return self.leave(found.masked_fill(elsewhere[..., None], 0))


def split_layers(model, region):
    model.model.embed_tokens = VocabParallelEmbedding(region, model.model.embed_tokens.weight)
    model.lm_head = ColumnParallelLinear(region, model.lm_head.weight, gather_output=True)
    for layer in model.model.layers.values():
        for path in COLUMNS:
            whole = layer.get_submodule(path)
            layer.set_submodule(path, ColumnParallelLinear(region, whole.weight, whole.bias))
        for path in ROWS:
            layer.set_submodule(path, RowParallelLinear(region, layer.get_submodule(path).weight))


def parallelize(model, mesh, splits_sequence):
    between = Shard(1) if splits_sequence else Replicate()
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "lm_head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    plan |= {f"model.layers.*.{path}": ColwiseParallel() for path in COLUMNS}
    plan |= {f"model.layers.*.{path}": RowwiseParallel(output_layouts=between) for path in ROWS}
    if splits_sequence:
        norms = ("model.norm", "model.layers.*.input_layernorm", "model.layers.*.post_attention_layernorm")
        plan |= {path: SequenceParallel() for path in norms}
        for name, others in (("self_attn", (None,) * 3), ("mlp", ())):
            plan[f"model.layers.*.{name}"] = PrepareModuleInput(
                input_layouts=(between, *others), desired_input_layouts=(Replicate(), *others)
            )
    parallelize_module(model, mesh, plan)
