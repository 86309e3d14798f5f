"""A pool of worker processes that never hangs and leaves none behind.

`multiprocessing` does not fit. Forking is unsafe in a process that runs PyTorch's threads, spawning runs a script with
no `__main__` guard a second time, and neither of its pools can give up on one stuck task.
"""

import contextlib
import math
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msprobe.core.errors import ToolError, UserError

DEFAULT_TIMEOUT = 300.0
WORKER_NUMBER = "MSPROBE_WORKER"  # in the environment of each, counted from 0
_MAX_JOBS = 1024
_EARLY_WORKERS = 4
BATCH_BYTES = 32 << 20
_BATCH_TASKS = 32
_START_TIMEOUT = 120.0
_PIPE_BYTES = 16 << 10  # what an empty pipe takes without waiting for its reader
_MAX_LOST_WORKERS = 8  # then the storage or the machine is at fault, and waiting for every task would be a hang

# `-c` puts the working folder on the path, where a dump's `numpy.py` would run: the parent's path replaces it first.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from msprobe.core.pools.worker import serve; serve()"
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# By default glibc frees each block's temporaries, and faulting them in again costs more than the arithmetic.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_ENDED = object()


class Task(NamedTuple):
    arguments: tuple[Any, ...]
    size: int  # bytes to read
    files: tuple[str, ...] = ()  # all that its result depends on, if it is worth keeping for `--resume`


class Failure(NamedTuple):
    """The result of a task that raised, or whose worker was lost."""

    reason: str
    worker_lost: bool = False


