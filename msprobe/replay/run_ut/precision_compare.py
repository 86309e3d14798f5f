"""`api_precision_compare`: the details of a `run_ut` on the NPU, compared with those of one on the GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.formats.tables.headers import Cells, Columns
from msprobe.formats.tables.read_table import read_whole_rows
from msprobe.replay.outcomes import Status, worst_checked
from msprobe.replay.run_ut import standards as s
from msprobe.replay.run_ut.check_dump import CheckTotals
from msprobe.replay.run_ut.result_files import BLANK, call_name_of, format_cell
from msprobe.replay.run_ut.standards import Standard, standard_of
from msprobe.report.sheets.sheet import INCOMPLETE

_RESULT, _ALGORITHM = "比对结果", "比对算法"
# For each column of `run_ut`: how the names of this table's ratio and verdict columns for it begin.
_RATIOS = {column: (column, column) for column in s.MAX_RATIOS} | {s.SMALL: ("小值域错误", "小值域")}
_RATES = {s.NONFINITE_RATE: "inf/nan", s.RELATIVE_RATE: "相对误差", s.ABSOLUTE_RATE: "绝对误差", s.UNEQUAL: s.UNEQUAL}
_THOUSANDTH, _VERDICT, _RATIO = s.SHARES[0.001], "判定结果", "比值"
_COLUMNS = (
    s.NAME,
    *(column for ratio, verdict in _RATIOS.values() for column in (ratio + _RATIO, verdict + _VERDICT)),
    *(column for rate, verdict in _RATES.items() for column in (rate, verdict + _VERDICT)),
    *(s.ULP_MEAN, s.ULP_SHARE, s.ULP_SHARE + _RATIO, "ULP误差" + _VERDICT, _THOUSANDTH, _THOUSANDTH + _VERDICT),
    *(_RESULT, _ALGORITHM, s.MESSAGE),
)
_DETAILS = Columns(s.DETAIL_COLUMNS, [(s.NAME, s.DEVICE_DTYPE, s.UNEQUAL)], s.MEASURES, may_end_early=[s.MESSAGE])


class _Criterion(NamedTuple):
    cells: dict[str, float]
    verdict_column: str
    is_met: bool
    failure: str
    is_required: bool = True  # otherwise a miss is only a warning


class _RowPair(NamedTuple):
    npu: Cells
    gpu: Cells

    def ratio(self, column: str) -> float:
        """Return the NPU's error as a multiple of the GPU's."""
        npu, gpu = (abs(_read_number(row, column)) for row in self)
        if not math.isfinite(npu + gpu):  # NaN on both sides, or infinity on both, is no difference
            return 1.0 if str(npu) == str(gpu) else 0.0 if math.isfinite(npu) else math.inf
        return npu / max(gpu, s.THRESHOLDS[self.npu[s.DEVICE_DTYPE]].ratio_floor)


def compare_precision(npu: Path, gpu: Path, output: Path) -> tuple[CheckTotals, list[Path]]:
    """Judge the NPU's details table by the GPU's, write the two result files, and return them with the totals."""
    (npu_rows, npu_gaps), (gpu_rows, gpu_gaps) = _read_details(npu), _read_details(gpu)
    details = [_judge_row(name, npu_rows.get(name), gpu_rows.get(name)) for name in npu_rows | gpu_rows]
    calls: defaultdict[str, defaultdict[bool, list[Cells]]] = defaultdict(lambda: defaultdict(list))
    for row in details:
        calls[call_name_of(row[s.NAME])][".backward.output." in row[s.NAME]].append(row)
    totals, results = CheckTotals(incomplete=[*npu_gaps, *gpu_gaps]), []
    for name, phases in calls.items():
        statuses = {
            is_backward: worst_checked(Status(r[_RESULT]) for r in rows) for is_backward, rows in phases.items()
        }
        rows = [row for own in phases.values() for row in own if row[s.MESSAGE]]
        message = "; ".join(dict.fromkeys(row[s.MESSAGE] for row in rows))
        results.append([name, statuses.get(False, BLANK), statuses.get(True, BLANK), message])
        totals.statuses[worst_checked(statuses.values())] += 1
        totals.skips.update({row[s.MESSAGE] for row in rows if row[_RESULT] == Status.SKIP})
        totals.failures += [(row[s.NAME], row[s.MESSAGE]) for row in rows if row[_RESULT] == Status.ERROR]
    if lacking := [name for name in gpu_rows if name not in npu_rows]:
        totals.incomplete.append(f"{npu} lacks {len(lacking):,} of the rows of {gpu}, from {lacking[0]} on")
    results += [[INCOMPLETE, Status.ERROR, BLANK, reason] for reason in totals.incomplete]
    details += [{s.NAME: INCOMPLETE, _RESULT: Status.ERROR, s.MESSAGE: reason} for reason in totals.incomplete]
    detail_rows = ([row.get(column, BLANK) for column in _COLUMNS] for row in details)
    texts = {"result": csv_text((s.NAME, *s.RESULT_COLUMNS[1:]), results), "details": csv_text(_COLUMNS, detail_rows)}
    with ResultFolder(output) as folder:
        for kind, text in texts.items():
            folder.write(f"api_precision_compare_{kind}", "csv", text, "utf-8-sig")
    return totals, folder.files


def _judge_row(name: str, npu: Cells | None, gpu: Cells | None) -> Cells:
    def row_with(status: Status, message: str) -> Cells:
        return {s.NAME: name, _RESULT: status.value, s.MESSAGE: message}

    if npu is None or gpu is None:
        return row_with(Status.SKIP, f"only the {'NPU' if npu else 'GPU'}'s table has it")
    dtype = npu[s.DEVICE_DTYPE]
    standard = standard_of(call_name_of(name).rpartition(".")[0], dtype) if dtype else None
    try:
        if standard is None or dtype != gpu[s.DEVICE_DTYPE]:
            raise KeyError
        criteria = list(_CRITERIA[standard](_RowPair(npu, gpu)))
    except KeyError:  # there is nothing to apply a standard to, and a call that crashed must not pass for that
        if npu.get(s.STATUS) == Status.ERROR:
            return row_with(Status.ERROR, npu.get(s.MESSAGE, "") or "run_ut failed on the NPU")
        is_skipped = Status.SKIP in (npu.get(s.STATUS), gpu.get(s.STATUS))
        return row_with(
            Status.SKIP, "run_ut skipped it" if is_skipped else f"no standard applies to these {dtype} rows"
        )
    failures = [criterion.failure for criterion in criteria if criterion.is_required and not criterion.is_met]
    row = row_with(Status.ERROR if failures else Status.PASS, "; ".join(failures)) | {_ALGORITHM: standard.value}
    for cells, verdict_column, is_met, _, is_required in criteria:
        row |= {column: format_cell(value) for column, value in cells.items()}
        status = Status.PASS if is_met else Status.ERROR if is_required else Status.WARNING
        row[verdict_column + _VERDICT] = status.value
    return row


def _rate_criteria(columns: Sequence[str], pair: _RowPair) -> Iterator[_Criterion]:
    for column in columns:
        rate = _read_number(pair.npu, column)
        yield _Criterion({column: rate}, _RATES[column], rate == 0, f"{rate:.2%} of the elements fail by {column}")


def _ulp_criteria(pair: _RowPair) -> Iterator[_Criterion]:
    mean, share = _read_number(pair.npu, s.ULP_MEAN), _read_number(pair.npu, s.ULP_SHARE)
    ratio, limits = pair.ratio(s.ULP_SHARE), s.THRESHOLDS[pair.npu[s.DEVICE_DTYPE]]
    is_close = mean < limits.ulp_mean or share < limits.ulp_share
    cells = {s.ULP_MEAN: mean, s.ULP_SHARE: share, s.ULP_SHARE + _RATIO: ratio}
    yield _Criterion(cells, "ULP误差", is_close or ratio < 1, f"{share:.2%} of the elements are off by too many ULP")


def _thousandth_criteria(pair: _RowPair) -> Iterator[_Criterion]:
    share = _read_number(pair.npu, _THOUSANDTH)
    is_met = share >= s.MIN_THOUSANDTH_SHARE
    yield _Criterion({_THOUSANDTH: share}, _THOUSANDTH, is_met, f"only {share:.2%} are within a thousandth")


def _benchmark_criteria(pair: _RowPair) -> Iterator[_Criterion]:
    for column, (stem, verdict) in _RATIOS.items():
        ratio = pair.ratio(column)
        failure = f"{column} is {ratio:.3g} times the GPU's"
        yield _Criterion({stem + _RATIO: ratio}, verdict, ratio <= s.MAX_RATIOS[column], failure, column != s.BALANCE)


_CRITERIA: dict[Standard, Callable[[_RowPair], Iterator[_Criterion]]] = {
    Standard.BINARY: partial(_rate_criteria, [s.UNEQUAL]),
    Standard.ABSOLUTE: partial(_rate_criteria, [s.NONFINITE_RATE, s.RELATIVE_RATE, s.ABSOLUTE_RATE]),
    Standard.ULP: _ulp_criteria,
    Standard.THOUSANDTH: _thousandth_criteria,
    Standard.BENCHMARK: _benchmark_criteria,
}


def _read_number(row: Cells, column: str) -> float:
    """Return the number in a cell, or raise `KeyError` if it is blank."""
    if not row.get(column):
        raise KeyError(column)
    try:
        return float(row[column])
    except ValueError:
        cause = f"{row[s.NAME]} has {row[column]!r:.40} under {column}"
        raise UserError(cause, remedy="use the file as run_ut wrote it") from None


def _read_details(path: Path) -> tuple[dict[str, Cells], list[str]]:
    """Return the rows by name, and the reasons for which the `run_ut` that wrote them was incomplete."""
    rows: dict[str, Cells] = {}
    gaps = []
    for _, row in read_whole_rows(path, _DETAILS):
        if row[s.NAME] == INCOMPLETE:
            gaps.append(f"{path} is incomplete: {row.get(s.MESSAGE) or 'run_ut says so'}")
        elif rows.setdefault(row[s.NAME], row) != row:
            raise UserError(f"{path} has {row[s.NAME]} twice, with other values", "name the details of one step")
    if not rows:
        raise UserError(f"{path} has no rows", remedy="run run_ut to its end")
    return rows, gaps
