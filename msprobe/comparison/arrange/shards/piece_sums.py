"""The row sums of one piece: from `row_sums.bin`, or else from its tensor file, or else from its statistics."""

import math
import os
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import Part
from msprobe.comparison.arrange.shards.lazy_pieces import open_part, read_rows, source_of_part
from msprobe.core.errors import UserError
from msprobe.core.statistics import row_sums
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.numpy_row_sums import moment_within, row_sums_of
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, NORM, NUMBERS_PER_ROW, SUM
from msprobe.dump.model import dtype_of
from msprobe.formats.lazy import from_array
from msprobe.formats.stored import widened

_READ_ELEMENTS = 1 << 20


class PieceSums(NamedTuple):
    rows: Array  # rows x 4
    is_coarse: bool = False  # only the totals are known, and have been spread evenly over the rows


def sums_of_rows(part: Part, lead: tuple[int, ...], flat: tuple[int, int] | None = None) -> PieceSums | None:
    """Return the sums of the rows that run over the axes `lead`, or None if nothing tells even their totals."""
    count = -(-(flat[0] + part.shape[0]) // flat[1]) if flat else math.prod(part.shape[axis] for axis in lead)
    kept = part.row_sums[1] if part.row_sums else -1
    if flat and kept == 1:
        elements = from_array(_read_stored(part), dtype_of(part.tensor))
        return PieceSums(row_sums_of(read_rows(elements, lead, np.arange(count), flat)))
    if not flat and lead == tuple(range(len(lead))) and len(lead) <= kept:
        stored = _read_stored(part)
        if kept == len(part.shape):
            return PieceSums(row_sums_of(stored.reshape(count, -1)))
        return PieceSums(_join_rows(stored.reshape(count, -1, NUMBERS_PER_ROW), math.prod(part.shape[kept:])))
    if part.file and dtype_of(part.tensor).kind != "complex":
        tensor = open_part("dump", source_of_part(part))
        step = max(_READ_ELEMENTS * count // tensor.count, 1)
        blocks = (np.arange(first, min(first + step, count)) for first in range(0, count, step))
        return PieceSums(np.concatenate([row_sums_of(widened(read_rows(tensor, lead, rows, flat))) for rows in blocks]))
    mean, norm = part.tensor.mean, part.tensor.norm
    if mean is None or norm is None:
        return None
    even = mean * math.prod(part.shape) / count, 0.0, 0.0, abs(norm) / math.sqrt(count)
    return PieceSums(np.tile(even, (count, 1)), is_coarse=True)


def integers_of(part: Part) -> Array | None:
    """Return the elements of a tensor of token ids or positions, if the dump has them."""
    found = sums_of_rows(part, tuple(range(len(part.shape)))) if len(part.shape) <= 2 else None
    if found is None or found.is_coarse:
        return None
    return np.nan_to_num(found.rows[:, SUM]).astype(np.int64).reshape(part.shape)


def _join_rows(sums: Array, width: int) -> Array:
    """Return the sums of rows that each consist of several shorter ones, given as rows x shorter ones x 4."""
    if sums.shape[1] == 1:
        return sums[:, 0]
    starts = np.arange(sums.shape[1]) * width
    with np.errstate(all="ignore"):
        alternating = sums[..., ALTERNATING_SUM] @ (1 - 2 * (starts % 2))
        moment = moment_within(sums, starts, width, width * len(starts)).sum(1)
        return np.stack([sums[..., SUM].sum(1), alternating, moment, np.linalg.norm(sums[..., NORM], axis=1)], 1)


def _read_stored(part: Part) -> Array:
    assert part.row_sums
    (offset, kept), dtype = part.row_sums, dtype_of(part.tensor)
    path, shape = os.path.join(part.folder, row_sums.FILE_NAME), row_sums.stored_shape(part.shape, kept)
    number = np.dtype("<f8" if dtype.kind == "int" or dtype.size == 8 else "<f4")
    size, remedy = math.prod(shape) * number.itemsize, "copy the rank's whole folder again, or record again"
    try:
        with open(path, "rb", buffering=0) as file:
            is_known = file.read(len(row_sums.FILE_HEADER)) == row_sums.FILE_HEADER
            if not (is_known and 0 <= offset <= os.fstat(file.fileno()).st_size - size and kept <= len(part.shape)):
                raise UserError(f"{path} is cut off, damaged, or of a later version", remedy)
            file.seek(offset)
            return np.frombuffer(file.read(size), number).astype(np.float64).reshape(shape)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", remedy) from None
