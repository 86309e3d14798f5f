"""A `Pool` that runs on a Dask cluster. Workers read the files themselves, and return only small records."""

import contextlib
import logging
import os
import pkgutil
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar

from msprobe import __version__
from msprobe.core.errors import ToolError, UserError
from msprobe.core.pools.pool import Failure, Task, take_batch
from msprobe.core.pools.worker import result_or_failure
from msprobe.core.text import first_few

_CONNECT_TIMEOUT = 10.0
_LONGEST_TIMEOUT = 1e7  # neither Dask nor a lock takes an infinite one
_DISCONNECTED = "the connection to the Dask scheduler was lost"

Answer = TypeVar("Answer")


class ClusterPool:
    def __init__(self, scheduler: Any, timeout: float, paths: Sequence[Path]) -> None:
        """Set up a pool on a Dask cluster, each of whose workers must be able to read `paths`.

        `scheduler` is an address, a scheduler file or a `Client`. A `Client` is left open.
        """
        self._scheduler, self._timeout = scheduler, min(timeout, _LONGEST_TIMEOUT)
        self.worker_count = 1  # until the workers have been asked
        self._has_gone_silent = False
        self._paths = [os.path.abspath(path) for path in paths]
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> "ClusterPool":
        try:
            import distributed
        except ImportError:
            raise UserError("a cluster needs Dask", remedy='pip install "dask[distributed]"') from None
        self._worker_lost_error = distributed.KilledWorker
        with self._exits:
            if isinstance(self._scheduler, distributed.Client):
                self._client = self._scheduler
            else:
                logger = logging.getLogger("distributed.client")  # it logs a traceback for errors that we report
                self._exits.callback(setattr, logger, "disabled", logger.disabled)
                logger.disabled = True
                self._client = _connect(self._scheduler)
                self._exits.callback(_try_briefly, self._client.close)
            self._ask_scheduler(self._check_workers)
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def run(self, function: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Run tasks as `Pool.run` does. A batch that kills worker after worker is split into single tasks."""
        waiting = deque(sorted(range(len(tasks)), key=lambda index: -tasks[index].size))
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pending: dict[Any, list[int]] = {}

        def submit(batches: list[list[int]]) -> None:
            work = [_Batch(function, [tasks[index].arguments for index in batch], self._paths) for batch in batches]
            for future, batch in zip(self._client.map(_run_batch, work, pure=False), batches, strict=True):
                pending[future] = batch
                future.add_done_callback(finished.put)

        try:
            submit(list(iter(lambda: take_batch(waiting, tasks), [])))
            while pending:
                future = self._wait_for_next(finished, lambda: max(tasks[batch[0]].size for batch in pending.values()))
                if future is None:
                    silent = Failure("no worker of the cluster finished it in time (see --timeout)", worker_lost=True)
                    yield from ((index, silent) for batch in pending.values() for index in batch)
                    return
                batch, outcomes = pending.pop(future), self._result(future)
                if outcomes is not None:
                    yield from zip(batch, outcomes, strict=True)
                elif len(batch) > 1:
                    submit([[index] for index in batch])
                else:
                    yield batch[0], Failure("each worker that took it was lost", worker_lost=True)
        finally:
            if pending and self._client.status == "running":
                _try_briefly(lambda: self._client.cancel(list(pending)))

    def _wait_for_next(self, finished: "queue.SimpleQueue[Any]", largest_size: Callable[[], int]) -> Any:
        """Return the next finished future, or None if none finishes in the time that the largest task may take."""
        begun = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                future = finished.get(timeout=1)
                self._has_gone_silent = False
                return future
            if self._client.status != "running":
                raise _cluster_error(_DISCONNECTED)
            if time.monotonic() - begun > self._timeout * (1 + largest_size() / 1e9):
                if not self._ask_scheduler(self._client.nthreads):
                    raise _cluster_error(f"the Dask cluster has had no worker for {self._timeout:.0f} s")
                if self._has_gone_silent:  # each table to come would wait as long
                    raise _cluster_error("the Dask cluster's workers finish nothing any more (see --timeout)")
                self._has_gone_silent = True
                return None

    def _ask_scheduler(self, question: Callable[[], Answer]) -> Answer:
        seconds = max(self._timeout, _CONNECT_TIMEOUT)
        try:
            return _call_with_timeout(seconds, question)
        except futures.TimeoutError:
            cause = f"the Dask scheduler or one of its workers has not answered for {seconds:.0f} s"
            raise _cluster_error(cause) from None
        except (OSError, futures.CancelledError):
            raise _cluster_error(_DISCONNECTED) from None

    def _result(self, future: Any) -> list[Any] | None:
        try:
            outcomes: list[Any] | str = _call_with_timeout(self._timeout + _CONNECT_TIMEOUT, future.result)
        except self._worker_lost_error:
            return None
        except Exception as error:
            if self._client.status != "running":
                raise _cluster_error(_DISCONNECTED) from None
            self._ask_scheduler(self._check_workers)  # one that joined late may not even be able to load the task
            raise _cluster_error(f"the Dask cluster failed: {error!r:.300}") from None
        if isinstance(outcomes, str):
            raise _setup_error([outcomes])
        return outcomes

    def _check_workers(self) -> None:
        """Check each worker's version and paths, by standard library functions, which run without msprobe too."""
        versions = self._client.run(pkgutil.resolve_name, "msprobe:__version__", on_error="return")
        access = {path: self._client.run(os.access, path, os.R_OK, on_error="return") for path in self._paths}
        workers = self._client.sync(self._client.scheduler.identity)["workers"]
        faults = [
            f"the worker {_worker_name(address, workers.get(address, {}).get('name'))} {fault}"
            for address, version in versions.items()
            if not isinstance(version, OSError)  # it has just died
            and (fault := _setup_fault(version, __version__, [p for p in access if access[p].get(address) is False]))
        ]
        if faults:
            raise _setup_error(faults)
        self.worker_count = max(len(versions), 1)
        if not versions:
            logging.getLogger("msprobe").warning("the Dask cluster has no worker yet; waiting %.0f s", self._timeout)


class _Batch:
    """The tasks for one worker. It is not a tuple, in which Dask would look for its own keys and tasks."""

    def __init__(self, function: str, arguments: list[tuple[Any, ...]], paths: list[str]) -> None:
        self.function, self.arguments, self.paths, self.version = function, arguments, paths, __version__


def _run_batch(batch: _Batch) -> list[Any] | str:
    """Run a batch in a worker, and return its results, or else a sentence on why this worker cannot run it."""
    from distributed import get_worker

    unseen = [path for path in batch.paths if not os.access(path, os.R_OK)]
    if fault := _setup_fault(__version__, batch.version, unseen):
        return f"the worker {_worker_name(get_worker().address, get_worker().name)} {fault}"
    function = pkgutil.resolve_name(batch.function)
    return [result_or_failure(function, arguments) for arguments in batch.arguments]


def _setup_fault(version: object, wanted: str, unseen: list[str]) -> str | None:
    if version != wanted:
        return f"runs msprobe {version}, and not {wanted}" if isinstance(version, str) else "cannot import msprobe"
    return f"cannot see {unseen[0]}" if unseen else None


def _worker_name(address: str, name: object) -> str:
    return address if name in (None, address) else f"{name} ({address})"


def _connect(scheduler: object) -> Any:
    from distributed import Client

    if not isinstance(scheduler, str | os.PathLike) or not (address := os.fspath(scheduler)):
        raise UserError(f"the scheduler is {scheduler!r}", "give an address such as tcp://10.0.0.7:8786, or a Client")
    if address.endswith(".json") and not os.path.isfile(address):
        raise UserError(f"{address} does not exist", remedy="start the scheduler with --scheduler-file first")
    try:
        where = {"scheduler_file" if address.endswith(".json") else "address": address}
        return _call_with_timeout(
            2 * _CONNECT_TIMEOUT, lambda: Client(**where, timeout=_CONNECT_TIMEOUT, set_as_default=False)
        )
    except Exception as error:  # for a damaged scheduler file, Dask raises whatever comes
        cause = str(error) or ("it names no address" if isinstance(error, AssertionError) else "there is no answer")
        remedy = "check that it runs there, and that the port is not that of its dashboard"
        raise UserError(f"cannot reach the Dask scheduler {address}: {cause}", remedy) from None


def _call_with_timeout(seconds: float, call: Callable[[], Answer]) -> Answer:
    """Call a function with a time limit. Dask waits for ever on a frozen peer, and so would an executor at exit."""
    answer: futures.Future[Answer] = futures.Future()

    def work() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return answer.result(seconds)


def _try_briefly(cleanup: Callable[[], object]) -> None:
    with contextlib.suppress(OSError, futures.TimeoutError):
        _call_with_timeout(_CONNECT_TIMEOUT, cleanup)


def _setup_error(faults: list[str]) -> UserError:
    remedy = "give each worker this version of msprobe, and the dumps under the same paths"
    return UserError(first_few(faults, 5, "; "), remedy)


def _cluster_error(cause: str) -> ToolError:
    return ToolError(cause, remedy="start the cluster again, and repeat the command with --resume")
