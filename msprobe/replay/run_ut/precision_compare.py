"""`api_precision_compare`: the details of a `run_ut` on the NPU, held against those of one on the GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.formats.tables.headers import Columns
from msprobe.formats.tables.read_table import read_whole_rows
from msprobe.replay.outcomes import Status, worst_status
from msprobe.replay.run_ut import standards as s
from msprobe.replay.run_ut.check_dump import Score
from msprobe.replay.run_ut.result_files import BLANK, call_of, spelled
from msprobe.replay.run_ut.standards import Standard, standard_of
from msprobe.report.sheets.sheet import INCOMPLETE

Row = dict[str, str]
_RESULT, _ALGORITHM = "比对结果", "比对算法"
_FLOORS = {"torch.float16": 2.0**-11, "torch.bfloat16": 2.0**-8, "torch.float32": 2.0**-14}
# By the column of `run_ut`: how this table's two columns for it begin, and the highest ratio that passes.
_RATIOS = {
    s.SMALL: ("小值域错误", "小值域", 2),
    s.RMSE: (s.RMSE, s.RMSE, 2),
    s.MAX_RELATIVE: (s.MAX_RELATIVE, s.MAX_RELATIVE, 10),
    s.MEAN_RELATIVE: (s.MEAN_RELATIVE, s.MEAN_RELATIVE, 2),
    s.BALANCE: (s.BALANCE, s.BALANCE, 2),
}
_RATES = {s.NONFINITE_RATE: "inf/nan", s.RELATIVE_RATE: "相对误差", s.ABSOLUTE_RATE: "绝对误差", s.UNEQUAL: s.UNEQUAL}
_THOUSANDTH, _VERDICT, _RATIO = s.SHARES[0.001], "判定结果", "比值"
_COLUMNS = (
    s.NAME,
    *(column for ratio, verdict, _ in _RATIOS.values() for column in (ratio + _RATIO, verdict + _VERDICT)),
    *(column for rate, verdict in _RATES.items() for column in (rate, verdict + _VERDICT)),
    *(s.ULP_MEAN, s.ULP_SHARE, s.ULP_SHARE + _RATIO, "ULP误差" + _VERDICT, _THOUSANDTH, _THOUSANDTH + _VERDICT),
    *(_RESULT, _ALGORITHM, s.MESSAGE),
)
_DETAILS = Columns(s.DETAIL_COLUMNS, [(s.NAME, s.DEVICE_DTYPE, s.UNEQUAL)], s.MEASURES, may_end_early=[s.MESSAGE])


class _Test(NamedTuple):
    cells: dict[str, float]
    verdict_column: str
    is_met: bool
    complaint: str
    counts: bool = True


class _Pair(NamedTuple):
    npu: Row
    gpu: Row

    def own(self, column: str) -> float:
        return _number(self.npu, column)

    def ratio(self, column: str) -> float:
        ours, theirs = abs(self.own(column)), abs(_number(self.gpu, column))
        if not math.isfinite(ours + theirs):  # the same kind of breakdown on both sides is no difference
            return 1.0 if str(ours) == str(theirs) else 0.0 if math.isfinite(ours) else math.inf
        return ours / max(theirs, _FLOORS[self.npu[s.DEVICE_DTYPE]])


def compare_precision(npu: Path, gpu: Path, output: Path) -> tuple[Score, list[Path]]:
    (ours, our_gaps), (theirs, their_gaps) = _read(npu), _read(gpu)
    details = [_judged(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
    calls: defaultdict[str, defaultdict[bool, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in details:
        calls[call_of(row[s.NAME])][".backward.output." in row[s.NAME]].append(row)
    score, results = Score(incomplete=[*our_gaps, *their_gaps]), []
    for name, phases in calls.items():
        statuses = {is_backward: _status(rows) for is_backward, rows in phases.items()}
        rows = [row for own in phases.values() for row in own if row[s.MESSAGE]]
        results.append(
            [name, *(statuses.get(key, BLANK) for key in (False, True)), "; ".join({r[s.MESSAGE]: 0 for r in rows})]
        )
        score.count(list(statuses.values()))
        score.skips.update({row[s.MESSAGE] for row in rows if row[_RESULT] == Status.SKIP})
        score.failures += [(row[s.NAME], row[s.MESSAGE]) for row in rows if row[_RESULT] == Status.ERROR]
    if lacking := [name for name in theirs if name not in ours]:
        score.incomplete.append(f"{npu} lacks {len(lacking):,} of the rows of {gpu}, from {lacking[0]} on")
    results += [[INCOMPLETE, Status.ERROR, BLANK, reason] for reason in score.incomplete]
    details += [{s.NAME: INCOMPLETE, _RESULT: Status.ERROR, s.MESSAGE: reason} for reason in score.incomplete]
    tables = {
        "result": csv_text((s.NAME, *s.RESULT_COLUMNS[1:]), results),
        "details": csv_text(_COLUMNS, ([row.get(column, BLANK) for column in _COLUMNS] for row in details)),
    }
    with ResultFolder(output) as folder:
        staged = [folder.stage(f"api_precision_compare_{kind}", "csv") for kind in tables]
        for (draft, _), text in zip(staged, tables.values(), strict=True):
            draft.write_bytes(text.encode("utf-8-sig"))
    return score, [final for _, final in staged]


def _status(rows: list[Row]) -> Status:
    return worst_status([Status(row[_RESULT]) for row in rows if row[_RESULT] != Status.SKIP] or [Status.SKIP])


def _judged(name: str, npu: Row | None, gpu: Row | None) -> Row:
    def settled(status: Status, message: str) -> Row:
        return {s.NAME: name, _RESULT: status.value, s.MESSAGE: message}

    if npu is None or gpu is None:
        return settled(Status.SKIP, f"only the {'NPU' if npu else 'GPU'}'s table has it")
    dtype = npu[s.DEVICE_DTYPE]
    standard = standard_of(call_of(name).rpartition(".")[0], dtype) if dtype else None
    try:
        if standard is None or dtype != gpu[s.DEVICE_DTYPE]:
            raise KeyError
        tests = list(_TESTS[standard](_Pair(npu, gpu)))
    except KeyError:  # there is nothing to apply a standard to, and a call that crashed must not pass for that
        if npu.get(s.STATUS) == Status.ERROR:
            return settled(Status.ERROR, npu.get(s.MESSAGE, "") or "run_ut failed on the NPU")
        is_skipped = Status.SKIP in (npu.get(s.STATUS), gpu.get(s.STATUS))
        return settled(Status.SKIP, "run_ut skipped it" if is_skipped else f"no standard applies to these {dtype} rows")
    complaints = [test.complaint for test in tests if test.counts and not test.is_met]
    row = settled(Status.ERROR if complaints else Status.PASS, "; ".join(complaints)) | {_ALGORITHM: standard.value}
    for cells, verdict_column, is_met, _, counts in tests:
        row |= {column: spelled(value) for column, value in cells.items()}
        row[verdict_column + _VERDICT] = (Status.PASS if is_met else Status.ERROR if counts else Status.WARNING).value
    return row


def _rates(*columns: str) -> Callable[[_Pair], Iterator[_Test]]:
    def tests(pair: _Pair) -> Iterator[_Test]:
        for column in columns:
            rate = pair.own(column)
            yield _Test({column: rate}, _RATES[column], rate == 0, f"{rate:.2%} of the elements fail by {column}")

    return tests


def _ulp(pair: _Pair) -> Iterator[_Test]:
    mean, share, ratio = pair.own(s.ULP_MEAN), pair.own(s.ULP_SHARE), pair.ratio(s.ULP_SHARE)
    is_close = mean < 64 or share < 0.05 if pair.npu[s.DEVICE_DTYPE] == "torch.float32" else share < 0.001
    cells = {s.ULP_MEAN: mean, s.ULP_SHARE: share, s.ULP_SHARE + _RATIO: ratio}
    yield _Test(cells, "ULP误差", is_close or ratio < 1, f"{share:.2%} of the elements are off by too many ULP")


def _thousandth(pair: _Pair) -> Iterator[_Test]:
    share = pair.own(_THOUSANDTH)
    yield _Test({_THOUSANDTH: share}, _THOUSANDTH, share >= 0.999, f"only {share:.2%} are within a thousandth")


def _benchmark(pair: _Pair) -> Iterator[_Test]:
    for column, (lead, verdict, highest) in _RATIOS.items():
        ratio = pair.ratio(column)
        complaint = f"{column} is {ratio:.3g} times the GPU's"
        yield _Test({lead + _RATIO: ratio}, verdict, ratio <= highest, complaint, counts=column != s.BALANCE)


_TESTS = {
    Standard.BINARY: _rates(s.UNEQUAL),
    Standard.ABSOLUTE: _rates(s.NONFINITE_RATE, s.RELATIVE_RATE, s.ABSOLUTE_RATE),
    Standard.ULP: _ulp,
    Standard.THOUSANDTH: _thousandth,
    Standard.BENCHMARK: _benchmark,
}


def _number(row: Row, column: str) -> float:
    """Raises `KeyError` for a blank cell."""
    if not row.get(column):
        raise KeyError(column)
    try:
        return float(row[column])
    except ValueError:
        raise UserError(
            f"{row[s.NAME]} has {row[column]!r:.40} under {column}", "use the file as run_ut wrote it"
        ) from None


def _read(path: Path) -> tuple[dict[str, Row], list[str]]:
    """Return the rows by name, and the reasons for which the `run_ut` that wrote them was incomplete."""
    rows: dict[str, Row] = {}
    gaps = []
    for _, row in read_whole_rows(path, _DETAILS):
        if row[s.NAME] == INCOMPLETE:
            gaps.append(f"{path} is incomplete: {row.get(s.MESSAGE) or 'run_ut says so'}")
        elif rows.setdefault(row[s.NAME], row) != row:
            raise UserError(f"{path} has {row[s.NAME]} twice, with other values", "name the details of one step")
    if not rows:
        raise UserError(f"{path} has no rows", remedy="run run_ut to its end")
    return rows, gaps
