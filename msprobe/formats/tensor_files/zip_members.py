"""Where a member's bytes lie in a zip file, so that they can be read in place."""

import io
import os
import struct
import zipfile
from typing import BinaryIO


class FileSection(io.RawIOBase):
    """Some bytes of a file, as a file of their own, so that `zipfile` can read an archive that lies in them."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._length, self._position = file, start, end - start, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._length)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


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
