"""The measures in the details table of `run_ut`, by which `api_precision_compare` judges."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from msprobe.replay.run_ut import standards as s
from msprobe.replay.run_ut.standards import Standard, standard_of

Measures = Iterator[tuple[str, torch.Tensor]]


class _Sides(NamedTuple):
    device: torch.Tensor
    bench: torch.Tensor
    gaps: torch.Tensor
    relative: torch.Tensor
    is_finite: torch.Tensor
    dtype: torch.dtype

    def split(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return masks of the finite elements that are small, and of the other finite ones."""
        is_small = self.bench.abs() <= s.THRESHOLDS[str(self.dtype)].small
        return self.is_finite & is_small, self.is_finite & ~is_small


def detail_columns(operator: str, actual: torch.Tensor, expected: torch.Tensor) -> dict[str, object]:
    cells: dict[str, object] = {s.BENCH_DTYPE: str(expected.dtype), s.DEVICE_DTYPE: str(actual.dtype)}
    cells[s.SHAPE] = str(tuple(actual.shape))
    standard = standard_of(operator, str(actual.dtype))
    if actual.shape != expected.shape or not actual.numel() or actual.is_complex() or expected.is_complex():
        return cells
    if not actual.is_floating_point():
        return cells | {s.UNEQUAL: float((actual != expected).double().mean())}
    device, bench = actual.double().flatten(), expected.double().flatten()
    gaps = (device - bench).abs().masked_fill((device == bench) | (device.isnan() & bench.isnan()), 0)
    wide = torch.float32 if actual.itemsize < 4 else torch.float64
    guard = 2**-8 if actual.dtype is torch.bfloat16 else torch.finfo(wide).eps  # against a division by zero
    relative = (gaps / (bench.abs() + guard)).masked_fill(gaps == 0, 0)
    sides = _Sides(device, bench, gaps, relative, device.isfinite() & bench.isfinite(), actual.dtype)
    measures = [*_common_measures(sides), *(_BY_STANDARD[standard](sides) if standard in _BY_STANDARD else ())]
    return cells | {column: float(value) for column, value in measures}


def _common_measures(sides: _Sides) -> Measures:
    device, bench = sides.device[sides.is_finite], sides.bench[sides.is_finite]
    if len(device) > 1 and device.any() and bench.any():
        yield s.COSINE, ((device / device.norm()) @ (bench / bench.norm())).clamp(-1, 1)
    yield s.MAX_ABS, sides.gaps.max()
    for bound in (0.01, 0.001) if sides.dtype.itemsize < 4 else (0.001, 0.0001):
        yield s.SHARES[bound], (sides.relative < bound).double().mean()


def _binary_measures(sides: _Sides) -> Measures:
    is_same = (sides.gaps == 0) | (sides.device == sides.bench.to(sides.dtype))
    yield s.UNEQUAL, (~is_same).double().mean()


def _absolute_measures(sides: _Sides) -> Measures:
    is_small, is_normal = sides.split()
    bounds, limits = s.THRESHOLDS[str(sides.dtype)], torch.finfo(sides.dtype)
    device, bench = (side[~sides.is_finite].clamp(limits.min, limits.max) for side in (sides.device, sides.bench))
    is_same = torch.isclose(device, bench, rtol=bounds.relative, atol=0, equal_nan=True)
    yield s.NONFINITE_RATE, _mean(~is_same)
    yield s.RELATIVE_RATE, _mean(sides.relative[is_normal] > bounds.relative)
    yield s.ABSOLUTE_RATE, _mean(sides.gaps[is_small] > bounds.absolute)


def _ulp_measures(sides: _Sides) -> Measures:
    limits = torch.finfo(sides.dtype)
    exponents = sides.bench.abs().log2().floor().clamp(min=math.log2(limits.tiny)).masked_fill(sides.bench == 0, 0)
    steps = (sides.gaps * (-math.log2(limits.eps) - exponents).exp2()).masked_fill(sides.gaps == 0, 0)
    yield s.ULP_MAX, steps.max()
    yield s.ULP_MEAN, steps.mean()
    yield s.ULP_SHARE, _mean(~(steps <= s.THRESHOLDS[str(sides.dtype)].max_ulp))


def _benchmark_measures(sides: _Sides) -> Measures:
    is_small, is_normal = sides.split()
    # The measures below leave out what is not finite, so a NaN of the device's own would pass unseen.
    has_own_nonfinite = (~sides.device.isfinite() & sides.bench.to(sides.dtype).isfinite()).any()
    yield s.BALANCE, _mean((sides.device - sides.bench).nan_to_num(0).sign()).abs()
    yield s.RMSE, _mean(sides.gaps[is_normal] ** 2).sqrt().masked_fill(has_own_nonfinite, torch.inf)
    yield s.SMALL, _mean(sides.gaps[is_small] > s.THRESHOLDS[str(sides.dtype)].absolute)
    yield s.MAX_RELATIVE, sides.relative.where(is_normal, 0).max()
    yield s.MEAN_RELATIVE, _mean(sides.relative[is_normal])


def _mean(values: torch.Tensor) -> torch.Tensor:
    return values.double().sum() / max(len(values), 1)


_BY_STANDARD: dict[Standard | None, Callable[[_Sides], Measures]] = {
    Standard.BINARY: _binary_measures,
    Standard.ABSOLUTE: _absolute_measures,
    Standard.ULP: _ulp_measures,
    Standard.BENCHMARK: _benchmark_measures,
}
