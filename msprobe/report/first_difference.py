"""`compare -da`: JSON files in place of a table, one with every call and one with the calls at fault."""

import json
from dataclasses import replace
from typing import Any

from msprobe.comparison.results import CallPair, Cause, Summary, Table, Verdict
from msprobe.core.files.output import ResultFolder
from msprobe.dump.model import Mode, Role
from msprobe.formats.tables.cell_types import Flag, flatten
from msprobe.report.result_names import Output, file_stem
from msprobe.report.sheets.columns import MESSAGE, NAME, STACK, Dialect
from msprobe.report.sheets.sheet import INCOMPLETE, Sheet
from msprobe.report.summary_json import write_summary

Item = dict[str, Any]  # one row, by column

_PEER_COLUMNS = ("NPU P2POp op", "Bench P2POp op", "NPU P2POp peer", "Bench P2POp peer")


class DiffAnalysis:
    def __init__(self, folder: ResultFolder, output: Output) -> None:
        self._folder = folder
        self._suspects: dict[tuple[int, int, str], list[Item]] = {}  # by step, rank and call

    def add_table(self, table: Table) -> None:
        # mindstudio-probe gives the statistics' columns for tensor dumps too. Verdicts still come from the tensors.
        shown = replace(table, mode=Mode.STATISTICS) if table.mode is Mode.TENSOR else table
        sheet = Sheet(shown, Dialect.V26)
        rows = (dict(zip(sheet.columns, map(_json_value, flatten(row)), strict=True)) for row in sheet.rows())
        calls: dict[str, dict[str, Any]] = {
            pair.target.name: {
                "is_same": pair.bench is not None and all(row.verdict is not Verdict.ERROR for row in pair.rows),
                "op_items": [_to_item(next(rows), pair, row.target.role) for row in pair.rows],
            }
            for pair in table.calls
        }
        if gaps := list(rows):
            calls[INCOMPLETE] = {"is_same": False, "op_items": gaps}
        for cause in table.causes:
            self._suspects[cause.place.step or 0, cause.place.rank or 0, cause.call.name] = _items_of(cause, calls)
        self._write(file_stem(table.place, "compare_result"), calls)

    def finish(self, summary: Summary) -> None:
        found: dict[str, list[Item]] = {}
        for finding in summary.findings:
            if finding.step == summary.findings[0].step:
                items = self._suspects[finding.step or 0, finding.rank or 0, finding.call]
                found.setdefault(f"rank_{finding.rank}", []).append(
                    {
                        "op_name": finding.call,
                        "data_info": {
                            "input": {item[NAME]: item for item in items if item["state"] != "output"},
                            "output": {item[NAME]: item for item in items if item["state"] == "output"},
                        },
                        "stack_info": finding.stack,
                        "kind": finding.kind,
                        "message": finding.message,
                        "repeats": finding.repeats,
                    }
                )
        if found:
            self._write("diff_analyze", found)
        write_summary(self._folder, summary)

    def _write(self, stem: str, content: object) -> None:
        self._folder.write(stem, "json", json.dumps(content, indent=1, allow_nan=False) + "\n")


def _items_of(cause: Cause, calls: dict[str, dict[str, Any]]) -> list[Item]:
    """Return the rows of the call at fault. `Optimizer.step` is in no table, and its result is the wrong weight."""
    if cause.call.name in calls:
        return list(calls[cause.call.name]["op_items"])
    items = (item for call in calls.values() for item in call["op_items"])
    return [item | {"state": Role.OUTPUT.value} for item in items if item[NAME] == cause.row.target.name]


def _to_item(cells: Item, pair: CallPair, role: Role) -> Item:
    if cells[STACK] != "N/A":
        cells[STACK] = pair.target.stack
    if cells[MESSAGE] == "[]":
        cells[MESSAGE] = ""
    return cells | {"state": role.value, "api_origin_name": pair.target.name} | dict.fromkeys(_PEER_COLUMNS, "N/A")


def _json_value(cell: object) -> object:
    return cell.value if isinstance(cell, Flag) else cell
