"""Comparing replicas with each other, and taking those that have gone wrong into the logical tensor."""

import numpy as np

from msprobe.comparison.arrange.shards.fit import LINEAR, Assembled, Fit, relative_error, with_gap
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import NORM

# Replicas that are computed apart round apart. Within these factors on the typical error, the first stands for all.
_WORSE_PIECE = 2.0
_WORSE_ROW = 8.0
_ENOUGH_ROWS = 8  # to tell a piece's error within that factor


def with_worst_replicas(fit: Fit, are_copies: bool) -> Fit:
    """Return the fit with each replica in place of the first where it is further from the other side.

    Replicas that `are_copies` of one tensor count however small the difference is.
    """
    if not (fit.target.replicas or fit.bench.replicas):
        return fit
    with np.errstate(all="ignore"):
        target = _replace_rows(fit.target, fit.bench.sums, fit.rows, are_copies)
        fit = fit._replace(target=target, bench=_replace_rows(fit.bench, target.sums, fit.rows, are_copies))
    return fit._replace(error=relative_error(*fit.sums()))


def wrong_ranks(fit: Fit) -> tuple[int, ...]:
    """Return the target's ranks that hold a good share of the error, given a fit with the first replicas."""
    side, errors = fit.target, dict[int, float]()
    gaps = {(each.piece.held.part.content, id(each.piece.rows)): each for each in side.replicas}
    is_shared = np.zeros(len(side.sums) + 1, bool)
    is_shared[fit.rows] = True
    for piece in side.layout.pieces:
        rows = piece.rows.clip(0)
        own = side.sums[rows]
        if replica := gaps.get((piece.held.part.content, id(piece.rows))):
            own[replica.places] = with_gap(own[replica.places], replica.gap)
        with np.errstate(all="ignore"):
            error = np.linalg.norm(_gaps(own, fit.bench.sums[rows])[is_shared[piece.rows]])
        errors[piece.held.call.rank] = max(float(error), errors.get(piece.held.call.rank, 0.0))
    return tuple(sorted(rank for rank, error in errors.items() if error >= max(errors.values()) / _WORSE_ROW))


def _replace_rows(side: Assembled, other: Array, shared_rows: Array, are_copies: bool) -> Assembled:
    sums, used = side.sums.copy(), list(side.used)
    sizes = np.maximum(other[:, NORM], np.nanmedian(other[shared_rows, NORM]) / 4) + 1e-300
    typical = float(np.median((_gaps(side.sums, other) / sizes)[shared_rows]))
    is_shared = np.zeros(len(sums), bool)
    is_shared[shared_rows] = True
    for piece, places, gap in side.replicas:
        rows = piece.rows[places]
        changed = with_gap(side.sums[rows], gap)
        error = _gaps(changed, other[rows]) / sizes[rows] * is_shared[rows]
        worst_first = np.argsort(-error, kind="stable")  # a batch may hold a sequence many times
        kept = worst_first[np.unique(rows[worst_first], return_index=True)[1]]
        places, rows, changed, error = places[kept], rows[kept], changed[kept], error[kept]
        before = _gaps(sums[rows], other[rows]) / sizes[rows] * is_shared[rows]
        factor = 1.0 if are_copies else _WORSE_PIECE
        is_worse = (are_copies or len(rows) >= _ENOUGH_ROWS) and np.linalg.norm(error) > factor * np.linalg.norm(before)
        chosen = np.full(len(rows), True) if is_worse else error > np.maximum(_WORSE_ROW * typical, before)
        if chosen.any():
            sums[rows[chosen]] = changed[chosen]
            used = [
                (own, kept[~np.isin(own.rows[kept], rows[chosen])] if own.cell == piece.cell else kept)
                for own, kept in used
            ]
            used.append((piece, places[chosen]))
    return side._replace(sums=sums, used=[(piece, places) for piece, places in used if len(places)])


def _gaps(own: Array, other: Array) -> Array:
    """Return each row's error: infinite where just one side is not finite, and 0 where both are not."""
    is_finite = [np.isfinite(sums[:, LINEAR]).all(1) for sums in (own, other)]
    gaps = np.linalg.norm(own[:, LINEAR] - other[:, LINEAR], axis=1)
    return np.where(is_finite[0] & is_finite[1], gaps, np.where(is_finite[0] == is_finite[1], 0, 1e150))
