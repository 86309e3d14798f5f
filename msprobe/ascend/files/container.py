"""One operator's dump file: a header, then the bytes of its inputs, outputs, buffers and workspaces."""

from dataclasses import dataclass, field, replace
from typing import Any

from msprobe.ascend.files import nano
from msprobe.ascend.files.device_tensor import DeviceTensor, Payload
from msprobe.ascend.files.header_messages import decode_header
from msprobe.core.errors import TensorFileError
from msprobe.core.files.reading import regular_file_size
from msprobe.formats.cann_codes import DUMP_DTYPES, UNDEFINED, dtype_name, group_count, layout_name

_MAX_HEADER_BYTES = 64 << 20
_MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit
_FIRST_TAGS = b"\x0a\x10\x1a\x22\x2a\x32"  # with which a `DumpData` can begin


@dataclass(frozen=True, slots=True)
class OperatorDump:
    """What one dump file holds. A damaged tensor raises only when it is opened, and affects no other."""

    inputs: list[DeviceTensor]
    outputs: list[DeviceTensor]
    name: str = ""  # as the graph spells it, with the characters that a file's name lacks
    buffers: list[Payload] = field(default_factory=list)
    workspaces: list[Payload] = field(default_factory=list)
    first_attribute: bytes = b""

    def tensors(self) -> dict[str, DeviceTensor]:
        """Return the inputs and outputs by slot, such as `input.0` and `output.0`."""
        sides = {"input": self.inputs, "output": self.outputs}
        return {f"{side}.{index}": each for side, tensors in sides.items() for index, each in enumerate(tensors)}

    def only_output(self) -> DeviceTensor:
        if len(self.outputs) != 1:
            raise TensorFileError(f"it holds {len(self.outputs)} outputs, where ground truth has one")
        return self.outputs[0]


def read_container(path: str) -> OperatorDump:
    """Parse a dump file's header, and locate its tensors. Raises `TensorFileError` or `OSError`."""
    size = regular_file_size(path)
    with open(path, "rb") as file:
        head = file.read(8)
        length = int.from_bytes(head, "little")
        if size <= 8:
            raise TensorFileError(f"it has {size} bytes, too few for a dump")
        if length <= size - 8:
            if length > _MAX_HEADER_BYTES:
                raise TensorFileError(f"its header has {length:,} bytes, and the limit is {_MAX_HEADER_BYTES:,}")
            if dump := _HeaderParser(path, size, file.read(length), 8).parse():
                return dump
            raise TensorFileError("its header is damaged, or it is not an Ascend dump")
        # Version 1 has no length: the whole file is one message.
        may_be_message = head[0] in _FIRST_TAGS and size <= _MAX_MESSAGE_BYTES
        if may_be_message and (dump := _HeaderParser(path, size, head + file.read(), 0).parse()):
            return dump
    sizes = f"it has {size:,} bytes, and claims a header of {length:,}"
    raise TensorFileError(f"it is cut short, or not an Ascend dump: {sizes}")


class _HeaderParser:
    def __init__(self, path: str, file_size: int, raw: bytes, start: int) -> None:
        self._path, self._file_size, self._raw, self._start = path, file_size, raw, start
        self._next = start + len(raw)

    def parse(self) -> OperatorDump | None:
        if self._raw.startswith(nano.MAGIC):
            inputs, outputs = nano.read_nano(self._raw, self._payload)
            return OperatorDump(list(map(_bytes_if_untyped, inputs)), list(map(_bytes_if_untyped, outputs)))
        message = decode_header(self._raw)
        # Protobuf skips what it does not know, so that many a byte string is an empty message.
        if message is None or not (message.input or message.output or (self._start and message.version)):
            return None
        return OperatorDump(  # in the order of the payloads, which is not that of the fields
            inputs=[self._tensor(record, None) for record in message.input],
            outputs=[self._tensor(r, r.original_op if r.HasField("original_op") else None) for r in message.output],
            buffers=[self._payload(record.size, record.data) for record in message.buffer],
            workspaces=[self._payload(record.size, record.data) for record in message.space],
            name=message.op_name.decode(errors="replace"),
            first_attribute=message.attr[0].value if message.attr else b"",
        )

    def _tensor(self, record: Any, origin: Any) -> DeviceTensor:
        tensor = DeviceTensor(
            self._payload(record.size, record.data),
            dtype_name(DUMP_DTYPES, record.data_type),
            layout_name(record.format),
            tuple(record.shape.dim),
            tuple(record.original_shape.dim) if record.HasField("original_shape") else None,
            None if origin is None else layout_name(origin.format),
            max(record.sub_format or group_count(record.format), 1),
            record.address,
            (origin.name.decode(errors="replace"), origin.output_index) if origin is not None and origin.name else None,
        )
        return _bytes_if_untyped(tensor)

    def _payload(self, size: int, inline: bytes = b"") -> Payload:
        if inline:  # protobuf does not say where a field lay, and any place that holds the same bytes will do
            return Payload(self._path, self._start + self._raw.find(inline), len(inline), self._file_size)
        self._next += size
        return Payload(self._path, min(self._next - size, self._file_size), size, self._file_size)


def _bytes_if_untyped(tensor: DeviceTensor) -> DeviceTensor:
    if tensor.dtype_name != UNDEFINED:
        return tensor
    return replace(tensor, layout="ND", shape=(tensor.payload.size,), logical_shape=None)
