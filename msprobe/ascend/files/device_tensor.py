"""One input or output of an operator, as the device stored it."""

import math
import sys
from dataclasses import dataclass

import numpy as np

from msprobe.ascend.files.layouts import Shape
from msprobe.core.dtypes import DTYPES, Dtype, find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.cann_codes import UINT1, UNDEFINED
from msprobe.formats.lazy import Readable, from_array
from msprobe.formats.stored import StoredTensor, contiguous_strides


@dataclass(frozen=True, slots=True)
class Payload:
    """A range of bytes in a dump file, as its header gives it. The file may be shorter."""

    path: str
    start: int
    size: int
    file_size: int

    def as_tensor(self, dtype: Dtype, shape: Shape) -> StoredTensor:
        if self.start + self.size > self.file_size:
            present = max(self.file_size - self.start, 0)
            raise TensorFileError(f"the file is cut short: it holds {present:,} of these {self.size:,} bytes")
        if (needed := math.prod(shape) * dtype.size) > self.size:
            raise TensorFileError(f"its shape needs {needed:,} bytes, and the header gives it {self.size:,}")
        strides, end = contiguous_strides(shape), self.start + self.size
        return StoredTensor(self.path, dtype, shape, strides, self.start, end, swapped=sys.byteorder != "little")

    def as_bytes(self) -> StoredTensor:
        return self.as_tensor(DTYPES["uint8"], (self.size,))


@dataclass(frozen=True, slots=True)
class DeviceTensor:
    payload: Payload
    dtype_name: str
    layout: str
    shape: Shape
    logical_shape: Shape | None = None  # in the axis order of the framework's layout
    logical_layout: str | None = None  # the header names it for outputs only
    groups: int = 1
    address: int = 0
    origin: tuple[str, int] | None = None  # the framework's operator, and which of its outputs this is
    slices: tuple["DeviceTensor", ...] = ()  # those that it was joined from
    sliced_axis: int | None = None  # None: each slice holds all of it

    @property
    def dtype(self) -> Dtype:
        """The dtype that the elements are read as."""
        dtype = find_dtype({UNDEFINED: "int8", UINT1: "uint8"}.get(self.dtype_name, self.dtype_name))
        if dtype is None or not self.dtype_name.islower():
            raise TensorFileError(
                f"its dtype is {self.dtype_name}, whose encoding is not published",
                remedy="compare the operators before and after it",
            )
        return dtype

    def check(self) -> None:
        """Raise `TensorFileError` if the header shows that the tensor cannot be read."""
        for part in self.slices or (self,):
            part._stored()

    def open(self) -> Readable:
        if self.slices:
            parts = [part.open().read() for part in self.slices]
            if self.sliced_axis is None and len({part.tobytes() for part in parts}) > 1:
                raise TensorFileError("it is not cut along any axis, and its FFTS+ slices differ", "compare with -ffts")
            whole = parts[0] if self.sliced_axis is None else np.concatenate(parts, self.sliced_axis)
            return from_array(whole, self.dtype)
        if self.dtype_name == UINT1:
            bits = np.unpackbits(self._stored().read(), count=math.prod(self.shape))
            return from_array(bits.reshape(self.shape), self.dtype)
        return self._stored()

    def _stored(self) -> StoredTensor:
        shape = (-(-math.prod(self.shape) // 8),) if self.dtype_name == UINT1 else self.shape
        return self.payload.as_tensor(self.dtype, shape)
