"""Short sketches by PyTorch's operators, with few launches and one wait for the device.

Each tensor is copied into the next free blocks of a buffer, which is one launch. A full buffer is reduced to 14 numbers
for each block, and the host adds those up. The operators avoid float64, which NPUs lack, and matrix products, which
TF32 and HF32 round.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from msprobe.core.statistics.short_sketch import BUCKETS, INTEGER_MODULUS, PERIOD, ROWS, signs
from msprobe.pytorch.record.device.backends import current_stream

_BUFFER_BLOCKS = 256  # 25 MiB as float32
_FLOAT32 = torch.finfo(torch.float32)


class _Piece(NamedTuple):
    """The consecutive blocks of a buffer that hold one tensor, or a part of it."""

    sums: NDArray[np.float64]  # where the sum of its squares and its sketch are to be added
    blocks: range  # their numbers in the whole tensor


@dataclass
class _Buffer:
    blocks: torch.Tensor
    used: int = 0
    pieces: list[_Piece] = field(default_factory=list)


class DeviceSums:
    def __init__(self) -> None:
        # Each stream has its own buffer, since nothing orders the kernels of two streams.
        self._filling: dict[tuple[torch.device, object, torch.dtype], _Buffer] = {}
        self._launched: defaultdict[torch.device, list[tuple[torch.Tensor, list[_Piece]]]] = defaultdict(list)

    def add(self, flat: torch.Tensor, start: int, sums: NDArray[np.float64]) -> None:
        """Queue the work for elements that begin at index `start`. `fetch` adds their squares and sketch to `sums`."""
        dtype = torch.float32 if flat.is_floating_point() else torch.int64
        place = flat.device, None if flat.is_cpu else current_stream(flat.device), dtype
        while len(flat):
            first_block, before = divmod(start, PERIOD)
            if place not in self._filling:
                needed = min(_blocks_for(before + len(flat)), _BUFFER_BLOCKS)
                # Integers are a few small tensors of the batch, and a launch costs the host next to nothing.
                size = needed if flat.is_cpu or dtype is torch.int64 else _BUFFER_BLOCKS
                self._filling[place] = _Buffer(torch.zeros((size, ROWS, BUCKETS), dtype=dtype, device=flat.device))
            buffer = self._filling[place]
            free = buffer.blocks.view(-1)[buffer.used * PERIOD + before :]
            count = min(len(free), len(flat))
            free[:count].copy_(flat[:count])
            blocks = range(first_block, first_block + _blocks_for(before + count))
            buffer.pieces.append(_Piece(sums, blocks))
            buffer.used += len(blocks)
            if buffer.used == len(buffer.blocks):
                self._launch(self._filling.pop(place))
            flat, start = flat[count:], start + count

    def fetch(self) -> None:
        """Wait for each device once, and add its results up."""
        while self._filling:
            self._launch(self._filling.popitem()[1])
        outer_signs = signs()[1]
        while self._launched:
            _, launched = self._launched.popitem()
            results = torch.cat([sums for sums, _ in launched]).cpu().double().numpy()
            with np.errstate(invalid="ignore"):  # infinities of both signs
                for sums, blocks in (piece for _, pieces in launched for piece in pieces):
                    own, results = results[: len(blocks)], results[len(blocks) :]
                    sums[0] += np.square(own[:, 0]).sum()
                    sums[1:] += (own[:, 1:] * outer_signs[np.arange(blocks.start, blocks.stop) % ROWS]).sum(0)

    def _launch(self, buffer: _Buffer) -> None:
        self._launched[buffer.blocks.device].append((_reduce(buffer.blocks[: buffer.used]), buffer.pieces))


def _reduce(blocks: torch.Tensor) -> torch.Tensor:
    """Return each block's norm and buckets in float32, without the outer signs. This overwrites the blocks."""
    buckets = blocks.mul_(_inner_signs(blocks.device, blocks.dtype)).sum(1)
    if not blocks.is_floating_point():
        blocks, buckets = blocks.float(), buckets.bitwise_and_(INTEGER_MODULUS - 1).float()
    # Unscaled, the squares of Adam's second moments would underflow.
    peaks = torch.linalg.vector_norm(blocks, torch.inf, dim=(1, 2)).clamp_(_FLOAT32.tiny, _FLOAT32.max)
    norms = torch.linalg.vector_norm(blocks.div_(peaks[:, None, None]), dim=(1, 2)).mul_(peaks)
    return torch.cat([norms[:, None], buckets], dim=1)


@cache
def _inner_signs(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(signs()[0]).to(device, dtype)


def _blocks_for(elements: int) -> int:
    return -(-elements // PERIOD)
