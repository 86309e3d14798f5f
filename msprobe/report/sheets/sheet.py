"""A judged table as rows of cells, the same for every file format. `columns.py` says how to add a column."""

import json
from collections.abc import Iterator
from itertools import islice

from msprobe.comparison.results import CallPair, Row, Table, Verdict
from msprobe.core.records import Record
from msprobe.dump.model import Content, Mode, Tensor, Value
from msprobe.formats.tables.cell_types import Cell, CellRow, Flag, Span, flatten
from msprobe.report.sheets import cells, original_verdicts
from msprobe.report.sheets.cells import ABSENT
from msprobe.report.sheets.columns import (
    ACCURACY,
    COLUMNS,
    MESSAGE,
    MSPROBE_COLUMNS,
    NAME,
    RESULT,
    Dialect,
    failing_word,
    msprobe_cells,
    msprobe_cells_without_values,
)

INCOMPLETE = "(incomplete)"  # the name of a row that stands for what is missing
CONTINUED = "(continued)"  # the name of a row that stands for those past Excel's row limit
_SHARED_PAIRS = 2048  # the rows of one pair mostly lie close together, and a small cache is a fast one
_FLAGS = {True: Flag.TRUE, False: Flag.FALSE}


class _PairCells(Record, frozen=True):
    """The cells that follow from a pair of values alone. They are cached, as most pairs appear in several rows."""

    head: Span
    tail: tuple[Cell, ...]
    complaints: list[str]
    statistics_differ: bool


