"""The layouts that a parameter, its gradient or a loss may have. The logical tensor has the shape of the whole."""

import math
from collections.abc import Callable, Hashable
from itertools import accumulate

import numpy as np

from msprobe.comparison.arrange.rank_runs import Part, Record
from msprobe.comparison.arrange.shards.layout import (
    Cut,
    Held,
    Layout,
    Piece,
    Sections,
    SharedArrays,
    Split,
    ways_to_share,
)

# Tensors with the same place in the whole and the same term are replicas. Those with other terms are added.
Term = Callable[[Held], Hashable]


def replicas(held: Held) -> Hashable:
    return 0


def summed_over_batches(held: Held) -> Hashable:
    """The ranks that work on one batch have the same gradient, and each backward pass adds to it."""
    call = held.call
    if call.record is Record.FORWARD:
        return call.within.batch
    return tuple(each.batch for each in call.within.stage.passes), call.occurrence


def summed_over_ranks(held: Held) -> Hashable:
    """Each rank has seen only a part of the batch, as with a norm under sequence parallelism."""
    return held.call.rank, summed_over_batches(held)


def parameter_splits(sections: Sections) -> list[Split]:
    """Return the splits that the ranks' count allows, beyond those that the recorded placements already say."""
    call, part = sections[0][0]
    shape, marked = _whole_shape(part), call.within.stage.layout.partition_axes
    name = f".{call.path.rpartition('.')[2]}.{part.slot.removeprefix('parameters.')}"
    known = {axis for path, axis in marked.items() if f".{path}".endswith(name)}
    axes = [axis for axis in range(min(len(shape), len(_lead(shape)) + 1)) if axis in known or not known]
    ways = list(ways_to_share(len({held.call.rank for held in sections[0]})))
    return [Split(), *(Split(Cut.AXIS, *way, axis) for axis in axes for way in ways)]


def parameter_shape(sections: Sections, split: Split) -> tuple[int, ...] | None:
    """Return the shape of the whole, or None if the ranks' shapes do not fit together. Sections join along axis 0."""
    shapes = [_joined(_share_shapes(section, split), split.axis) for section in sections]
    return _joined(shapes, 0)


def build_parameter(
    sections: Sections, split: Split, shared: SharedArrays, term: Term = replicas, factor: float = 1.0
) -> Layout | None:
    """Return None if the shapes do not fit, or a rank's part is not a box of the whole."""
    if (shape := parameter_shape(sections, split)) is None:
        return None
    pieces, first_row = [], 0
    for section in sections:
        ranks = {rank: place for place, rank in enumerate(sorted({held.call.rank for held in section}))}
        shares = [share or () for share in _share_shapes(section, split)]
        offsets = list(accumulate((share[split.axis] for share in shares if share), initial=0))
        for held in section:
            share = split.share_of(ranks[held.call.rank])
            start = [0] * len(shape)
            if shape:
                start[split.axis] += offsets[share]
                start[0] += first_row
            piece = _piece(held, shape, start, shared) if _whole_shape(held.part) == shares[share] else None
            if piece is None:
                return None
            own = held.part.placement
            addend = held.call.rank if own and own.factor else None
            scale = factor * (own.factor if own and own.factor else 1.0)
            pieces.append(piece._replace(term=(term(held), addend, piece.term), factor=scale))
        first_row += (_joined(list(shares), split.axis) or (0,))[0]
    lead = len(_lead(shape))
    is_sum = len({piece.term[:2] for piece in pieces}) > 1  # type: ignore[index]
    return Layout(pieces, shape[:lead], shape[lead:], split, is_sum)


def _piece(held: Held, shape: tuple[int, ...], start: list[int], shared: SharedArrays) -> Piece | None:
    """Place a tensor whose share of the whole begins at `start`. Its recorded placement counts within that share."""
    part, lead, own = held.part, _lead(shape), held.part.placement
    lead_shape, row_shape = shape[: len(lead)], shape[len(lead) :]
    if own and own.flat_start is not None:
        width = math.prod(row_shape)
        if own.whole_shape[1:] != shape[1:] or len(part.shape) != 1:
            return None
        first = own.flat_start + (start[0] * math.prod(shape[1:]) if shape else 0)
        rows = np.arange(first // width, -(-(first + part.shape[0]) // width))
        is_inside = own.flat_start >= 0 and rows[-1] < math.prod(lead_shape)
        return Piece(held, (0,), shared(rows), term=first, flat=(first % width, width)) if is_inside else None
    if own:
        if own.start is None or not len(own.start) == len(part.shape) == len(shape):
            return None
        start = [outer + inner for outer, inner in zip(start, own.start, strict=True)]
    is_inside = all(0 <= first <= whole - size for first, size, whole in zip(start, part.shape, shape, strict=True))
    if not is_inside or part.shape[len(lead) + 1 :] != row_shape[1:]:
        return None
    box = tuple(slice(start[axis], start[axis] + part.shape[axis]) for axis in lead)
    rows = np.arange(math.prod(lead_shape)).reshape(lead_shape)[box].reshape(-1)
    return Piece(held, lead, shared(rows), start[len(lead)] * math.prod(row_shape[1:]) if row_shape else 0)


def _lead(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes that the rows run over, as the recorder chooses them for a parameter."""
    return (0, 1) if len(shape) == 3 else (0,) if shape else ()


def _whole_shape(part: Part) -> tuple[int, ...]:
    return part.placement.whole_shape if part.placement else part.shape


def _share_shapes(section: list[Held], split: Split) -> list[tuple[int, ...] | None]:
    by_rank = sorted({held.call.rank: _whole_shape(held.part) for held in section}.items())
    if len(by_rank) % (split.count * split.stride):
        return [None]
    return [shape for _, shape in by_rank[:: split.stride][: split.count]]


def _joined(shapes: list[tuple[int, ...] | None], axis: int) -> tuple[int, ...] | None:
    first = shapes[0]
    if len(shapes) == 1 or not first:
        return first if len(shapes) == 1 else None
    if not all(
        shape and (*shape[:axis], *shape[axis + 1 :]) == (*first[:axis], *first[axis + 1 :]) for shape in shapes
    ):
        return None
    return (*first[:axis], sum(shape[axis] for shape in shapes if shape), *first[axis + 1 :])
