"""Converting a device tensor to another layout: first a plan, which reads nothing, and then a lazy tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from msprobe.ascend.files import layouts
from msprobe.ascend.files.axis_letters import (
    MAX_AXES,
    fitting_axes,
    groups_of,
    matrix_axes,
    numbered_axes,
    plain_layouts,
)
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.layout_scripts import LayoutScripts, run_script
from msprobe.ascend.files.layouts import MATRICES, ND, PACKINGS, PLAIN, Shape, Sizes
from msprobe.core.errors import TensorFileError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.lazy import LazyTensor, Readable, as_slice, from_array, permuted, reshaped, sliced, with_unit_axes
from msprobe.formats.stored import Box

DEFAULT_LAYOUTS = {4: "NCHW", 5: "NCDHW"}  # by the rank of the logical shape; ND for any other
_UNPACKED = (ND, "RESERVED", "ALL", "NULL", "MAX", "MD", "NC", "CN", "NCL", *PLAIN)  # their elements lie in plain order
_GIVE_A_SHAPE = "give the logical shape with -s, or keep the device's layout by leaving out -f"


class LayoutError(TensorFileError):
    """The tensor is undamaged, but cannot be brought into the layout that was asked for."""


@dataclass(frozen=True, slots=True)
class Conversion:
    """The plan for reading one tensor in one layout. `open` carries it out."""

    tensor: DeviceTensor
    layout: str  # the result's
    shape: Shape  # the result's
    sizes: Sizes | None = None  # of the logical axes, in the result's order; None keeps the elements as they lie
    script: str | None = None
    remark: str | None = None  # a guess that was made, or why the result is not in the layout that was asked for

    def open(self) -> Readable:
        tensor, sizes = self.tensor, self.sizes
        if self.script:
            return run_script(self.script, tensor, self.shape, cut=self.layout not in PACKINGS)
        if sizes is None:
            return reshaped(tensor.open(), self.shape)
        logical = _open_packed(tensor, sizes) if tensor.layout in PACKINGS else _open_plain(tensor, sizes)
        if self.layout not in PACKINGS:
            return with_unit_axes(logical, self.shape)
        letters = "".join(matrix_axes(logical.shape) if self.layout in MATRICES else sizes)
        array = logical.read().reshape((1,) * (len(letters) - len(sizes)) + logical.shape)
        groups = groups_of(replace(tensor, layout=self.layout))
        return from_array(layouts.pack(array, letters, self.layout, self.shape[-1], groups), tensor.dtype)


class _Axes(NamedTuple):
    """The logical axes of a tensor, as far as they can be worked out."""

    sizes: Sizes
    shape: Shape  # without the axes that only the layout needs
    remark: str | None = None

    @property
    def letters(self) -> str:
        """The plain layout that it is in, or ND."""
        name = "".join(self.sizes)
        return name if name in PLAIN and len(name) == len(self.shape) else ND


def as_stored(tensor: DeviceTensor) -> Conversion:
    """Plan to read the tensor as it lies in the file, with any padding."""
    tensor.check()
    return Conversion(tensor, tensor.layout, tensor.shape)


def default_layout(tensor: DeviceTensor, overrides: Mapping[int, str] | None = None) -> str:
    shape = tensor.logical_shape
    rank = len(PACKINGS[tensor.layout].order if shape is None and tensor.layout in PACKINGS else shape or tensor.shape)
    return {**DEFAULT_LAYOUTS, **(overrides or {})}.get(rank, ND)


def plan_conversion(
    tensor: DeviceTensor, layout: str, shape: Shape | None = None, scripts: LayoutScripts | None = None
) -> Conversion:
    """Plan to read the tensor in `layout`, or in its own axis order if `layout` cannot name its axes.

    `shape` replaces the header's logical shape.
    """
    tensor.check()
    if shape is not None:
        tensor = replace(tensor, logical_shape=shape, logical_layout=layout)
    if scripts and (script := scripts.get(f"{tensor.layout}_to_{layout}")):
        return Conversion(tensor, layout, _shape_for_script(tensor, layout), script=script)
    if layout == tensor.layout and layout not in _UNPACKED:
        return as_stored(tensor)
    if layout not in (*_UNPACKED, *PACKINGS):
        raise _no_conversion(tensor, layout)
    logical = _axes_of_packed(tensor, layout) if tensor.layout in PACKINGS else _axes_of_plain(tensor, layout, shape)
    sizes, own = logical.sizes, logical.letters
    if math.prod(logical.shape) == math.prod(tensor.shape) and own == ND and tensor.layout not in PACKINGS:
        if layout not in MATRICES:
            return Conversion(tensor, ND, logical.shape)
        tensor = replace(tensor, shape=logical.shape)
    if layout in MATRICES or (layout in PACKINGS and sorted(own) == sorted(PACKINGS[layout].order)):
        return Conversion(tensor, layout, _packed_shape(tensor, layout, sizes), sizes, remark=logical.remark)
    if layout in PLAIN and sorted(own) == sorted(layout):
        own, sizes = layout, {letter: sizes[letter] for letter in layout}
        logical = logical._replace(shape=tuple(sizes.values()))
    unmet = f"it is {own}, which {layout} cannot hold" if own not in (layout, ND) and layout != ND else None
    return Conversion(tensor, own, logical.shape, sizes, remark=logical.remark or unmet)


def _axes_of_packed(tensor: DeviceTensor, wanted: str) -> _Axes:
    shape, layout, device = tensor.logical_shape, tensor.layout, tensor.shape
    if layout == "FRACTAL_Z_3D" and tensor.groups > 1:
        raise _no_conversion(replace(tensor, layout="grouped FRACTAL_Z_3D"), wanted)
    fits = [] if not shape else fitting_axes(tensor, shape, (tensor.logical_layout, wanted))
    if fits and shape:
        name = "".join(fits[0])
        is_guess = name != tensor.logical_layout and len(name) == len(shape) and any(fit != fits[0] for fit in fits)
        return _Axes(fits[0], shape, f"its logical shape {list(shape)} was taken as {name}" if is_guess else None)
    if shape:
        cause = f"its logical shape {list(shape)} does not fit {layout} {list(device)}"
        raise LayoutError(cause, _GIVE_A_SHAPE)
    order = PACKINGS[layout].order
    if PACKINGS[layout].pads_rows or len(device) != len(order) + 1:
        raise LayoutError(f"its header has no logical shape, which {layout} {list(device)} needs", _GIVE_A_SHAPE)
    padded = dict(zip(order, device, strict=False))
    sizes = {letter: padded[letter] * (device[-1] if letter == "C" else 1) for letter in DEFAULT_LAYOUTS[len(order)]}
    return _Axes(sizes, tuple(sizes.values()), "its header has no logical shape, so any padding of C is still there")


def _axes_of_plain(tensor: DeviceTensor, wanted: str, given: Shape | None) -> _Axes:
    device, shape = tensor.shape, tensor.logical_shape
    if tensor.layout not in _UNPACKED and shape != device:
        raise _no_conversion(tensor, wanted)
    has_letters = tensor.layout in PLAIN and len(tensor.layout) == len(device)
    whole = dict(zip(tensor.layout, device, strict=True)) if has_letters else numbered_axes(device)
    if given is not None and not has_letters and math.prod(given) == math.prod(device):
        return _Axes(numbered_axes(given), given)
    if shape is not None and len(shape) == len(device):
        orders = plain_layouts(len(shape), (tensor.logical_layout, tensor.layout)) if has_letters else ["".join(whole)]
        readings = [dict(zip(order, shape, strict=True)) for order in orders]
        for sizes in [whole] if whole in readings else readings[:2]:
            if all(sizes[letter] <= size for letter, size in whole.items()):
                return _Axes({letter: sizes[letter] for letter in whole}, tuple(map(sizes.__getitem__, whole)))
    if given is not None:
        raise LayoutError(f"the shape {list(given)} does not fit {tensor.layout} {list(device)}", "correct -s")
    return _Axes(whole, device)


def _packed_shape(tensor: DeviceTensor, layout: str, sizes: Sizes) -> Shape:
    groups = groups_of(replace(tensor, layout=layout))
    if len(sizes) > MAX_AXES:
        raise LayoutError(f"it has {len(sizes)} axes, and up to {MAX_AXES} can be packed", "keep it in ND")
    if layout in MATRICES:
        sizes = matrix_axes(tuple(sizes.values()))
    if sizes["N"] % groups:
        raise LayoutError(f"its {sizes['N']} filters do not make {groups} groups", "convert it to a plain layout")
    return layouts.device_shape(layout, sizes, layouts.usual_c0(layout, tensor.dtype.size), groups)


def _shape_for_script(tensor: DeviceTensor, layout: str) -> Shape:
    if layout not in PACKINGS:
        try:
            return plan_conversion(tensor, layout).shape
        except LayoutError:  # which is why there is a script
            pass
    return tensor.logical_shape or ()


def _no_conversion(tensor: DeviceTensor, layout: str) -> LayoutError:
    return LayoutError(
        f"there is no conversion from {tensor.layout} to {layout}",
        remedy=f"write DIR/format_convert/convert_{tensor.layout}_to_{layout}.py, and name DIR with -c",
    )


def _open_plain(tensor: DeviceTensor, sizes: Sizes) -> Readable:
    order = tensor.layout if "C" in sizes else "".join(sizes)
    device, kept = tensor.open(), tuple(sizes[letter] for letter in order)
    cut = device if kept == device.shape else sliced(device, tuple(map(range, kept)))
    return permuted(cut, tuple(map(order.index, sizes)))


def _open_packed(tensor: DeviceTensor, sizes: Sizes) -> Readable:
    if groups_of(tensor) > 1 or 0 in sizes.values():
        return from_array(layouts.unpack(tensor.open().read(), tensor.layout, sizes, groups_of(tensor)), tensor.dtype)
    tiled = reshaped(tensor.open(), layouts.tiled_shape(tensor.layout, sizes, tensor.shape[-1]))
    read_box = partial(_read_tiles, tiled, layouts.axis_order(tensor.layout, sizes), "".join(sizes))
    return LazyTensor(tensor.dtype, tuple(sizes.values()), read_box)


def _read_tiles(tiled: Readable, order: str, letters: str, box: Box) -> Array:
    """Return a box of the logical tensor, reading only the tiles that it touches."""
    wanted, c0 = dict(zip(letters, box, strict=True)), tiled.shape[-1]
    channels = wanted["C"]
    lowest, highest = sorted((channels[0], channels[-1])) if channels else (0, 0)
    tiles = wanted["C"] = range(lowest // c0, highest // c0 + 1)
    places = range(c0) if len(tiles) > 1 else range(lowest % c0, highest % c0 + 1)
    padded = layouts.untile(tiled.read_box((*map(wanted.__getitem__, order), places)), order, letters)
    first = tiles.start * c0 + places.start
    kept = range(channels.start - first, channels.stop - first, channels.step)
    return padded[tuple(as_slice(kept) if letter == "C" else slice(None) for letter in letters)]
