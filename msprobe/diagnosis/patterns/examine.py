"""Reading a few tensors again, where the first pass left a question."""

import math

from msprobe.comparison.flips import is_ordered
from msprobe.comparison.judge import coarser_dtype, dtype_of
from msprobe.comparison.measure import reading_task
from msprobe.comparison.results import CallPair, Cause, Row, Verdict
from msprobe.core.dtypes import Dtype
from msprobe.core.pool import Failure, Pool, Task
from msprobe.dump.model import Constant, Dump, Phase, Role, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of

_EXAMINED_CAUSES = 8  # for each table
_MAX_EXTENT = 2**22  # a survey keeps sums for each row and each column
_MAX_SCORES = 2**24  # these are read whole
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_FIXED_THRESHOLDS = {"sign": 0.0, **dict.fromkeys(("round", "floor", "ceil", "trunc"))}
_ACCUMULATING = (Family.CONTRACTION, Family.ATTENTION, Family.EXPONENTIAL)


def measure_ties(calls: list[CallPair], target: Dump, bench: Dump, pool: Pool) -> None:
    """Set `score_gap` for the indices of each top-k, sort or argmax that differ."""
    rows, tasks = [], []
    for pair in calls:
        if pair.target.phase is not Phase.FORWARD or family_of(pair.target.operator) is not Family.SELECTION:
            continue
        for row in filter(_holds_other_indices, pair.rows):
            scores, indices = reading_task(pair.rows[0], target, bench), reading_task(row, target, bench)
            if scores and indices and math.prod(scores.arguments[0][3]) <= _MAX_SCORES:
                rows.append(row)
                tasks.append(Task((scores.arguments, indices.arguments, is_ordered(pair)), scores.size))
    for index, result in pool.run("msprobe.comparison.ties:score_gap", tasks):
        _note_gap(rows[index], result)


def measure_flips(calls: list[CallPair], target: Dump, bench: Dump, pool: Pool) -> None:
    """Set `score_gap` for the result of each comparison or rounding that differs."""
    rows, tasks = [], []
    for pair in calls:
        if pair.target.phase is not Phase.FORWARD or family_of(pair.target.operator) is not Family.STEP:
            continue
        row = pair.rows[-1] if len(pair.rows) > 1 else None
        if not (row and row.target.role is Role.OUTPUT and row.deviation and row.deviation.differing):
            continue
        scores, other, results = (reading_task(each, target, bench) for each in (*pair.rows[:2], row))
        name, operand = common_name(pair.target.operator), pair.rows[1].target.content
        threshold: object
        if name in _COMPARISONS and (other or (type(operand) is Constant and type(operand.value) in (int, float))):
            threshold = other.arguments if other else operand.value  # type: ignore[union-attr]
        elif name in _FIXED_THRESHOLDS and len(pair.rows) == 2:
            threshold = _FIXED_THRESHOLDS[name]
        else:
            continue
        if scores and results and math.prod(results.arguments[0][3]) <= _MAX_SCORES:
            rows.append(row)
            tasks.append(Task((scores.arguments, results.arguments, threshold), scores.size))
    for index, result in pool.run("msprobe.comparison.ties:threshold_gap", tasks):
        _note_gap(rows[index], result)


def examine_causes(causes: list[Cause], target: Dump, bench: Dump, pool: Pool) -> None:
    """Give the first causes the pattern and the map of their error."""
    examined: list[Cause] = []
    tasks: list[Task] = []
    for cause in causes:
        row = cause.row
        reading = reading_task(row, target, bench) if row.difference and cause.verdict is Verdict.ERROR else None
        if reading and row.bench and len(tasks) < _EXAMINED_CAUSES:
            assert type(row.target.content) is type(row.bench.content) is Tensor
            dtype = coarser_dtype(row.target.content, row.bench.content)
            if can_be_examined(dtype, row.target.content.shape):
                accumulates = row.target.role is Role.OUTPUT and family_of(cause.call.operator) in _ACCUMULATING
                arguments = row.deviation, row.allowed or dtype.epsilon, accumulates
                examined.append(cause)
                tasks.append(Task((*reading.arguments, *arguments), 20 * reading.size))  # NumPy is that much slower
    for index, result in pool.run("msprobe.comparison.patterns:examine_pair", tasks):
        if not isinstance(result, Failure):
            examined[index].pattern, examined[index].error_map = result


def can_be_examined(dtype: Dtype, shape: tuple[int, ...]) -> bool:
    sizes = [size for size in shape if size > 1] or [1]
    return dtype.kind != "complex" and max(sizes[-1], math.prod(sizes[:-1])) <= _MAX_EXTENT


def _note_gap(row: Row, result: float | Failure) -> None:
    if isinstance(result, Failure):  # without a gap, a mere count of the differing elements would excuse them
        row.unreadable = f"{row.target.file} differs, and its scores could not be checked for ties: {result.reason}"
    else:
        row.score_gap = result


def _holds_other_indices(row: Row) -> bool:
    tensor = row.target.content
    is_index = row.target.role is Role.OUTPUT and type(tensor) is Tensor and dtype_of(tensor).kind == "int"
    return is_index and row.difference is not None and row.difference.deviation.differing > 0
