"""Copying a tensor to the host for a script that saves it by name, unseen by a recording that is under way."""

import ml_dtypes
import torch
import torch.distributed as dist

from msprobe.core.errors import UserError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.pytorch.record.storages import local_part


def current_rank() -> int | None:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else None


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a dense copy of this rank's part of a tensor."""
    with torch._C.DisableTorchFunction():
        local = local_part(tensor)
        if getattr(getattr(torch, local.device.type, None), "is_current_stream_capturing", bool)():
            raise UserError(
                "a tensor cannot be saved while a graph is captured, because the replays would not save it again",
                remedy="record the graph's modules with AclGraphDumper, or run the model in eager mode",
            )
        return local.detach().to("cpu", copy=True).to_dense().resolve_conj().resolve_neg()


def to_array(value: object) -> Array | None:
    """Return a tensor's values in its own dtype, or in float32 for 8-bit floats. Return None for anything else."""
    if not isinstance(value, torch.Tensor):
        return None
    host = copy_to_host(value)
    with torch._C.DisableTorchFunction():
        if host.dtype is torch.bfloat16:
            rounded: Array = host.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            return rounded
        return (host.float() if host.is_floating_point() and host.element_size() == 1 else host).numpy()
