"""Replaying calls in worker processes, so that a call that crashes or hangs affects no other."""

import importlib.util
from collections.abc import Iterator, Sequence

from msprobe.core.errors import UserError
from msprobe.core.pools import pool
from msprobe.replay.outcomes import CallCheck, ReplayOptions, Status, check_without_outputs
from msprobe.replay.recorded_calls import RecordedCall

_MAX_LOST_WORKERS = 1000  # a broken kernel may crash at each of its calls
TIMEOUT = 1800.0  # the reference of a large call is slow


def require_pytorch(what: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UserError(f"{what} needs PyTorch", remedy="pip install torch; its CPU build is enough")


class Replayer:
    def __init__(self, options: ReplayOptions, jobs: int | None, timeout: float = TIMEOUT) -> None:
        require_pytorch("a replay")
        jobs = jobs or min(pool.usable_cpus(), 8)  # each holds PyTorch in memory
        self._options = options._replace(threads=max(pool.usable_cpus() // jobs, 1))
        self._pool = pool.WorkerPool(jobs, timeout, _MAX_LOST_WORKERS)

    def __enter__(self) -> "Replayer":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def resolve_devices(self, wanted: Sequence[str]) -> None:
        """Check that the devices work, and replay on them from now on. A bare number is an accelerator's index."""
        if len(set(wanted)) < len(wanted):
            raise UserError(f"the devices are {' '.join(wanted)}", remedy="name each once")
        ((_, found),) = self._pool.run("msprobe.pytorch.replay.devices:resolve_devices", [pool.Task((wanted,), 0)])
        if isinstance(found, pool.Failure):
            raise UserError(found.reason, remedy="name one such as npu:0 or cuda:1; --device cpu needs no accelerator")
        self._options = self._options._replace(devices=found)

    def check(self, calls: Sequence[RecordedCall]) -> Iterator[CallCheck]:
        """Yield the check of each call in the order of `calls`, as soon as it and all earlier ones have finished."""
        tasks = [pool.Task((call, self._options), 0) for call in calls]
        finished: dict[int, CallCheck] = {}
        next_index = 0
        for index, outcome in self._pool.run("msprobe.pytorch.replay.check_call:check_call", tasks):
            if isinstance(outcome, pool.Failure):
                status = Status.ERROR if outcome.worker_lost else Status.SKIP
                outcome = check_without_outputs(calls[index].backward is not None, status, outcome.reason)
            finished[index] = outcome
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1
