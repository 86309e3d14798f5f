"""A large tensor's row sums, by PyTorch's operators on its device, in float32. Nothing here waits for the device.

The tensor is reduced in pieces, since a device may first make a float32 copy of what it is given. A piece is some
whole rows, or some segments of one long row.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch

from msprobe.core.statistics.numpy_row_sums import moment_within
from msprobe.core.statistics.row_sums import MOMENT, NORM, NUMBERS_PER_ROW
from msprobe.pytorch.record.device.piecewise import copy_elements

_PIECE = 3 << 20  # elements, which with their three products take 48 MiB
_SEGMENT = 1 << 18  # columns. It is even, so that the signs go on from segment to segment
_SUMMED_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16)


def result_size(shape: Sequence[int], kept: int) -> int:
    """Return the number of float32 numbers that `launch` leaves."""
    return NUMBERS_PER_ROW * math.prod(shape[:kept]) * -(-math.prod(shape[kept:]) // _SEGMENT)


def launch(tensor: torch.Tensor, kept: int, result: torch.Tensor) -> None:
    """Queue three kernels for each piece, and one more if it must be copied.

    `result` gets the three linear sums of each segment of each row, and then all norms. A matrix product would need
    no scratch memory, and might round its operands to TF32.
    """
    count = len(result) // NUMBERS_PER_ROW
    sums, norms = result[: NORM * count].view(count, NORM), result[NORM * count :]
    first = 0
    for piece in _pieces(tensor, math.prod(tensor.shape[kept:])):
        rows, columns = piece.shape
        torch.sum(piece[:, None] * _weights(piece.device, columns), 2, out=sums[first : first + rows])
        torch.linalg.vector_norm(piece, dim=1, dtype=torch.float32, out=norms[first : first + rows])
        first += rows


def read(result: torch.Tensor, rows: int, columns: int) -> bytes:
    """Return what the file holds, given the host's copy of a result."""
    linear, norms = np.split(result.double().numpy(), [len(result) // NUMBERS_PER_ROW * NORM])
    starts = np.arange(0, columns, _SEGMENT)
    with np.errstate(all="ignore"):
        segments = np.concatenate([linear.reshape(rows, -1, NORM), np.square(norms).reshape(rows, -1, 1)], 2)
        segments[..., MOMENT] = moment_within(segments, starts, np.minimum(columns - starts, _SEGMENT), columns)
        sums = segments.sum(1)
        sums[:, NORM] = np.sqrt(sums[:, NORM])
        return bytes(sums.astype(np.float32).tobytes())


@lru_cache(maxsize=16)
def _weights(device: torch.device, columns: int) -> torch.Tensor:
    places = np.arange(columns)
    weights = np.stack([np.ones(columns), 1 - 2 * (places % 2), (places - (columns - 1) / 2) / columns])
    return torch.from_numpy(weights.astype(np.float32)).to(device)  # a blocking copy, so any stream may read it


def _pieces(tensor: torch.Tensor, columns: int) -> Iterator[torch.Tensor]:
    """Yield contiguous matrices that hold the elements in C order. Each may overwrite the one before."""
    elements, scratch = tensor.numel(), None
    if not (tensor.is_contiguous() and tensor.dtype in _SUMMED_AS_THEY_ARE):
        scratch = tensor.new_empty(min(elements, _PIECE), dtype=torch.float32)
    for start, rows, width in _cuts(elements, columns):
        if scratch is None:
            flat = tensor.view(-1)[start : start + rows * width]
        else:
            copy_elements(flat := scratch[: rows * width], tensor, start)
        yield flat.view(rows, width)


def _cuts(elements: int, columns: int) -> Iterator[tuple[int, int, int]]:
    """Yield each piece's first element, and the number and the width of its rows or segments."""
    run, width = (elements, columns) if columns <= _SEGMENT else (columns, _SEGMENT)
    (count, rest), most = divmod(run, width), _PIECE // width
    for start in range(0, elements, run):
        yield from ((start + first * width, min(most, count - first), width) for first in range(0, count, most))
        if rest:
            yield start + count * width, 1, rest
