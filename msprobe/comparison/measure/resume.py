"""The folder from which `--resume` goes on, and the measurements in it, whose tensors need not be read again.

A measurement depends on no option, so it is of use even where a whole table that was saved is not.
"""

import json
import os
import pkgutil
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msprobe import __version__
from msprobe.comparison.results import Evidence
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.pools.remembering import digest
from msprobe.core.pools.worker import Stamp

FORMAT_VERSION = 2
_SECONDS_WORTH_KEEPING = 10
_NESTED = (tuple, dict, Evidence)
_RECORDS = {
    "Difference": "msprobe.core.statistics.difference:Difference",
    "Deviation": "msprobe.core.statistics.difference:Deviation",
    "Tensor": "msprobe.dump.model:Tensor",
    "Measured": "msprobe.ascend.compare.operator_metrics:Measured",
    "Metric": "msprobe.comparison.results:Metric",
    "OwnError": "msprobe.comparison.results:OwnError",
    "Residual": "msprobe.comparison.results:Residual",
    "Evidence": "msprobe.comparison.results:Evidence",
}


class ResumeFolder:
    """A hidden folder in the output folder, whose files are deleted once a run has been complete."""

    def __init__(self, output: Path, target: Path, bench: Path, resumes: bool) -> None:
        self.output, self.resumes = output, resumes
        self.is_incomplete = False  # another run may find what this one lacked
        self._path = output / f".resume-{digest((os.path.abspath(target), os.path.abspath(bench)))[:12]}"
        self._claimed: set[str] = set()
        self._is_new, self._begun = not os.path.exists(self._path), time.monotonic()

    def __enter__(self) -> "ResumeFolder":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        is_short = self._is_new and time.monotonic() - self._begun < _SECONDS_WORTH_KEEPING
        if is_short or (kind is None and not self.is_incomplete):
            with suppress(OSError):  # the files of other ranks and steps stay, and the folder with them
                for path in self._path.iterdir():
                    if path.stem in self._claimed:
                        path.unlink(missing_ok=True)
                self._path.rmdir()

    def claim(self, tensor_folder: str | Path, subject: object) -> Path:
        """Return the file for `subject`, which is about the dump with this tensor folder.

        All files about that dump are deleted in the end, also those of earlier runs.
        """
        self._claimed.add(stem := digest(os.path.abspath(tensor_folder)))
        return self._path / f"{stem}.{digest((__version__, subject))}"


class ResumablePool:
    """A pool that saves the results of tasks that name their files, as JSON lines."""

    def __init__(self, pool: Pool, folder: ResumeFolder) -> None:
        self._pool, self._folder = pool, folder
        self.worker_count = pool.worker_count
        self.reused = 0

    def run(self, function: str, tasks: Sequence[Task]) -> Iterator[tuple[int, Any]]:
        if not (tasks and all(task.files for task in tasks)):
            yield from self._pool.run(function, tasks)
            return
        # A file for each table, so that only one table's results are in memory.
        path = self._folder.claim(os.path.dirname(tasks[0].files[0]), (FORMAT_VERSION, function))
        keys = [digest(task.arguments) for task in tasks]
        known = dict(_read_saved(path)) if self._folder.resumes else {}
        checks = [
            Task((function, task.arguments, task.files, known[key][0] if key in known else None), task.size)
            for task, key in zip(tasks, keys, strict=True)
        ]
        with ExitStack() as stack:
            file = None
            with suppress(OSError):  # a full disk is reported when the results are written
                path.parent.mkdir(exist_ok=True)
                file = stack.enter_context(path.open("ab", buffering=0))
                file.write(b"\n")  # the last line may have been cut off
            for index, outcome in self._pool.run("msprobe.core.pools.worker:run_if_changed", checks):
                if outcome is None:
                    self.reused += 1
                    yield index, known[keys[index]][1]
                elif isinstance(outcome, Failure):
                    yield index, outcome
                else:
                    with suppress(OSError, TypeError):
                        if file and outcome[0]:
                            line = json.dumps([keys[index], _to_json(outcome)]).encode()
                            file.write(b"%08x%s\n" % (zlib.crc32(line), line))
                    yield index, outcome[1]


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        if type(value) is not tuple and type(value).__name__ not in _RECORDS:
            raise TypeError(value)  # a report of a bad file, which is not saved
        return [type(value).__name__, *(_to_json(item) if isinstance(item, _NESTED) else item for item in value)]
    return ["Evidence", value.value] if isinstance(value, Evidence) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _from_json(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = tuple(map(_from_json, value[1:]))
    return items if value[0] == "tuple" else pkgutil.resolve_name(_RECORDS[value[0]])(*items)


def _read_saved(path: Path) -> Iterator[tuple[str, tuple[Stamp, Any]]]:
    with suppress(OSError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, LookupError, RecursionError):
                if int(line[:8], 16) == zlib.crc32(line[8:-1]):
                    key, outcome = json.loads(line[8:])
                    stamp, result = _from_json(outcome)
                    yield str(key), (stamp, result)
