"""Bringing a device's tensor and the bench's into the same layout and shape."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msprobe.ascend.files.container import read_container
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.layout_conversion import Conversion, LayoutError, as_stored, default_layout, plan_conversion
from msprobe.ascend.files.layout_scripts import LayoutScripts
from msprobe.ascend.files.layouts import ND, PACKINGS, PLAIN, Shape
from msprobe.ascend.graph.fusion import Output
from msprobe.core.dtypes import Dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.cann_codes import LAYOUTS
from msprobe.formats.lazy import Opener, Readable, from_array, reshaped
from msprobe.formats.tensor_files.npy import locate_npy

_OTHER_ORDER = {"NCHW": "NHWC", "NHWC": "NCHW"}


class Fitted(NamedTuple):
    """A tensor in the layout and shape in which it will be compared. It has not been read yet."""

    opener: Opener
    dtype: Dtype
    shape: Shape
    layout: str = ND
    remark: str | None = None

    @classmethod
    def of(cls, conversion: Conversion) -> "Fitted":
        opener = partial(_open_with_shape, conversion.open, conversion.shape) if conversion.script else conversion.open
        return cls(opener, conversion.tensor.dtype, conversion.shape, conversion.layout, conversion.remark)

    def reshaped_like(self, other: "Fitted") -> "Fitted":
        """Take the other's shape if it has as many elements, since compilers drop and insert reshapes."""
        if self.shape == other.shape or math.prod(self.shape) != math.prod(other.shape):
            return self
        return self._replace(opener=partial(_open_with_shape, self.opener, other.shape), shape=other.shape)

    def first_elements(self, count: int) -> "Fitted":
        return self._replace(opener=partial(_open_first, self.opener, count), shape=(count,), layout=ND)


def locate_ground_truth(path: Path, likely: Dtype | None) -> Fitted:
    """Describe a framework's tensor file. `likely` is the dtype of raw bytes, which is how NumPy saves bfloat16."""
    if path.suffix.lower() == ".npy":
        stored = locate_npy(str(path), likely)
        return Fitted(partial(locate_npy, str(path), likely), stored.dtype, stored.shape)
    return Fitted.of(as_stored(read_container(str(path)).only_output()))._replace(layout=ND)


def in_default_layout(tensor: DeviceTensor, other: DeviceTensor | None, scripts: LayoutScripts) -> Fitted:
    """Convert to the usual layout, or keep the padding if that fails: two device runs can be compared even so."""
    is_beside_nd = other and other.layout == ND and tensor.layout in PACKINGS  # ND has the framework's axis order
    try:
        return Fitted.of(plan_conversion(tensor, ND if is_beside_nd else default_layout(tensor), scripts=scripts))
    except LayoutError as error:
        return Fitted.of(as_stored(tensor))._replace(remark=f"it was compared with its padding, since {error.cause}")


def like_ground_truth(tensor: DeviceTensor, declared: Output, truth: Shape, scripts: LayoutScripts) -> Fitted:
    """Convert a device's tensor to the layout of its ground truth, which has the shape `truth`."""
    if declared.layout and declared.layout not in LAYOUTS.values():
        raise LayoutError(f"the graph gives it the unknown layout {declared.layout:.40}", "correct the graph's file")
    layout = declared.layout or tensor.logical_layout or (tensor.layout if tensor.layout in PLAIN else ND)
    layout = layout if layout in PLAIN else ND
    if tensor.layout == ND and len(tensor.shape) == len(layout) > 2:
        tensor = replace(tensor, layout=layout)
    tensor = replace(tensor, logical_layout=tensor.logical_layout or layout)
    errors = []
    known = [shape for shape in (tensor.logical_shape, declared.shape) if shape]
    # Only a packed tensor cannot be read without a shape. Any other would lose real elements to the ground truth's.
    for shape in dict.fromkeys([*known, (truth or (1,)) if tensor.layout in PACKINGS else tensor.shape]):
        try:
            fitted = _in_order_of_truth(replace(tensor, logical_shape=shape), layout, truth, scripts)
        except LayoutError as error:
            errors.append(error)
            continue
        if shape in known or math.prod(fitted.shape) == math.prod(tensor.shape):
            return fitted
        return fitted._replace(remark=f"nothing but its ground truth says that all beyond {list(shape)} is padding")
    raise errors[0]


def _in_order_of_truth(tensor: DeviceTensor, layout: str, truth: Shape, scripts: LayoutScripts) -> Fitted:
    conversion = plan_conversion(tensor, layout, scripts=scripts)
    if conversion.shape != truth and (other := _OTHER_ORDER.get(conversion.layout)):
        guess = plan_conversion(tensor, other, scripts=scripts)
        if guess.shape == truth:
            remark = f"it is declared {conversion.layout}, and its ground truth was taken as {other} by its shape"
            return Fitted.of(guess)._replace(remark=remark)
    return Fitted.of(conversion)


def _open_with_shape(opener: Opener, shape: Shape) -> Readable:
    tensor = opener()
    if tensor.count != math.prod(shape):
        raise TensorFileError(f"it came out with shape {list(tensor.shape)}, and not {list(shape)}")
    return reshaped(tensor, shape)


def _open_first(opener: Opener, count: int) -> Readable:
    tensor = opener()
    return from_array(next(tensor.blocks(count)), tensor.dtype)
