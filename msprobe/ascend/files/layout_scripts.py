"""Users' own layout conversions. They are code, so they run only from a folder that was named with `-c`."""

import inspect
import math
from pathlib import Path

import numpy as np

from msprobe.ascend.files.device_tensor import DeviceTensor, Shape
from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.user_code import find_scripts, load_function
from msprobe.formats.lazy import Readable, from_array
from msprobe.formats.stored import widened

_SIGNATURE = "define convert(shape_from, shape_to, array), with a fourth parameter for the groups of FRACTAL_Z"


class LayoutScripts:
    """`FOLDER/format_convert/convert_SOURCE_to_TARGET.py`"""

    def __init__(self, folder: Path) -> None:
        self._paths = find_scripts(folder / "format_convert", "convert_")

    def __bool__(self) -> bool:
        return bool(self._paths)

    def find(self, source: str, target: str) -> str | None:
        return self._paths.get(f"{source}_to_{target}")


def require_layout_scripts(folder: Path) -> LayoutScripts:
    if scripts := LayoutScripts(folder):
        return scripts
    raise UserError(
        f"{folder} holds no format_convert/convert_SOURCE_to_TARGET.py", "name the folder that holds format_convert"
    )


def run_script(path: str, tensor: DeviceTensor, shape: Shape, cut: bool) -> Readable:
    """With `cut`, padding beyond the logical `shape` is removed from what the script returns."""
    convert = load_function(path, "convert")
    elements = np.array(widened(tensor.open().read())).reshape(-1)
    try:
        groups = [tensor.groups] * (len(inspect.signature(convert).parameters) > 3)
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
