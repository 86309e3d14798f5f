"""The original's verdict columns. A row fails where the original's rules fail it, and wherever `Verdict` is error."""

import math
from collections.abc import Iterator, Sequence

from msprobe.comparison.results import CallPair, Row, Verdict
from msprobe.dump.model import Content, Mode, Role, Tensor, dtype_of
from msprobe.formats.tables.cell_types import Cell
from msprobe.report.sheets import cells
from msprobe.report.sheets.cells import ABSENT

Complaint = tuple[int, str, str]  # the row's index in its call, `error` or `warning`, and why

_NEVER_JUDGED = frozenset(
    "empty empty_like empty_with_format empty_strided new_empty new_empty_strided numpy to __setitem__".split()  # noqa: SIM905
)
_INPUTS_NOT_JUDGED = frozenset({"_reduce_scatter_base", "_all_gather_base", "all_to_all_single", "batch_isend_irecv"})


def accuracy(row: Row, metrics: Sequence[Cell]) -> str:
    """`Accuracy Reached or Not`."""
    cosine = metrics[0]
    if row.verdict is Verdict.ERROR:
        return "No"
    if row.difference is None or (cosine == cells.UNSUPPORTED):
        return "None"
    if row.difference.nonfinite_mismatches:
        return "No"
    max_abs = row.difference.max_abs
    is_askew = isinstance(cosine, float) and (cosine < 0.9 or (cosine < 0.99 and max_abs > 0.001))
    return "No" if is_askew or max_abs > 1 else "Yes"


def statistics_warning(target: Content, bench: Content, is_original_v1: bool) -> bool:
    """The test behind `Warning` in the statistics tables of 1.x and 8.x."""
    for t, b in zip(cells.four_statistics(target), cells.four_statistics(bench), strict=True):
        if t != b and type(t) in (int, float) and type(b) in (int, float):
            assert isinstance(t, int | float) and isinstance(b, int | float)
            size = max(abs(t), abs(b)) if is_original_v1 else abs(max(t, b))
            if size < 1e300 and abs(t - b) > 0.5 * (size + 1e-10):
                return True
    return False


def checksum_result(row: Row) -> str:
    """`Result` in the md5 tables of 1.x and 8.x."""
    if row.verdict is Verdict.ERROR:
        return "Different"
    if row.bench is None:
        return ABSENT
    return "Different" if _checksums_differ(row) else "pass"


def own_complaints(target: Content, bench: Content, across_frameworks: bool) -> list[str]:
    """The errors of 26.x that follow from a row's two records alone."""
    found = []
    if type(target) is Tensor and type(bench) is Tensor:
        if not _extremes_finite(target) and _extremes_finite(bench):
            found.append("the target's max or min is NaN or infinite, and the bench's are finite")
        # The original leaves a pair of other dtypes unmatched, and passes it, unless both are floats.
        kinds = dtype_of(target), dtype_of(bench)
        if kinds[0] is not kinds[1] and kinds[0].kind == kinds[1].kind == "float":
            found.append("the dtypes differ")
        if target.shape != bench.shape:
            found.append("the shapes differ")
        if target.requires_grad != bench.requires_grad and not across_frameworks:
            found.append("requires_grad differs")
    return found


def call_complaints(pair: CallPair, own: Sequence[list[str]], mode: Mode) -> Iterator[Complaint]:
    """All that 26.x holds against the rows of one call. `own` holds each row's `own_complaints`."""
    operator = pair.target.operator.rpartition(".")[2]
    is_judged, judges_inputs = operator not in _NEVER_JUDGED, operator not in _INPUTS_NOT_JUDGED
    inputs: list[Row] = []
    outputs: list[tuple[int, Row]] = []
    for index, row in enumerate(pair.rows):
        is_output = row.target.role is Role.OUTPUT and row.target.slot.startswith("output")
        if row.verdict is Verdict.ERROR:
            yield index, "error", row.reason
        if row.bench is None or not is_judged or not (is_output or judges_inputs):
            continue
        if mode is Mode.CHECKSUM:
            yield from _checksum_complaints(index, row)
            continue
        for text in own[index]:
            yield index, "error", text
        if is_output:
            outputs.append((index, row))
        else:
            inputs.append(row)
            if row.verdict is not Verdict.PASS and cells.is_scalar(row.target.content) and not row.unreadable:
                yield index, "error", "the scalar arguments differ"
    if outputs:
        yield from (_tensor_complaints if mode is Mode.TENSOR else _statistics_complaints)(inputs, outputs)


def _checksum_complaints(index: int, row: Row) -> Iterator[Complaint]:
    assert row.bench
    if (cells.checksum(row.target.content) == ABSENT) != (cells.checksum(row.bench.content) == ABSENT):
        yield index, "warning", "only one side has a checksum"
    elif _checksums_differ(row):
        yield index, "error", "the checksums differ"


def _checksums_differ(row: Row) -> bool:
    assert row.bench
    target, bench = row.target.content, row.bench.content
    if isinstance(target, Tensor) and isinstance(bench, Tensor):
        return target.checksum != bench.checksum
    return row.verdict is not Verdict.PASS and cells.checksum(target) != cells.checksum(bench)


def _tensor_complaints(inputs: list[Row], outputs: list[tuple[int, Row]]) -> Iterator[Complaint]:
    def lowest(rows: list[Row], column: int) -> float:
        # 26.x drops axes of size 1, and then has no cosine and no ratios for what is left of one element.
        table = (cells.metrics(row) for row in rows if row.difference and not row.difference.nonfinite_mismatches)
        return min([1.0, *(x for m in table if m[0] != cells.UNSUPPORTED and isinstance(x := m[column], float))])

    first, results = outputs[0][0], [row for _, row in outputs]
    if lowest(results, 4) < 0.1 and lowest(inputs, 4) > 0.9:
        yield first, "error", "over 90% of the inputs are within one thousandth, and under 10% of an output"
    if (cosine := lowest(inputs, 0)) > 0.9 and cosine - lowest(results, 0) > 0.1:
        yield first, "warning", "the cosine falls by more than 0.1 from the inputs to the outputs"


def _statistics_complaints(inputs: list[Row], outputs: list[tuple[int, Row]]) -> Iterator[Complaint]:
    errors = [_norm_error(row) for _, row in outputs]
    if not any(errors):
        return
    handed = max([0.0, *(error for row in inputs if (error := _norm_error(row)) < math.inf)])
    for (index, _), error in zip(outputs, errors, strict=True):
        if error > 0.5 and handed < 0.1:
            yield index, "error", "the norm is off by more than 50%, and the inputs' by less than 10%"
    if max([0.0, *(error for error in errors if error < math.inf)]) > (10 * handed or 0.1):
        yield outputs[0][0], "warning", "the norm's error is more than 10 times that of the inputs"


def _norm_error(row: Row) -> float:
    assert row.bench
    target, bench = cells.four_statistics(row.target.content)[3], cells.four_statistics(row.bench.content)[3]
    if target == bench or type(target) is not float or type(bench) is not float:
        return 0.0
    error = abs((target - bench) / bench) if bench else math.inf
    return 0.0 if math.isnan(error) else error


def _extremes_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.max or 0) and math.isfinite(tensor.min or 0)
