"""PyTorch's `.pt` files, without PyTorch: the zip form, and the plain one from before PyTorch 1.6."""

import io
import os
import struct
import sys
import zipfile
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from msprobe.core.dtypes import DTYPES, find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.stored import StoredTensor
from msprobe.formats.torch_pickle import MAX_PICKLE_BYTES, View, load_pickle

_PLAIN_MAGIC = 0x1950A86A20F9469CFC6C


class _Archive(NamedTuple):
    content: Any
    storages: dict[str, tuple[int, int]]  # by key: the first byte, and the one after the last
    swapped: bool


def locate_pt(path: str) -> StoredTensor:
    with open(path, "rb") as file:
        try:
            is_zip = file.read(2) == b"PK"
            archive = _read_zip(file) if is_zip else _read_plain(file)
            return _locate(path, archive)
        except (TensorFileError, OSError):
            raise
        except Exception as error:  # a damaged zip or pickle can raise nearly anything
            raise TensorFileError(f"it is cut short, damaged, or not a .pt file ({error!s:.200})") from None


def _locate(path: str, archive: _Archive) -> StoredTensor:
    view = _require_tensor(archive.content)
    dtype = find_dtype(view.dtype)
    start, end = archive.storages[view.storage.key]
    if dtype is None or view.offset < 0:
        raise ValueError("bad dtype or offset")
    if view.quantization and (dtype.kind != "int" or abs(view.quantization[1]) > 2**31):
        raise ValueError("bad quantization")
    if view.negated and dtype.kind == "bool":
        raise ValueError("a negated bool")
    return StoredTensor(
        path,
        dtype,
        view.shape,
        view.strides,
        start + view.offset * dtype.size,
        end,
        archive.swapped,
        view.conjugated,
        view.negated,
        view.quantization,
    )


def _require_tensor(content: Any) -> View:
    if not isinstance(content, View):
        kind = "dictionary" if isinstance(content, dict) else type(content).__name__
        raise TensorFileError(f"it holds a {kind}, not a tensor", remedy="save one tensor in each file")
    return content


def _read_zip(file: BinaryIO) -> _Archive:
    size = os.fstat(file.fileno()).st_size
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def span(name: str) -> tuple[int, int]:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise TensorFileError("it was compressed after torch.save", remedy="load and save it again with PyTorch")
        if not 0 <= member.header_offset < size:
            raise ValueError("bad zip directory")
        # The data's place is known only from the local header, whose padding differs from the directory's.
        file.seek(member.header_offset)
        signature, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
        if signature != b"PK\x03\x04":
            raise ValueError("bad zip header")
        start = member.header_offset + 30 + name_length + extra_length
        return start, min(start + member.file_size, size)

    def read(name: str) -> bytes:
        start, end = span(name)
        if end - start > MAX_PICKLE_BYTES:
            raise TensorFileError(f"its {name} is larger than the limit of {MAX_PICKLE_BYTES:,} bytes")
        file.seek(start)
        return file.read(end - start)

    description = read("data.pkl")
    byte_order = read("byteorder").decode() if "byteorder" in members else "little"
    if byte_order not in ("little", "big"):
        raise ValueError("bad byte order")
    return _Archive(
        _load_repeated(description) if len(description) < 1024 else load_pickle(io.BytesIO(description)),
        {name.removeprefix("data/"): span(name) for name in members if name.startswith("data/")},
        swapped=byte_order != sys.byteorder,
    )


@lru_cache(maxsize=1024)
def _load_repeated(description: bytes) -> Any:
    """A dump's thousands of files share a few dozen descriptions."""
    return load_pickle(io.BytesIO(description))


def _read_plain(file: BinaryIO) -> _Archive:
    """Five pickles, then each storage as its element count and its elements."""
    file.seek(0)
    head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    if load_pickle(head) != _PLAIN_MAGIC:
        raise ValueError("torch.save did not write it")
    _protocol, _machine, content, keys = (load_pickle(head) for _ in range(4))
    storage = _require_tensor(content).storage
    if keys != [storage.key]:  # tensors hang on it as attributes, and the first storage may be one of theirs
        raise TensorFileError("it holds more than one tensor", remedy="save tensor.detach(), which has no attributes")
    file.seek(head.tell())
    (count,) = struct.unpack("<q", file.read(8))
    end = min(file.tell() + count * DTYPES[storage.dtype].size, os.fstat(file.fileno()).st_size)
    return _Archive(content, {storage.key: (file.tell(), end)}, swapped=sys.byteorder != "little")
