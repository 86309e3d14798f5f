"""One way to put a logical tensor together. It is a matrix, and each piece fills some of its rows and columns."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import ModuleCall, Part, Stream
from msprobe.core.statistics.numpy_kernel import Array


class Held(NamedTuple):
    """A tensor with the call in which a rank recorded it."""

    call: ModuleCall
    part: Part


# A side's tensors for one logical value. There are several sections if the other side fuses several modules.
Sections = list[list[Held]]


class Cut(Enum):
    """How ranks share a tensor, in the words of a report."""

    NONE = "whole"
    FEATURES = "split by features"
    TOKENS = "split by tokens"
    ZIGZAG = "split by tokens, in zigzag order"
    SEQUENCES = "split by sequences"
    AXIS = "split along an axis"
    SUM = "a sum of partial results"


class Split(NamedTuple):
    """How the ranks that work on one batch share a tensor. Those with the same share are replicas."""

    cut: Cut = Cut.NONE
    count: int = 1  # type: ignore[assignment]  # of the shares
    stride: int = 1  # so many neighbouring ranks have the same share
    axis: int = 0  # of a parameter
    form: str = ""  # where an activation has its tokens
    stream: Stream = Stream.MAIN  # whose tokens these are

    def share_of(self, position: int) -> int:
        return position // self.stride % self.count


def ways_to_share(holders: int) -> Iterator[tuple[int, int]]:
    """Yield each count and stride with which so many ranks can share a tensor, the most shares first."""
    for count in range(holders, 1, -1):
        if holders % count == 0:
            yield from ((count, stride) for stride in range(1, holders // count + 1) if holders // count % stride == 0)


class Piece(NamedTuple):
    """Pieces with the same `cell` are replicas wherever their rows overlap. Any others are added."""

    held: Held
    lead: tuple[int, ...]  # the axes that its rows run over; the others are its columns
    rows: Array  # the logical row of each, or -1. If there are more than it has, its rows repeat
    column: int = 0
    term: Hashable = 0
    factor: float = 1.0
    flat: tuple[int, int] | None = None  # for a range of a flattened matrix: its first column, and the matrix's width

    @property
    def cell(self) -> Hashable:
        return self.column, self.term

    @property
    def width(self) -> int:
        return self.flat[1] if self.flat else width_of(self.held.part, self.lead)


def width_of(part: Part, lead: tuple[int, ...]) -> int:
    return math.prod(size for axis, size in enumerate(part.shape) if axis not in lead)


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    pieces: list[Piece]
    lead_shape: tuple[int, ...]  # of the logical axes that the rows run over
    row_shape: tuple[int, ...]
    split: Split
    is_sum: bool = False  # pieces overlap, and are added
    column_order: Array | None = None  # the logical place of each column, for a fused projection

    @property
    def row_count(self) -> int:
        return math.prod(self.lead_shape)

    @property
    def width(self) -> int:
        return math.prod(self.row_shape)

    @property
    def ranks(self) -> list[int]:
        return sorted({piece.held.call.rank for piece in self.pieces})


class SharedArrays:
    """Keeps one copy of equal arrays of row numbers, since thousands of tensors have the same."""

    def __init__(self) -> None:
        self._arrays: dict[bytes, Array] = {}

    def __call__(self, rows: Array) -> Array:
        key = np.ascontiguousarray(rows, np.int32).tobytes()
        if key not in self._arrays:
            self._arrays[key] = np.frombuffer(key, np.int32)
        return self._arrays[key]
