"""The result table for Ascend operator dumps: the columns of `msaccucmp.py compare`, and then msprobe's own."""

from collections.abc import Iterator

from msprobe.ascend.compare.operator_records import OperatorCall, OperatorTable, OperatorValue
from msprobe.comparison.results import CallPair, Metric, Row, Table, Verdict
from msprobe.dump.model import Tensor, Value
from msprobe.formats.tables.cell_types import Cell, CellRow
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.report.sheets.columns import MSPROBE_COLUMNS, Dialect, msprobe_cells, msprobe_cells_without_values
from msprobe.report.sheets.sheet import INCOMPLETE, Sheet

NOT_COMPUTED = "NaN"  # lower-case `nan` means that the data holds a NaN
_MAPPING_COLUMNS = ("Index", "OpType", "NPUDump", "GroundTruth", "TensorIndex", "NPUDumpPath", "GroundTruthPath")

# msaccucmp's fixed thresholds. They fill its columns and its advice, and decide no verdict.
FLOAT16_MAX = 65504  # the column OverFlow says YES for a float16 tensor that reaches this
MIN_COSINE = 0.99  # `-advisor` names the first tensor whose cosine similarity is lower
PRINTED_AS_ZERO = 0.001  # the column StandardDeviation shows a smaller mean or deviation as 0


class OperatorSheet(Sheet):
    def __init__(self, table: OperatorTable, dialect: Dialect) -> None:
        super().__init__(table, dialect)
        self._options = options = table.network
        self._has_addresses = table.target_is_device, table.bench_is_device
        columns = ["Index", "OpSequence", "OpType"] if options.selects else ["Index", "OpType"]
        for side, has_address in zip(("NPUDump", "GroundTruth"), self._has_addresses, strict=True):
            columns += (side, "DataType", "Address") if has_address else (side, "DataType")
        columns += ("TensorIndex", "Shape", "OverFlow") if options.shows_overflow else ("TensorIndex", "Shape")
        self.columns = (*columns, *options.metrics, "CompareFailReason", *MSPROBE_COLUMNS)

    def count_rows(self) -> int:
        counts = (len(pair.rows) if pair.bench else 1 for _, pair in operator_pairs(self.table))
        return sum(counts) + len(self.table.absent)

    def rows(self) -> Iterator[CellRow]:
        for call, pair in operator_pairs(self.table):
            if pair.bench:
                yield from (self._row(call, row) for row in pair.rows)
                continue
            worst = next((row for row in pair.rows if row.verdict is Verdict.ERROR), None)
            verdict = (worst or pair.rows[0]).verdict if pair.rows else Verdict.WARNING if call.has_kernel else ""
            lead, complaint = self._leading_cells(call, None), f"[{call.name}] {call.remark}"
            yield self._row_without_metrics(lead, complaint, verdict, worst.reason if worst else call.remark)
        for reason in self.table.absent:
            lead = [*[NOT_COMPUTED] * self.columns.index("NPUDump"), INCOMPLETE]
            yield self._row_without_metrics(lead, reason, Verdict.ERROR, reason)

    def _row(self, call: OperatorCall, row: Row) -> CellRow:
        metrics = [(row.metrics or {}).get(name, Metric(None)) for name in self._options.metrics]
        complaints = [metric.remark for metric in metrics if metric.remark]
        if row.metrics is None:
            complaints = [f"[{call.name}] {row.reason or 'it has no elements'}"]
        elif row.verdict is Verdict.ERROR:  # these tables have no verdict column, and scripts read this one
            complaints.append(f"[{call.name}] {row.reason}")
        cells = [*self._leading_cells(call, row), row.target.name, self._shape_cell(row)]
        if self._options.shows_overflow:
            cells.append(overflow_cell(row.target))
        return *cells, *map(metric_cell, metrics), "; ".join(complaints), *msprobe_cells(row)

    def _leading_cells(self, call: OperatorCall, row: Row | None) -> list[Cell]:
        kind = call.type if row or self._options.fusion else ""  # msaccucmp gives a row of one side no type
        cells: list[Cell] = [call.group, call.number] if self._options.selects else [call.group]
        cells.append(kind or NOT_COMPUTED)
        values = (row.target, row.bench) if row else (None, None)
        names = call.name, call.originals_cell
        for name, value, has_address in zip(names, values, self._has_addresses, strict=True):
            own = value if isinstance(value, OperatorValue) else None
            cells += name, (own and row and row.bench and own.dtype) or NOT_COMPUTED
            if has_address:  # as text, since a spreadsheet would round its digits
                cells.append(str((own and own.device and own.device.address) or NOT_COMPUTED))
        return cells

    def _shape_cell(self, row: Row) -> str:
        target = row.target
        device = target.device if isinstance(target, OperatorValue) else None
        if device and (self._has_addresses[1] or not row.bench or type(target.content) is not Tensor):
            return _shape_text(device.shape)
        return _shape_text(target.content.shape) if type(target.content) is Tensor else NOT_COMPUTED

    def _row_without_metrics(self, lead: list[Cell], complaint: str, verdict: str, reason: str) -> CellRow:
        gap = [NOT_COMPUTED] * (len(self.columns) - len(lead) - 1 - len(MSPROBE_COLUMNS))
        return *lead, *gap, complaint, *msprobe_cells_without_values(verdict, reason)


def mapping_text(table: Table) -> str:
    """Return the CSV file of `-map`, which lists the dump files that would be compared with each other."""
    lines = []
    for call, pair in operator_pairs(table):
        files = [(r.target.name, r.target.file or "", (r.bench and r.bench.file) or NOT_COMPUTED) for r in pair.rows]
        for cells in files or [(NOT_COMPUTED,) * 3]:
            lines.append((call.group, call.type, call.name, call.originals_cell, *cells))
    return csv_text(_MAPPING_COLUMNS, lines)


def operator_pairs(table: Table) -> list[tuple[OperatorCall, CallPair]]:
    """Return each operator with its pair, in the order of the sheet, which keeps a group together."""
    pairs = [(pair.target, pair) for pair in table.calls if isinstance(pair.target, OperatorCall)]
    return sorted(pairs, key=lambda item: item[0].group)


def metric_cell(metric: Metric) -> str:
    match metric.value:
        case None:
            return NOT_COMPUTED
        case str(text):
            return text
        case tuple(numbers):
            return "({};{}),({};{})".format(*(f"{0 if abs(x) < PRINTED_AS_ZERO else x:.3f}" for x in numbers))
        case number:
            return f"{number:.6f}"


def overflow_cell(value: Value) -> str:
    tensor = value.content
    if not (isinstance(value, OperatorValue) and value.dtype == "float16" and type(tensor) is Tensor):
        return NOT_COMPUTED
    return "NO" if all(abs(extreme or 0) < FLOAT16_MAX for extreme in (tensor.max, tensor.min)) else "YES"


def _shape_text(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"
