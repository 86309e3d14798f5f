"""How well two layouts agree, by the row sums of their pieces. This confirms a layout, and estimates its error."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.shards.layout import Layout, Piece
from msprobe.comparison.arrange.shards.piece_sums import PieceSums, sums_of_rows
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.numpy_row_sums import moment_within
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, MOMENT, NORM, NUMBERS_PER_ROW, SUM

LINEAR = slice(SUM, NORM)  # the sums that add up where tensors do
_MOMENT_SCALE = math.sqrt(12)  # gives its weights an RMS of 1, as those of the other sums have


class Replica(NamedTuple):
    """The rows of a piece that an earlier piece has given already."""

    piece: Piece
    places: Array  # in `piece.rows`
    gap: Array  # its sums less those of the earlier piece; the last column is that of the squared norms


class Assembled(NamedTuple):
    """A layout's row sums, from the first of each row's replicas. A sum's norms are only estimates."""

    layout: Layout
    sums: Array
    is_covered: Array  # for each row: pieces fill all its columns
    used: list[tuple[Piece, Array]]  # each with the places in its `rows` that count
    replicas: list[Replica]
    is_coarse: bool


class Fit(NamedTuple):
    target: Assembled
    bench: Assembled
    rows: Array  # those that both sides have
    error: float  # relative
    disagreement: float  # the largest relative error between replicas

    @property
    def score(self) -> float:
        return max(self.error, self.disagreement)

    @property
    def is_coarse(self) -> bool:
        return self.target.is_coarse or self.bench.is_coarse

    def sums(self) -> tuple[Array, Array]:
        """Return both sides' sums of the shared rows, as far as they can be compared."""
        target, bench = (side.sums[self.rows] for side in (self.target, self.bench))
        if self.is_coarse:
            target, bench = (
                np.array([[own[:, SUM].sum(), 0, 0, np.linalg.norm(own[:, NORM])]]) for own in (target, bench)
            )
        else:
            layouts = self.target.layout, self.bench.layout
            for column in {column for layout in layouts for column in _meaningless_sums(layout)}:
                target[:, column], bench[:, column] = target[:, SUM], bench[:, SUM]
        if self.target.layout.is_sum:
            target[:, NORM] = bench[:, NORM]
        elif self.bench.layout.is_sum:
            bench[:, NORM] = target[:, NORM]
        return target, bench


class Fitter:
    """Fits the layouts of one logical value. It reads each piece's sums once."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, PieceSums | None] = {}
        self._assembled: dict[Layout, Assembled | None] = {}

    def fit(self, target: Layout, bench: Layout) -> Fit | None:
        """Return None if the two share no row, or the dumps lack the sums to compare them."""
        own, other = self._assemble_once(target), self._assemble_once(bench)
        if own is None or other is None or (target.row_count, target.width) != (bench.row_count, bench.width):
            return None
        is_shared = np.append(own.is_covered & other.is_covered, False)  # the last stands for -1
        for side in (own, other):
            if side.is_coarse and not all(
                is_shared[piece.rows[places]].sum() == len(piece.rows) for piece, places in side.used
            ):
                return None  # totals cannot leave rows out
        fit = Fit(own, other, np.flatnonzero(is_shared), 0.0, 0.0)
        if not len(fit.rows):
            return None
        target_sums, bench_sums = fit.sums()
        gaps = [replica_error(side, replica, is_shared) for side in (own, other) for replica in side.replicas]
        return fit._replace(error=relative_error(target_sums, bench_sums), disagreement=max(gaps, default=0.0))

    def _sums_of(self, piece: Piece, width: int) -> PieceSums | None:
        """Return a piece's contribution to the sums of each of its `rows`."""
        part = piece.held.part
        if (key := (part.content, piece.lead, piece.flat)) not in self._sums:
            self._sums[key] = sums_of_rows(part, piece.lead, piece.flat)
        if (found := self._sums[key]) is None:
            return None
        rows = found.rows * piece.factor
        rows[:, MOMENT] = (
            0 if found.is_coarse else moment_within(rows, piece.column, piece.width, width) * _MOMENT_SCALE
        )
        rows[:, ALTERNATING_SUM] *= -1 if piece.column % 2 else 1
        copies = len(piece.rows) // len(rows)
        return PieceSums(rows if copies == 1 else np.tile(rows, (copies, 1)), found.is_coarse)

    def _assemble_once(self, layout: Layout) -> Assembled | None:
        if layout not in self._assembled:
            with np.errstate(all="ignore"):
                self._assembled[layout] = self._assemble(layout)
        return self._assembled[layout]

    def _assemble(self, layout: Layout) -> Assembled | None:
        cells: dict[Hashable, dict[Hashable, Piece]] = {}
        for piece in layout.pieces:  # replicas that are equal bit for bit need not be read
            own = cells.setdefault(piece.cell, {})
            own.setdefault((piece.held.part.content, id(piece.rows)), piece)
        total = np.zeros((layout.row_count, NUMBERS_PER_ROW))
        filled: dict[tuple[int, int], Array] = {}
        used, replicas, is_coarse = [], [], False
        for pieces in cells.values():
            cell, is_taken = np.zeros_like(total), np.zeros(layout.row_count, bool)
            for piece in pieces.values():
                if (found := self._sums_of(piece, layout.width)) is None:
                    return None
                sums, is_coarse = found.rows, is_coarse or found.is_coarse
                sums[:, NORM] **= 2
                new, repeated = _new_and_repeated(piece.rows, is_taken)
                rows = piece.rows[new]
                cell[rows], is_taken[rows] = sums if len(new) == len(sums) else sums[new], True
                used += [(piece, new)] if len(new) else []
                if len(repeated) and (gap := sums[repeated] - cell[piece.rows[repeated]]).any():
                    replicas.append(Replica(piece, repeated, gap))
            total += cell
            columns = piece.column, piece.width
            filled[columns] = is_taken | filled.get(columns, False)
        total[:, NORM] = np.sqrt(total[:, NORM])
        is_covered = sum(width * is_taken for (_, width), is_taken in filled.items()) >= layout.width
        return Assembled(layout, total, np.asarray(is_covered), used, replicas, is_coarse)


