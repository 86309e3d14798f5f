"""A `Pool` that runs no task twice, for a table that is made again."""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from msprobe.core.pools.pool import Failure, Pool, Task


class RememberingPool:
    def __init__(self, pool: Pool, results: dict[str, Any], is_needed: bool) -> None:
        """`results` are those of an earlier pool of this kind. Unless it `is_needed`, it only notes failures."""
        self._pool, self.results, self._is_needed = pool, results, is_needed
        self.worker_count = pool.worker_count
        self.has_failed = any(isinstance(result, Failure) for result in results.values())

    def run(self, function: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        keys = [digest((function, task.arguments)) for task in tasks] if self._is_needed else []
        yield from ((index, self.results[key]) for index, key in enumerate(keys) if key in self.results)
        new = [index for index, key in enumerate(keys) if key not in self.results] if keys else range(len(tasks))
        for place, result in self._pool.run(function, [tasks[index] for index in new]):
            self.has_failed |= isinstance(result, Failure)
            if keys:
                self.results[keys[new[place]]] = result
            yield new[place], result


def digest(value: object) -> str:
    """Return a name that another value has only if it is equal."""
    return hashlib.sha256(pickle.dumps(value, 4)).hexdigest()[:32]
