"""The advice of `msaccucmp.py compare -advisor`: which operator to look at first, and why."""

from collections.abc import Callable

from msprobe.ascend.compare.operator_records import OperatorCall
from msprobe.ascend.compare.operator_request import COSINE
from msprobe.ascend.report.operator_sheet import MIN_COSINE, operator_pairs, overflow_cell
from msprobe.comparison.results import Row, Table
from msprobe.core.text import printable
from msprobe.report.summary_text import ADVICE


def advice_text(table: Table) -> str:
    """Return what the first of msaccucmp's three checks finds, or else msprobe's own first finding."""
    rows = [(call, row) for call, pair in operator_pairs(table) for row in pair.rows]
    finding = next(iter(table.summary.findings), None)
    then = f"start at {finding.call}: {ADVICE[finding.kind]}" if finding else "look at its inputs and its kernel"
    checks: tuple[tuple[str, Callable[[OperatorCall, Row], bool], str], ...] = (
        ("FP16 Overflow", lambda call, row: overflow_cell(row.target) == "YES", "run this operator in float32"),
        (
            "Input Inconsistent",
            lambda call, row: call.type == "Data" and _differs(row),
            "feed both sides the same data",
        ),
        ("Global Consistency", lambda call, row: _differs(row), then),
        ("Global Consistency", lambda call, row: finding is not None and finding.row == row.target.name, then),
    )
    found = ((kind, call.group, text) for kind, holds, text in checks for call, row in rows if holds(call, row))
    nothing = "Global Consistency", "NA", f"no tensor stands out; verdict: {table.summary.verdict}"
    kind, index, text = next(found, nothing)
    return f"Detection Type: {kind}\nOperator Index: {index}\nExpert Advice: {printable(text)}\n"


def _differs(row: Row) -> bool:
    """Tell whether the row's cosine similarity is below msaccucmp's threshold, or NaN."""
    cosine = row.metrics[COSINE].value if row.metrics and COSINE in row.metrics else None
    return isinstance(cosine, float) and not cosine >= MIN_COSINE
