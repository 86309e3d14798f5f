"""The statistics that a config's `ops` name, computed where the tensor lies."""

from collections.abc import Callable

import torch

from msprobe.pytorch.monitor.sample import Measures
from msprobe.pytorch.record.storages import local_part

_STATISTICS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "min": lambda values, eps: values.min(),
    "max": lambda values, eps: values.max(),
    "mean": lambda values, eps: values.mean(),
    "norm": lambda values, eps: torch.linalg.vector_norm(values),
    "zeros": lambda values, eps: (values.abs() < eps).count_nonzero().to(values.dtype) / values.numel(),
    "nans": lambda values, eps: values.isnan().count_nonzero(),
}
_HAVE_FLOAT64 = ("cpu", "cuda")


def measure(tensor: torch.Tensor, measures: Measures) -> dict[str, torch.Tensor]:
    """Return each statistic as a tensor of one number, or nothing if this rank holds no element of the tensor."""
    values = plain_values(tensor)
    if values.is_meta or not values.numel():
        return {}
    values = values.to(torch.float64 if values.device.type in _HAVE_FLOAT64 else torch.float32)
    return {op: _STATISTICS[op](values, measures.eps) for op in measures.ops}


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's elements as a dense, real tensor outside autograd."""
    values = local_part(tensor).detach()
    values = values.values() if values.is_nested else values.to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
