"""The two CSV files of `run_ut`. Rows are added as they come, so that a run that was stopped can be resumed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.dump.model import Phase
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.formats.tables.headers import Cells, Columns
from msprobe.formats.tables.read_table import read_rows
from msprobe.replay.outcomes import CallCheck, Status
from msprobe.replay.run_ut.standards import DETAIL_COLUMNS, MEASURES, MESSAGE, NAME, RESULT_COLUMNS, STATUS
from msprobe.report.sheets.sheet import INCOMPLETE

BLANK = " "
_UNFINISHED = "run_ut has not finished: resume it with -csv_path"
_RESULT, _DETAILS = "accuracy_checking_result", "accuracy_checking_details"
_RESULT_TABLE = Columns(RESULT_COLUMNS, [RESULT_COLUMNS], may_end_early=RESULT_COLUMNS[2:], keeps_others=True)
_DETAIL_TABLE = Columns(DETAIL_COLUMNS, [DETAIL_COLUMNS], MEASURES, may_end_early=[MESSAGE], keeps_others=True)
_CALL, _FORWARD, _BACKWARD = RESULT_COLUMNS[:3]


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
        """Reopen a run's files, without partial rows. Return them, and the statuses of each finished call."""
        tables = cls(result)
        if not re.fullmatch(rf"{_RESULT}.*\.csv", result.name):
            raise UserError(f"{result} is not named like a result of run_ut", f"name an {_RESULT}_TIME.csv")
        results = [row.cells for row in read_rows(result, _RESULT_TABLE)]
        details = [row.cells for row in read_rows(tables.details, _DETAIL_TABLE) if row.cells]
        if not result.read_bytes().rstrip(b"\0").endswith((b"\n", b"\r")):  # UTF-16 has a zero byte after its line end
            del results[-1:]
        words = {status.value: status for status in Status}
        kept = [row for row in results if row and row[_FORWARD] in words and row[_BACKWARD] in (*words, "")]
        kept = [row for row in kept if row[_CALL] != INCOMPLETE]
        done = {row[_CALL]: [words[word] for word in (row[_FORWARD], row[_BACKWARD]) if word in words] for row in kept}
        _rewrite_table(result, RESULT_COLUMNS, kept)
        _rewrite_table(tables.details, DETAIL_COLUMNS, [row for row in details if call_name_of(row[NAME]) in done])
        return tables, done

    def add(self, name: str, check: CallCheck, prefix: str = "") -> None:
        rows = []
        for phase, outcome in check.items():
            stem = f"{name}.{phase.value}"
            rows += [
                {**(output.columns or {}), NAME: f"{stem}.{output.slot}", STATUS: output.status, MESSAGE: output.reason}
                for output in outcome.outputs
            ]
            if not outcome.outputs:
                rows.append({NAME: f"{stem}.output.0", STATUS: outcome.status, MESSAGE: outcome.reason})
        self._append(self.details, ([format_cell(row.get(column)) for column in DETAIL_COLUMNS] for row in rows))
        statuses = [check[phase].status if phase in check else BLANK for phase in (Phase.FORWARD, Phase.BACKWARD)]
        reasons = {own.reason: phase for phase, own in reversed(check.items()) if own.status is not Status.PASS}
        message = "; ".join(f"{phase.value}: {reason}" for reason, phase in reversed(reasons.items()))
        self._append(self.result, [[name, *statuses, prefix + message] if message else [name, *statuses]])

    def mark_incomplete(self, reason: str) -> None:
        """Add a failing row to both files, since `api_precision_compare` reads only the details."""
        for path, row in self._incomplete_rows(reason).items():
            self._append(path, [row])

    @contextmanager
    def failing_until_done(self) -> Iterator[None]:
        """Keep a failing row in both files until the block succeeds. A killed run cannot add one afterwards."""
        self.mark_incomplete(_UNFINISHED)
        yield
        for path, row in self._incomplete_rows(_UNFINISHED).items():
            with writing_into(path.parent), replacing(path) as file:
                file.write(path.read_bytes().replace(csv_text(row, []).encode(), b"", 1))

    def _incomplete_rows(self, reason: str) -> dict[Path, list[str]]:
        cells = {NAME: INCOMPLETE, STATUS: Status.ERROR, MESSAGE: reason}
        return {
            self.result: [INCOMPLETE, Status.ERROR, BLANK, reason],
            self.details: [cells.get(column, BLANK) for column in DETAIL_COLUMNS],
        }

    def _append(self, path: Path, rows: Iterable[Sequence[str]]) -> None:
        first, *rest = rows
        with writing_into(path.parent), path.open("ab") as file:
            file.write(csv_text(first, rest).encode(errors="backslashreplace"))


def _rewrite_table(path: Path, columns: Sequence[str], rows: Sequence[Cells]) -> None:
    """Write a table in the form that further rows will have. Columns that a user added are kept, at the end."""
    header = list(dict.fromkeys([*columns, *(rows[0] if rows else ())]))
    lines = []
    for row in rows:
        line = [_parse_exponent_form(row[column]) if column in MEASURES else row[column] for column in header]
        if tuple(header) == RESULT_COLUMNS and not row[MESSAGE]:
            line.pop()  # as in `add`
        lines.append(list(map(format_cell, line)))
    with writing_into(path.parent), replacing(path) as file:
        file.write(csv_text(header, lines).encode("utf-8-sig"))


def _parse_exponent_form(cell: str) -> str | float:
    """Parse a cell such as -1E-05, which `csv_text` would otherwise take for a formula and escape."""
    return float(cell) if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+", cell) else cell


def call_name_of(row_name: str) -> str:
    return re.sub(r"\.(forward|backward)\.output\..*", "", row_name)


def format_cell(value: object) -> str:
    return BLANK if value is None or value == "" else f"{value:.14f}" if isinstance(value, float) else str(value)
