"""The columns of a result table: those of mindstudio-probe, in the order of its version 8.x, and then msprobe's own.

To add a column, append its title to `MSPROBE_COLUMNS` (through `MSPROBE_METRICS` if it holds numbers) and its value to
`msprobe_cells`. The workbook, the CSV file and the DataFrame then have it, for every kind of dump.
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


MSPROBE_METRICS = ("RelativeL2",)
MSPROBE_COLUMNS = ("Verdict", "Origin", "Reason", *MSPROBE_METRICS)


def msprobe_cells(row: Row) -> tuple[Cell, ...]:
    """Return a row's cells in the columns `MSPROBE_COLUMNS`."""
    error = spell_number(row.deviation.relative_l2) if row.deviation else ""
    return row.verdict, (row.cause and row.origin) or "", row.reason, error


def msprobe_cells_without_values(verdict: str, reason: str) -> tuple[Cell, ...]:
    """Return the cells in the columns `MSPROBE_COLUMNS` for a line that stands for something that was not compared."""
    return verdict, "", reason, *[""] * (len(MSPROBE_COLUMNS) - 3)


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
    Mode.TENSOR: (*_TENSOR, SAME_GRAD, ACCURACY, MESSAGE, STACK, "Data_name", RESULT, *MSPROBE_COLUMNS),
    Mode.STATISTICS: (*IDENTITY, *GRAD, *DIFFS, *STATISTICS, SAME_GRAD, RESULT, MESSAGE, STACK, *MSPROBE_COLUMNS),
    Mode.CHECKSUM: (*IDENTITY, *GRAD, *CHECKSUMS, SAME_GRAD, RESULT, STACK, MESSAGE, *MSPROBE_COLUMNS),
}
_GRAPH = (*IDENTITY, *STATISTICS, ACCURACY, MESSAGE)
GRAPH_COLUMNS = {
    Mode.TENSOR: (*_GRAPH, *METRICS, *MSPROBE_COLUMNS),
    Mode.STATISTICS: (*_GRAPH, *DIFFS, "NPU CSV File", "Bench CSV File", *MSPROBE_COLUMNS),
}


def failing_word(mode: Mode, dialect: Dialect) -> str:
    """Return the word that marks a failed row in mindstudio-probe's verdict column."""
    if dialect is Dialect.V26:
        return "error"
    return {Mode.TENSOR: "No", Mode.STATISTICS: "Warning", Mode.CHECKSUM: "Different"}[mode]
