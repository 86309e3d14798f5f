"""The ten metrics of `msaccucmp.py compare`, in float64, and users' own. This runs in a worker process."""

import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from msprobe.ascend.compare.operator_request import COSINE, METRICS, CustomMetric
from msprobe.comparison.measure.tensor_pairs import Side, Source, open_side
from msprobe.comparison.results import Metric
from msprobe.core.errors import UserError
from msprobe.core.files.user_code import load_function
from msprobe.core.statistics.difference import Difference
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.model import Tensor
from msprobe.dump.read.describe_files import statistics_of
from msprobe.formats.lazy import from_array
from msprobe.formats.stored import widened

_HELD_BYTES = 64 << 20  # up to this a tensor is unpacked once, and not for each of the three passes
_ZERO = 2.0**-52  # ground truth below this has no relative error
_LEAST_WEIGHT = 2.0**-23
_SHAPE_TYPES = ("Scalar", "Vector", "Matrix", "Tensor")


class Measured(NamedTuple):
    target: Tensor
    bench: Tensor | None = None
    difference: Difference | None = None
    metrics: dict[str, Metric] | None = None


def measure_row(
    target_source: Source, bench_source: Source | None, names: tuple[str, ...], custom: Mapping[str, CustomMetric]
) -> Measured:
    target, target_info = _open_with_statistics("target", target_source)
    if bench_source is None:
        return Measured(target_info)
    bench, bench_info = _open_with_statistics("bench", bench_source)
    if target_info.shape != bench_info.shape or not target.stored.count:
        return Measured(target_info, bench_info)
    difference = measure_blocks(target.blocks(), bench.blocks(), target.dtype, bench.dtype)
    metrics = _ten_metrics((target, bench), target_info, bench_info, difference) if set(names) & set(METRICS) else {}
    for name in custom.keys() & names:
        metrics[name] = _run_custom_metric(custom[name], target, bench, (target_source[1], bench_source[1]))
    return Measured(target_info, bench_info, difference, {name: metrics[name] for name in names})


def _open_with_statistics(label: str, source: Source) -> tuple[Side, Tensor]:
    side = open_side(label, *source)
    stored, (_, _, dtype, shape, _) = side.stored, source
    if not stored.count:
        return side, Tensor(dtype, shape)
    if stored.count * stored.dtype.size <= _HELD_BYTES:
        side = side._replace(stored=from_array(next(side.blocks(stored.count)).reshape(shape), stored.dtype))
    return side, Tensor(dtype, shape, *statistics_of(side.stored))


def _ten_metrics(sides: tuple[Side, Side], target: Tensor, bench: Tensor, difference: Difference) -> dict[str, Metric]:
    deviation = difference.deviation
    if deviation.target_nonfinite or deviation.bench_nonfinite:
        return dict.fromkeys(METRICS, Metric(math.nan)) | {COSINE: Metric(math.nan, "it holds NaN or infinities")}
    count, totals, max_ratio = 0, np.zeros(7), 0.0
    with np.errstate(all="ignore"):
        for a, g in _float64_blocks(*sides):
            gaps, magnitudes = np.abs(a - g), np.abs(g)
            ratios = np.divide(gaps, magnitudes, out=np.zeros_like(gaps), where=magnitudes > _ZERO)
            p, q = _as_distribution(a, target), _as_distribution(g, bench)
            a, g = a - (target.mean or 0), g - (bench.mean or 0)
            totals += gaps.sum(), ratios.sum(), a @ a, g @ g, p.sum(), q.sum(), p @ np.log(p / q)
            count, max_ratio = count + a.size, max(max_ratio, float(ratios.max()))
    gap_sum, ratio_sum, target_spread, bench_spread, p_sum, q_sum, log_ratio_sum = map(float, totals)
    distance, norm = difference.distance, bench.norm or 0.0
    values: tuple[float | tuple[float, ...], ...] = (
        difference.max_abs,
        ratio_sum,
        distance / norm if norm else math.inf if distance else 0.0,
        max(log_ratio_sum / p_sum + math.log(q_sum / p_sum), 0.0),
        (target.mean or 0.0, math.sqrt(target_spread / count), bench.mean or 0.0, math.sqrt(bench_spread / count)),
        gap_sum / count,
        distance / math.sqrt(count),
        max_ratio,
        ratio_sum / count,
    )
    return {COSINE: _cosine(difference, count), **dict(zip(METRICS[1:], map(Metric, values), strict=True))}


def _cosine(difference: Difference, count: int) -> Metric:
    if count == 1 and difference.max_abs:
        return Metric(None, "the cosine says nothing of a single number")
    return Metric(difference.cosine, "one side is all zeros" if difference.cosine is None else "")


def _float64_blocks(target: Side, bench: Side) -> Iterator[tuple[Array, Array]]:
    wide = np.complex128 if "complex" in (target.dtype.kind, bench.dtype.kind) else np.float64
    for a, g in zip(target.blocks(), bench.blocks(), strict=True):
        yield a.astype(wide).view(np.float64), g.astype(wide).view(np.float64)


def _as_distribution(values: Array, tensor: Tensor) -> Array:
    """Scale the values into (0, 1], as weights for the KL divergence. They do not add up to 1 yet."""
    low, span = tensor.min or 0.0, (tensor.max or 0.0) - (tensor.min or 0.0)
    return np.maximum((values - low) / span, _LEAST_WEIGHT) if span else np.ones_like(values)


def _run_custom_metric(metric: CustomMetric, target: Side, bench: Side, files: tuple[str, str]) -> Metric:
    shape = target.stored.shape
    given = SimpleNamespace(**metric.settings)
    given.my_output_dump_file, given.ground_truth_dump_file = files
    given.shape_type = _SHAPE_TYPES[min(sum(size > 1 for size in shape), 3)]
    try:
        arrays = (np.array(widened(side.stored.read())).reshape(-1) for side in (target, bench))
        value, message = load_function(metric.script, "compare")(*arrays, given)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        return Metric(None, f"{metric.script} failed: {type(error).__name__}: {error}")
    return Metric(str(value), str(message or ""))
