"""Measuring tensors in memory, with the kernels that measure those of a dump."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np
import torch

from msprobe.comparison.measure.tensor_pairs import Source
from msprobe.comparison.results import Row
from msprobe.core.dtypes import FLOAT32, find_dtype
from msprobe.core.statistics.difference import Difference
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.dump.model import Role, Tensor, Value
from msprobe.formats.lazy import from_array
from msprobe.pytorch.record.host_statistics import statistics_on_host


def measure_row(slot: str, target: torch.Tensor, bench: torch.Tensor, described: Tensor | None = None) -> Row:
    """Return the row of two tensors, whose values have no names yet. `described` is the bench's, if it is known."""
    target, bench = _on_host(target), _on_host(bench)
    contents = describe(target), described or describe(bench)
    row = Row(Value(slot, slot, Role.OUTPUT, contents[0]), Value(slot, slot, Role.OUTPUT, contents[1]))
    if target.shape == bench.shape:
        row.difference = measure_difference(target, bench)
        row.deviation = row.difference.deviation
    return row


def measure_difference(target: torch.Tensor, bench: torch.Tensor) -> Difference:
    """Measure two tensors of one shape."""
    dtypes = (find_dtype(str(tensor.dtype)) or FLOAT32 for tensor in (target, bench))
    return measure_blocks(_blocks(target), _blocks(bench), *dtypes)


def describe(tensor: torch.Tensor) -> Tensor:
    found = statistics_on_host(_on_host(tensor))
    sample = found.sample.hex() if found.sample else None
    return Tensor(str(tensor.dtype), tuple(tensor.shape), found.max, found.min, found.mean, found.norm, sample=sample)


def source_of(tensor: torch.Tensor) -> Source:
    """Return what `examine_pair` takes in place of a file."""
    readable = from_array(_as_array(_on_host(tensor)), find_dtype(str(tensor.dtype)) or FLOAT32)
    return None, "tensor", str(tensor.dtype), readable.shape, lambda: readable


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    host = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return host.clone() if host.data_ptr() % host.element_size() else host  # a mapped checkpoint need not be aligned


def _blocks(tensor: torch.Tensor) -> Iterator[Array]:
    flat = _as_array(_on_host(tensor).view(-1))
    return (flat[start : start + BLOCK] for start in range(0, len(flat), BLOCK))


def _as_array(host: torch.Tensor) -> Array:
    """Share a tensor's memory through DLPack, since `numpy()` would forbid ever resizing a weight's storage."""
    if host.dtype is torch.bfloat16:
        rounded: Array = _as_array(host.view(torch.int16)).view(ml_dtypes.bfloat16)
        return rounded
    if host.dtype is torch.bool or (host.is_floating_point() and host.element_size() == 1):
        return (host.clone() if host.dtype is torch.bool else host.float()).numpy()
    return np.from_dlpack(host)
