"""The other end of `WorkerPool`: batches of tasks come in on standard input, and results leave on standard output."""

import importlib
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

from msprobe.core.errors import MsprobeError
from msprobe.core.pool import Failure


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
        module, _, attribute = name.partition(":")
        function = getattr(importlib.import_module(module), attribute)
        replies.write(greeting)  # only now: a broken installation is a failure to start, and no task's fault
        replies.flush()
        greeting = b""
        for arguments in batch:
            try:
                reply = pickle.dumps(function(*arguments))
            except MsprobeError as error:
                reply = pickle.dumps(Failure(error.cause))
            except Exception as error:
                reply = pickle.dumps(Failure(f"{type(error).__name__}: {error}"))
            replies.write(reply)
            replies.flush()


def _receive(batches: "queue.SimpleQueue[Any]") -> None:
    """Runs beside the work, so that the worker ends with its parent even in the middle of a task."""
    try:
        with open(0, "rb") as stream:
            while True:
                batches.put(pickle.load(stream))
    finally:
        os._exit(0)
