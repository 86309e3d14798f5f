"""Reading a logical tensor from its pieces' files, a few megabytes at a time. This runs in a worker process."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import Part
from msprobe.comparison.measure.tensor_pairs import Source, open_side
from msprobe.core.dtypes import FLOAT32, FLOAT64, Dtype
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.lazy import LazyTensor, Readable, as_slice, with_unit_axes
from msprobe.formats.stored import Box, StoredTensor, contiguous_strides, numpy_dtype, widened

_READ_ELEMENTS = 1 << 20


class StoredPiece(NamedTuple):
    """The fields of a `Piece` that a worker needs."""

    owner: str  # such as `target's rank 3`
    source: Source
    lead: tuple[int, ...]
    rows: Array
    column: int
    factor: float
    flat: tuple[int, int] | None


def source_of_part(part: Part) -> Source:
    assert part.file
    return os.path.join(part.folder, "dump_tensor_data"), part.file, part.tensor.dtype, part.shape, None


def open_part(owner: str, source: Source) -> Readable:
    return with_unit_axes(open_side(owner, *source).stored, source[3])


@dataclass(frozen=True, slots=True, eq=False)
class LogicalTensor:
    """Opens the sum of some pieces, of which no two are replicas."""

    pieces: list[StoredPiece]
    rows: Array  # the logical rows that it consists of, in rising order
    shape: tuple[int, ...]
    lead_axes: int
    is_sum: bool
    column_order: Array | None

    @property
    def files(self) -> list[str]:
        return [os.path.join(piece.source[0] or "", piece.source[1]) for piece in self.pieces]

    def __call__(self) -> Readable:
        stored = [open_part(piece.owner, piece.source) for piece in self.pieces]
        first, piece = stored[0], self.pieces[0]
        is_computed = self.is_sum or any(piece.factor != 1 for piece in self.pieces)
        is_as_stored = piece.lead == tuple(range(len(piece.lead))) and np.array_equal(piece.rows, self.rows)
        is_plain = len(stored) == 1 and is_as_stored and not is_computed and self.column_order is None
        is_whole = is_plain and first.count == math.prod(self.shape)
        if is_whole and isinstance(first, StoredTensor) and first.strides == contiguous_strides(first.shape):
            return replace(first, shape=self.shape, strides=contiguous_strides(self.shape))
        dtype = first.dtype
        if is_computed or len({each.dtype for each in stored}) > 1:
            dtype = FLOAT64 if dtype.size == 8 else FLOAT32
        return LazyTensor(dtype, self.shape, partial(self._read_box, stored, dtype), spread=4)

    def _read_box(self, stored: list[Readable], dtype: Dtype, box: Box) -> Array:
        lead, row_shape = box[: self.lead_axes], self.shape[self.lead_axes :]
        wanted = self.rows.reshape(self.shape[: self.lead_axes])[tuple(map(as_slice, lead))].reshape(-1)
        places = np.full(int(self.rows[-1]) + 2, -1)  # the last stands for -1, and for rows beyond
        places[wanted] = np.arange(len(wanted))
        matrix = np.zeros((len(wanted), math.prod(row_shape)), numpy_dtype(dtype.name))
        for piece, tensor in zip(self.pieces, stored, strict=True):
            found = places[np.minimum(piece.rows, len(places) - 1)]
            local = np.flatnonzero(found >= 0)
            if not len(local):
                continue
            values = read_rows(tensor, piece.lead, local, piece.flat)
            where = _as_index(found[local]), slice(piece.column, piece.column + values.shape[1])
            if self.is_sum or piece.factor != 1 or piece.flat:
                with np.errstate(all="ignore"):
                    matrix[where] += (widened(values) * piece.factor).astype(matrix.dtype, copy=False)
            else:
                matrix[where] = values
        if self.column_order is not None:
            matrix = matrix[:, np.argsort(self.column_order)]
        whole = matrix.reshape((*map(len, lead), *row_shape))
        return np.asarray(whole[(slice(None),) * len(lead) + tuple(map(as_slice, box[self.lead_axes :]))])


def read_rows(tensor: Readable, lead: tuple[int, ...], local: Array, flat: tuple[int, int] | None = None) -> Array:
    """Read some rows of a tensor as a matrix. Rows are counted over the axes `lead`, and start again after the last."""
    if flat:
        return _read_flat_rows(tensor, local, *flat)
    if not lead:
        return np.broadcast_to(tensor.read().reshape(1, -1), (len(local), tensor.count))
    sizes = [tensor.shape[axis] for axis in lead]
    indices = np.unravel_index(local % math.prod(sizes), sizes)
    blocks = indices[0] // max(_READ_ELEMENTS * sizes[0] // tensor.count, 1)
    box_rows = math.prod(int(np.ptp(own)) + 1 for own in indices)
    if box_rows <= 2 * len(local) or blocks.min() == blocks.max():
        return _read_block(tensor, lead, indices)
    order = np.argsort(blocks, kind="stable")
    chosen = np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1)
    rows = np.concatenate([_read_block(tensor, lead, tuple(axis[each] for axis in indices)) for each in chosen])
    return rows[_as_index(np.argsort(order))]


def _read_block(tensor: Readable, lead: tuple[int, ...], indices: tuple[Array, ...]) -> Array:
    """Read the smallest box that holds the rows at these indices, and take the rows from it."""
    box = list(map(range, tensor.shape))
    for axis, own in zip(lead, indices, strict=True):
        box[axis] = range(int(own.min()), int(own.max()) + 1)
    sizes = [len(box[axis]) for axis in lead]
    matrix = np.moveaxis(tensor.read_box(tuple(box)), lead, range(len(lead))).reshape(math.prod(sizes), -1)
    return matrix[_as_index(np.ravel_multi_index([own - own.min() for own in indices], sizes))]


def _read_flat_rows(tensor: Readable, local: Array, first_column: int, width: int) -> Array:
    """Read rows of the matrix that a flat tensor is a range of, with zeros outside that range."""
    start, end = int(local.min()) * width - first_column, (int(local.max()) + 1) * width - first_column
    values = tensor.read_box((range(max(start, 0), min(end, tensor.count)),))
    rows = np.zeros(end - start, values.dtype)
    rows[max(-start, 0) :][: len(values)] = values
    return rows.reshape(-1, width)[_as_index(local - local.min())]


def _as_index(rows: Array) -> Array | slice:
    """Return a slice for consecutive rows, which saves a copy."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (np.diff(rows) == 1).all() else rows
