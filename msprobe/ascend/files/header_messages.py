"""The protobuf messages of a dump's header, built at run time so that any version of `protobuf` will do."""

from functools import cache
from typing import Any

# The fields that are used; `*` is repeated. Enums are read as numbers, and names as bytes, which need not be UTF-8.
_MESSAGES = {
    "Shape": "1 dim uint64*",
    "OriginalOp": "1 name bytes; 2 output_index uint32; 4 format int32",
    "Bytes": "2 data bytes; 3 size uint64",
    "Attribute": "2 value bytes",
    "Input": """1 data_type int32; 2 format int32; 3 shape Shape; 4 data bytes; 5 size uint64; 6 original_shape Shape;
        7 sub_format int32; 8 address uint64""",
    "Output": """1 data_type int32; 2 format int32; 3 shape Shape; 4 original_op OriginalOp; 5 data bytes;
        6 size uint64; 7 original_shape Shape; 8 sub_format int32; 9 address uint64""",
    "DumpData": """1 version bytes; 2 dump_time uint64; 3 output Output*; 4 input Input*; 5 buffer Bytes*;
        6 op_name bytes; 7 attr Attribute*; 8 space Bytes*""",
}


def decode_header(raw: bytes) -> Any | None:
    """Return the `DumpData` message, or None for bytes that are not one."""
    from google.protobuf.message import DecodeError

    try:
        return header_class().FromString(raw)
    except DecodeError:
        return None


@cache
def header_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    fields = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ascend_dump.proto", syntax="proto3")
    for name, members in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, member, spelled in map(str.split, members.split(";")):
            kind = spelled.removesuffix("*")
            field = message.field.add(name=member, number=int(number))
            field.label = fields.LABEL_OPTIONAL if kind == spelled else fields.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(fields, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # our own: CANN's modules may be loaded in the same process
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("DumpData"))
