"""Where a member's bytes lie in a zip file, so that they can be read in place."""

import os
import struct
import zipfile
from typing import BinaryIO


def member_span(file: BinaryIO, member: zipfile.ZipInfo) -> tuple[int, int]:
    """Return the offsets of a member's start and end. Raises `ValueError` or `struct.error` on damage."""
    size = os.fstat(file.fileno()).st_size
    if not 0 <= member.header_offset < size:
        raise ValueError("bad zip directory")
    # The data's place is known only from the local header, whose padding differs from the directory's.
    file.seek(member.header_offset)
    signature, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
    if signature != b"PK\x03\x04":
        raise ValueError("bad zip header")
    start = member.header_offset + 30 + name_length + extra_length
    return start, min(start + member.compress_size, size)
