"""A `Pool` without workers, for tasks that read no file and so cannot hang."""

import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

from msprobe.core.pools.pool import Task
from msprobe.core.pools.worker import result_or_failure


class InProcessPool:
    worker_count = 1

    def run(self, function: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        return enumerate(result_or_failure(pkgutil.resolve_name(function), task.arguments) for task in tasks)
