"""Telling the same values in another form from other values."""

import math
from collections.abc import Sequence

from msprobe.comparison.results import Row
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.diagnosis.case import Case, Link
from msprobe.diagnosis.tolerances import FORM_ERROR, MARGIN
from msprobe.dump.model import UNINITIALIZED, Call, Constant, Content, Phase, Role, Tensor, dtype_of
from msprobe.operators.arguments import is_mask
from msprobe.operators.copies import only_copies
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator, is_view

_FLOAT16_MAX = 65504.0


def are_masks_in_other_forms(row: Row) -> bool:
    """Say whether the row holds a boolean mask and an additive one, or two whose constants or broadcast axes differ."""
    target, bench = row.target.content, row.bench and row.bench.content
    if type(target) is not Tensor or type(bench) is not Tensor or not (_is_mask(target) and _is_mask(bench)):
        return False
    if dtype_of(target).is_exact != dtype_of(bench).is_exact:
        return True
    return target.shape != bench.shape or (not dtype_of(target).is_exact and target.min != bench.min)


def may_be_another_form(case: Case) -> bool:
    """Say whether a difference may end where the two sides' ways meet again, so that the calls after it must decide."""
    operand, call = case.operand, case.pair.target
    if operand and not case.mismatch and operand.error < FORM_ERROR:
        return False
    if case.link is Link.OTHER_CALLS or case.row.target.source == UNINITIALIZED:
        return True
    if case.row.deviation is None or case.row.deviation.is_partial:
        return False  # statistics agree by chance too often for later rows to clear it
    if case.link is Link.RESULT and find_operator(call.operator).skips_last_rows:
        return True
    if case.link is Link.UNTRACED and is_partly_filled(call, case.row):
        return True
    if case.link is Link.UNTRACED and call.is_module:
        return _differs_only_at_zeros(case)  # a fast path of the module around it may have dropped the padding
    if case.link is Link.UNTRACED and family_of(call.operator) is Family.OPAQUE and not call.is_module:
        return _has_result_like(call, case.row.target.content)  # it may be a buffer that the call only fills
    return case.link is Link.VIEW


def is_partly_filled(call: Call, row: Row) -> bool:
    """Say whether the row is a tensor into a part of which the call writes, so that the rest may be leftovers."""
    source = row.target.source
    return source is not None and any(value.kept_source == source for value in call.values)


def is_narrow_overflow(case: Case) -> bool:
    """Say whether one side has infinities just where its float16 cannot hold the other side's values."""
    sides = [value.content for value in (case.row.target, case.row.bench) if value and type(value.content) is Tensor]
    narrow, wide = sorted(sides, key=lambda tensor: dtype_of(tensor).name != "float16")
    if dtype_of(narrow).name != "float16" or narrow.max != narrow.max or wide.max is None or wide.min is None:
        return False
    return case.pair.target.parent is not None and _FLOAT16_MAX * 0.99 < max(wide.max, -wide.min) < math.inf


def differs_only_in_padding(case: Case) -> bool:
    """Say whether attention in two forms differs just in the rows of queries that are all masked.

    A fused kernel gives zeros there, and a softmax over mask constants the mean of all values.
    """
    calls = [*(pair.target for pair in case.target_calls), *case.bench_calls]
    if case.link is Link.RESULT and case.pair.bench and case.pair.bench.operator != case.pair.target.operator:
        calls += [case.pair.target, case.pair.bench]
    masked = (call for call in calls if call.phase is Phase.FORWARD and family_of(call.operator) is Family.ATTENTION)
    if not any(type(value.content) is Tensor and is_mask(call, value) for call in masked for value in call.values):
        return False
    return _differs_only_at_zeros(case)


def _differs_only_at_zeros(case: Case) -> bool:
    """Say whether the sampled elements agree wherever neither side holds a zero."""
    target, bench = case.row.target.content, case.row.bench and case.row.bench.content
    if type(target) is not Tensor or type(bench) is not Tensor or not (case.operand and case.limit):
        return False
    from msprobe.dump.samples import decode_sample

    targets, benches = decode_sample(target), decode_sample(bench)
    if targets is None or benches is None:
        return False
    gaps = (targets - benches)[(targets != 0) & (benches != 0)]
    return len(gaps) >= len(targets) / 8 and bool((gaps * gaps).mean() ** 0.5 <= case.limit.passing / MARGIN * 2)


def first_computing(calls: Sequence[Call]) -> Call | None:
    """Return the first of some calls that computes from float data, or else the first that is more than a view."""
    changing = [call for call in calls if not is_view(call.operator) and not only_copies(call)]
    computing = (call for call in changing if family_of(call.operator) is not Family.MOVE and _reads_data(call))
    return next(computing, changing[0] if changing else None)


def are_nearly_equal(target: Constant, bench: Constant) -> bool:
    """Say whether two numbers are close to each other, or both tiny, as two epsilons are."""
    if not (isinstance(target.value, float) and isinstance(bench.value, float)):
        return False
    return math.isclose(target.value, bench.value, rel_tol=0.05, abs_tol=1e-4)


def _reads_data(call: Call) -> bool:
    inputs = (value.content for value in call.values if value.role is Role.INPUT)
    return any(type(tensor) is Tensor and not dtype_of(tensor).is_exact and not _is_mask(tensor) for tensor in inputs)


def _is_mask(tensor: Tensor) -> bool:
    if tensor.max not in (0, 1) or tensor.min is None:
        return False
    dtype = dtype_of(tensor)
    return dtype.kind == "bool" or (tensor.max == 0 and tensor.min <= MASK_CEILING and not dtype.is_exact)


def _has_result_like(call: Call, tensor: Content) -> bool:
    results = (value.content for value in call.values if value.role is Role.OUTPUT)
    return type(tensor) is Tensor and any(type(result) is Tensor and result.shape == tensor.shape for result in results)
