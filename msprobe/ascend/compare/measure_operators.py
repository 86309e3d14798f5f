"""Measuring the statistics and metrics of each row of an operator table, in worker processes."""

import math
from collections.abc import Callable

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.comparison.measure.rows import files_of, source_of
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.dump.model import Dump

_SLOWER = 10  # a task's time limit follows its size, and these metrics take this much longer than the usual ones


def measure_operators(
    table: OperatorTable, target: Dump, bench: Dump, pool: Pool, progress: Callable[[int, int], None]
) -> None:
    rows, tasks = [], []
    scripts = [metric.script for metric in table.network.custom_metrics.values()]
    for row in table.rows():
        sources = source_of(target, row.target), source_of(bench, row.bench)
        if sources[0]:
            size = sum(4 * math.prod(source[3]) for source in sources if source)
            rows.append(row)
            arguments = *sources, table.network.metrics, table.network.custom_metrics
            tasks.append(Task(arguments, size * _SLOWER, (*files_of(sources), *scripts)))
    done, total = 0, sum(task.size for task in tasks)
    for index, result in pool.run("msprobe.ascend.compare.operator_metrics:measure_row", tasks):
        row = rows[index]
        if isinstance(result, Failure):
            lost = f"{row.target.file} was not measured: " if result.worker_lost else ""
            row.unreadable = lost + result.reason
        else:
            row.target.content, partner, row.difference, row.metrics = result
            row.deviation = row.difference and row.difference.deviation
            if row.bench and partner:
                row.bench.content = partner
        done += tasks[index].size
        progress(done // _SLOWER, total // _SLOWER)