class Pool(Protocol):
    worker_count: int

    def run(self, function: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        """Yield each task's index and result, or `Failure`, as they come. The largest tasks start first.

        `function` is `module:name`, so that this process need not import what only the workers use.
        """


def require_jobs(jobs: object) -> None:
    if jobs is not None and not (isinstance(jobs, int) and 0 < jobs <= _MAX_JOBS):
        raise UserError(f"jobs is {jobs!r}", remedy=f"make it a whole number from 1 to {_MAX_JOBS}")


def usable_cpus() -> int:
    """Return how many CPUs this process may use: in a container, often far fewer than the machine has."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota_files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup version, or the quota is "max"
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in quota_files)
            quota, period = map(int, text.split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


class WorkerPool:
    """A `Pool` of local processes. They start when there is work, and stay until the `with` block ends."""

    def __init__(
        self, jobs: int | None = None, timeout: float = DEFAULT_TIMEOUT, max_lost: int = _MAX_LOST_WORKERS
    ) -> None:
        """Set up a pool. A task may take `timeout` seconds, and as many again for each gigabyte that it reads."""
        self.worker_count = jobs or usable_cpus()
        self._timeout, self._max_lost = timeout, max_lost
        self._workers: list[_Worker] = []
        self._replies: queue.SimpleQueue[tuple[_Worker, Any]] = queue.SimpleQueue()
        self._lost = 0
        self._retried: set[int | None] = set()  # task indices of the current `run`

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        while self._workers:
            self._workers.pop().stop()

    def start_early(self, function: str) -> None:
        """Start a few workers and have them import `function`, while this process still prepares their tasks."""
        for number in range(len(self._workers), min(self.worker_count, _EARLY_WORKERS)):
            self._workers.append(_Worker(self._replies, number))
            self._workers[-1].send(function, [], [])

    def run(self, function: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        for abandoned in [worker for worker in self._workers if worker.unanswered]:  # busy for an earlier run
            self._workers.remove(abandoned)
            abandoned.stop()
        self._retried.clear()
        waiting = deque(sorted(range(len(tasks)), key=lambda index: -tasks[index].size))
        while True:
            if self._lost >= self._max_lost:
                while waiting:
                    yield waiting.pop(), Failure(f"not tried, after {self._lost} workers were lost", worker_lost=True)
            while waiting and (worker := self._find_or_start_worker()):
                batch = take_batch(waiting, tasks)
                worker.send(function, batch, [tasks[index].arguments for index in batch])
            busy = [worker for worker in self._workers if worker.unanswered]
            if not busy:
                return
            slowest = min(busy, key=lambda worker: self._seconds_left(worker, tasks))
            try:
                worker, reply = self._replies.get(timeout=min(max(self._seconds_left(slowest, tasks), 0), 3600))
            except queue.Empty:
                if self._seconds_left(slowest, tasks) <= 0:
                    seconds = time.monotonic() - slowest.last_heard
                    yield from self._drop(slowest, waiting, f"timed out after {seconds:.0f} s (see --timeout)")
                continue
            if worker not in self._workers:
                continue
            worker.last_heard = time.monotonic()
            if reply is _ENDED:
                yield from self._drop(worker, waiting, None)
            elif worker.started:
                yield worker.unanswered.popleft(), reply
            else:
                worker.started = True

    def _find_or_start_worker(self) -> "_Worker | None":
        """Return an idle worker, starting one if the pool has room, or None if all are busy."""
        idle = next((worker for worker in self._workers if not worker.unanswered), None)
        if idle is None and len(self._workers) < self.worker_count:
            idle = _Worker(
                self._replies, min(set(range(self.worker_count)) - {worker.number for worker in self._workers})
            )
            self._workers.append(idle)
        return idle

    def _seconds_left(self, worker: "_Worker", tasks: Sequence[Task]) -> float:
        allowed = self._timeout * (1 + tasks[worker.unanswered[0]].size / 1e9) if worker.started else _START_TIMEOUT
        return worker.last_heard + allowed - time.monotonic()

    def _drop(self, worker: "_Worker", waiting: deque[int], cause: str | None) -> Iterator[tuple[int, Failure]]:
        """Stop a lost worker, fail or retry the task that it was running, and queue the rest of its batch again."""
        self._workers.remove(worker)
        self._lost += 1
        ending = worker.stop(grace=0 if cause else 2)  # its pipe closes before it exits, and a kill would hide why
        running = worker.unanswered[0] if worker.unanswered else None
        if cause is None and worker.process.returncode == -9 and running not in self._retried:
            self._retried.add(running)  # SIGKILL comes from outside, mostly when memory is short, and may not recur
            waiting.extendleft(reversed(worker.unanswered))
            return
        if not worker.started:
            raise ToolError(
                f"a worker process {cause or ending} while it was starting",
                remedy=f"check that `{sys.executable} -m msprobe --version` runs, or lower --jobs if memory is short",
            )
        if worker.unanswered:
            yield worker.unanswered.popleft(), Failure(f"its worker process {cause or ending}", worker_lost=True)
            waiting.extendleft(reversed(worker.unanswered))


def take_batch(waiting: deque[int], tasks: Sequence[Task]) -> list[int]:
    """Pop the next tasks for one worker: one large task, or several small ones."""
    batch: list[int] = []
    size = 0
    while waiting and size < BATCH_BYTES and len(batch) < _BATCH_TASKS:
        batch.append(waiting.popleft())
        size += tasks[batch[-1]].size
    return batch


class _Worker:
    """One process, and a thread that passes its replies on."""

    def __init__(self, replies: "queue.SimpleQueue[tuple[_Worker, Any]]", number: int) -> None:
        self.number = number
        self.unanswered: deque[int] = deque()
        self.started = False
        self.last_heard = time.monotonic()
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | _ONE_THREAD | _KEEP_MEMORY | {WORKER_NUMBER: str(number)},
            )
        except OSError as error:
            raise ToolError(f"cannot start a worker process: {error}", remedy="lower --jobs") from error
        threading.Thread(target=self._listen, args=(replies,), daemon=True).start()

    def send(self, function: str, indices: list[int], arguments: list[tuple[Any, ...]]) -> None:
        self.unanswered.extend(indices)
        self.last_heard = time.monotonic()
        message = pickle.dumps((function, arguments))
        if len(message) <= _PIPE_BYTES:
            self._write(message)
        else:  # a frozen worker would block this thread, which watches the timeouts
            threading.Thread(target=self._write, args=(message,), daemon=True).start()

    def stop(self, grace: float = 0) -> str:
        """Kill the process if it still runs after `grace` seconds, and return how it ended."""
        assert self.process.stdin
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        finally:
            self.process.kill()
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # on a dead network mount, not even SIGKILL ends it
            self.process.wait(timeout=5)
        with self._log:
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        status = self.process.returncode or 0
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"{ending} ({last_line})" if last_line else ending

    def _write(self, message: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has died, which the listener reports, or was stopped
            self.process.stdin.write(message)
            self.process.stdin.flush()

    def _listen(self, replies: "queue.SimpleQueue[tuple[_Worker, Any]]") -> None:
        assert self.process.stdout
        with self.process.stdout as stream:
            try:
                # Start-up hooks in the environment may have printed something before the worker's greeting.
                if any(line.endswith(b"msprobe worker\n") for line in stream):
                    replies.put((self, None))
                while True:
                    replies.put((self, pickle.load(stream)))
            except Exception:  # the end of the stream, or a reply that cannot be loaded, which can raise anything
                replies.put((self, _ENDED))