def relative_error(target: Array, bench: Array) -> float:
    """Estimate the relative L2 error of two tensors from their row sums, leaving out rows that are not finite.

    Independent errors give a row's sums an error as large as the row's own. Where the elements of a row are alike, as
    logits are, its sum grows beyond its norm and so does the sum's error. Hence the larger of the two is the measure.
    """
    is_finite = np.isfinite(target).all(1) & np.isfinite(bench).all(1)
    gaps, sizes = (
        np.linalg.norm(sums[is_finite], axis=0) for sums in (np.nan_to_num(target) - np.nan_to_num(bench), bench)
    )
    if not sizes.any():
        return math.inf if gaps.any() else 0.0
    errors = gaps / np.maximum(sizes, sizes[NORM] or sizes.max())
    return float(max(math.hypot(*errors[LINEAR]) / math.sqrt(len(errors[LINEAR])), errors[NORM]))


def replica_error(side: Assembled, replica: Replica, is_shared: Array) -> float:
    """Return how far a replica lies from the first, relative to the rows that it is a part of."""
    rows = replica.piece.rows[replica.places]
    first, gap = side.sums[rows][is_shared[rows]], replica.gap[is_shared[rows]]
    with np.errstate(all="ignore"):
        return relative_error(with_gap(first, gap), first)


def with_gap(sums: Array, gap: Array) -> Array:
    """Return the sums that rows would have with a replica in place of the first."""
    changed = sums + gap
    changed[:, NORM] = np.sqrt(np.maximum(sums[:, NORM] ** 2 + gap[:, NORM], 0))
    return changed


def gain_of(fit: Fit) -> float:
    """Return the factor on the bench that comes closest to the target."""
    target, bench = fit.sums()
    columns = [NORM] if fit.is_coarse and not (fit.target.layout.is_sum or fit.bench.layout.is_sum) else LINEAR
    is_finite = np.isfinite(target + bench).all(1)
    target, bench = target[is_finite][:, columns], bench[is_finite][:, columns]
    squares = float(np.vdot(bench, bench))
    return float(np.vdot(target, bench)) / squares if squares else 1.0


def _new_and_repeated(rows: Array, is_taken: Array) -> tuple[Array, Array]:
    """Return the places in `rows` that give a logical row for the first time, and those that give one again."""
    if rows[0] >= 0 and (rows[1:] > rows[:-1]).all() and not is_taken[rows].any():  # the usual case
        return np.arange(len(rows)), rows[:0]
    places = np.flatnonzero(rows >= 0)
    first = np.full(len(is_taken), -1)
    first[rows[places[::-1]]] = places[::-1]
    is_new = (first[rows[places]] == places) & ~is_taken[rows[places]]
    return places[is_new], places[~is_new]


def _meaningless_sums(layout: Layout) -> list[int]:
    """Return the sums that do not hold once a fused projection's columns are in order, or for a single column."""
    if (order := layout.column_order) is None:
        return [MOMENT] if layout.width == 1 else []
    return [MOMENT, ALTERNATING_SUM] if ((order - np.arange(len(order))) % 2).any() else [MOMENT]
