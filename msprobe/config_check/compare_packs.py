"""Comparing two packs into `result.xlsx`."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.setups.pack import DYNAMIC, STATIC, Pack
from msprobe.config_check.fixed_names import write_keeping_earlier
from msprobe.config_check.random_sheet import random_sheet
from msprobe.config_check.setting_sheets import hyperparameter_sheet, package_sheet, variable_sheet
from msprobe.config_check.sheet import Entry, Sheet
from msprobe.config_check.tensor_sheets import tensor_sheet
from msprobe.formats.tables.xlsx_writer import Look, Workbook

_LOOKS = {Verdict.PASS: Look.PLAIN, Verdict.WARNING: Look.YELLOW, Verdict.ERROR: Look.RED}


class PackComparison(NamedTuple):
    sheets: list[Sheet]
    unchecked: list[str]  # a sentence for each thing that only one pack has
    file: Path


def compare_packs(target_path: Path, bench_path: Path, folder: Path) -> PackComparison:
    target, bench = Pack.read(target_path), Pack.read(bench_path)
    unchecked = [
        f"only one pack has {member}"
        for member in (STATIC, DYNAMIC, "random/rank0.json")
        if (member in target.members) != (member in bench.members)
    ]
    found = (
        variable_sheet(target, bench),
        package_sheet(target, bench),
        tensor_sheet("dataset", target, bench, unchecked),
        tensor_sheet("weights", target, bench, unchecked),
        hyperparameter_sheet(target, bench),
        random_sheet(target, bench),
    )
    sheets = [sheet for sheet in found if sheet is not None]
    return PackComparison(sheets, unchecked, write_keeping_earlier(folder / "result.xlsx", _workbook(sheets)))


def _workbook(sheets: list[Sheet]) -> bytes:
    verdicts = [Entry((sheet.name, sheet.verdict), sheet.verdict, "") for sheet in sheets]
    with tempfile.TemporaryDirectory() as scratch:
        with Workbook(path := Path(scratch, "result.xlsx")) as workbook:
            for name, columns, entries in (Sheet("summary", "filename,pass_check", verdicts), *sheets):
                header, rows = tuple(columns.split(",")), ((_LOOKS[each.verdict], each.cells) for each in entries)
                workbook.add_table(header, rows, len(entries), [24] * len(header), name)
        return path.read_bytes()
