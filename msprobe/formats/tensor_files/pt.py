"""PyTorch's `.pt` files, without PyTorch: the zip form, and the plain one from before PyTorch 1.6."""

import io
import os
import struct
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from msprobe.core.dtypes import DTYPES, find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.pickles.pickle_machine import Instance, Name
from msprobe.formats.pickles.torch_pickle import MAX_PICKLE_BYTES, Storage, View, load_pickle
from msprobe.formats.stored import Members, NotLoaded, StoredTensor
from msprobe.formats.tensor_files.zip_members import FileSection, member_span

_PLAIN_MAGIC = 0x1950A86A20F9469CFC6C
_PLAIN_TYPES = (bool, int, float, str)
_HEADER_BYTES = 512  # read at a time; the usual buffer would read a small tensor several times over
_MAX_KEY_CHARACTERS = 32 << 20  # of all a file's keys together


class _Archive(NamedTuple):
    content: Any
    storages: dict[str, tuple[int, int]]  # by key: the first byte, and the one after the last
    swapped: bool


def locate_pt(path: str, _declared: object = None) -> StoredTensor:
    with _open_archive(path) as archive:
        if type(archive.content) is not View:
            kind = "dictionary" if isinstance(archive.content, dict) else type(archive.content).__name__
            raise TensorFileError(f"it holds a {kind}, not a tensor", remedy="save one tensor in each file")
        return _locate(path, archive, archive.content)


def list_pt(path: str) -> Members:
    """Return all that a file holds. Nested keys are joined by dots: `optimizer.state.0.exp_avg`."""
    with _open_archive(path) as archive:
        return _list(path, archive)


def list_embedded_pt(path: str, start: int, end: int) -> Members:
    """Return what `torch.save` wrote into some bytes of a larger file, as distributed checkpoints have it."""
    with _open_archive(path, (start, end)) as archive:
        return _list(path, archive)


def read_namespace(path: str, key: str) -> dict[str, Any]:
    """Return the attributes of the `argparse.Namespace`, or the items of the dictionary, that a file has at a key."""
    with _open_archive(path) as archive:
        found = archive.content.get(key) if type(archive.content) is dict else None
    attributes = found.state if type(found) is Instance else found
    if type(attributes) is not dict:
        return {}
    return {name: value for name, value in attributes.items() if type(value) in _PLAIN_TYPES}


def _list(path: str, archive: _Archive) -> Members:
    members: Members = {}
    for key, leaf in _leaves(archive.content):
        if key in members:
            raise TensorFileError(f"two of its entries are both called {key:.200}", remedy="rename one of them")
        if type(leaf) is View:
            members[key] = _locate(path, archive, leaf)
        else:
            members[key] = leaf if type(leaf) in _PLAIN_TYPES else _not_loaded(leaf)
    return members


@contextmanager
def _open_archive(path: str, section: tuple[int, int] | None = None) -> Iterator[_Archive]:
    with open(path, "rb", buffering=_HEADER_BYTES) as file:
        try:
            archive = _read_zip(file, section) if section or file.read(2) == b"PK" else _read_plain(file)
            if type(archive.content) in (Name, Instance):
                raise TensorFileError(_not_loaded(archive.content).reason, "save plain tensors, or a state_dict()")
            yield archive
        except (TensorFileError, OSError):
            raise
        except Exception as error:  # a damaged zip or pickle can raise nearly anything
            raise TensorFileError(f"it is cut short, damaged, or not a .pt file ({error!s:.200})") from None


def _leaves(content: Any) -> Iterator[tuple[str | None, Any]]:
    """Yield each value under its dotted key, up to a limit: a pickle can hold a list inside itself."""
    pending: list[tuple[str | None, Any]] = [(None, content)]
    room = _MAX_KEY_CHARACTERS
    while pending:
        key, node = pending.pop()
        if type(node) in (dict, list, tuple):
            for part, child in reversed(list(node.items() if type(node) is dict else enumerate(node))):
                child_key = str(part) if key is None else f"{key}.{part}"
                pending.append((child_key, child))
                if (room := room - len(child_key)) < 0:
                    raise TensorFileError("it holds far too many entries, or itself", remedy="save only the tensors")
        elif node is not None:
            yield key, node


def _not_loaded(leaf: Any) -> NotLoaded:
    name = leaf.text if type(leaf) in (Name, Instance) else type(leaf).__name__
    return NotLoaded(f"its pickle names {name}, which is no part of a dense tensor and was not loaded")


def _locate(path: str, archive: _Archive, view: View) -> StoredTensor:
    dtype = find_dtype(view.dtype)
    start, end = archive.storages[view.storage.key]
    if dtype is None:
        raise TensorFileError(f"its dtype, {view.dtype:.40}, is not one that msprobe knows")
    if view.offset < 0:
        raise ValueError("bad offset")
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


def _read_zip(file: BinaryIO, section: tuple[int, int] | None) -> _Archive:
    with zipfile.ZipFile(FileSection(file, *section) if section else file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if section:
        for member in members.values():
            member.header_offset += section[0]

    def span(name: str) -> tuple[int, int]:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise TensorFileError("it was compressed after torch.save", remedy="load and save it again with PyTorch")
        return member_span(file, member)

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
        _load_cached(description) if len(description) < 1024 else load_pickle(io.BytesIO(description)),
        {name.removeprefix("data/"): span(name) for name in members if name.startswith("data/")},
        swapped=byte_order != sys.byteorder,
    )


@lru_cache(maxsize=1024)
def _load_cached(description: bytes) -> Any:
    """Load a small pickle once: a dump's thousands of files share a few dozen."""
    return load_pickle(io.BytesIO(description))


def _read_plain(file: BinaryIO) -> _Archive:
    """Read the form from before PyTorch 1.6: five pickles, then each storage as its length and its elements."""
    file.seek(0)
    head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    if load_pickle(head) != _PLAIN_MAGIC:
        raise ValueError("torch.save did not write it")
    storages: dict[str, Storage] = {}
    _protocol, _machine, content, keys = (load_pickle(head, storages) for _ in range(4))
    spans, end, size = {}, head.tell(), os.fstat(file.fileno()).st_size
    for key in keys:
        if type(key) is not str:
            raise ValueError("bad storage")
        file.seek(end)
        (count,) = struct.unpack("<Q", file.read(8))
        start, end = end + 8, min(end + 8 + count * DTYPES[storages[key].dtype].size, size)
        spans[key] = start, end
    return _Archive(content, spans, swapped=sys.byteorder != "little")
