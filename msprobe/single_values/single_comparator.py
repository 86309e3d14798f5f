"""`SingleComparator`: `compare` on what two runs gave to `SingleSave`, and mindstudio-probe's table for each name."""

import logging
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.capture.log_setup import show_messages
from msprobe.comparison.request import Request
from msprobe.comparison.results import Row, Table, Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import PathLike, user_path
from msprobe.core.text import natural_order
from msprobe.dump.model import Tensor, Value
from msprobe.formats.stored import widened
from msprobe.formats.tables.cell_types import Cell
from msprobe.formats.tables.xlsx_writer import Look, StyledRow, Workbook
from msprobe.formats.tensor_files.registry import locate_tensor
from msprobe.pipeline.job import run_job
from msprobe.report.result_names import Output
from msprobe.report.summary_text import as_text

log = logging.getLogger("msprobe")

_COLUMNS = (
    *("step", "rank", "micro_step", "id", "shape1", "shape2"),
    "相同元素百分比(%)",  # equal elements
    "首个不匹配元素索引",  # the index of the first that differs
    "最大绝对误差",  # the largest absolute error
    "最大相对误差",  # the largest relative error
    "误差在千分之一内元素占比(%)",  # elements within 0.1%
    "误差在百分之一内元素占比(%)",  # elements within 1%
    *("Verdict", "Reason"),
)
_PLACE = re.compile(
    r"(?P<name>[^/]+)/step(?P<step>[0-9]+)/rank(?P<rank>[0-9]+)/(micro_step(?P<micro_step>[0-9]+)/)?"
    r"(?P=name)\.?(?P<id>[^/]*?)\.(npy|pt)"
)
_LOOKS = {Verdict.PASS: Look.PLAIN, Verdict.WARNING: Look.YELLOW, Verdict.ERROR: Look.RED}


class _Agreement(NamedTuple):
    """The percentages of elements that agree. They are 0 where nothing could be compared, so that no script passes."""

    equal: float = 0.0
    first_mismatch: int | None = None
    within_thousandth: float = 0.0
    within_hundredth: float = 0.0


class SingleComparator:
    @classmethod
    def compare(
        cls, dir1: PathLike, dir2: PathLike, output_path: PathLike = "./msprobe_compare_output", num_processes: int = 8
    ) -> Verdict:
        """Compare the `dump_path` of the target's `SingleSave` with that of the bench's, and return the verdict.

        It writes the result files of `msprobe compare`, and a workbook `NAME.xlsx` for each name that was saved.
        """
        show_messages()
        target, bench, folder = user_path(dir1), user_path(dir2), user_path(output_path)
        request = Request(_data_folder(target, bench), _data_folder(bench, target), jobs=num_processes)
        tables: list[Table] = []
        outcome = run_job(request, Output(folder), tables.append)
        with writing_into(folder):
            for name, rows in _rows_by_name(tables).items():
                with replacing(folder / f"{name}.xlsx") as draft, Workbook(Path(draft.name)) as workbook:
                    workbook.add_table(_COLUMNS, rows, len(rows), [10] * 6 + [28] * 6 + [10, 80], "Sheet1")
        verdict = outcome.summary.verdict
        log.log(logging.INFO if verdict is Verdict.PASS else logging.WARNING, "%s", as_text(outcome.lines()))
        return verdict


def _data_folder(root: Path, other: Path) -> Path:
    if not (root / "data").is_dir():
        raise UserError(f"{root} has no folder named data", remedy="name the dump_path that SingleSave was given")
    runs = sorted((data.parent for data in root.glob("run[1-9]*/data")), key=natural_order)
    if runs and other.resolve() not in map(Path.resolve, runs):
        raise UserError(f"{runs[-1]} holds a later recording than {root}", "name that folder, or move it away")
    return root / "data"


def _rows_by_name(tables: list[Table]) -> dict[str, list[StyledRow]]:
    lines: list[tuple[str, Verdict, tuple[Cell, ...]]] = []
    for table in tables:
        lines += [(row.target.name, row.verdict, _compared_cells(row)) for row in table.rows()]
        for value in (value for call in table.bench_only_calls for value in call.values):
            cells = ("", _shape(value), 0, "", "", "", 0, 0, Verdict.WARNING.value, "only the bench has it")
            lines.append((value.name, Verdict.WARNING, cells))
    by_name: dict[str, list[StyledRow]] = defaultdict(list)
    for path, verdict, measures in sorted(lines, key=lambda line: natural_order(line[0])):
        if place := _PLACE.fullmatch(path):
            fields = [place[key] or "0" for key in ("step", "rank", "micro_step", "id")]
            numbers = [int(field) if field.isdecimal() else field for field in fields]
            by_name[place["name"]].append((_LOOKS[verdict], (*numbers, *measures)))
    return by_name


def _compared_cells(row: Row) -> tuple[Cell, ...]:
    agreement, difference = _agreement(row), row.difference
    errors = (difference.max_abs, difference.max_relative) if difference else ()
    return (
        *(_shape(row.target), _shape(row.bench)),
        *(agreement.equal, "" if agreement.first_mismatch is None else agreement.first_mismatch),
        *([error if math.isfinite(error) else str(error) for error in errors] or ["", ""]),
        *(agreement.within_thousandth, agreement.within_hundredth, row.verdict.value, row.reason),
    )


def _shape(value: Value | None) -> str:
    return str(list(value.content.shape)) if value and type(value.content) is Tensor else ""


def _agreement(row: Row) -> _Agreement:
    """Count the elements that agree. Of two sequences of unequal length, only find where they part."""
    if row.bench is None or row.unreadable or not (_shape(row.target) and _shape(row.bench)):
        return _Agreement()
    target, bench = (locate_tensor(value.file or "") for value in (row.target, row.bench))
    if target.shape != bench.shape and not len(target.shape) == len(bench.shape) == 1:
        return _Agreement()
    counts, done, first_mismatch = np.zeros(3), 0, None
    for blocks in zip(target.blocks(), bench.blocks(), strict=False):
        x, y = (widened(block[: min(map(len, blocks))]) for block in blocks)
        is_equal = (x == y) | (np.isnan(x) & np.isnan(y))
        with np.errstate(all="ignore"):
            wide = np.result_type(x, y, np.float64)
            relative = np.abs(x.astype(wide) - y) / np.abs(y.astype(wide))
        counts += [np.count_nonzero(is_equal | (relative < limit)) for limit in (0, 1e-3, 1e-2)]
        if first_mismatch is None and not is_equal.all():
            first_mismatch = done + int(is_equal.argmin())
        done += len(x)
    if target.shape != bench.shape:
        return _Agreement(first_mismatch=done if first_mismatch is None else first_mismatch)
    equal, thousandth, hundredth = (100 * counts / done).tolist() if done else (100.0,) * 3
    return _Agreement(equal, first_mismatch, thousandth, hundredth)
