"""Giving each paired tensor its measurements: from its files in worker processes, or else from its statistics."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msprobe.comparison.measure.equal_files import run_once_for_each_pair
from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import CallPair, Row
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.statistics.difference import Deviation, Difference
from msprobe.dump.model import BareValue, Dump, Malformed, Tensor, Value, dtype_of

if TYPE_CHECKING:
    from msprobe.comparison.measure.tensor_pairs import Source

MEASURE_PAIR = "msprobe.comparison.measure.tensor_pairs:measure_pair"
Progress = Callable[[str, int, int], None]  # the table, its bytes done, its bytes in all


def measure_statistics(calls: list[CallPair]) -> None:
    """Estimate the deviation of each pair that has no measured one."""
    known: dict[tuple[int, int], Deviation | None] = {}
    for pair in calls:
        for row in pair.rows:
            target = row.target.content
            bench = row.bench.content if row.bench else None
            if type(target) is Tensor and type(bench) is Tensor:
                if row.deviation is None and target.shape == bench.shape:
                    key = (id(target), id(bench))
                    row.deviation = known.get(key) or known.setdefault(key, estimate_deviation(target, bench))
            elif type(target) is Malformed:
                row.unreadable = _describe_malformed("target", row.target, target)
            elif type(bench) is Malformed:
                row.unreadable = _describe_malformed("bench", row.bench or row.target, bench)


def measure_tensors(
    calls: list[CallPair],
    target: Dump,
    bench: Dump,
    pool: Pool,
    progress: Callable[[int, int], None],
    known: Mapping[Hashable, Difference],
) -> None:
    """Measure each row from its two files in workers, unless they are `known`, or note why it is unreadable."""
    rows: list[Row] = []
    tasks: list[Task] = []
    for pair in calls:
        for row in pair.rows:
            if task := reading_task(row, target, bench):
                rows.append(row)
                tasks.append(task._replace(files=files_of(task.arguments)))
            elif _lacks_a_file(row):
                side = "bench" if row.target.file else "target"
                row.unreadable = f"the {side} recorded no tensor file for {row.target.name}"

    results = run_once_for_each_pair(pool, MEASURE_PAIR, tasks, known)
    for row, difference in rows_with_results(rows, tasks, results, progress):
        row.difference, row.deviation = difference, difference.deviation


def rows_with_results(
    rows: list[Row], tasks: list[Task], results: Iterable[tuple[int, Any]], progress: Callable[[int, int], None]
) -> Iterator[tuple[Row, Any]]:
    """Yield each row with the result of its task, as a pool gives these. A row whose task failed becomes unreadable."""
    done, total = 0, sum(task.size for task in tasks)
    for index, result in results:
        row = rows[index]
        if not isinstance(result, Failure):
            yield row, result
        else:
            row.unreadable = (f"{row.target.file} was not measured: " if result.worker_lost else "") + result.reason
        done += tasks[index].size
        progress(done, total)


def reading_task(row: Row, target: Dump, bench: Dump) -> Task | None:
    """Return the task that reads both of a row's files, if it has two files of the same shape."""
    sources = source_of(target, row.target), source_of(bench, row.bench)
    tensors = _tensors_to_compare(row)
    if not (all(sources) and tensors):
        return None
    return Task(sources, sum(math.prod(tensor.shape) * dtype_of(tensor).size for tensor in tensors))


def files_of(sources: Iterable["Source | None"]) -> tuple[str, ...]:
    """Return the files that these sources read. What opens a logical tensor lists those of its pieces."""
    files = (getattr(each[4], "files", None) or [os.path.join(each[0] or "", each[1])] for each in sources if each)
    return tuple(file for own in files for file in own)


def _describe_malformed(side: str, value: Value, malformed: Malformed) -> str:
    if isinstance(value, BareValue):
        return f"cannot read the {side}'s {value.file}{f' at {value.key}' if value.key else ''}: {malformed.reason}"
    return f"the {side}'s record of {value.name} is malformed: {malformed.reason}"


def source_of(dump: Dump, value: Value | None) -> "Source | None":
    """Return how a worker opens a value's file. Paths are absolute: a cluster's workers have other working folders."""
    if value is None or value.file is None or type(value.content) is not Tensor:
        return None
    if isinstance(value, BareValue):
        path = value.file if value.opener else os.path.abspath(value.file)
        return None, path, value.content.dtype, value.content.shape, value.opener or value.key
    return os.path.abspath(dump.tensor_folder), value.file, value.content.dtype, value.content.shape, None


def _lacks_a_file(row: Row) -> bool:
    """Say whether a row without a task should have one. A meta tensor has neither a file nor statistics."""
    tensors, has_file = _tensors_to_compare(row), row.target.file or (row.bench and row.bench.file)
    return bool(tensors and (has_file or any(tensor.max is not None for tensor in tensors)))


def _tensors_to_compare(row: Row) -> tuple[Tensor, Tensor] | None:
    """Return a row's two tensors, if they have one shape and are not empty."""
    target, bench = row.target.content, row.bench.content if row.bench else None
    if type(target) is Tensor and type(bench) is Tensor and target.shape == bench.shape and 0 not in target.shape:
        return target, bench
    return None
