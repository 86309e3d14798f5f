"""The `.bin` tensors of the Ascend Transformer Boost: lines of `key=value` up to `$End`, then the elements."""

import os
import re

from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.cann_codes import RUNTIME_DTYPES
from msprobe.formats.stored import StoredTensor, contiguous_strides

_MAX_HEADER_BYTES = 1 << 16
_HEADER = re.compile(rb"((?:[\w$.]+=[^\n]*\n)*?)\$End(?:=[^\n]*|\r)?\n")
_DIMS = re.compile(r"([0-9]{1,18} *(, *|$))*")


def is_atb_file(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:
        return bool(_HEADER.match(file.read(_MAX_HEADER_BYTES)))


def locate_atb(path: str, _declared: object = None) -> StoredTensor:
    with open(path, "rb", buffering=0) as file:
        header, end = _HEADER.match(file.read(_MAX_HEADER_BYTES)), os.fstat(file.fileno()).st_size
    if header is None:
        raise TensorFileError("it is not an ATB tensor: no $End line closes a header of key=value lines")
    lines = (line.partition("=") for line in header[1].decode("latin-1").split("\n"))
    fields = {key: value.strip() for key, _, value in lines}
    if "data" in fields:
        raise TensorFileError(f"its elements are in another file, {fields['data']:.200}", remedy="name that file")
    code, dims = fields.get("dtype", "missing"), fields.get("dims", "missing")
    dtype = find_dtype(RUNTIME_DTYPES.get(int(code), "")) if re.fullmatch("[0-9]{1,9}", code) else None
    if dtype is None:
        raise TensorFileError(f"its dtype is {code:.40}, which has no definition", remedy="dump it in a plain dtype")
    if not _DIMS.fullmatch(dims):
        raise TensorFileError(f"its dims are {dims:.80}, and not a list of sizes")
    shape = tuple(map(int, re.findall("[0-9]+", dims)))
    return StoredTensor(path, dtype, shape, contiguous_strides(shape), header.end(), end)
