"""The header that Ascend's smallest devices write in place of protobuf: tags, lengths and values."""

import struct
from collections.abc import Callable, Iterator

from msprobe.ascend.files.device_tensor import DeviceTensor, Payload
from msprobe.ascend.files.layouts import Shape
from msprobe.core.errors import TensorFileError
from msprobe.formats.cann_codes import RUNTIME_DTYPES, dtype_name, group_count, layout_name

MAGIC = b"\x5a" * 4
_INPUTS, _OUTPUTS = 4, 5
_SHAPE, _LOGICAL_SHAPE, _ORIGIN_NAME = 0, 1, 2
_RECORDS = {_INPUTS: struct.Struct("<3i3QI"), _OUTPUTS: struct.Struct("<6i3QI")}


def read_nano(header: bytes, next_payload: Callable[[int], Payload]) -> tuple[list[DeviceTensor], list[DeviceTensor]]:
    """Return the inputs and the outputs that a nano header describes."""
    try:
        sections = dict(_split_by_tag(header[8:]))
        inputs, outputs = (list(_parse_tensors(sections.get(tag, bytes(4)), tag, next_payload)) for tag in _RECORDS)
    except struct.error:
        raise TensorFileError("its nano header is cut short or damaged") from None
    return inputs, outputs


def _parse_tensors(section: bytes, tag: int, next_payload: Callable[[int], Payload]) -> Iterator[DeviceTensor]:
    (count,), place = struct.unpack_from("<I", section), 4
    for _ in range(count):
        dtype, layout, _, *origin, address, _, size, length = _RECORDS[tag].unpack_from(section, place)
        place += _RECORDS[tag].size + length
        nested = dict(_split_by_tag(_take(section, place - length, length)))
        name = nested.get(_ORIGIN_NAME, b"").rstrip(b"\0").decode(errors="replace")
        yield DeviceTensor(
            next_payload(size),
            dtype_name(RUNTIME_DTYPES, dtype),
            layout_name(layout),
            _parse_shape(nested.get(_SHAPE, b"")),
            _parse_shape(nested[_LOGICAL_SHAPE]) if _LOGICAL_SHAPE in nested else None,
            layout_name(origin[2]) if origin else None,
            max(group_count(layout), 1),
            address,
            (name, origin[0]) if name and origin else None,
        )


def _split_by_tag(raw: bytes) -> Iterator[tuple[int, bytes]]:
    place = 0
    while place < len(raw):
        tag, length = struct.unpack_from("<II", raw, place)
        yield tag, _take(raw, place + 8, length)
        place += 8 + length


def _take(raw: bytes, start: int, length: int) -> bytes:
    if start + length > len(raw):
        raise struct.error
    return raw[start : start + length]


def _parse_shape(raw: bytes) -> Shape:
    return tuple(size for (size,) in struct.iter_unpack("<Q", raw))
