"""Reading the log of the hardware task scheduler (HWTS), which says when each task started and ended."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msprobe.profiler.framework.sliced_files import HWTS, DeviceFiles
from msprobe.profiler.framework.task_descriptions import Framework, read_slices, task_key

CYCLES_PER_MS = 1e5
_RECORD = struct.Struct("<BBxxHHQI44x")
_START, _END = 0, 1  # the other kinds are about blocks


class Mark(NamedTuple):
    is_end: bool
    counter: int
    core: int
    block: int
    key: str
    cycles: int
    stream: int


class Execution(NamedTuple):
    full_name: str
    key: str
    stream: int
    start: int  # in cycles
    length: int  # in cycles


class OperatorTime(NamedTuple):
    milliseconds: float  # of one run, with all its tasks
    stream: int


def read_marks(files: DeviceFiles, problems: list[str]) -> Iterator[Mark]:
    for run in read_slices(files.by_kind[HWTS], problems):
        raw = b"".join(content for _, content in run)
        if spare := len(raw) % _RECORD.size:
            problems.append(f"{run[-1][0]} ends in the middle of a record")
        for flags, core, block, task, cycles, stream in _RECORD.iter_unpack(memoryview(raw)[: len(raw) - spare]):
            if flags & 7 in (_START, _END) and (flags or task or cycles or stream):  # zeros fill the last buffer
                yield Mark(flags & 7 == _END, flags >> 4, core, block, task_key(task, stream), cycles, stream)


def pair_marks(marks: Iterable[Mark], framework: Framework) -> Iterator[Execution]:
    """Yield each run of a task. An end pairs with the last start of its own task, so streams may interleave."""
    names, starts = framework.task_map, {}
    for mark in marks:
        if not mark.is_end:
            starts[mark.key] = mark.cycles
        elif mark.key in names and (start := starts.pop(mark.key, None)) is not None and start <= mark.cycles:
            yield Execution(names[mark.key], mark.key, mark.stream, start, mark.cycles - start)


def operator_times(runs: Iterable[Execution]) -> dict[str, OperatorTime]:
    """Return each operator's mean time, in the order of first runs. It has run as often as its first task has."""
    firsts: dict[str, Execution] = {}
    totals: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for run in runs:
        firsts.setdefault(run.full_name, run)
        totals[run.full_name] = totals.get(run.full_name, 0.0) + run.length / CYCLES_PER_MS
        counts[run.key] += 1
    return {name: OperatorTime(totals[name] / counts[first.key], first.stream) for name, first in firsts.items()}
