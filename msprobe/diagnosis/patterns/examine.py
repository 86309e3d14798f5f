"""Reading the first suspects' tensors again, for the pattern and the map of their error."""

import math

from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.measure.equal_files import run_once_for_each_pair
from msprobe.comparison.measure.rows import reading_task
from msprobe.comparison.results import Cause, Kind, Verdict
from msprobe.core.dtypes import Dtype, coarser
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.dump.model import Dump, Role, Tensor, dtype_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

EXAMINED_CAUSES = 8  # for each table
_MAX_EXTENT = 2**22  # a survey keeps sums for each row and each column
_ACCUMULATING = (Family.CONTRACTION, Family.ATTENTION, Family.EXPONENTIAL)


def examine_causes(causes: list[Cause], target: Dump, bench: Dump, pool: Pool) -> None:
    """Give the first causes the pattern and the map of their error."""
    examined: list[Cause] = []
    tasks: list[Task] = []
    for cause in causes:
        row = cause.row
        reading = reading_task(row, target, bench) if row.difference and cause.verdict is Verdict.ERROR else None
        is_explained = cause.pattern or (cause.kind is Kind.REPLICA and type(row.target) is StoredWeight)
        if reading and row.bench and not is_explained and len(tasks) < EXAMINED_CAUSES:
            assert type(row.target.content) is type(row.bench.content) is Tensor
            dtype = coarser(dtype_of(row.target.content), dtype_of(row.bench.content))
            if can_be_examined(dtype, row.target.content.shape):
                accumulates = row.target.role is Role.OUTPUT and family_of(cause.call.operator) in _ACCUMULATING
                arguments = (
                    row.deviation,
                    min(row.allowed or dtype.epsilon, (row.deviation.relative_l2 if row.deviation else 1) / 2),
                    accumulates,
                )
                examined.append(cause)
                tasks.append(Task((*reading.arguments, *arguments), 20 * reading.size))  # NumPy is that much slower
    for index, result in run_once_for_each_pair(pool, "msprobe.diagnosis.patterns.fits:examine_pair", tasks):
        if not isinstance(result, Failure):
            examined[index].pattern, examined[index].error_map = result


def can_be_examined(dtype: Dtype, shape: tuple[int, ...]) -> bool:
    sizes = [size for size in shape if size > 1] or [1]
    return dtype.kind != "complex" and max(sizes[-1], math.prod(sizes[:-1])) <= _MAX_EXTENT