class Sheet:
    def __init__(self, table: Table, dialect: Dialect) -> None:
        self.table, self.dialect = table, dialect
        self.columns: tuple[str, ...] = COLUMNS[table.mode]
        self._failing_word = failing_word(table.mode, dialect)
        self._has_v26_result = dialect is Dialect.V26 or table.mode is Mode.TENSOR
        self._is_v26, self._has_statistics = dialect is Dialect.V26, table.mode is Mode.STATISTICS
        self._shared: dict[tuple[int, int], _PairCells] = {}
        self._stacks: dict[int, str] = {}

    def count_rows(self) -> int:
        return sum(len(pair.rows) for pair in self.table.calls) + len(self.table.absent)

    def rows(self) -> Iterator[CellRow]:
        """Yield the cells of each row. They end with those of the columns `MSPROBE_COLUMNS`."""
        for pair in self.table.calls:
            if len(self._shared) > _SHARED_PAIRS:
                self._shared.clear()
            yield from self._call_rows(pair)
        for reason in self.table.absent:
            yield self._incomplete_row(reason)

    def worst_row_from(self, start: int) -> CellRow | None:
        """Return a copy of the worst row from number `start` on, named `CONTINUED`, or None if they all pass."""
        rows = (dict(zip(self.columns, flatten(row), strict=True)) for row in islice(self.rows(), start, None))
        worst = max(rows, key=self._severity)
        if not any(self._severity(worst)):
            return None
        name = NAME if NAME in worst else "NPUDump"
        reason = f"{worst[name]} is the worst row of the later sheets. {worst['Reason']}".rstrip()
        worst |= {name: CONTINUED, "Origin": "", "Reason": reason}
        return tuple(worst[column] for column in self.columns)

    def _severity(self, row: dict[str, Cell]) -> tuple[bool, ...]:
        """Say which of a row's verdicts fail, the gravest first."""
        return (
            row["Verdict"] == Verdict.ERROR,
            self._failing_word in (row.get(ACCURACY), row.get(RESULT)),
            row.get(ACCURACY) == "No" or row.get(RESULT) == "error",
            row["Verdict"] == Verdict.WARNING,
        )

    def _call_rows(self, pair: CallPair) -> list[CellRow]:
        mode, is_v26, known = self.table.mode, self._is_v26, self._shared
        shared = [
            known.get((id(row.target.content), id(row.bench.content) if row.bench else 0)) or self._spell_pair(row)
            for row in pair.rows
        ]
        complaints: dict[int, list[tuple[str, str]]] = {}
        if self._has_v26_result:
            for index, level, text in original_verdicts.call_complaints(pair, [s.complaints for s in shared], mode):
                complaints.setdefault(index, []).append((level, text))
        stack = self._stack_text(pair.target.stack)
        rows: list[CellRow] = []
        for row, pair_cells in zip(pair.rows, shared, strict=True):
            result, message = "pass", "[]" if is_v26 else row.reason
            if complaints and (own := complaints.get(len(rows))):
                result = "error" if any(level == "error" for level, _ in own) else "warning"
                if is_v26:
                    message = json.dumps([f"{level}: {text}" for level, text in own], ensure_ascii=False)
            middle: CellRow
            if self._has_statistics:
                if not is_v26:
                    is_bad = pair_cells.statistics_differ or row.verdict is Verdict.ERROR
                    result = "Warning" if is_bad else "" if row.bench else ABSENT
                middle = (result, message, stack)
            elif mode is Mode.TENSOR:
                metrics = cells.spell_metrics(row)
                accuracy = original_verdicts.accuracy(row, metrics)
                files = str([_file_cell(row.target), _file_cell(row.bench)])
                middle = (*metrics, *pair_cells.tail, accuracy, message, stack, files, result)
            else:
                result = result if is_v26 else original_verdicts.checksum_result(row)
                middle = (result, stack, message)
            partner = row.bench.name if row.bench else ABSENT
            rows.append((row.target.name, partner, pair_cells.head, *middle, *msprobe_cells(row)))
            stack = ABSENT
        return rows

    def _spell_pair(self, row: Row) -> _PairCells:
        table, target = self.table, row.target.content
        bench: Content = row.bench.content if row.bench else None
        t, b = cells.spell_value(target), cells.spell_value(bench) if row.bench else cells.UNMATCHED
        head: tuple[Cell, ...] = (t.dtype, b.dtype, t.shape, b.shape, t.requires_grad, b.requires_grad)
        same_grad = _FLAGS[t.requires_grad == b.requires_grad]
        tail = (*t.statistics, *b.statistics, same_grad)
        if self._has_statistics:
            head += (cells.spell_diffs(target, bench, self._is_v26) if row.bench else (ABSENT,) * 8) + tail
        elif table.mode is Mode.CHECKSUM:
            head += (cells.spell_checksum(target), cells.spell_checksum(bench) if row.bench else ABSENT, same_grad)
        statistics_differ, complaints = False, []
        if row.bench and self._has_v26_result:
            complaints = original_verdicts.row_complaints(target, bench, table.across_frameworks)
        elif row.bench and self._has_statistics:
            statistics_differ = original_verdicts.statistics_differ(target, bench, table.is_original_v1)
        shared = self._shared[id(target), id(bench) if row.bench else 0] = _PairCells(
            Span(*head), tail, complaints, statistics_differ
        )
        return shared

    def _stack_text(self, stack: tuple[str, ...]) -> str:
        if not stack:
            return ABSENT
        return self._stacks.get(id(stack)) or self._stacks.setdefault(id(stack), str(list(stack)))

    def _incomplete_row(self, reason: str) -> CellRow:
        mode = self.table.mode
        row: dict[str, Cell] = {
            NAME: INCOMPLETE,
            ACCURACY: "No",
            RESULT: "error" if mode is Mode.TENSOR else self._failing_word,
            MESSAGE: json.dumps([f"error: {reason}"], ensure_ascii=False) if self.dialect is Dialect.V26 else reason,
        }
        original = (row.get(column, ABSENT) for column in self.columns[: -len(MSPROBE_COLUMNS)])
        return *original, *msprobe_cells_without_values(Verdict.ERROR, reason)


def _file_cell(value: Value | None) -> str:
    if value is None:
        return ABSENT
    return value.file if value.file and isinstance(value.content, Tensor) else "-1"
