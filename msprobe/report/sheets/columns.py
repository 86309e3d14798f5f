"""The columns of a result table: those of mindstudio-probe, in the order of its version 8.x, and then ours.

To add a column, append its title to `OURS` (through `OUR_METRICS` if it holds numbers) and its value to `our_cells`.
The workbook, the CSV file and the DataFrame then have it, for every kind of dump.
"""

from enum import Enum

from msprobe.comparison.results import Row
from msprobe.dump.model import Mode
from msprobe.formats.tables.cell_types import Cell
from msprobe.report.sheets.cells import spell_number


class Dialect(Enum):
    """The version of mindstudio-probe whose cell spellings a table follows."""

    V8 = "8.x"
    V26 = "26.x"


OUR_METRICS = ("RelativeL2",)
OURS = ("Verdict", "Origin", "Reason", *OUR_METRICS)


def our_cells(row: Row) -> tuple[Cell, ...]:
    """Return a row's cells in the columns `OURS`."""
    error = spell_number(row.deviation.relative_l2) if row.deviation else ""
    return row.verdict, (row.cause and row.origin) or "", row.reason, error


def our_cells_without_values(verdict: str, reason: str) -> tuple[Cell, ...]:
    """Return the cells in the columns `OURS` for a line that stands for something that was not compared."""
    return verdict, "", reason, *[""] * (len(OURS) - 3)


NAME = "NPU Name"
ACCURACY = "Accuracy Reached or Not"
RESULT = "Result"
MESSAGE = "Err_message"
STACK = "NPU_Stack_Info"
SAME_GRAD = "Requires_grad Consistent"

IDENTITY = (NAME, "Bench Name", "NPU Dtype", "Bench Dtype", "NPU Tensor Shape", "Bench Tensor Shape")
GRAD = ("NPU Requires_grad", "Bench Requires_grad")
METRICS = (
    *("Cosine", "EucDist", "MaxAbsErr", "MaxRelativeErr"),
    *("One Thousandth Err Ratio", "Five Thousandths Err Ratio"),
)
DIFFS = (
    *("Max diff", "Min diff", "Mean diff", "L2norm diff"),
    *("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr"),
)
STATISTICS = tuple(f"{side} {name}" for side in ("NPU", "Bench") for name in ("max", "min", "mean", "l2norm"))
CHECKSUMS = ("NPU MD5", "BENCH MD5")

_TENSOR = (*IDENTITY, *GRAD, *METRICS, *STATISTICS)
COLUMNS = {
    Mode.TENSOR: (*_TENSOR, SAME_GRAD, ACCURACY, MESSAGE, STACK, "Data_name", RESULT, *OURS),
    Mode.STATISTICS: (*IDENTITY, *GRAD, *DIFFS, *STATISTICS, SAME_GRAD, RESULT, MESSAGE, STACK, *OURS),
    Mode.CHECKSUM: (*IDENTITY, *GRAD, *CHECKSUMS, SAME_GRAD, RESULT, STACK, MESSAGE, *OURS),
}
_GRAPH = (*IDENTITY, *STATISTICS, ACCURACY, MESSAGE)
GRAPH_COLUMNS = {
    Mode.TENSOR: (*_GRAPH, *METRICS, *OURS),
    Mode.STATISTICS: (*_GRAPH, *DIFFS, "NPU CSV File", "Bench CSV File", *OURS),
}


def failing_word(mode: Mode, dialect: Dialect) -> str:
    """Return the word that marks a failed row in the original's verdict column."""
    if dialect is Dialect.V26:
        return "error"
    return {Mode.TENSOR: "No", Mode.STATISTICS: "Warning", Mode.CHECKSUM: "Different"}[mode]
