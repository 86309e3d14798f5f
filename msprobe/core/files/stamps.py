"""Telling, in a worker, whether a task's files have changed since it last ran."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Any

Stamp = tuple[tuple[int, ...], ...]  # of each file: its size, and when its content and its status last changed


def run_if_changed(
    function: str, arguments: Any, files: Sequence[str], known: Stamp | None
) -> tuple[Stamp, Any] | None:
    """Return the files' stamp and the function's result, or None without calling it if the stamp is `known`.

    The stamp is taken first, so a file that changes while it is read counts as changed next time.
    """
    try:
        stamp = tuple((status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files))
    except (OSError, ValueError):
        stamp = ()
    return None if stamp and stamp == known else (stamp, pkgutil.resolve_name(function)(*arguments))
