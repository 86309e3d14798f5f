"""mindstudio-probe's verdict columns. A row fails where its rules fail the row, and wherever `Verdict` is error."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from msprobe.comparison.results import CallPair, Row, Verdict
from msprobe.dump.model import Content, Mode, Tensor, dtype_of
from msprobe.formats.tables.cell_types import Cell
from msprobe.report.sheets import cells
from msprobe.report.sheets.cells import ABSENT

Complaint = tuple[int, str, str]  # the row's index in its call, `error` or `warning`, and the message

# mindstudio-probe's thresholds. They fill its columns only, and have no effect on `Verdict`.
MIN_COSINE = 0.9
MAX_ABS_ERROR = 1
CLOSE_COSINE, CLOSE_ABS_ERROR = 0.99, 0.001  # a row must reach at least one of the two
MAX_STATISTIC_ERROR = 0.5  # relative
MAX_COSINE_DROP = 0.1  # from a call's inputs to its outputs
GOOD_INPUT_SHARE, BAD_OUTPUT_SHARE = 0.9, 0.1  # of the elements that are within one thousandth
GOOD_NORM_ERROR, BAD_NORM_ERROR = 0.1, 0.5  # relative
MAX_NORM_ERROR_GAIN = 10  # from a call's inputs to its outputs

_NUMBERS = (float, int)
_NEVER_JUDGED = frozenset(
    "empty empty_like empty_with_format empty_strided new_empty new_empty_strided numpy to __setitem__".split()  # noqa: SIM905
)
_INPUTS_NOT_JUDGED = frozenset({"_reduce_scatter_base", "_all_gather_base", "all_to_all_single", "batch_isend_irecv"})


def accuracy(row: Row, metrics: Sequence[Cell]) -> str:
    """Return the cell under `Accuracy Reached or Not`."""
    cosine = metrics[0]
    if row.verdict is Verdict.ERROR:
        return "No"
    if row.difference is None or (cosine == cells.UNSUPPORTED):
        return "None"
    if row.difference.nonfinite_mismatches:
        return "No"
    max_abs = row.difference.max_abs
    is_dissimilar = isinstance(cosine, float) and (
        cosine < MIN_COSINE or (cosine < CLOSE_COSINE and max_abs > CLOSE_ABS_ERROR)
    )
    return "No" if is_dissimilar or max_abs > MAX_ABS_ERROR else "Yes"


def graph_statistics_accuracy(target_max: float, bench_max: float) -> str:
    """Return `Accuracy Reached or Not` for a graph's statistics. It fails only a target that is too large."""
    return "No" if target_max - bench_max > MAX_STATISTIC_ERROR * (abs(max(target_max, bench_max)) + 1e-10) else "Yes"


def statistics_differ(target: Content, bench: Content, is_original_v1: bool) -> bool:
    """Say whether a row gets `Warning` in the statistics tables of 1.x and 8.x."""
    statistics: tuple[Any, ...] = cells.four_statistics(target) + cells.four_statistics(bench)
    for index in range(4):
        t, b = statistics[index], statistics[index + 4]
        if t != b and type(t) in _NUMBERS and type(b) in _NUMBERS:
            size = max(abs(t), abs(b)) if is_original_v1 else abs(b if b > t else t)
            if size < 1e300 and abs(t - b) > MAX_STATISTIC_ERROR * (size + 1e-10):
                return True
    return False


def checksum_result(row: Row) -> str:
    """Return the cell under `Result` in the md5 tables of 1.x and 8.x."""
    if row.verdict is Verdict.ERROR:
        return "Different"
    if row.bench is None:
        return ABSENT
    return "Different" if _checksums_differ(row) else "pass"


def row_complaints(target: Content, bench: Content, across_frameworks: bool) -> list[str]:
    """Return the error messages of 26.x that follow from a row's two values alone."""
    found = []
    if type(target) is Tensor and type(bench) is Tensor:
        if not _extremes_finite(target) and _extremes_finite(bench):
            found.append("the target's max or min is NaN or infinite, and the bench's are finite")
        # mindstudio-probe leaves a pair of other dtypes unmatched, and passes it, unless both are floats.
        kinds = dtype_of(target), dtype_of(bench)
        if kinds[0] is not kinds[1] and kinds[0].kind == kinds[1].kind == "float":
            found.append("the dtypes differ")
        if target.shape != bench.shape:
            found.append("the shapes differ")
        if target.requires_grad != bench.requires_grad and not across_frameworks:
            found.append("requires_grad differs")
    return found


def call_complaints(pair: CallPair, own: Sequence[list[str]], mode: Mode) -> Iterator[Complaint]:
    """Yield all errors and warnings of 26.x for the rows of one call. `own` holds each row's `row_complaints`."""
    operator = pair.target.operator.rpartition(".")[2]
    is_judged, judges_inputs = operator not in _NEVER_JUDGED, operator not in _INPUTS_NOT_JUDGED
    inputs: list[Row] = []
    outputs: list[tuple[int, Row]] = []
    for index, row in enumerate(pair.rows):
        is_output = row.target.is_output and row.target.slot.startswith("output")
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
    if (cells.spell_checksum(row.target.content) == ABSENT) != (cells.spell_checksum(row.bench.content) == ABSENT):
        yield index, "warning", "only one side has a checksum"
    elif _checksums_differ(row):
        yield index, "error", "the checksums differ"


def _checksums_differ(row: Row) -> bool:
    assert row.bench
    target, bench = row.target.content, row.bench.content
    if isinstance(target, Tensor) and isinstance(bench, Tensor):
        return target.checksum != bench.checksum
    return row.verdict is not Verdict.PASS and cells.spell_checksum(target) != cells.spell_checksum(bench)


def _tensor_complaints(inputs: list[Row], outputs: list[tuple[int, Row]]) -> Iterator[Complaint]:
    def lowest(rows: list[Row], column: int) -> float:
        # 26.x drops axes of size 1, and then has no cosine and no ratios for what is left of one element.
        table = (cells.spell_metrics(row) for row in rows if row.difference and not row.difference.nonfinite_mismatches)
        return min([1.0, *(x for m in table if m[0] != cells.UNSUPPORTED and isinstance(x := m[column], float))])

    first, results = outputs[0][0], [row for _, row in outputs]
    if lowest(results, 4) < BAD_OUTPUT_SHARE and lowest(inputs, 4) > GOOD_INPUT_SHARE:
        yield first, "error", "over 90% of the inputs are within one thousandth, and under 10% of an output"
    if (cosine := lowest(inputs, 0)) > MIN_COSINE and cosine - lowest(results, 0) > MAX_COSINE_DROP:
        yield first, "warning", "the cosine falls by more than 0.1 from the inputs to the outputs"


def _statistics_complaints(inputs: list[Row], outputs: list[tuple[int, Row]]) -> Iterator[Complaint]:
    errors = [_norm_error(row) for _, row in outputs]
    if not any(errors):
        return
    error_in = max([0.0, *(error for row in inputs if (error := _norm_error(row)) < math.inf)])
    for (index, _), error in zip(outputs, errors, strict=True):
        if error > BAD_NORM_ERROR and error_in < GOOD_NORM_ERROR:
            yield index, "error", "the norm is off by more than 50%, and the inputs' by less than 10%"
    if max([0.0, *(error for error in errors if error < math.inf)]) > (
        MAX_NORM_ERROR_GAIN * error_in or GOOD_NORM_ERROR
    ):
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
