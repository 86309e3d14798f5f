"""The small files of `msaccucmp.py compare`: its advice, and which file is compared with which."""

from collections.abc import Callable, Iterator
from pathlib import Path

from msprobe.ascend.compare.network_options import COSINE
from msprobe.ascend.compare.operator_records import OperatorCall
from msprobe.ascend.report.operator_sheet import NOT_COMPUTED, operator_pairs, overflow_cell
from msprobe.comparison.results import Row, Table
from msprobe.core.text import printable
from msprobe.report.sheets.cells import Cell
from msprobe.report.sheets.table_files import csv_text
from msprobe.report.summary_text import ADVICE

_GOOD_COSINE = 0.99
_MAPPING_COLUMNS = ("Index", "OpType", "NPUDump", "GroundTruth", "TensorIndex", "NPUDumpPath", "GroundTruthPath")


def write_mapping(path: Path, table: Table) -> None:
    def rows() -> Iterator[list[Cell]]:
        for call, pair in operator_pairs(table):
            lead: list[Cell] = [call.group, call.type, call.name, ",".join(call.originals) or "*"]
            for row in pair.rows:
                yield [*lead, row.target.name, row.target.file or "", (row.bench and row.bench.file) or NOT_COMPUTED]
            if not pair.rows:
                yield [*lead, *[NOT_COMPUTED] * 3]

    path.write_bytes(csv_text(_MAPPING_COLUMNS, rows()).encode(errors="backslashreplace"))


def advice(table: Table) -> str:
    """The original's three checks in its order. Where they find nothing, our first finding still counts."""
    rows = [(call, row) for call, pair in operator_pairs(table) for row in pair.rows]
    finding = next(iter(table.summary.findings), None)
    then = f"start at {finding.call}: {ADVICE[finding.kind]}" if finding else "look at its inputs and its kernel"
    checks: tuple[tuple[str, Callable[[OperatorCall, Row], bool], str], ...] = (
        ("FP16 Overflow", lambda call, row: overflow_cell(row.target) == "YES", "run this operator in float32"),
        ("Input Inconsistent", lambda call, row: call.type == "Data" and _is_low(row), "feed both sides the same data"),
        ("Global Consistency", lambda call, row: _is_low(row), then),
        ("Global Consistency", lambda call, row: finding is not None and finding.row == row.target.name, then),
    )
    found = ((kind, call.group, text) for kind, holds, text in checks for call, row in rows if holds(call, row))
    kind, index, text = next(
        found, ("Global Consistency", "NA", f"no tensor stands out; verdict: {table.summary.verdict}")
    )
    return f"Detection Type: {kind}\nOperator Index: {index}\nExpert Advice: {printable(text)}\n"


def _is_low(row: Row) -> bool:
    cosine = row.metrics[COSINE].value if row.metrics and COSINE in row.metrics else None
    return isinstance(cosine, float) and not cosine >= _GOOD_COSINE
