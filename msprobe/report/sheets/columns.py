"""The result table's columns: the original's, in the order of its 8.x, and then ours."""

from enum import Enum

from msprobe.dump.model import Mode


class Dialect(Enum):
    """The generation of the original whose cell spellings a table follows."""

    V8 = "8.x"
    V26 = "26.x"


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
OURS = ("Verdict", "Origin", "Reason", "RelativeL2")

COLUMNS = {
    Mode.TENSOR: (
        *IDENTITY,
        *GRAD,
        *METRICS,
        *STATISTICS,
        SAME_GRAD,
        ACCURACY,
        MESSAGE,
        STACK,
        "Data_name",
        RESULT,
        *OURS,
    ),
    Mode.STATISTICS: (*IDENTITY, *GRAD, *DIFFS, *STATISTICS, SAME_GRAD, RESULT, MESSAGE, STACK, *OURS),
    Mode.CHECKSUM: (*IDENTITY, *GRAD, *CHECKSUMS, SAME_GRAD, RESULT, STACK, MESSAGE, *OURS),
}
_GRAPH = (*IDENTITY, *STATISTICS, ACCURACY, MESSAGE)
GRAPH_COLUMNS = {
    Mode.TENSOR: (*_GRAPH, *METRICS, *OURS),
    Mode.STATISTICS: (*_GRAPH, *DIFFS, "NPU CSV File", "Bench CSV File", *OURS),
}


def failing_word(mode: Mode, dialect: Dialect) -> str:
    if dialect is Dialect.V26:
        return "error"
    return {Mode.TENSOR: "No", Mode.STATISTICS: "Warning", Mode.CHECKSUM: "Different"}[mode]
