"""The statistics and sketches of a NumPy array, as `core.statistics.sketch` defines them."""

import numpy as np

from msprobe.core.statistics import sketch
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sketch import BUCKETS, PERIOD, ROWS, WEIGHTED_SUMS, TensorStatistics
from msprobe.core.statistics.sums import MASK_CEILING


def statistics_of_array(flat: Array, sample: bytes | None) -> TensorStatistics:
    """Return the statistics and sketches of a flat array of real numbers that is not empty."""
    inner, outer = np.asarray(sketch.signs()).reshape(2, ROWS, BUCKETS)
    weights = np.asarray(sketch.weights()).reshape(WEIGHTED_SUMS, -1)
    buckets, weighted, low = np.zeros(BUCKETS), np.zeros(WEIGHTED_SUMS), np.zeros((3, BUCKETS))
    totals, counts = np.zeros(2), np.zeros(5, np.int64)
    with np.errstate(all="ignore"):
        for block, start in enumerate(range(0, flat.size, PERIOD)):
            values = flat[start : start + PERIOD].astype(np.float64)
            totals += values.sum(), np.square(values).sum()
            rows = np.append(values, np.zeros(-len(values) % BUCKETS)).reshape(-1, BUCKETS)
            shift = block % ROWS
            signs = inner[: len(rows)] * outer[shift]
            if flat.dtype.kind == "f" and not (rows.min() > MASK_CEILING and rows.max() < np.inf):
                rows, block_counts, low_parts = _split_for_sketches(rows)
                counts += block_counts
                low += (low_parts * signs).sum(1)
            buckets += (rows * signs).sum(0)
            weighted += (weights[:, shift : shift + rows.size] * (rows * outer[shift]).reshape(-1)).sum(1)
        statistics = flat.max().item(), flat.min().item(), float(totals[0]), float(np.sqrt(totals[1]))
    sums = np.concatenate([buckets, weighted, *low]).tolist()
    return sketch.make_statistics(statistics, counts.tolist(), sums, flat.size, sample)


def _split_for_sketches(values: Array) -> tuple[Array, list[int], Array]:
    """Split values into the input of the main sketch, five counts of special values, and the low sketches' inputs."""
    is_low, is_finite = values <= MASK_CEILING, np.isfinite(values)
    is_masked = is_low & is_finite
    is_half = (values >= sketch.HALF_LOWEST[0]) & (values <= sketch.HALF_LOWEST[1])
    is_single = (values >= sketch.SINGLE_LOWEST[0]) & (values <= sketch.SINGLE_LOWEST[1])
    is_lowest = is_half | is_single | (is_finite & (values <= sketch.DOUBLE_LOWEST))
    counted = (np.isnan(values), values == np.inf, values == -np.inf, is_masked, is_lowest)
    low_parts = np.stack([is_low, np.where(is_masked & ~is_lowest, values, 0), np.where(is_half, values, 0)])
    return np.where(is_finite & ~is_low, values, 0), [int(np.count_nonzero(test)) for test in counted], low_parts
