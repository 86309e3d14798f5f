"""The folders of `torch.distributed.checkpoint`. The pickle `.metadata` says where each chunk of each tensor lies."""

import io
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.reading import can_be_path, read_bytes, regular_file_size
from msprobe.core.text import counted
from msprobe.formats.checkpoints.contents import Checkpoint
from msprobe.formats.checkpoints.pieces import Chunk, JoinedTensor, Piece
from msprobe.formats.checkpoints.state_dicts import COPY_AGAIN
from msprobe.formats.pickles.pickle_machine import Instance, Name, read_pickle
from msprobe.formats.stored import MAX_DIMENSIONS, NotLoaded
from msprobe.formats.tensor_files.pt import list_embedded_pt

_MAX_METADATA_BYTES = 1 << 30


class _Span(NamedTuple):
    path: str
    start: int
    end: int


_Spans = dict[tuple[str, tuple[int, ...] | None], _Span]  # by an entry's name, and the corner of its chunk


def read_distributed(folder: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> Checkpoint:
    metadata = folder / ".metadata"
    if not metadata.exists():
        raise UserError(f"{metadata} is missing, so the save did not finish or a copy left the file out", COPY_AGAIN)
    raw = read_bytes(metadata, _MAX_METADATA_BYTES)
    try:
        content = read_pickle(io.BytesIO(raw), _call, _refuse_persistent).state
        spans = _read_spans(folder, content["storage_data"])
        entries = {
            name: _read_entry(name, entry, spans)
            for name, entry in content["state_dict_metadata"].items()
            if is_wanted(name)
        }
    except TensorFileError as error:
        raise UserError(f"cannot read {metadata}: {error.cause}", error.remedy) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{metadata} is cut short or damaged ({error!s:.200})", COPY_AGAIN) from None

    ends: dict[str, int] = {}
    for span in spans.values():
        ends[span.path] = max(span.end, ends.get(span.path, 0))
    damage = {path: text for path, end in ends.items() if (text := _describe_damage(folder, path, end))}
    checkpoint = Checkpoint(folder, f"torch.distributed.checkpoint in {counted(len(ends), 'file')}")
    checkpoint.damage += damage.values()
    for name, entry in entries.items():
        if isinstance(entry, _Span):
            if entry.path not in damage:
                _add_object(checkpoint, name, entry)
        elif isinstance(entry, NotLoaded):
            checkpoint.damage.append(f"cannot read {name} in {folder}: {entry.reason}")
        elif damage.keys().isdisjoint(entry.files):
            checkpoint.add(name, entry)
    return checkpoint


def _call(function: Name, arguments: tuple[Any, ...]) -> Any:
    if function.text == "torch.Size":
        return _sizes(arguments[0])
    if function.text in ("collections.OrderedDict", "collections.defaultdict"):
        return {}
    # Megatron derives its own classes from those of PyTorch.
    return Instance(function.text) if function.text.startswith(("torch.distributed.", "megatron.")) else function


def _refuse_persistent(_identifier: Any) -> None:
    raise ValueError("it refers to data outside itself")


def _sizes(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > MAX_DIMENSIONS or not all(type(number) is int and 0 <= number < 2**62 for number in numbers):
        raise ValueError("bad shape or offset")
    return tuple(numbers)


def _read_spans(folder: Path, storage: dict[Instance, Instance]) -> _Spans:
    spans: _Spans = {}
    root = os.path.abspath(folder)
    for index, place in storage.items():
        name, (start, length) = place.state["relative_path"], _sizes([place.state["offset"], place.state["length"]])
        if os.path.basename(name) != name or not can_be_path(name):
            raise TensorFileError(f"it names {name:.200}, which is not in its folder", COPY_AGAIN)
        if place.state.get("transform_descriptors"):
            raise TensorFileError("its chunks are compressed", "save the checkpoint again without extensions")
        corner = index.state.get("offset")
        key = str.__str__(index.state["fqn"]), None if corner is None else _sizes(corner)
        spans[key] = _Span(os.path.join(root, name), start, start + length)
    return spans


def _read_entry(name: str, entry: Instance, spans: _Spans) -> JoinedTensor | NotLoaded | _Span:
    """Return a tensor, or for any other object the bytes that hold it."""
    if entry.text.endswith(".BytesStorageMetadata"):
        return spans[name, None]
    properties, shape = entry.state["properties"].state, _sizes(entry.state["size"])
    spelling = (properties["dtype"] if type(properties) is dict else properties[0]).text
    dtype = find_dtype(spelling)
    if dtype is None:
        return NotLoaded(f"its dtype, {spelling:.40}, is not one that msprobe knows")
    pieces = {}
    for chunk in entry.state["chunks"]:
        corner, sizes = _sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])
        if any(start + size > whole for start, size, whole in zip(corner, sizes, shape, strict=True) if all(sizes)):
            return NotLoaded("one of its chunks lies outside of it")
        if all(sizes) and (span := spans.get((name, corner))):
            pieces[corner] = Piece(Chunk(*span, dtype, sizes), tuple(map(range, sizes)), corner)
    saved = sum(math.prod(piece.source.shape) for piece in pieces.values())
    if saved != math.prod(shape):
        return NotLoaded(f"its chunks hold {saved:,} elements, and its shape {list(shape)} has {math.prod(shape):,}")
    return JoinedTensor(dtype, shape, tuple(pieces.values()))


def _describe_damage(folder: Path, path: str, end: int) -> str | None:
    shown = folder / os.path.basename(path)
    try:
        size = regular_file_size(path)
    except FileNotFoundError:
        return f"{shown} is missing"
    except OSError as error:
        return f"cannot read {shown}: {error.strerror or error}"
    return f"{shown} is cut short: it holds {size:,} of {end:,} bytes" if size < end else None


def _add_object(checkpoint: Checkpoint, name: str, span: _Span) -> None:
    try:
        members = list_embedded_pt(*span)
    except (TensorFileError, OSError) as error:
        reason = error.cause if isinstance(error, TensorFileError) else str(error.strerror)
        members = {None: NotLoaded(reason)}
    for key, member in members.items():
        checkpoint.add(name if key is None else f"{name}.{key}", member)
