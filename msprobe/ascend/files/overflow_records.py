"""The record that a device writes, as the output of an `Opdebug` dump, when an operator overflows."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.core.errors import TensorFileError

Record = dict[str, Any]  # under the keys that msaccucmp writes

_MAGIC = 0x5A5A5A5A
_OLD_BYTES = 2048
_TASK = ("model_id", "stream_id", "task_id", "task_type")
_HEXADECIMAL = ("pc_start", "para_base", "kernel_code", "src_addr", "dst_addr")
# By unit: where its task is described, and where its other fields begin.
_OLD_UNITS = {
    "DHA Atomic Add": (0, 512, ("status",)),
    "L2 Atomic Add": (128, 768, ("status",)),
    "AI Core": (256, 1024, ("kernel_code", "block_idx", "status")),
}
_CORE = ("thread_id", "pc_start", "para_base", "core_id", "block_id", "status")
_NEW_UNITS = (
    ("AIC", _CORE),
    ("AIV", _CORE),
    ("AICPU", ("cpu_id", "thread_id", "status")),
    ("SDMA", ("thread_id", "src_addr", "dst_addr", "channel_id", "status")),
)
_UNSET = 65535


class Overflow(NamedTuple):
    unit: str
    task: int
    stream: int
    status: int | list[int]
    context: int | None
    thread: int | None


def read_record(tensor: DeviceTensor) -> Record:
    raw = next(tensor.payload.as_bytes().blocks(2 * _OLD_BYTES), None)
    data = b"" if raw is None else raw.tobytes()
    try:
        if struct.unpack_from("<I", data)[0] == _MAGIC:
            return _parse_new_record(data)
    except (struct.error, IndexError):
        raise TensorFileError("its overflow record is cut short or damaged") from None
    if len(data) != _OLD_BYTES:
        raise TensorFileError(f"its overflow record has no magic number, and not the {_OLD_BYTES} bytes of an old one")
    return {
        unit: _parse_words(data, task, (*_TASK, "pc_start", "para_base")) | _parse_words(data, rest, names)
        for unit, (task, rest, names) in _OLD_UNITS.items()
    }


def list_overflows(record: Record) -> Iterator[Overflow]:
    """Yield the units of the device whose status in the record is not zero."""
    units = {record["acc_list"]["acc_type"]: record["acc_list"]["data"]} if "acc_list" in record else record
    for unit, fields in units.items():
        status = fields["status"]
        if any(status) if isinstance(status, list) else status:
            context, thread = (fields.get(key, _UNSET) for key in ("context_id", "thread_id"))
            place = None if context == _UNSET else context, None if thread == _UNSET else thread
            yield Overflow(unit, fields["task_id"], fields["stream_id"], status, *place)


def _parse_new_record(data: bytes) -> Record:
    magic, version, valid, kind, reserved, length = struct.unpack_from("<6I", data)
    unit, own = _NEW_UNITS[kind]
    names = (*_TASK, "context_id", *own)
    fields = _parse_words(data, 24, names)
    if own is _CORE and version == 1:
        fields["status"] = list(struct.unpack_from("<4Q", data, 24 + 8 * names.index("status")))
    entry = {"valid": valid, "acc_type": unit, "rsv": reserved, "data_len": length, "data": fields}
    return {"magic": hex(magic), "version": version, "acc_list": entry}


def _parse_words(data: bytes, start: int, names: tuple[str, ...]) -> Record:
    words = zip(names, struct.unpack_from(f"<{len(names)}Q", data, start), strict=True)
    return {name: hex(word) if name in _HEXADECIMAL else word for name, word in words}
