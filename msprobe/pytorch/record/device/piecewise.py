"""Copying a tensor piece by piece. A device would first make a contiguous copy of a whole view, however large."""

from collections.abc import Iterator

import torch

from msprobe.pytorch.record.device import backends

_PIECE_BYTES = 16 << 20


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy in host memory. This waits for the current stream, and for no other."""
    tensor = tensor.detach()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    step = _PIECE_BYTES // tensor.element_size()
    if tensor.is_cpu or tensor.is_contiguous() or tensor.numel() <= step or backends.has_private_format(tensor):
        return host.copy_(tensor)
    for start in range(0, tensor.numel(), step):
        copy_elements(host.view(-1)[start : start + step], tensor, start)
    return host


def copy_elements(flat: torch.Tensor, tensor: torch.Tensor, start: int) -> None:
    """Fill `flat` with the tensor's elements from number `start` on, counted in C order."""
    filled = 0
    for piece in _pieces(tensor, start, start + flat.numel()):
        flat[filled : filled + piece.numel()].view(piece.shape).copy_(piece)
        filled += piece.numel()


def _pieces(tensor: torch.Tensor, start: int, end: int) -> Iterator[torch.Tensor]:
    """Yield the few views that together hold the elements from `start` to before `end`."""
    if tensor.is_contiguous():
        yield tensor.view(-1)[start:end]
        return
    row = tensor.numel() // len(tensor)
    first, last = -(-start // row), end // row  # of the whole rows
    if first > last:
        yield from _pieces(tensor[last], start % row, end - last * row)
        return
    if start % row:
        yield from _pieces(tensor[first - 1], start % row, row)
    if first < last:
        yield tensor[first:last]
    if end % row:
        yield from _pieces(tensor[last], 0, end % row)
