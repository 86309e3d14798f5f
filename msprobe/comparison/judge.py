"""What one row shows by itself, before its place in the run is known."""

import math
from typing import NamedTuple

from msprobe.comparison.arguments import mean_the_same
from msprobe.comparison.results import Kind, Row, Verdict
from msprobe.core.dtypes import FLOAT32, Dtype, coarser, find_dtype
from msprobe.dump.model import Constant, Content, Role, Tensor


class Remark(NamedTuple):
    """Settles a row that says nothing about the calls around it."""

    verdict: Verdict
    reason: str


class Mismatch(NamedTuple):
    """A difference that no rounding explains. Where it came from is still open."""

    kind: Kind | None  # None: the values differ, and what that means depends on the row's place
    reason: str


def judge_tensors(row: Row, target: Tensor, bench: Tensor, checksums: bool) -> Remark | Mismatch | None:
    """None when only the size of the error is left to judge."""
    if target.shape != bench.shape:
        return Mismatch(Kind.SHAPE, f"shape {list(target.shape)} against {list(bench.shape)}")
    by_checksum = checksums and checksums_compare(target, bench)
    deviation = row.deviation
    if by_checksum and target.checksum == bench.checksum:
        return Remark(Verdict.PASS, "")
    if deviation is not None and deviation.nonfinite_mismatches:
        if deviation.estimated:
            return Mismatch(Kind.NONFINITE, "NaN or infinities disagree, as the statistics show")
        return Mismatch(
            Kind.NONFINITE,
            f"NaN or infinities disagree at {_elements(deviation.nonfinite_mismatches)} "
            f"(the target has {deviation.target_nonfinite:,}, the bench {deviation.bench_nonfinite:,})",
        )
    if by_checksum:
        return Mismatch(None, "the checksums differ")
    if deviation is None:
        return Remark(Verdict.WARNING, "not checked: its values were not recorded on both sides")
    if not deviation.differing:
        return None
    target_dtype, bench_dtype = dtype_of(target), dtype_of(bench)
    if target_dtype.is_exact != bench_dtype.is_exact:
        return Mismatch(Kind.DTYPE, f"{target.dtype} against {bench.dtype}, and the values differ")
    if target_dtype.is_exact:
        if deviation.estimated:
            return Mismatch(None, f"the statistics of these {target_dtype.name} values differ")
        count = math.prod(target.shape)
        return Mismatch(None, f"{deviation.differing:,} of {count:,} {target_dtype.name} values differ")
    return None


def judge_others(row: Row, target: Content, bench: Content) -> Remark | Mismatch | None:
    """For a pair that is not two tensors. None when they agree."""
    if target == bench:
        return None
    difference = contrast(target, bench)
    if isinstance(target, Tensor) or isinstance(bench, Tensor):
        if row.target.role is Role.OUTPUT and bench is not None:
            return Mismatch(None, difference)
        # An absent mask may equal an empty one, and MindSpore gives gradients that PyTorch leaves out.
        return Remark(Verdict.WARNING, f"not checked: {difference}")
    if mean_the_same(row.target.slot, target, bench):
        return None
    return Mismatch(Kind.ARGUMENT, difference)


def side_remark(target: Tensor, bench: Tensor) -> str:
    """What is worth a warning although the values agree."""
    if target.requires_grad != bench.requires_grad and None not in (target.requires_grad, bench.requires_grad):
        return f"requires_grad is {target.requires_grad} against {bench.requires_grad}"
    if target.dtype != bench.dtype and dtype_of(target).is_exact != dtype_of(bench).is_exact:
        return f"{target.dtype} against {bench.dtype}, with equal values"
    return ""


def checksums_compare(target: Tensor, bench: Tensor) -> bool:
    """Equal values have equal checksums only in the same dtype, under the same kind of checksum."""
    if target.checksum is None or type(target.checksum) is not type(bench.checksum):
        return False
    return target.dtype == bench.dtype or dtype_of(target) == dtype_of(bench)


def dtype_of(tensor: Tensor) -> Dtype:
    """A dtype that is not known is held to the tolerance of float32."""
    return find_dtype(tensor.dtype) or FLOAT32


def coarser_dtype(target: Tensor, bench: Tensor) -> Dtype:
    return coarser(dtype_of(target), dtype_of(bench))


def is_size(content: Content) -> bool:
    return isinstance(content, Constant) and type(content.value) in (int, tuple)


def contrast(target: Content, bench: Content) -> str:
    return f"{_describe(target)} against {_describe(bench)}"


def _describe(content: Content) -> str:
    if isinstance(content, Tensor):
        return f"a tensor of shape {list(content.shape)}"
    text = repr(content.value if isinstance(content, Constant) else content)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"{count:,} elements"
