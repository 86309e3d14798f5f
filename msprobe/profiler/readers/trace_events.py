"""Sorting a trace's events into columns, as PyTorch and the Ascend profiler each mark them."""

import re
from array import array
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.readers.event_fields import (
    ASCEND_NONE,
    NO_ARGUMENTS,
    Event,
    read_flow,
    read_gpu_task,
    read_launch,
    read_span,
    read_unmarked,
    to_length,
    to_moment,
)
from msprobe.profiler.readers.event_routes import DAMAGED, NESTED, UNUSED, Route, Router
from msprobe.profiler.readers.event_stream import EventStream
from msprobe.profiler.readers.timeline import Track

Lane = tuple[str, str]  # a process and a thread, or a device and a stream
Name = TypeVar("Name")
_STEP = re.compile(r"ProfilerStep#([0-9]{1,9})")
_ITERATION = re.compile(r"Iteration ([0-9]{1,9})")
_HOST_CATEGORIES = ("cpu_op", "operator", "user_annotation")
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")


class Label(NamedTuple):
    """What an Ascend event says that it is."""

    name: str
    task_type: str
    is_later_subtask: bool  # the subtasks of one task may run side by side


class Links:
    """Points in time, each with the number that ties a launch on the host to its task on the device."""

    def __init__(self) -> None:
        self.moments, self.numbers = array("q"), array("q")


class TraceEvents:
    def __init__(self) -> None:
        self.names: dict[str, int] = {}
        self.processes: dict[str, str] = {}
        self.threads: dict[Lane, str] = {}
        self.labels: dict[Label, int] = {}  # in place of names, for the unmarked events
        self.steps: dict[int, tuple[int, float]] = {}  # the start and the length of each
        self.iterations: defaultdict[Lane, dict[int, tuple[int, float]]] = defaultdict(dict)  # steps on the device
        self.host: defaultdict[Lane, Track] = defaultdict(Track)
        self.kernels: defaultdict[Lane, Track] = defaultdict(Track)
        self.copies: defaultdict[Lane, Track] = defaultdict(Track)
        self.unmarked: defaultdict[Lane, Track] = defaultdict(Track)  # only their process tells what these are
        self.launches: defaultdict[Lane, Links] = defaultdict(Links)
        self.arrivals: defaultdict[Lane, Links] = defaultdict(Links)  # Ascend's flows, by the starts of their tasks
        # By whether they are those of copies, and by the lane.
        self.correlations: defaultdict[tuple[bool, Lane], array[int]] = defaultdict(partial(array, "q"))
        self.connections: defaultdict[Lane, array[int]] = defaultdict(partial(array, "i"))  # of the unmarked events

    def read(self, stream: EventStream) -> None:
        router = Router(self._choose_route)
        for events in stream:
            stream.reject(router.add(events))

    def extend(self, later: "TraceEvents") -> None:
        """Add the events of the next stretch of the file, with the same result as if they had been read here."""
        names, labels = _merge_numbers(self.names, later.names), _merge_numbers(self.labels, later.labels)
        self.processes |= later.processes
        self.threads |= later.threads
        self.steps |= later.steps | self.steps  # the first mark of a step counts
        for lane, marks in later.iterations.items():
            self.iterations[lane] |= marks | self.iterations[lane]
        for tracks, later_tracks, numbers in (
            (self.host, later.host, names),
            (self.kernels, later.kernels, names),
            (self.copies, later.copies, names),
            (self.unmarked, later.unmarked, labels),
        ):
            for lane, track in later_tracks.items():
                tracks[lane].starts.extend(track.starts)
                tracks[lane].lengths.extend(track.lengths)
                tracks[lane].names.frombytes(numbers[np.asarray(track.names)].tobytes())
        for by_lane, later_by_lane in ((self.launches, later.launches), (self.arrivals, later.arrivals)):
            for lane, links in later_by_lane.items():
                by_lane[lane].moments.extend(links.moments)
                by_lane[lane].numbers.extend(links.numbers)
        for key, correlations in later.correlations.items():
            self.correlations[key].extend(correlations)
        for lane, connections in later.connections.items():
            self.connections[lane].extend(connections)

    def _choose_route(self, phase: Any, category: Any, process: Any, thread: Any, name: Any, *task: Any) -> Route:
        category, lane = str(category or "").lower(), (str(process), str(thread))
        if phase == "M":
            return Route(self._note_name) if name in ("process_name", "thread_name") else UNUSED
        if category == "async_npu" and phase in ("s", "f"):
            links = (self.launches if phase == "s" else self.arrivals)[lane]
            return Route(read_flow, (links.moments, links.numbers))
        if phase != "X":
            return DAMAGED if phase is None else UNUSED
        if category.endswith(("runtime", "driver")):
            return Route(read_launch, (self.launches[lane].moments, self.launches[lane].numbers))
        if category not in ("", "iteration time", *_HOST_CATEGORIES, *_GPU_CATEGORIES):
            return UNUSED
        if type(name) is not str:
            return DAMAGED
        if not category:
            return self._choose_unmarked_route(lane, name, *task)
        return self._choose_span_route(category, lane, name)

    def _choose_span_route(self, category: str, lane: Lane, name: str) -> Route:
        if category == "iteration time":
            return Route(self._note_step) if _ITERATION.fullmatch(name) else UNUSED
        if category in _GPU_CATEGORIES:
            is_copy = category != "kernel"
            columns = *(self.copies if is_copy else self.kernels)[lane].arrays, self.correlations[is_copy, lane]
            return Route(read_gpu_task, columns, self.names.setdefault(name, len(self.names)))
        is_operator = category != "user_annotation" or name.startswith("gloo:")  # a CPU collective shows only as that
        track = self.host[lane] if is_operator else None
        if _STEP.fullmatch(name):
            return Route(self._note_step)
        return Route(read_span, track.arrays, self.names.setdefault(name, len(self.names))) if track else UNUSED

    def _choose_unmarked_route(self, lane: Lane, name: str, task_type: Any, older_type: Any, subtask: Any) -> Route:
        columns = *self.unmarked[lane].arrays, self.connections[lane]
        if NESTED in (task_type, older_type, subtask):
            return DAMAGED
        label = Label(name, str(task_type or older_type or ""), type(subtask) is int and 0 < subtask < ASCEND_NONE)
        return Route(read_unmarked, columns, self.labels.setdefault(label, len(self.labels)))

    def _note_name(self, event: Event, _: int) -> None:
        """Note the name that an event gives to a process or a thread."""
        given_name = (event.args or NO_ARGUMENTS).name
        if isinstance(given_name, list) or (given_name is None and event.name == "process_name"):
            raise ValueError
        if event.name == "process_name":
            self.processes[str(event.pid)] = str(given_name).strip()
        else:
            self.threads[str(event.pid), str(event.tid)] = str(given_name)

    def _note_step(self, event: Event, _: int) -> None:
        """Note the mark of a step on the host, or of an iteration on the device."""
        span = to_moment(event.ts), to_length(event.dur)
        if step := _STEP.fullmatch(event.name):
            self.steps.setdefault(int(step[1]), span)
        else:
            self.iterations[str(event.pid), str(event.tid)].setdefault(int(event.name.split()[1]), span)


def _merge_numbers(numbers: dict[Name, int], later: dict[Name, int]) -> Array:
    """Number the later names that are new, and return the number of each later name."""
    return np.array([numbers.setdefault(name, len(numbers)) for name in later], np.int32)
