"""The two CSV files of `run_ut`. Rows are added as they come, so that a run that was stopped can be resumed."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.output import replacing, writing_into
from msprobe.dump.model import Phase
from msprobe.formats.csv_lines import csv_lines
from msprobe.replay.outcomes import CallCheck, Status
from msprobe.replay.standards import DETAIL_COLUMNS, MESSAGE, NAME, RESULT_COLUMNS, STATUS
from msprobe.report.sheet import INCOMPLETE
from msprobe.report.table_files import csv_text

BLANK = " "
_RESULT, _DETAILS = "accuracy_checking_result", "accuracy_checking_details"


class CheckTables:
    def __init__(self, result: Path) -> None:
        self.result, self.details = result, result.with_name(result.name.replace(_RESULT, _DETAILS, 1))

    @classmethod
    def create(cls, folder: Path, suffix: str = "") -> "CheckTables":
        moment = datetime.now()
        with writing_into(folder):
            while True:
                tables = cls(folder / f"{_RESULT}_{moment:%Y%m%d%H%M%S}{suffix}.csv")
                try:
                    for path, columns in ((tables.result, RESULT_COLUMNS), (tables.details, DETAIL_COLUMNS)):
                        with path.open("xb") as file:
                            file.write(csv_text(columns, []).encode("utf-8-sig"))
                    return tables
                except FileExistsError:
                    moment += timedelta(seconds=1)

    @classmethod
    def resume(cls, result: Path) -> tuple["CheckTables", dict[str, list[Status]]]:
        """With the statuses of the calls that it lists. What a killed run left of a call is taken out."""
        tables = cls(result)
        if not re.fullmatch(rf"{_RESULT}.*\.csv", result.name):
            raise UserError(f"{result} is not named like a result of run_ut", f"name an {_RESULT}_TIME.csv")
        results, details = ([cells for _, cells in csv_lines(path)] for path in (tables.result, tables.details))
        if [rows[:1] for rows in (results, details)] != [[list(RESULT_COLUMNS)], [list(DETAIL_COLUMNS)]]:
            raise UserError(f"{result} or its details no longer have their columns", "start again without -csv_path")
        words = {status.value: status for status in Status}
        is_cut = not result.read_bytes().endswith(b"\n")
        kept = [
            row for row in results[1 : -1 if is_cut else None] if row[1:2] and row[1] in words and row[0] != INCOMPLETE
        ]
        done = {row[0]: [words[word] for word in row[1:3] if word in words] for row in kept}
        whole = [row for row in details[1:] if len(row) == len(DETAIL_COLUMNS) and call_of(row[0]) in done]
        with writing_into(result.parent):
            for path, (header, *rows), wanted in ((tables.result, results, kept), (tables.details, details, whole)):
                if rows != wanted or not path.read_bytes().endswith(b"\n"):
                    blanked = ([cell or BLANK for cell in row] for row in wanted)
                    with replacing(path) as file:
                        file.write(csv_text(header, blanked).encode("utf-8-sig"))
        return tables, done

    def add(self, name: str, check: CallCheck, lead: str = "") -> None:
        rows = []
        for phase, outcome in check.items():
            stem = f"{name}.{phase.value}"
            rows += [
                {**(output.columns or {}), NAME: f"{stem}.{output.slot}", STATUS: output.status, MESSAGE: output.reason}
                for output in outcome.outputs
            ]
            if not outcome.outputs:
                rows.append({NAME: f"{stem}.output.0", STATUS: outcome.status, MESSAGE: outcome.reason})
        self._append(self.details, ([spelled(row.get(column)) for column in DETAIL_COLUMNS] for row in rows))
        statuses = [check[phase].status if phase in check else BLANK for phase in (Phase.FORWARD, Phase.BACKWARD)]
        reasons = {own.reason: phase for phase, own in reversed(check.items()) if own.status is not Status.PASS}
        message = "; ".join(f"{phase.value}: {reason}" for reason, phase in reversed(reasons.items()))
        self._append(self.result, [[name, *statuses, *[lead + message] * bool(message)]])

    def add_gap(self, reason: str) -> None:
        self._append(self.result, [[INCOMPLETE, Status.ERROR, BLANK, reason]])

    def _append(self, path: Path, rows: Iterable[Sequence[str]]) -> None:
        first, *rest = rows
        with writing_into(path.parent), path.open("ab") as file:
            file.write(csv_text(first, rest).encode(errors="backslashreplace"))


def call_of(row_name: str) -> str:
    return re.sub(r"\.(forward|backward)\.output\..*", "", row_name)


def spelled(value: object) -> str:
    return BLANK if value is None or value == "" else f"{value:.14f}" if isinstance(value, float) else str(value)
