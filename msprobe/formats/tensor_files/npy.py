"""NumPy's `.npy` files, without pickle."""

import io
import os

from numpy.lib import format as npy_format

from msprobe.core.dtypes import DTYPES, Dtype, find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.stored import StoredTensor, contiguous_strides

MAX_HEADER_BYTES = 4096  # that of a numeric array with the most dimensions allowed is under 1,000
_FLOAT8_E5M2 = b"{'descr': '<f1'"  # NumPy saves it so, and then refuses to load it
_RAW = {"V2": "bfloat16", "V1": "float8_e4m3fn and the other 8-bit floats"}


class NotNumeric(TensorFileError):
    """An undamaged file that holds strings, records or objects."""


def locate_npy(path: str, declared: Dtype | None = None) -> StoredTensor:
    """Return the file's tensor. `declared` is its dtype if NumPy saved raw bytes, as for bfloat16 and float8."""
    with open(path, "rb", buffering=0) as file:
        # A copy of the head, because NumPy reads as many bytes as a header claims before it checks the number.
        head, end = file.read(MAX_HEADER_BYTES), os.fstat(file.fileno()).st_size
    return parse_npy(path, head, 0, end, declared)


def parse_npy(path: str, head: bytes, start: int, end: int, declared: Dtype | None = None) -> StoredTensor:
    """Return the tensor whose `.npy` data lies from `start` to `end`. `head` is a copy of its first bytes."""
    if head.startswith(_FLOAT8_E5M2, 10):
        head, declared = head.replace(b"<f1", b"|V1", 1), DTYPES["float8_e5m2"]
    header = io.BytesIO(head)
    try:
        major, _ = npy_format.read_magic(header)
        read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, stored = read_header(header)
    except Exception as error:  # NumPy's parser lets several kinds through: ValueError, TokenError, TypeError
        raise TensorFileError(f"it is damaged, or not a .npy file ({error!s:.200})") from None

    dtype = find_dtype(stored.name)
    if stored.kind == "V" and not (stored.names or stored.shape) and declared and declared.size == stored.itemsize:
        dtype = declared
    if dtype is None and stored.str[1:] in _RAW and not (stored.names or stored.shape):
        raise NotNumeric(
            f"it holds elements of type {stored}, which is ambiguous: NumPy saves {_RAW[stored.str[1:]]} so",
            remedy="say which it is with --dtype in msprobe parse, or save it as float32",
        )
    if dtype is None:
        what = (
            "Python objects, which only pickle could load" if stored.hasobject else f"elements of type {stored!s:.200}"
        )
        raise NotNumeric(f"it holds {what}", remedy="save a numeric array")
    strides = contiguous_strides(shape[::-1])[::-1] if fortran_order else contiguous_strides(shape)
    return StoredTensor(path, dtype, shape, strides, start + header.tell(), end, swapped=not stored.isnative)
