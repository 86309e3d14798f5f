"""What one row shows by itself, before its place in the run is known."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from msprobe.comparison.results import Evidence, Kind, Row
from msprobe.core.dtypes import Dtype, coarser
from msprobe.core.records import Record
from msprobe.core.statistics.difference import Deviation
from msprobe.core.text import counted
from msprobe.dump.model import Tensor, checksums_compare, dtype_of

_MAX_ERROR = 1e3


class Operand(Record, frozen=True):
    """A pair of float tensors, with the error that the calls after it must reckon with."""

    deviation: Deviation
    dtype: Dtype  # the coarser of the two sides'
    shape: tuple[int, ...]
    size: int
    scale: float  # the bench's RMS
    rms: float  # of the error
    error: float  # relative: that of the whole, or of its typical part where a few huge values shrink the first
    mean: float = 0.0  # the bench's
    is_uneven: bool = False  # its error may lie in a few elements, as Adam leaves it where gradients are near zero
    control_rms: float = 0.0  # the error of a control in the same tensor; 0 if none shows any

    @property
    def judged_rms(self) -> float:
        """The error that limits are held against. Huge values elsewhere do not make that of the small ones pass."""
        return self.rms if self.deviation.estimated else max(self.rms, min(self.error, 1) * self.scale / 2)

    @property
    def max_abs(self) -> float:
        return max(self.deviation.max_abs, 3 * self.rms) if self.deviation.is_partial else self.deviation.max_abs

    def with_unseen(self, noise: float) -> "Operand":
        """Raise the error to `noise`, where statistics show only a random part of it."""
        if noise <= self.error or not self.deviation.is_partial:
            return self
        return replace(self, rms=noise * self.scale, error=noise)


class Mismatch(NamedTuple):
    """A difference that has no size, so that no rounding explains it directly."""

    kind: Kind | None  # None where integers or checksums differ
    reason: str


def operand_of(row: Row) -> Operand | None:
    """Return the row as an operand, or None unless it holds two float tensors that could be compared."""
    target, bench, deviation = row.target.content, row.bench and row.bench.content, row.deviation
    if deviation is None or type(target) is not Tensor or type(bench) is not Tensor:
        return None
    dtype = dtype_of(bench) if target.dtype == bench.dtype else coarser(dtype_of(target), dtype_of(bench))
    if dtype.is_exact:
        return None
    error = deviation.relative_l2
    if deviation.local > error:  # stretches that hold nothing but noise count as 100% each in it, hence the cap
        error = min(deviation.local, 16 * error)
    if error > _MAX_ERROR:
        error = _MAX_ERROR
    size, mean = math.prod(bench.shape) or 1, bench.mean if bench.mean and abs(bench.mean) <= deviation.peak else 0.0
    control_rms = row.noise.deviation.rms if row.noise else 0.0
    return Operand(deviation, dtype, bench.shape, size, deviation.scale, deviation.rms, error, mean, False, control_rms)


def find_mismatch(row: Row, target: Tensor, bench: Tensor, by_checksum: bool) -> Mismatch | None:
    """Return a difference that has no size, or None if the tensors agree or differ only by an amount."""
    if target.shape != bench.shape:
        return Mismatch(Kind.SHAPE, f"shape {list(target.shape)} against {list(bench.shape)}")
    deviation = row.deviation
    if deviation is not None and deviation.nonfinite_mismatches:
        return Mismatch(Kind.NONFINITE, _describe_nonfinite(deviation))
    if by_checksum and checksums_compare(target, bench):
        return None if target.checksum == bench.checksum else Mismatch(None, "the checksums differ")
    if deviation is None or not deviation.differing:
        return None
    dtype = dtype_of(target)
    if target.dtype != bench.dtype and dtype.is_exact != dtype_of(bench).is_exact:
        return Mismatch(Kind.DTYPE, f"{target.dtype} against {bench.dtype}, and the values differ")
    if not dtype.is_exact:
        return None
    if deviation.is_partial:
        return Mismatch(None, f"the statistics of these {dtype.name} values differ")
    about = "about " if deviation.estimated else ""
    return Mismatch(None, f"{about}{deviation.differing:,} of {math.prod(target.shape):,} {dtype.name} values differ")


def evidence_of(row: Row) -> Evidence:
    """Say what the row's error was measured from."""
    if row.deviation is None:
        return Evidence.RECORDS
    if not row.deviation.estimated:
        return Evidence.TENSORS
    return Evidence.SKETCHES if row.deviation.sketched else Evidence.STATISTICS


def _describe_nonfinite(deviation: Deviation) -> str:
    if deviation.estimated:
        return "NaN or infinities disagree, as the statistics show"
    count = deviation.nonfinite_mismatches
    return (
        f"NaN or infinities disagree at {counted(count, 'element')} "
        f"(the target has {deviation.target_nonfinite:,}, the bench {deviation.bench_nonfinite:,})"
    )
