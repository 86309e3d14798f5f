"""Sorting a trace's events into columns, as PyTorch and the Ascend profiler each mark them."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

from msprobe.profiler.readers.event_stream import EventStream
from msprobe.profiler.readers.timeline import LONGEST, Track

Event = dict[str, Any]
Lane = tuple[str, str]  # a process and a thread, or a device and a stream
_STEP = re.compile(r"ProfilerStep#([0-9]{1,9})")
_ITERATION = re.compile(r"Iteration ([0-9]{1,9})")
_LATEST = 2**62  # nanoseconds
_NONE = 2**32 - 1  # as the Ascend profiler writes it
NO_CONNECTION = -1


class Label(NamedTuple):
    """What an Ascend event says that it is."""

    name: str
    task_type: str
    is_later_subtask: bool  # the subtasks of one task may run side by side


class Links:
    """Points in time, each with the number that ties a launch on the host to its task on the device."""

    def __init__(self) -> None:
        self.moments, self.numbers = array("q"), array("q")

    def add(self, moment: int, number: Hashable) -> None:
        self.numbers.append(hash(number))
        self.moments.append(moment)


class TraceEvents:
    def __init__(self, streams: Iterable[EventStream]) -> None:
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
        self.correlations: defaultdict[int, array[int]] = defaultdict(partial(array, "q"))  # by the id of a track
        self.connections: defaultdict[Lane, array[int]] = defaultdict(partial(array, "i"))  # of the unmarked events
        for stream in streams:
            self._read(stream)

    def _read(self, stream: EventStream) -> None:
        handlers: dict[tuple[Any, ...], Callable[[Event], object]] = {}  # `len` for events that are of no use
        for event in stream:
            try:
                key = event["ph"], event.get("cat"), event.get("pid"), event.get("tid")
                if (handle := handlers.get(key)) is None:
                    lane = str(key[2]), str(key[3])
                    handle = handlers[key] = self._choose_handler(key[0], str(key[1] or "").lower(), lane) or len
                handle(event)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                if event:  # some profilers end their list with `{}`
                    stream.reject()

    def _choose_handler(self, phase: str, category: str, lane: Lane) -> Callable[[Event], None] | None:
        if phase == "M":
            return self._on_metadata
        if category == "async_npu" and phase in ("s", "f"):
            return partial(self._on_flow, (self.launches if phase == "s" else self.arrivals)[lane])
        if phase != "X":
            return None
        if category in ("cpu_op", "operator"):
            return partial(self._on_operator, self.host[lane])
        if category == "user_annotation":
            return partial(self._on_annotation, lane)
        if category.endswith(("runtime", "driver")):
            return partial(self._on_launch, self.launches[lane])
        if category in ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"):
            track = (self.kernels if category == "kernel" else self.copies)[lane]
            return partial(self._on_gpu_task, track, self.correlations[id(track)])
        if category == "iteration time":
            return partial(self._on_iteration, lane)
        return None if category else partial(self._on_unmarked, self.unmarked[lane], self.connections[lane])

    def _add(self, track: Track, event: Event) -> None:
        if type(name := event["name"]) is not str:
            raise ValueError
        track.add(*_span(event), self.names.setdefault(name, len(self.names)))

    def _on_unmarked(self, track: Track, connections: "array[int]", event: Event) -> None:
        if type(name := event["name"]) is not str:
            raise ValueError
        arguments = event.get("args") or {}
        subtask, connection = arguments.get("Subtask Id"), arguments.get("connection_id")
        task_type = str(arguments.get("Task Type") or arguments.get("task type") or "")
        key = name, task_type, type(subtask) is int and 0 < subtask < _NONE
        if (number := self.labels.get(key)) is None:  # type: ignore[call-overload]  # a plain tuple is made faster
            number = self.labels[Label(*key)] = len(self.labels)
        track.add(*_span(event), number)
        if type(connection) is int and connection >= 0 and connection != _NONE:
            connections.append(connection % 2**31)
        else:
            connections.append(NO_CONNECTION)

    def _on_iteration(self, lane: Lane, event: Event) -> None:
        if match := _ITERATION.fullmatch(event["name"]):
            self.iterations[lane].setdefault(int(match[1]), _span(event))

    def _on_operator(self, track: Track, event: Event) -> None:
        if not (event["name"].startswith("ProfilerStep#") and self._note_step(event)):
            self._add(track, event)

    def _on_annotation(self, lane: Lane, event: Event) -> None:
        if not self._note_step(event) and event["name"].startswith("gloo:"):  # a CPU collective shows only as this
            self._add(self.host[lane], event)

    def _note_step(self, event: Event) -> bool:
        """Record the event if it marks a step, and tell whether it does."""
        if match := _STEP.fullmatch(event["name"]):
            self.steps.setdefault(int(match[1]), _span(event))
        return bool(match)

    def _on_gpu_task(self, track: Track, correlations: "array[int]", event: Event) -> None:
        number = hash((event.get("args") or {}).get("correlation"))
        self._add(track, event)
        correlations.append(number)

    def _on_launch(self, links: Links, event: Event) -> None:
        if (number := (event.get("args") or {}).get("correlation")) is not None:
            links.add(_nanoseconds(event["ts"]), number)

    def _on_flow(self, links: Links, event: Event) -> None:
        links.add(_nanoseconds(event["ts"]), event["id"])

    def _on_metadata(self, event: Event) -> None:
        if event.get("name") == "process_name":
            self.processes[str(event.get("pid"))] = str(event["args"]["name"]).strip()
        elif event.get("name") == "thread_name":
            self.threads[str(event.get("pid")), str(event.get("tid"))] = str((event.get("args") or {}).get("name"))


def _span(event: Event) -> tuple[int, float]:
    """Return an event's start in nanoseconds, and its length in microseconds."""
    if not 0 <= (length := float(event["dur"])) < LONGEST:
        raise ValueError
    return _nanoseconds(event["ts"]), length


def _nanoseconds(moment: Any) -> int:
    """Convert from microseconds. Ascend writes them as text, with more digits than a double holds."""
    if type(moment) is str:
        whole, _, fraction = moment.partition(".")
        nanoseconds = int(whole + (fraction if len(fraction) == 3 else fraction.strip()[:3].ljust(3, "0")))
    elif type(moment) is int:
        nanoseconds = moment * 1000
    else:
        whole_part = int(moment)
        nanoseconds = whole_part * 1000 + round((moment - whole_part) * 1000)
    if not -_LATEST < nanoseconds < _LATEST:
        raise ValueError
    return nanoseconds
