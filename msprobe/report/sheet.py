"""A judged table as rows of cells, the same for every file format."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from msprobe.comparison.results import CallPair, Row, Table, Verdict
from msprobe.dump.model import Content, Mode, Tensor, Value
from msprobe.report import cells, original_verdicts
from msprobe.report.cells import ABSENT, Cell
from msprobe.report.columns import ACCURACY, COLUMNS, MESSAGE, NAME, RESULT, Dialect, failing_word, gate_column

INCOMPLETE = "(incomplete)"  # the name of a row that stands for what is missing


class _Shared(NamedTuple):
    """What follows from a pair of records alone. Most pairs appear in several rows."""

    head: tuple[Cell, ...]
    tail: tuple[Cell, ...]
    complaints: list[str]
    warns: bool


class Sheet:
    def __init__(self, table: Table, dialect: Dialect) -> None:
        self.table, self.dialect = table, dialect
        self.columns = COLUMNS[table.mode]
        self.original_fails = False  # whether a gate on the original's column fails; known after the last row
        self._shared: dict[tuple[int, int], _Shared] = {}
        self._stacks: dict[int, str] = {}

    def rows(self) -> Iterator[tuple[Cell, ...]]:
        mode = self.table.mode
        gate, failing = self.columns.index(gate_column(mode, self.dialect)), failing_word(mode, self.dialect)
        for pair in self.table.calls:
            for row in self._call_rows(pair):
                if row[gate] == failing:
                    self.original_fails = True
                yield row
        for reason in self.table.absent:
            self.original_fails = True
            yield self._incomplete_row(reason)

    def _call_rows(self, pair: CallPair) -> Iterator[tuple[Cell, ...]]:
        mode, is_v26, known = self.table.mode, self.dialect is Dialect.V26, self._shared
        shared = [
            known.get((id(row.target.content), id(row.bench.content) if row.bench else 0)) or self._share(row)
            for row in pair.rows
        ]
        complaints: dict[int, list[str]] = {}
        if is_v26 or mode is Mode.TENSOR:
            for index, level, text in original_verdicts.call_complaints(pair, [s.complaints for s in shared], mode):
                complaints.setdefault(index, []).append(f"{level}: {text}")
        stack = self._stack_text(pair.target.stack)
        for index, (row, (head, tail, _, warns)) in enumerate(zip(pair.rows, shared, strict=True)):
            result, message = "pass", "[]" if is_v26 else row.reason
            if complaints and (own := complaints.get(index)):
                result = "error" if any(text.startswith("error") for text in own) else "warning"
                message = json.dumps(own, ensure_ascii=False) if is_v26 else message
            middle: tuple[Cell, ...]
            if mode is Mode.STATISTICS:
                if not is_v26:
                    is_bad = warns or (row.reason and original_verdicts.is_broken(row))
                    result = "Warning" if is_bad else "" if row.bench else ABSENT
                middle = (result, message, stack)
            elif mode is Mode.TENSOR:
                metrics = cells.metrics(row)
                files = str([_file(row.target), _file(row.bench)])
                middle = (*metrics, *tail, original_verdicts.accuracy(row, metrics), message, stack, files, result)
            else:
                middle = (result if is_v26 else original_verdicts.checksum_result(row), stack, message)
            origin, deviation = row.cause and row.origin, row.deviation
            error = cells.number(deviation.relative_l2) if deviation else ""
            names = row.target.name, row.bench.name if row.bench else ABSENT
            yield *names, *head, *middle, row.verdict, origin or "", row.reason, error
            stack = ABSENT

    def _share(self, row: Row) -> _Shared:
        table, target = self.table, row.target.content
        bench: Content = row.bench.content if row.bench else None
        t, b = cells.spell(target), cells.spell(bench) if row.bench else cells.UNMATCHED
        head: tuple[Cell, ...] = (t.dtype, b.dtype, t.shape, b.shape, t.requires_grad, b.requires_grad)
        same_grad = cells.flag(t.requires_grad == b.requires_grad)
        tail = (*t.statistics, *b.statistics, same_grad)
        warns, complaints = False, []
        if table.mode is Mode.CHECKSUM:
            head += (cells.checksum(target), cells.checksum(bench) if row.bench else ABSENT, same_grad)
        elif table.mode is Mode.STATISTICS:
            head += (cells.diffs(target, bench, self.dialect) if row.bench else (ABSENT,) * 8) + tail
        if row.bench and (self.dialect is Dialect.V26 or table.mode is Mode.TENSOR):
            complaints = original_verdicts.own_complaints(target, bench, table.across_frameworks)
        elif row.bench and table.mode is Mode.STATISTICS:
            warns = original_verdicts.statistics_warning(target, bench, table.first_generation)
        shared = self._shared[id(target), id(bench) if row.bench else 0] = _Shared(head, tail, complaints, warns)
        return shared

    def _stack_text(self, stack: tuple[str, ...]) -> str:
        if not stack:
            return ABSENT
        return self._stacks.get(id(stack)) or self._stacks.setdefault(id(stack), str(list(stack)))

    def _incomplete_row(self, reason: str) -> tuple[Cell, ...]:
        mode = self.table.mode
        row: dict[str, Cell] = {
            NAME: INCOMPLETE,
            ACCURACY: "No",
            RESULT: "error" if mode is Mode.TENSOR else failing_word(mode, self.dialect),
            MESSAGE: json.dumps([f"error: {reason}"], ensure_ascii=False) if self.dialect is Dialect.V26 else reason,
            "Verdict": Verdict.ERROR,
            "Origin": "",
            "Reason": reason,
            "RelativeL2": "",
        }
        return tuple(row.get(column, ABSENT) for column in self.columns)


def _file(value: Value | None) -> str:
    if value is None:
        return ABSENT
    return value.file if value.file and isinstance(value.content, Tensor) else "-1"
