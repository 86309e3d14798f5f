"""NumPy's `.npy` files, without pickle."""

import os

from numpy.lib import format as npy_format

from msprobe.core.dtypes import Dtype, find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.stored import StoredTensor, contiguous_strides


def locate_npy(path: str, declared: Dtype | None = None) -> StoredTensor:
    """`declared` settles the dtype where the header cannot: NumPy saves bfloat16 and float8 as raw bytes."""
    with open(path, "rb") as file:
        try:
            major, _ = npy_format.read_magic(file)
            read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
            shape, fortran_order, stored = read_header(file)
        except Exception as error:  # NumPy's parser lets several kinds through: ValueError, TokenError, TypeError
            raise TensorFileError(f"it is damaged, or not a .npy file ({error})") from None
        start, end = file.tell(), os.fstat(file.fileno()).st_size

    dtype = find_dtype(stored.name)
    if stored.kind == "V" and not stored.names and declared and declared.size == stored.itemsize:
        dtype = declared
    if dtype is None:
        what = "Python objects, which only pickle could load" if stored.hasobject else f"elements of type {stored}"
        raise TensorFileError(f"it holds {what}", remedy="save a numeric array")
    strides = contiguous_strides(shape[::-1])[::-1] if fortran_order else contiguous_strides(shape)
    return StoredTensor(path, dtype, shape, strides, start, end, swapped=not stored.isnative)
