"""Which of its own buffers a module's call changes."""

from typing import NamedTuple

import torch
from torch import nn

from msprobe.pytorch.record.sources import Sources, version_of
from msprobe.pytorch.record.tensors import local_part


class BufferState(NamedTuple):
    identity: int
    version: int
    source: str | None


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}


def buffer_states(module: nn.Module, sources: Sources) -> dict[str, BufferState]:
    return {
        name: BufferState(id(buffer), version_of(local_part(buffer)), sources.peek(buffer))
        for name, buffer in own_buffers(module).items()
    }


def changed_buffers(module: nn.Module, before: dict[str, BufferState], sources: Sources) -> dict[str, torch.Tensor]:
    """Return the buffers that were written or replaced since `before`."""
    buffers, after = own_buffers(module), buffer_states(module, sources)
    changed = {name for name in after if after[name] != before.get(name)}
    # The kernels that update running statistics leave the version alone, and at level L0 no API call is seen.
    if isinstance(module, nn.modules.batchnorm._NormBase) and module.training and module.track_running_stats:
        unseen = {"running_mean", "running_var"}.intersection(buffers) - changed
        sources.end(buffers[name] for name in unseen)
        changed |= unseen
    return {name: buffer for name, buffer in buffers.items() if name in changed}
