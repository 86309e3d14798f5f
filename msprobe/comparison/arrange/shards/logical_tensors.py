"""From a fit to the two logical tensors: their descriptions, what opens them, and their estimated error."""

import math
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.shards.fit import LINEAR, Assembled, Fit, gain_of
from msprobe.comparison.arrange.shards.layout import Cut, Layout, SharedArrays
from msprobe.comparison.arrange.shards.lazy_pieces import LogicalTensor, StoredPiece, source_of_part
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, NORM, SUM
from msprobe.core.text import as_ranges
from msprobe.dump.model import Tensor, dtype_of

_ENOUGH_ROWS = 3  # their 9 sums estimate an error to about 24%, which the margins of the diagnosis allow for


class Logical(NamedTuple):
    tensor: Tensor
    opener: LogicalTensor | None  # None without tensor files
    remark: str


def logical_tensors(fit: Fit, shared: SharedArrays) -> tuple[Logical, Logical]:
    layouts = fit.target.layout, fit.bench.layout
    lead_shape = layouts[0].lead_shape if len(fit.rows) == layouts[0].row_count else (len(fit.rows),)
    row_shape = layouts[0].row_shape if layouts[0].row_shape == layouts[1].row_shape else (layouts[0].width,)
    target, bench = (
        Logical(
            _describe(side, fit.rows, lead_shape + row_shape),
            _opener(name, side, shared(fit.rows), lead_shape, row_shape, shared),
            describe_layout(side.layout),
        )
        for name, side in (("target", fit.target), ("bench", fit.bench))
    )
    return target, bench


def describe_layout(layout: Layout) -> str:
    """Say how a tensor was put together, such as `split by features over ranks 0-3`."""
    ranks, split = layout.ranks, layout.split
    is_placed = any(piece.held.part.placement for piece in layout.pieces)
    if len(ranks) == 1:
        return (
            f"{'summed' if layout.is_sum else 'joined'} from {len(layout.pieces)} pieces" if layout.pieces[1:] else ""
        )
    if split.cut is Cut.AXIS:
        how = f"split along axis {split.axis}"
    elif split.cut is Cut.NONE:
        how = "summed" if layout.is_sum else "placed as recorded" if is_placed else "whole"
    else:
        how = split.cut.value
    return f"{how}, on {as_ranges('rank', ranks)}"


def estimate_from_sums(fit: Fit, bench: Tensor) -> Deviation | None:
    """Estimate the error, or return None where the two tensors' statistics tell at least as much."""
    if fit.is_coarse or all(_is_one_piece(side) and side.used[0][0].held.part.tensor.sketch for side in fit[:2]):
        return None
    target_sums, bench_sums = fit.sums()
    is_finite = [np.isfinite(sums).all(1) for sums in (target_sums, bench_sums)]
    own, other = (sums[is_finite[0] & is_finite[1]] for sums in (target_sums, bench_sums))
    nonfinite = int((is_finite[0] != is_finite[1]).sum()), int((~is_finite[0]).sum()), int((~is_finite[1]).sum())
    width = fit.bench.layout.width
    count, gaps = max(len(other) * width, 1), np.abs(own - other)
    scale = float(np.linalg.norm(other[:, NORM])) / math.sqrt(count)
    rms = fit.error * scale if scale else float(np.linalg.norm(gaps[:, SUM])) / math.sqrt(count)
    sizes = np.abs(other).max(1, initial=0)
    local = np.linalg.norm(gaps[sizes > 0, LINEAR], axis=1) / sizes[sizes > 0] / math.sqrt(3)
    peak = max((abs(end) for end in (bench.max, bench.min) if end and math.isfinite(end)), default=3 * scale)
    max_abs = float(gaps[:, SUM].max(initial=0)) if width == 1 else min(3 * rms, rms * math.sqrt(count))
    return Deviation(
        rms,
        scale,
        max(peak, scale),
        max_abs,
        rms / scale * count if scale else math.inf if rms else 0.0,
        int(gaps.any(1).sum()) if dtype_of(bench).is_exact else int(rms > 0),
        *nonfinite,
        local=float(np.minimum(local, 1).mean()) if len(local) >= _ENOUGH_ROWS and width > 1 else 0.0,
        gain=gain_of(fit),
        offset=float((own - other)[:, SUM].sum()) / count,
        estimated=True,
        sketched=width == 1 or len(other) >= _ENOUGH_ROWS,
    )


def _is_one_piece(side: Assembled) -> bool:
    """Say whether the logical tensor is one recorded tensor as it stands."""
    piece, places = side.used[0]
    is_whole = len(side.used) == 1 and piece.factor == 1 and len(places) == side.layout.row_count and not piece.flat
    return is_whole and bool((piece.rows == np.arange(len(piece.rows))).all())


def _describe(side: Assembled, rows: Array, shape: tuple[int, ...]) -> Tensor:
    """Max and min are those of the pieces, padding included. A sum has only its mean, unless it is one number."""
    first = side.used[0][0].held.part.tensor
    if first.sketch and first.shape == shape and _is_one_piece(side):
        return first._replace(requires_grad=None)
    sums, count = side.sums[rows], math.prod(shape)
    with np.errstate(all="ignore"):
        mean, norm = float(sums[:, SUM].sum()) / count, float(np.linalg.norm(sums[:, NORM]))
    if side.layout.width == 1 and not side.is_coarse:
        element = float if not dtype_of(first).is_exact else int
        high, low = element(sums[:, SUM].max()), element(sums[:, SUM].min())
        return Tensor(first.dtype, shape, high, low, mean, float(np.linalg.norm(sums[:, ALTERNATING_SUM])))
    if count == 1:
        return Tensor(first.dtype, shape, mean, mean, mean, abs(mean))
    if side.layout.is_sum:
        return Tensor(first.dtype, shape, mean=mean)
    ends = [(end, piece.factor) for piece, _ in side.used for end in piece.held.part.tensor[2:4] if end is not None]
    scaled = [end if factor == 1 else end * factor for end, factor in ends]
    scaled = [math.nan] if any(map(math.isnan, scaled)) else scaled
    return Tensor(first.dtype, shape, max(scaled, default=None), min(scaled, default=None), mean, norm)


def _opener(
    name: str,
    side: Assembled,
    rows: Array,
    lead_shape: tuple[int, ...],
    row_shape: tuple[int, ...],
    shared: SharedArrays,
) -> LogicalTensor | None:
    if not all(piece.held.part.file for piece, _ in side.used):
        return None
    pieces = []
    for piece, places in side.used:
        kept = np.full(len(piece.rows), -1)
        kept[places] = piece.rows[places]
        owner, source = f"{name}'s rank {piece.held.call.rank}", source_of_part(piece.held.part)
        pieces.append(StoredPiece(owner, source, piece.lead, shared(kept), piece.column, piece.factor, piece.flat))
    layout = side.layout
    return LogicalTensor(pieces, rows, lead_shape + row_shape, len(lead_shape), layout.is_sum, layout.column_order)
