"""Users' own layout conversions. They are code, so they run only from a folder that was named with `-c`."""

import inspect
import math
from pathlib import Path

import numpy as np

from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.layouts import Shape
from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.files.user_code import find_scripts, load_function
from msprobe.formats.lazy import Readable, from_array
from msprobe.formats.stored import widened

LayoutScripts = dict[str, str]  # the path of each `format_convert/convert_SOURCE_to_TARGET.py`, by `SOURCE_to_TARGET`
_SIGNATURE = "define convert(shape_from, shape_to, array), with a fourth parameter for the groups of FRACTAL_Z"


def find_layout_scripts(folder: Path | None) -> LayoutScripts:
    return find_scripts(folder / "format_convert", "convert_") if folder else {}


def run_script(path: str, tensor: DeviceTensor, shape: Shape, cut: bool) -> Readable:
    """Convert a tensor with a user's script. With `cut`, remove any padding beyond `shape` from its result."""
    convert = load_function(path, "convert")
    elements = np.array(widened(tensor.open().read())).reshape(-1)
    try:
        groups = [tensor.groups] if len(inspect.signature(convert).parameters) > 3 else []
        array = convert(list(tensor.shape), list(shape), elements, *groups)
    except (Exception, SystemExit) as error:
        raise TensorFileError(f"{path} raised {type(error).__name__}: {error}", _SIGNATURE) from None
    dtype = find_dtype(array.dtype.name) if isinstance(array, np.ndarray) else None
    if dtype is None:
        raise TensorFileError(f"{path} returned a {type(array).__name__}, and not an array of numbers", _SIGNATURE)
    if cut and shape and array.size != math.prod(shape):
        if array.ndim != len(shape) or any(size < kept for size, kept in zip(array.shape, shape, strict=True)):
            cause = f"{path} returned shape {list(array.shape)}, which does not hold {list(shape)}"
            raise TensorFileError(cause, remedy="correct the script, or the shape")
        array = array[tuple(map(slice, shape))]
    return from_array(array.astype(array.dtype.newbyteorder("="), copy=False), dtype)
