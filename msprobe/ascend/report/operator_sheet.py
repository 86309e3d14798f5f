"""The table for Ascend operator dumps: the columns of `msaccucmp.py compare`, and then ours."""

from collections.abc import Iterator

from msprobe.ascend.compare.operator_records import OperatorCall, OperatorTable, OperatorValue
from msprobe.ascend.report.msaccucmp_thresholds import FLOAT16_MAX, PRINTED_AS_ZERO
from msprobe.comparison.results import CallPair, Metric, Row, Table, Verdict
from msprobe.dump.model import Tensor, Value
from msprobe.formats.tables.cell_types import Cell, CellRow
from msprobe.report.sheets.columns import OURS, Dialect
from msprobe.report.sheets.sheet import INCOMPLETE, Sheet, our_cells

NOT_COMPUTED = "NaN"  # where `nan` says that the data holds one


class OperatorSheet(Sheet):
    def __init__(self, table: OperatorTable, dialect: Dialect) -> None:
        super().__init__(table, dialect)

        self._options = options = table.network
        self._has_addresses = table.target_is_device, table.bench_is_device
        self.columns = (
            *("Index", *["OpSequence"] * bool(options.selects), "OpType"),
            *("NPUDump", "DataType", *["Address"] * table.target_is_device),
            *("GroundTruth", "DataType", *["Address"] * table.bench_is_device),
            *("TensorIndex", "Shape", *["OverFlow"] * options.shows_overflow),
            *(*options.metrics, "CompareFailReason", *OURS),
        )

    def count_rows(self) -> int:
        return sum(len(pair.rows) if pair.bench else 1 for _, pair in operator_pairs(self.table)) + len(
            self.table.absent
        )

    def rows(self) -> Iterator[CellRow]:
        for call, pair in operator_pairs(self.table):
            if pair.bench:
                yield from (self._row(call, row) for row in pair.rows)
            else:
                verdicts = [row.verdict for row in pair.rows] or [Verdict.WARNING] * call.has_kernel
                verdict = Verdict.ERROR if Verdict.ERROR in verdicts else verdicts[0] if verdicts else ""
                reason = next((row.reason for row in pair.rows if row.verdict is Verdict.ERROR), call.remark)
                yield self._padded(self._identity(call, None), f"[{call.name}] {call.remark}", verdict, reason)
        for reason in self.table.absent:
            lead = [NOT_COMPUTED] * self.columns.index("NPUDump")
            yield self._padded([*lead, INCOMPLETE], reason, Verdict.ERROR, reason)

    def _row(self, call: OperatorCall, row: Row) -> CellRow:
        metrics = [(row.metrics or {}).get(name, Metric(None)) for name in self._options.metrics]
        complaints = [metric.remark for metric in metrics if metric.remark]
        if row.metrics is None:
            complaints = [f"[{call.name}] {row.reason or 'it has no elements'}"]
        elif row.verdict is Verdict.ERROR:  # these tables have no verdict column, and scripts read this one
            complaints.append(f"[{call.name}] {row.reason}")
        return (
            *self._identity(call, row),
            row.target.name,
            self._shape(row),
            *[overflow_cell(row.target)] * self._options.shows_overflow,
            *map(metric_cell, metrics),
            "; ".join(complaints),
            *our_cells(row),
        )

    def _identity(self, call: OperatorCall, row: Row | None) -> list[Cell]:
        kind = call.type if row or self._options.fusion else ""  # the original's rows of one side only have none
        cells: list[Cell] = [call.group, *[call.sequence] * bool(self._options.selects), kind or NOT_COMPUTED]
        values = (row.target, row.bench) if row else (None, None)
        names = call.name, call.originals_cell
        for name, value, has_address in zip(names, values, self._has_addresses, strict=True):
            own = value if isinstance(value, OperatorValue) else None
            cells += name, (own and row and row.bench and own.dtype) or NOT_COMPUTED
            # As text: a spreadsheet would round its digits.
            cells += [str((own and own.device and own.device.address) or NOT_COMPUTED)] * has_address
        return cells

    def _shape(self, row: Row) -> str:
        target = row.target
        device = target.device if isinstance(target, OperatorValue) else None
        if device and (self._has_addresses[1] or not row.bench or type(target.content) is not Tensor):
            return _listed(device.shape)
        return _listed(target.content.shape) if type(target.content) is Tensor else NOT_COMPUTED

    def _padded(self, lead: list[Cell], complaint: str, verdict: str, reason: str) -> CellRow:
        gap = [NOT_COMPUTED] * (len(self.columns) - len(lead) - 1 - len(OURS))
        return *lead, *gap, complaint, verdict, "", reason, ""


def operator_pairs(table: Table) -> list[tuple[OperatorCall, CallPair]]:
    """In the order of the table, which keeps a group together."""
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


def _listed(shape: tuple[int, ...]) -> str:
    return f"[{','.join(map(str, shape))}]"
