"""A tensor that consists of boxes of stored tensors. Cutting and joining such tensors reads no element."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from msprobe.core.dtypes import FLOAT32, Dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.lazy import LazyTensor, Readable
from msprobe.formats.stored import Box, StoredTensor, numpy_dtype
from msprobe.formats.tensor_files.pt import list_embedded_pt


class Chunk(NamedTuple):
    """A tensor that `torch.save` wrote into a part of a larger file. Its header is read only when it is needed."""

    path: str
    start: int
    end: int
    dtype: Dtype
    shape: tuple[int, ...]


class Piece(NamedTuple):
    source: StoredTensor | Chunk
    box: Box  # the part of the source. It has further axes of size 1 in front if the source stacks several weights
    corner: tuple[int, ...]  # where that part begins in the joined tensor

    @property
    def place(self) -> Box:
        """The indices that it fills in the joined tensor."""
        kept = self.box[len(self.box) - len(self.corner) :]
        return tuple(range(start, start + len(indices)) for start, indices in zip(self.corner, kept, strict=True))


@dataclass(frozen=True, slots=True)
class JoinedTensor:
    """Its pieces fill it without a gap. Calling it opens it, so it can be sent to a worker as an `Opener`."""

    dtype: Dtype
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, stored: StoredTensor) -> "JoinedTensor":
        piece = Piece(
            replace(stored, path=os.path.abspath(stored.path)),  # a cluster's workers have other working folders
            tuple(map(range, stored.shape)),
            (0,) * len(stored.shape),
        )
        return cls(FLOAT32 if stored.quantization else stored.dtype, stored.shape, (piece,))

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(piece.source.path for piece in self.pieces))

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.size

    def rows(self, start: int, stop: int) -> "JoinedTensor":
        """Return `tensor[start:stop]`."""
        box = (range(start, stop), *map(range, self.shape[1:]))
        pieces = (_cut(piece, box) for piece in self.pieces)
        return JoinedTensor(self.dtype, tuple(map(len, box)), tuple(filter(None, pieces)))

    def unstacked(self) -> list["JoinedTensor"]:
        """Return `tensor[0]`, `tensor[1]` and so on."""
        slices: list[list[Piece]] = [[] for _ in range(self.shape[0])]
        for piece in self.pieces:
            for index in piece.place[0]:
                if own := _cut(piece, (range(index, index + 1), *map(range, self.shape[1:]))):
                    slices[index].append(own._replace(corner=own.corner[1:]))
        return [JoinedTensor(self.dtype, self.shape[1:], tuple(pieces)) for pieces in slices]

    def __call__(self) -> Readable:
        if len(self.pieces) == 1 and self.pieces[0].source.shape == self.shape:
            return _locate(self.pieces[0].source)
        return LazyTensor(self.dtype, self.shape, partial(self._read_box, {}), spread=4)

    def _read_box(self, located: dict[StoredTensor | Chunk, StoredTensor], box: Box) -> Array:
        if not all(box):
            return np.empty(tuple(map(len, box)), numpy_dtype(self.dtype.name))
        around = tuple(range(min(each[0], each[-1]), max(each[0], each[-1]) + 1) for each in box)
        values = np.empty(tuple(map(len, around)), numpy_dtype(self.dtype.name))
        for piece in filter(None, (_cut(piece, around) for piece in self.pieces)):
            if piece.source not in located:
                located[piece.source] = _locate(piece.source)
            part = located[piece.source].read_box(piece.box).reshape(tuple(map(len, piece.place)))
            values[tuple(slice(each.start, each.stop) for each in piece.place)] = part
        return np.asarray(values[tuple(slice(None, None, each.step) for each in box)])


def concatenated(tensors: Sequence[JoinedTensor], axis: int = 0) -> JoinedTensor:
    """Join tensors along an axis. Raises `TensorFileError` unless they agree in their dtype and their other axes."""
    first = tensors[0]
    forms = {(each.dtype, each.shape[:axis], each.shape[axis + 1 :], len(each.shape) > axis) for each in tensors}
    if len(forms) > 1 or len(first.shape) <= axis:
        shapes = ", ".join(dict.fromkeys(f"{each.dtype.name} {list(each.shape)}" for each in tensors))
        raise TensorFileError(f"its shards do not fit together along axis {axis}: {shapes}")
    pieces, length = [], 0
    for tensor in tensors:
        for piece in tensor.pieces:
            corner = (*piece.corner[:axis], piece.corner[axis] + length, *piece.corner[axis + 1 :])
            pieces.append(piece._replace(corner=corner))
        length += tensor.shape[axis]
    return JoinedTensor(first.dtype, (*first.shape[:axis], length, *first.shape[axis + 1 :]), tuple(pieces))


def _cut(piece: Piece, box: Box) -> Piece | None:
    """Return the part of a piece that lies in a box, placed relative to that box, or None if there is none."""
    stacked = len(piece.box) - len(piece.corner)
    kept, corner = list(piece.box[:stacked]), []
    for own, start, wanted in zip(piece.box[stacked:], piece.corner, box, strict=True):
        low, high = max(start, wanted.start), min(start + len(own), wanted.stop)
        if low >= high:
            return None
        kept.append(own[low - start : high - start])
        corner.append(low - wanted.start)
    return Piece(piece.source, tuple(kept), tuple(corner))


def _locate(source: StoredTensor | Chunk) -> StoredTensor:
    if isinstance(source, StoredTensor):
        return source
    stored = list_embedded_pt(source.path, source.start, source.end).get(None)
    if not isinstance(stored, StoredTensor) or (stored.dtype, stored.shape) != (source.dtype, source.shape):
        raise TensorFileError(f"{os.path.basename(source.path)} does not hold the chunk that .metadata describes")
    return stored
