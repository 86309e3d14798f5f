"""Reading a pair of contents once, however many rows or hard links name it.

msprobe's recorder stores equal tensors as one file, so a weight has a hard link for each call that uses it.
"""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.dump.names import is_plain_file_name

if TYPE_CHECKING:
    from msprobe.comparison.measure.tensor_pairs import Source


def content_key(source: "Source") -> Hashable:
    """Return a key that two sources share only if they read the same bytes in the same way.

    Equal statistics or checksums in the dump do not count: they can hide a difference.
    """
    folder, name, dtype, shape, key = source
    if callable(key):
        return id(key), dtype, shape
    with suppress(OSError, ValueError):  # whoever reads the file will say what is wrong with it
        if folder is None or is_plain_file_name(name):
            status = os.lstat(os.path.join(folder or "", name))
            if status.st_nlink > 1:
                # Some network file systems make up their inode numbers, so the size and the time must agree too.
                file = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
                return folder or os.path.dirname(name), file, os.path.splitext(name)[1], dtype, shape, key
    return source


def run_once_for_each_pair(
    pool: Pool, function: str, tasks: Sequence[Task], known: Mapping[Hashable, Any] | None = None
) -> Iterator[tuple[int, Any]]:
    """Run tasks as `Pool.run` does, but only one of those that are equal. Their arguments begin with two sources.

    `known` has the results that need no task, by the `content_key`s of the sources.
    """
    equal: dict[Hashable, list[int]] = {}
    for index, task in enumerate(tasks):
        target, bench, *others = task.arguments
        key = content_key(target), content_key(bench), *others
        if known and key in known:
            yield index, known[key]
        else:
            equal.setdefault(key, []).append(index)
    groups = list(equal.values())
    unanswered: list[int] = []
    for number, result in pool.run(function, [tasks[group[0]] for group in groups]):
        first, *twins = groups[number]
        yield first, result
        if isinstance(result, Failure):  # its reason names a file, so each row needs its own
            unanswered += twins
        else:
            yield from ((twin, result) for twin in twins)
    for number, result in pool.run(function, [tasks[index] for index in unanswered]):
        yield unanswered[number], result
