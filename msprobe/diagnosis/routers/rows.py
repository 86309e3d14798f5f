"""What statistics show of a row's tokens: its sample, and the way to its row sums."""

import os
from collections.abc import Sequence

from msprobe.comparison.measure.sampled import sample_of
from msprobe.comparison.results import Row
from msprobe.core.pools.pool import Task
from msprobe.dump.model import Dump, Tensor


def sampled_elements(row: Row) -> list[tuple[float, float]]:
    """Return the target's and the bench's value at each sampled place, or nothing if a side has no sample."""
    tensors = [value.content for value in (row.target, row.bench) if value and type(value.content) is Tensor]
    own, other = map(sample_of, tensors)
    return list(zip(own, other, strict=True)) if own and other else []


def names_of(row: Row) -> tuple[str, str]:
    """Return the names by which a worker finds the row's sums in the two dumps."""
    return row.target.name, (row.bench or row.target).name


def task_for_sums(dumps: tuple[Dump, Dump], questions: Sequence[object]) -> Task:
    """Return the task that reads both dumps again, and answers all questions."""
    paths = [os.path.abspath(dump.path) for dump in dumps]
    return Task((*paths, questions), 20 * sum(map(os.path.getsize, paths)))
