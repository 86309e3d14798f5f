"""`merge_result`: one sheet for each metric, with the ranks side by side."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from msprobe.config.merge_choice import MergeChoice
from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.formats.tables.cell_types import Cell, Flag
from msprobe.formats.tables.headers import Cells
from msprobe.formats.tables.xlsx_writer import Look, Workbook
from msprobe.gate.saved.saved_tables import find_tables, read_result_rows
from msprobe.report.sheets.cells import ABSENT, UNSUPPORTED, parse_number
from msprobe.report.sheets.columns import CHECKSUMS, DIFFS, METRICS, MSPROBE_METRICS, NAME, SAME_GRAD

_RANK = re.compile(r"compare_result_(?:step[0-9]+_)?(?:rank|proc)([0-9]+)")
_OFFERED = tuple(dict.fromkeys((*METRICS, *DIFFS, *CHECKSUMS, SAME_GRAD, *MSPROBE_METRICS, "Verdict")))
_NO_METRIC = (ABSENT, UNSUPPORTED, "Nan")


class Merged(NamedTuple):
    file: Path
    ranks: int
    rows: int
    unused: list[str]  # the pieces of names that no row holds


def merge_results(folder: Path, output: Path, choice: MergeChoice) -> Merged:
    ranks = {
        rank: {cells[NAME]: cells for cells in read_result_rows(path) if any(api in cells[NAME] for api in choice.apis)}
        for rank, path in _tables_by_rank(folder).items()
    }
    names = list(dict.fromkeys(name for rows in ranks.values() for name in rows))
    if not names:
        raise UserError(f"no row in {folder} has any of the names under api in {choice.path}", "check their spelling")
    metrics = _choose_metrics(choice, [next(iter(rows.values())) for rows in ranks.values() if rows])
    header = (NAME, *(f"rank{rank}" for rank in ranks))
    with ResultFolder(output) as results, Workbook(results.stage("multi_ranks_compare_merge", "xlsx")) as workbook:
        for metric in metrics:
            lines = ((name, *(_merged_cell(rows.get(name), metric) for rows in ranks.values())) for name in names)
            widths = [64, *[22] * len(ranks)]
            workbook.add_table(header, ((Look.PLAIN, line) for line in lines), len(names), widths, metric)
    unused = [api for api in choice.apis if not any(api in name for name in names)]
    return Merged(results.files[0], len(ranks), len(names), unused)


def _tables_by_rank(folder: Path) -> dict[int, Path]:
    tables: dict[int, Path] = {}
    for path in find_tables([folder]):
        if (named := _RANK.match(path.name)) and (first := tables.setdefault(int(named[1]), path)) != path:
            raise UserError(
                f"{first} and {path} are both results of rank {named[1]}",
                remedy="keep the tables of one step of one comparison in the folder",
            )
    if len(tables) < 2:
        raise UserError(
            f"{folder} holds tables of {len(tables)} ranks, and merging needs two or more",
            remedy="name the folder into which compare wrote compare_result_rankN_*.xlsx or .csv",
        )
    return dict(sorted(tables.items()))


def _choose_metrics(choice: MergeChoice, samples: list[Cells]) -> list[str]:
    present = [metric for metric in _OFFERED if any(metric in cells for cells in samples)]
    if unknown := [metric for metric in choice.metrics if metric not in present]:
        raise UserError(
            f'{choice.path}: "{unknown[0]}" under compare_index is no metric of these tables',
            remedy=f"choose from {', '.join(present)}",
        )
    return list(dict.fromkeys(choice.metrics or present))


def _merged_cell(cells: Cells | None, metric: str) -> Cell:
    if cells is None or metric not in cells:
        return ""
    text = cells[metric]
    if text in _NO_METRIC and "NPU max" in cells:
        return f"NPU:{cells['NPU max']}  Bench:{cells.get('Bench max', ABSENT)}"
    if text.lower() in ("true", "false"):
        return Flag(text.lower() == "true")
    value = None if metric in CHECKSUMS or text.endswith("%") else parse_number(text)
    return value if value is not None and math.isfinite(value) else text
