"""Tensors that are NaN on both sides. They agree, and yet nothing in them was checked."""

import math

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair, Cause, Kind, Row, Table, Verdict
from msprobe.dump.model import Format, Phase, Role, Tensor, checksums_compare, dtype_of
from msprobe.operators.arguments import is_ignored
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

_UNCHECKED = "not checked: it is NaN or infinite on both sides"


def judge_shared_nan(table: Table) -> None:
    """Make each such row a warning, and an error of those in which the run ends."""
    rows = [row for row in table.rows() if row.deviation and row.deviation.bench_nonfinite and is_shared_nan(row)]
    for row in rows:
        if row.verdict is Verdict.PASS:
            row.verdict, row.reason = Verdict.WARNING, _UNCHECKED
    if not rows:
        return
    calls, unchecked = causal_order(table.calls), set(map(id, rows))
    # Loose tensors have no order, so each of them is a final result.
    final = calls if table.place.format is Format.LOOSE else _last_of_each_phase(calls)
    # A finite metric may be logged after the model has given NaN, and does not mend that.
    final = [*final, *[pair for pair in calls if pair.target.is_module and pair.target.parent is None][-1:]]
    ends = [row for pair in final for row in _float_outputs(pair) if id(row) in unchecked]
    if ends := [row for row in ends if row.verdict is not Verdict.ERROR]:
        position, first = _find_start(calls, unchecked, ends)
        reason = "it is NaN or infinite on both sides, and so are the run's last results, which could not be checked"
        cause = Cause(
            table.place, position, calls[position].target, first, Kind.NONFINITE, reason, rule="judge_shared_nan"
        )
        table.causes.append(cause)
        first.verdict, first.reason, first.cause = Verdict.ERROR, reason, cause
        for row in ends:
            if row is not first:
                cause.inherit(row, table.place)


def is_shared_nan(row: Row) -> bool:
    """Say whether NaN on both sides left no element of the row to compare."""
    target, bench, deviation = row.target.content, row.bench and row.bench.content, row.deviation
    if type(target) is not Tensor or type(bench) is not Tensor or not deviation or deviation.nonfinite_mismatches:
        return False
    count = math.prod(bench.shape)
    if target.sketch and bench.sketch:
        reals = 2 * count if dtype_of(bench).kind == "complex" else count
        return bool(bench.sketch.nan or bench.sketch.positive_inf) and sum(bench.sketch[1:4]) >= reals
    has_nan = all(isinstance(tensor.max, float) and math.isnan(tensor.max) for tensor in (target, bench))
    if not deviation.estimated:  # a tensor of nothing but -inf is a mask
        return (has_nan or bench.max == math.inf) and deviation.bench_nonfinite >= count
    # One NaN turns all four statistics into NaN. Then only a checksum says anything of the other elements.
    return has_nan and not checksums_compare(target, bench)


def _last_of_each_phase(calls: list[CallPair]) -> list[CallPair]:
    """Return the last call of the forward pass, of the backward pass and of the parameters' gradients."""
    last: dict[Phase, CallPair] = {}
    for pair in calls:
        if _float_outputs(pair) and _computes_from_tensors(pair):
            last[pair.target.phase] = pair
    return list(last.values())


def _find_start(calls: list[CallPair], unchecked: set[int], ends: list[Row]) -> tuple[int, Row]:
    """Return the position and the row at which the NaN in `ends` begins. Earlier NaN may have been cleared."""
    start = None
    for position, pair in enumerate(calls):
        rows = [row for row in pair.rows if id(row) in unchecked and row.verdict is not Verdict.ERROR]
        if not rows or not _computes_from_tensors(pair):
            continue
        outputs = _float_outputs(pair)
        start = None if outputs and unchecked.isdisjoint(map(id, outputs)) else start or (position, rows[0])
        if start and any(row is end for row in rows for end in ends):
            break
    assert start
    return start


def _computes_from_tensors(pair: CallPair) -> bool:
    """Say whether the call's results are the run's own, unlike those of `empty` and `zeros_like`."""
    call = pair.target
    if family_of(call.operator) is Family.UNINITIALIZED:
        return False
    inputs = sum(value.role is not Role.OUTPUT and type(value.content) is Tensor for value in call.values)
    return not (inputs <= 1 and any(is_ignored(call, value) for value in call.values))


def _float_outputs(pair: CallPair) -> list[Row]:
    rows = (row for row in pair.rows if row.target.role is Role.OUTPUT and row.bench)
    return [row for row in rows if type(row.target.content) is Tensor and not dtype_of(row.target.content).is_exact]
