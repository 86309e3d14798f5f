"""Packing tensors into a device's layouts, and unpacking them. These are pure functions of arrays and sizes.

A packed layout orders the axes, cuts axis C into tiles of C0 elements, and moves the place in the tile to the end.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array

Shape = tuple[int, ...]
Sizes = dict[str, int]  # by axis letter, in the order of the logical axes. Those of a batch are lower-case.

N0 = 16  # a fractal's rows
ND = "ND"  # any number of axes, in plain order
PLAIN = ("NCHW", "NHWC", "HWCN", "CHWN", "NCDHW", "NDHWC", "DHWCN", "DHWNC")
FIXED_C0 = {f"FRACTAL_NZ_C0_{c0}": c0 for c0 in (2, 4, 8, 16, 32)}  # FRACTAL_NZ, with one C0 for all dtypes
MATRICES = ("FRACTAL_NZ", *FIXED_C0)  # their rows count as axis N here, and their columns as C


class Packing(NamedTuple):
    order: str
    recorded_shape: Callable[..., Shape]  # from the tiled shape to the one in a dump's header
    pads_rows: bool = False


PACKINGS = {
    "NC1HWC0": Packing("NCHW", lambda n, c1, h, w, c0: (n, c1, h, w, c0)),
    "NDC1HWC0": Packing("NDCHW", lambda n, d, c1, h, w, c0: (n, d, c1, h, w, c0)),
    "FRACTAL_Z": Packing("CHWN", lambda c1, h, w, n, c0: (c1 * h * w, n // N0, N0, c0), pads_rows=True),
    "FRACTAL_Z_3D": Packing("DCHWN", lambda d, c1, h, w, n, c0: (d * c1 * h * w, n // N0, N0, c0), pads_rows=True),
    **dict.fromkeys(
        MATRICES, Packing("CN", lambda *tiled: (*tiled[:-2], tiled[-2] // N0, N0, tiled[-1]), pads_rows=True)
    ),
}


def axis_order(layout: str, sizes: Sizes) -> str:
    return "".join(filter(str.islower, sizes)) + PACKINGS[layout].order


def tiled_shape(layout: str, sizes: Sizes, c0: int) -> Shape:
    """Return the padded size for each letter of `axis_order`, and then C0."""
    padded = sizes | {"C": _count_tiles(sizes["C"], c0)}
    if PACKINGS[layout].pads_rows:
        padded["N"] = _count_tiles(sizes["N"], N0) * N0
    return *(padded[letter] for letter in axis_order(layout, sizes)), c0


def device_shape(layout: str, sizes: Sizes, c0: int, groups: int = 1) -> Shape:
    ungrouped = _ungrouped_sizes(sizes, c0, groups) if groups > 1 else sizes
    return PACKINGS[layout].recorded_shape(*tiled_shape(layout, ungrouped, c0))


def untile(tiled: Array, order: str, letters: str) -> Array:
    """Put the axes in the order of `letters`, with the tiles of C side by side. The padding stays."""
    axes = [order.index(letter) for letter in letters]
    axes.insert(letters.index("C") + 1, len(order))  # the place in the tile follows the tile's number
    shape = [tiled.shape[order.index(letter)] * (tiled.shape[-1] if letter == "C" else 1) for letter in letters]
    if letters[-1] == "C" and tiled.size and tiled.strides[-1] == tiled.itemsize:
        whole_tiles = tiled.view(f"V{tiled.shape[-1] * tiled.itemsize}")  # NumPy moves these faster than short rows
        return np.ascontiguousarray(whole_tiles.transpose(axes)).view(tiled.dtype).reshape(shape)
    return tiled.transpose(axes).reshape(shape)


def unpack(device: Array, layout: str, sizes: Sizes, groups: int = 1) -> Array:
    """Return the logical tensor, without padding. C0 is the size of the last axis, whatever the dtype."""
    c0 = device.shape[-1]
    if groups > 1:
        ungrouped = unpack(device, layout, _ungrouped_sizes(sizes, c0, groups))
        weights: Array = ungrouped[_diagonal(sizes, c0, groups)]
        return weights.transpose(["NCHW".index(letter) for letter in sizes])
    padded = untile(device.reshape(tiled_shape(layout, sizes, c0)), axis_order(layout, sizes), "".join(sizes))
    return padded[tuple(map(slice, sizes.values()))]


def pack(logical: Array, letters: str, layout: str, c0: int, groups: int = 1) -> Array:
    """Return the tensor as the device stores it in `layout`, padded with zeros."""
    sizes = dict(zip(letters, logical.shape, strict=True))
    if groups > 1:
        ungrouped = np.zeros(tuple(_ungrouped_sizes(sizes, c0, groups).values()), logical.dtype)
        ungrouped[_diagonal(sizes, c0, groups)] = logical.transpose([letters.index(letter) for letter in "NCHW"])
        return pack(ungrouped, "NCHW", layout, c0)
    order, tiled = axis_order(layout, sizes), tiled_shape(layout, sizes, c0)
    axis = order.index("C")
    padded = np.zeros((*tiled[:axis], tiled[axis] * c0, *tiled[axis + 1 : -1]), logical.dtype)
    padded[tuple(slice(sizes[letter]) for letter in order)] = logical.transpose([*map(letters.index, order)])
    split = padded.reshape(*tiled[: axis + 1], c0, *tiled[axis + 1 : -1])
    return np.moveaxis(split, axis + 1, -1).reshape(device_shape(layout, sizes, c0))


def usual_c0(layout: str, element_bytes: int) -> int:
    return FIXED_C0.get(layout, 32 if element_bytes == 1 else 16)


def _count_tiles(size: int, tile: int) -> int:
    return -(-size // tile)


# A grouped convolution's weights are stored as a larger, ungrouped FRACTAL_Z. Several groups share a block, along its
# diagonal, until the block's sides are whole tiles. The blocks follow one another along C.


def _groups_per_block(sizes: Sizes, c0: int, groups: int) -> int:
    return min(groups, math.lcm(c0 // math.gcd(sizes["C"], c0), N0 // math.gcd(sizes["N"] // groups, N0)))


def _ungrouped_sizes(sizes: Sizes, c0: int, groups: int) -> Sizes:
    shared = _groups_per_block(sizes, c0, groups)
    channels = _count_tiles(groups, shared) * _count_tiles(shared * sizes["C"], c0) * c0
    return {"N": shared * (sizes["N"] // groups), "C": channels, "H": sizes["H"], "W": sizes["W"]}


def _diagonal(sizes: Sizes, c0: int, groups: int) -> tuple[Array, Array]:
    """Return the index of each (n, c) of the grouped weights among the ungrouped ones."""
    shared, filters = _groups_per_block(sizes, c0, groups), sizes["N"] // groups
    group, filter_index = np.divmod(np.arange(sizes["N"])[:, None], max(filters, 1))
    block, place = np.divmod(group, shared)
    block_channels = _count_tiles(shared * sizes["C"], c0) * c0
    return place * filters + filter_index, block * block_channels + place * sizes["C"] + np.arange(sizes["C"])
