"""What a suspect's error looks like. This runs in a worker process.

Each rule fits one simple fault, and holds only if little error is left over. Where none holds, nothing is guessed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msprobe.comparison.measure.tensor_pairs import Side, Source, open_pair
from msprobe.comparison.results import ErrorMap, Kind, Pattern
from msprobe.core.dtypes import DTYPES, coarser
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.diagnosis.patterns.survey import AxisSums, Survey, read_row_blocks
from msprobe.formats.lazy import permuted

_LEFT_OVER = 0.03  # of the error's energy
_ELEMENTS_PER_NUMBER = 8  # a fit with fewer explains anything
_STANDS_OUT = 5.0
_LISTED = 4


class _WrongTensor(NamedTuple):
    target: Side
    bench: Side
    deviation: Deviation
    survey: Survey
    allowed: float  # the relative error that rounding explains
    accumulates: bool  # the operator sums products, which devices do in a lower precision when they may

    def is_explained(self, left_over: float) -> bool:
        total = self.survey.total
        ceiling = max(self.allowed**2 * total.bench_squares, _LEFT_OVER * total.gap_squares)
        return bool(left_over <= min(ceiling, total.gap_squares / 4))

    def fits(self, numbers: int, explained: Array) -> bool:
        is_simple = numbers * _ELEMENTS_PER_NUMBER <= self.survey.count
        return is_simple and self.is_explained(self.survey.total.gap_squares - np.sum(explained))


def examine_pair(
    target_source: Source, bench_source: Source, deviation: Deviation, allowed: float, accumulates: bool
) -> tuple[Pattern | None, ErrorMap]:
    """Read both tensors, and return the simplest fault that fits their error, and a map of it."""
    target, bench = open_pair(target_source, bench_source)
    survey = Survey(target, bench, deviation)
    if deviation.nonfinite_mismatches:
        first = Pattern(Kind.NONFINITE, f"the first is at {survey.index_of(survey.worst_places[0])}")
        return first if survey.count > 1 else None, survey.error_map(0.0)
    suspect = _WrongTensor(target, bench, deviation, survey, allowed, accumulates)
    return next(filter(None, (rule(suspect) for rule in _RULES)), None), survey.error_map(deviation.scale)


def _fit_all_zeros(s: _WrongTensor) -> Pattern | None:
    return None if np.any(s.survey.extremes[0]) else Pattern(Kind.REGION, "the target is all zeros")


def _fit_few_elements(s: _WrongTensor) -> Pattern | None:
    gaps, total = s.survey.worst_gaps, s.survey.total
    cliffs = np.flatnonzero(gaps[:-1] > _STANDS_OUT * gaps[1:]) + 1
    for count in cliffs[cliffs * 4 <= s.survey.count].tolist():
        rest = total.gap_squares - np.sum(gaps[:count] ** 2)
        if not gaps[count] or rest <= s.allowed**2 * total.bench_squares + 1e-12 * total.gap_squares:
            places = ", ".join(str(s.survey.index_of(p)) for p in sorted(s.survey.worst_places[:count])[:_LISTED])
            what = "element" if count == 1 else f"{count} elements"
            return Pattern(Kind.REGION, f"only the {what} at {places}{', ...' if count > _LISTED else ''} went wrong")
    return None


def _fit_scale(s: _WrongTensor) -> Pattern | None:
    if s.fits(1, _scaling_energy(s.survey.total)):
        excess = s.deviation.gain - 1
        factor = f"{s.deviation.gain:.4g}" if abs(excess) > 0.01 else f"(1 {'+-'[excess < 0]} {abs(excess):.2g})"
        return Pattern(Kind.SCALE, f"the target is {factor} times the bench")
    return None


def _fit_offset(s: _WrongTensor) -> Pattern | None:
    if s.fits(1, s.survey.total.gap**2 / s.survey.count):
        shift = s.deviation.offset
        return Pattern(Kind.OFFSET, f"the target is the bench {'plus' if shift > 0 else 'minus'} {abs(shift):.4g}")
    return None


def _fit_region(s: _WrongTensor) -> Pattern | None:
    found = [(axis, bad) for axis, sums in s.survey.axes.items() if (bad := _bad_indices(s, sums)) is not None]
    if not found:
        return None
    index = [":"] * len(s.survey.shape)
    for axis, bad in found:
        index[axis] = _as_index(bad)
    is_zero = any(not np.any(s.survey.axes[axis].target_squares[bad]) for axis, bad in found)
    where = f"[{', '.join(index)}] of shape {list(s.survey.shape)}"
    return Pattern(Kind.REGION, f"the target is zero in {where}" if is_zero else f"the error lies in {where}")


def _bad_indices(s: _WrongTensor, sums: AxisSums) -> Array | None:
    """Return the indices of an axis whose error stands out, if all others are within rounding."""
    usual = max(np.median(sums.bench_squares), 1e-3 * np.mean(sums.bench_squares)) or 1.0
    errors = np.sqrt(sums.gap_squares / np.maximum(sums.bench_squares, usual))
    bad = errors > max(_STANDS_OUT * np.quantile(errors, 0.25, method="lower"), s.allowed)
    left_over = np.sum(sums.gap_squares[~bad])
    is_clean = left_over <= s.allowed**2 * np.sum(sums.bench_squares[~bad])
    # Where the bench and the target are both zero, as in padding, nothing was computed that could go right.
    has_good = np.any(sums.bench_squares[~bad])
    return np.flatnonzero(bad) if np.any(bad) and is_clean and has_good else None


def _as_index(indices: Array) -> str:
    steps = set(np.diff(indices).tolist())
    if len(indices) == 1:
        return str(indices[0])
    if steps == {1} or (len(steps) == 1 and len(indices) > 2):
        return f"{indices[0]}:{indices[-1] + 1}" + ("" if steps == {1} else f":{steps.pop()}")
    more = f", and {len(indices) - _LISTED:,} more" if len(indices) > _LISTED else ""
    return f"({', '.join(map(str, indices[:_LISTED]))}{more})"


def _fit_permutation(s: _WrongTensor) -> Pattern | None:
    """Recognise the same values in another order, which changes neither the extremes nor the sum."""
    survey, (target, bench) = s.survey, s.survey.extremes
    tolerance = max(s.allowed, 1e-9)
    if (
        s.deviation.relative_l2 < 10 * tolerance
        or np.linalg.norm((target - bench) / survey.unit) > tolerance / 2 * np.linalg.norm(bench / survey.unit)
        or abs(survey.total.gap) > 2 * tolerance * math.sqrt(survey.total.bench_squares)
        or not math.isclose(survey.total.target_squares, survey.total.bench_squares, rel_tol=tolerance)
    ):
        return None
    if _is_transposed(s):
        return Pattern(Kind.PERMUTED, "the target is the bench transposed")
    return Pattern(Kind.PERMUTED, "the target holds the bench's values in another order")


def _is_transposed(s: _WrongTensor) -> bool:
    stored = s.bench.stored
    if len(stored.shape) < 2 or stored.shape[-1] != stored.shape[-2]:
        return False
    *batch, rows, columns = range(len(stored.shape))
    swapped = s.bench._replace(stored=permuted(stored, (*batch, columns, rows)))
    pairs = read_row_blocks(s.target, swapped, stored.shape[-1], s.deviation)
    return s.is_explained(sum(float(np.sum(((t - b) / s.survey.unit) ** 2)) for t, b in pairs))


def _fit_offset_along_an_axis(s: _WrongTensor) -> Pattern | None:
    for axis, sums in s.survey.axes.items():
        size = len(sums.gap)
        if s.fits(size, sums.gap**2 * size / s.survey.count):
            return Pattern(Kind.OFFSET, f"each index of axis {axis} is off by a constant, as with another bias")
    return None


def _fit_scale_along_an_axis(s: _WrongTensor) -> Pattern | None:
    sums_by_axis = {f"index of axis {axis}": sums for axis, sums in s.survey.axes.items()} | {"row": s.survey.rows}
    for what, sums in sums_by_axis.items():
        if s.fits(len(sums.gap), _scaling_energy(sums)):
            return Pattern(Kind.SCALE, f"each {what} is off by a factor of its own")
    return None


def _scaling_energy(sums: AxisSums) -> Array:
    """Return the squared error that the best factor for each index takes away."""
    energy: Array = sums.gap_times_bench**2 / np.where(sums.bench_squares > 0, sums.bench_squares, np.inf)
    return energy


def _fit_lower_precision(s: _WrongTensor) -> Pattern | None:
    promised, error = coarser(s.target.dtype, s.bench.dtype), s.deviation.relative_l2
    for name, other_names in (("bfloat16", "bfloat16"), ("float16", "TF32, HF32 or float16")):
        epsilon = DTYPES[name].epsilon
        if promised.epsilon >= epsilon or error > 2 * epsilon:
            continue
        target, bench = s.survey.narrow
        for side, own, other in (("target", target, bench), ("bench", bench, target)):
            if name in own - other and s.survey.count >= _ELEMENTS_PER_NUMBER:
                return Pattern(Kind.PRECISION, f"the {side}'s {promised.name} values have the precision of {name}")
        is_even = s.deviation.spike < 16 * error
        if s.accumulates and is_even and error > epsilon / (5 if name == "bfloat16" else 16):
            return Pattern(Kind.PRECISION, f"the error is even noise, of the size that {other_names} leaves")
    return None


# A simpler fault comes before one that includes it: a zeroed column is also a column with a factor of its own.
_RULES: tuple[Callable[[_WrongTensor], Pattern | None], ...] = (
    _fit_all_zeros,
    _fit_scale,
    _fit_offset,
    _fit_permutation,
    _fit_few_elements,
    _fit_region,
    _fit_offset_along_an_axis,
    _fit_scale_along_an_axis,
    _fit_lower_precision,
)
