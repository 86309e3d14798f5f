"""A worker process of `WorkerPool`. It reads batches of tasks from standard input, and replies on standard output."""

import os
import pickle
import pkgutil
import queue
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from msprobe.core.errors import MsprobeError
from msprobe.core.pools.pool import Failure

Stamp = tuple[tuple[int, ...], ...]  # of each file: its size, and when its content and its status last changed
_function_named = cache(pkgutil.resolve_name)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides what ends
    sys.stdout.flush()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land between two replies
    batches: queue.SimpleQueue[tuple[str, list[tuple[Any, ...]]]] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(batches,), daemon=True).start()
    greeting = b"msprobe worker\n"
    while True:
        name, batch = batches.get()
        function = _function_named(name)
        replies.write(greeting)  # only now: a broken installation is a failure to start, and no task's fault
        replies.flush()
        greeting = b""
        for arguments in batch:
            reply = result_or_failure(pickle.dumps, (result_or_failure(function, arguments),))
            replies.write(pickle.dumps(reply) if isinstance(reply, Failure) else reply)
            replies.flush()


def result_or_failure(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except MsprobeError as error:
        return Failure(error.cause)
    except Exception as error:
        return Failure(f"{type(error).__name__}: {error}")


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
    return None if stamp and stamp == known else (stamp, _function_named(function)(*arguments))


def _receive(batches: "queue.SimpleQueue[Any]") -> None:
    """Queue incoming batches, and exit when the parent closes the pipe, even in the middle of a task."""
    try:
        with open(0, "rb") as stream:
            while True:
                batches.put(pickle.load(stream))
    finally:
        os._exit(0)
