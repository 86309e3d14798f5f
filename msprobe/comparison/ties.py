"""Whether two rankings or comparisons of the same scores differ only among ties. This runs in a worker process."""

import numpy as np

from msprobe.comparison.tensor_pairs import Source, open_pair
from msprobe.core.numpy_kernel import Array


def score_gap(scores: tuple[Source, Source], indices: tuple[Source, Source], is_ordered: bool) -> float:
    """The largest gap between the bench's score at the target's index and at the bench's own."""
    values = open_pair(*scores)[1].stored.read().astype(np.float64)
    target, bench = (side.stored.read().astype(np.int64) for side in open_pair(*indices))
    # The axis is spelled in too many ways to read it from the arguments. Along a wrong one, the gaps are large.
    readings = [(values, axis) for axis in range(values.ndim)] + [(values.reshape(-1), 0)] * (bench.size == 1)
    return min((_gap_along(*reading, target, bench, is_ordered) for reading in readings), default=np.inf)


def threshold_gap(
    scores: tuple[Source, Source], results: tuple[Source, Source], threshold: tuple[Source, Source] | float | None
) -> float:
    """How far from its threshold the bench's score lies, at worst, where the results differ. None: rounding's."""
    values = open_pair(*scores)[1].stored.read().astype(np.float64)
    target, bench = (side.stored.read().astype(np.float64) for side in open_pair(*results))
    if isinstance(threshold, tuple):
        limits = open_pair(*threshold)[1].stored.read().astype(np.float64)
    else:
        limits = np.round(2 * values) / 2 if threshold is None else np.array(threshold, np.float64)
    with np.errstate(invalid="ignore"):
        gaps = np.broadcast_to(np.abs(values - limits), bench.shape)[(target != bench) & ~np.isnan(bench)]
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _gap_along(values: Array, axis: int, target: Array, bench: Array, is_ordered: bool) -> float:
    others = values.shape[:axis] + values.shape[axis + 1 :]
    if bench.shape == others or bench.size == 1 == values.ndim:
        target, bench = (np.expand_dims(side.reshape(others), axis) for side in (target, bench))
    fits = bench.ndim == values.ndim and bench.shape[:axis] + bench.shape[axis + 1 :] == others
    if not fits or any(side.min() < 0 or side.max() >= values.shape[axis] for side in (target, bench)):
        return np.inf
    if np.any(np.diff(np.sort(target, axis), axis=axis) == 0):  # a ranking names no element twice
        return np.inf
    chosen, wanted = (np.take_along_axis(values, side, axis) for side in (target, bench))
    if not is_ordered:
        chosen, wanted = np.sort(chosen, axis), np.sort(wanted, axis)
    differ = (chosen != wanted) & ~(np.isnan(chosen) & np.isnan(wanted))
    return float(np.nan_to_num(np.abs(chosen[differ] - wanted[differ]), nan=np.inf, posinf=np.inf).max(initial=0))
