"""Working out which axis of a logical shape is N, C, H or W. A header rarely says, but few answers fit its shape."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.layouts import FIXED_C0, MATRICES, PACKINGS, PLAIN, Shape, Sizes, device_shape

MAX_AXES = 26  # each gets a letter


def numbered_axes(shape: Shape) -> Sizes:
    """Label the axes a, b, c ..., which mean nothing to any layout."""
    return {chr(ord("a") + axis): size for axis, size in enumerate(shape)}


def matrix_axes(shape: Shape) -> Sizes:
    """Label the last two axes N and C, as FRACTAL_NZ has them, and those of the batch a, b, c ..."""
    *batch, rows, columns = (1, 1, *shape)[-max(len(shape), 2) :]
    return numbered_axes(tuple(batch)) | {"N": rows, "C": columns}


def fitting_axes(tensor: DeviceTensor, shape: Shape, likely: Iterable[str | None] = ()) -> list[Sizes]:
    """Return each way to name the axes of `shape` (N, C, H, W) that gives the stored shape, `likely` layouts first.

    A shape with too few axes gets the others with size 1: a bias is the C of an NC1HWC0.
    """
    if not tensor.shape or not tensor.shape[-1] or len(shape) > MAX_AXES:
        return []
    if tensor.layout in MATRICES:
        sizes = matrix_axes(shape)
        packed = device_shape(tensor.layout, sizes, FIXED_C0.get(tensor.layout, tensor.shape[-1]))
        is_same = packed[-4:] == tensor.shape[-4:] and _without_ones(packed[:-4]) == _without_ones(tensor.shape[:-4])
        return [sizes] if is_same else []
    groups = groups_of(tensor)
    return [
        sizes
        for sizes in _label_axes(shape, len(PACKINGS[tensor.layout].order), likely)
        if sizes["N"] % groups == 0 and device_shape(tensor.layout, sizes, tensor.shape[-1], groups) == tensor.shape
    ]


def plain_layouts(rank: int, likely: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys((*likely, *PLAIN)) if name in PLAIN and name and len(name) == rank]


def groups_of(tensor: DeviceTensor) -> int:
    return tensor.groups if tensor.layout == "FRACTAL_Z" else 1


def _label_axes(shape: Shape, rank: int, likely: Iterable[str | None]) -> Iterator[Sizes]:
    for name in plain_layouts(rank, likely):
        for letters in sorted(combinations(name, len(shape)), key=lambda letters: "C" not in letters):
            yield dict.fromkeys(name, 1) | dict(zip(letters, shape, strict=True))


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
