"""The table for MindSpore's graph mode, to which mindstudio-probe gives other columns and other empty cells."""

from msprobe.comparison.results import CallPair, Row, Table, Verdict
from msprobe.dump.model import Mode, Tensor, Value
from msprobe.formats.tables.cell_types import Cell, CellRow
from msprobe.report.sheets import cells, original_verdicts
from msprobe.report.sheets.columns import GRAPH_COLUMNS, Dialect, msprobe_cells
from msprobe.report.sheets.sheet import Sheet


class GraphSheet(Sheet):
    def __init__(self, table: Table, dialect: Dialect) -> None:
        super().__init__(table, dialect)
        self.columns = GRAPH_COLUMNS[table.mode]

    def _call_rows(self, pair: CallPair) -> list[CellRow]:
        return [self._row(row) for row in pair.rows]

    def _row(self, row: Row) -> CellRow:
        target, bench = self._describe_side(row.target), self._describe_side(row.bench)
        identity = (cell for both in zip(target[:3], bench[:3], strict=True) for cell in both)
        accuracy, measures = _accuracy_and_metrics(row) if self.table.mode is Mode.TENSOR else _accuracy_and_diffs(row)
        if row.verdict is Verdict.ERROR:
            accuracy = "No"
        return *identity, *target[3:], *bench[3:], accuracy, row.reason, *measures, *msprobe_cells(row)

    def _describe_side(self, value: Value | None) -> tuple[Cell, ...]:
        """Return the name, the dtype, the shape and the four statistics."""
        if value is None or type(tensor := value.content) is not Tensor:
            return value.name if value else "", *("",) * 6
        if self.table.mode is Mode.TENSOR:
            shape = str(tensor.shape if self.dialect is Dialect.V8 else list(tensor.shape))
        else:
            shape = f"({','.join(map(str, tensor.shape))})"
        return value.name, tensor.dtype, shape, *cells.spell_value(tensor).statistics


def _accuracy_and_metrics(row: Row) -> tuple[str, tuple[Cell, ...]]:
    metrics = cells.spell_metrics(row)
    accuracy = original_verdicts.accuracy(row, metrics)
    return ("", ("",) * 6) if accuracy == "None" or row.difference is None else (accuracy, metrics)


def _accuracy_and_diffs(row: Row) -> tuple[str, tuple[Cell, ...]]:
    target, bench = row.target.content, row.bench and row.bench.content
    files = row.target.file or "", (row.bench and row.bench.file) or ""
    if type(target) is not Tensor or type(bench) is not Tensor or target.max is None or bench.max is None:
        return "", (*("",) * 8, *files)
    accuracy = original_verdicts.graph_statistics_accuracy(target.max, bench.max)
    return accuracy, (*cells.spell_diffs(target, bench, is_v26=False), *files)
