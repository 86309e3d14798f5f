"""Telling, in a worker, whether a task's files have changed since it last ran."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Any

Stamp = tuple[tuple[int, ...], ...]  # of each file: its size, and when its content and its status last changed


def run_if_changed(
    function: str, arguments: Any, files: Sequence[str], known: Stamp | None
) -> tuple[Stamp, Any] | None:
    """None if they have not. The stamp comes first, so a file that changes as it is read counts as changed."""
    try:
        stamp = tuple((status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, files))
    except (OSError, ValueError):
        stamp = ()
    return None if stamp and stamp == known else (stamp, pkgutil.resolve_name(function)(*arguments))
