"""The norms and short sketches of one step's tensors: by a C loop on the host, and else by PyTorch's operators."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from msprobe.core.statistics.short_sketch import BUCKETS, PERIOD, ROWS, signs
from msprobe.pytorch.record.host_statistics import ELEMENT_CODES

try:
    from msprobe.core.statistics._short_sketch import add_sums
except ImportError:
    _CODES: dict[torch.dtype, str] = {}
else:
    _CODES = ELEMENT_CODES

Key = TypeVar("Key", bound=Hashable)
ELEMENTS, SQUARES, SKETCH = 0, 1, slice(2, None)  # in a summary
_CHUNK = 256 * PERIOD  # elements, which take 25 MiB as float32


class Summaries(Generic[Key]):
    """Adds up the tensors that are given under one key. A device is waited for only in `take`."""

    def __init__(self) -> None:
        self._sums: defaultdict[Key, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2 + BUCKETS))
        self._launched: defaultdict[tuple[torch.device, torch.dtype], list[tuple[Key, torch.Tensor]]]
        self._launched = defaultdict(list)

    def add(self, key: Key, tensor: torch.Tensor, start: int | None = None) -> None:
        """Add a tensor whose first element has the index `start`. By default it follows those added before."""
        tensor = _dense_reals(tensor)
        sums, count = self._sums[key], tensor.numel()
        start = int(sums[ELEMENTS]) if start is None else start
        sums[ELEMENTS] += count
        if not count:
            return
        if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in _CODES:
            add_sums(tensor.data_ptr(), _CODES[tensor.dtype], count, start, signs(), sums[SQUARES:])
            return
        flat = tensor.view(-1)
        for first in range(0, count, _CHUNK):
            launched = launch_sums(flat[first : first + _CHUNK], start + first)
            self._launched[launched.device, launched.dtype].append((key, launched))

    def take(self) -> dict[Key, NDArray[np.float64]]:
        """Return each key's elements, sum of squares and sketch, and begin anew."""
        for (_, dtype), launched in self._launched.items():
            results = torch.stack([sums for _, sums in launched]).cpu().double().numpy()
            if dtype.is_floating_point:
                results[:, 0] **= 2
            for (key, _), result in zip(launched, results, strict=True):
                self._sums[key][SQUARES:] += result
        taken = dict(self._sums)
        self._sums.clear()
        self._launched.clear()
        return taken


def launch_sums(flat: torch.Tensor, start: int) -> torch.Tensor:
    """Queue the work for the norm and the sketch. For integers, the sum of squares stands in place of the norm.

    The operators avoid float64, which NPUs lack, and matrix products, which TF32 and HF32 round.
    """
    dtype = torch.float32 if flat.is_floating_point() else torch.int64
    inner, outer = _signs_on(flat.device, dtype)
    first_block, before = divmod(start, PERIOD)
    blocks = torch.zeros((-(-(before + len(flat)) // PERIOD), ROWS, BUCKETS), dtype=dtype, device=flat.device)
    blocks.view(-1)[before : before + len(flat)] = flat
    # Block by block, since one long sum in float32 loses digits.
    size = torch.linalg.vector_norm(blocks, dim=(1, 2)).norm() if dtype.is_floating_point else blocks.square().sum()
    shift = first_block % ROWS
    buckets = blocks.mul_(inner).sum(1).mul_(outer[shift : shift + len(blocks)]).sum(0)
    return torch.cat([size[None], buckets])


@cache
def _signs_on(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the inner signs, and the outer ones twice over, so that a chunk's are one slice."""
    inner, outer = torch.from_numpy(signs()).to(dtype)
    return inner.to(device), outer.repeat(2, 1).to(device)


def _dense_reals(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        tensor = tensor.values()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().contiguous()
