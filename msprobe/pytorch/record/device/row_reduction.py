"""A large tensor's row sums, by PyTorch's operators on its device, in float32. Nothing here waits for the device.

The tensor is reduced in pieces, since a device may first make a float32 copy of what it is given. A piece is some
whole rows, or a segment of one long row.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from msprobe.core.statistics.row_sums import NUMBERS_PER_ROW
from msprobe.pytorch.record.device.piecewise import copy_elements

_PIECE = 1 << 23  # elements, or 32 MiB in float32. It is even, so that the signs go on from segment to segment
_SUMMED_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16)


def result_size(shape: Sequence[int], kept: int) -> int:
    """Return the number of float32 numbers that `launch` leaves."""
    return NUMBERS_PER_ROW * math.prod(shape[:kept]) * -(-math.prod(shape[kept:]) // _PIECE)


def launch(tensor: torch.Tensor, kept: int, result: torch.Tensor) -> None:
    """Queue two kernels for each piece, and one more each if it must be copied or has an odd number of columns.

    For each segment of each row, `result` gets the sums of the even and of the odd elements. All norms follow.
    """
    count = len(result) // NUMBERS_PER_ROW
    pairs, norms = result[: 2 * count].view(count, 2), result[2 * count :]
    first = 0
    for piece in _pieces(tensor, math.prod(tensor.shape[kept:])):
        rows, columns = piece.shape
        sums = pairs[first : first + rows]
        if columns % 2:
            torch.sum(piece[:, ::2], 1, dtype=torch.float32, out=sums[:, 0])
            torch.sum(piece[:, 1::2], 1, dtype=torch.float32, out=sums[:, 1])
        else:
            torch.sum(piece.view(rows, -1, 2), 1, dtype=torch.float32, out=sums)
        torch.linalg.vector_norm(piece, dim=1, dtype=torch.float32, out=norms[first : first + rows])
        first += rows


def read(result: torch.Tensor, rows: int) -> bytes:
    """Return what the file holds, given the host's copy of a result."""
    pairs, norms = np.split(result.double().numpy(), [len(result) // NUMBERS_PER_ROW * 2])
    with np.errstate(all="ignore"):
        even, odd = pairs.reshape(rows, -1, 2).sum(1).T
        norm = np.sqrt(np.square(norms.reshape(rows, -1)).sum(1))
        return np.stack([even + odd, even - odd, norm], 1).astype(np.float32).tobytes()


def _pieces(tensor: torch.Tensor, columns: int) -> Iterator[torch.Tensor]:
    """Yield contiguous matrices that hold the elements in C order. Each may overwrite the one before."""
    elements, scratch = tensor.numel(), None
    if not (tensor.is_contiguous() and tensor.dtype in _SUMMED_AS_THEY_ARE):
        scratch = tensor.new_empty(min(elements, _PIECE), dtype=torch.float32)
    stretch = max(_PIECE // columns, 1) * columns  # whole rows
    for first in range(0, elements, stretch):
        last = min(first + stretch, elements)
        for start in range(first, last, _PIECE):
            size = min(_PIECE, last - start)
            if scratch is None:
                flat = tensor.view(-1)[start : start + size]
            else:
                copy_elements(flat := scratch[:size], tensor, start)
            yield flat.view(-1, min(columns, size))
