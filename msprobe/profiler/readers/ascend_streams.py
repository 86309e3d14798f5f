"""The device's tasks in an Ascend trace, with each collective once.

A collective shows in a process of its own. The waits, copies and reductions that carry it out show there too at the
higher profiling levels, and at every level among the device's tasks.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.profile_records import Activity, Work
from msprobe.profiler.readers.event_fields import NO_CONNECTION
from msprobe.profiler.readers.timeline import Stream, ends_of, look_up, merge_spans
from msprobe.profiler.readers.trace_events import Label, Lane, Links, TraceEvents
from msprobe.profiler.task_names import ascend_work, is_core, is_notification

_HARDWARE, _COLLECTIVES = "Ascend Hardware", ("HCCL", "Communication")
_ROUNDING = 1000  # nanoseconds


def ascend_streams(events: TraceEvents) -> Iterator[Stream]:
    labels = list(events.labels)
    lanes = [lane for lane, track in events.unmarked.items() if track.starts]
    # A file that was cut off may lack the names of its processes. Flows end only on the device.
    devices = {process for process, name in events.processes.items() if name == _HARDWARE}
    devices = devices or {process for process, _ in events.arrivals if process not in events.processes}
    collective_lanes = [lane for lane in lanes if events.processes.get(lane[0]) in _COLLECTIVES]
    collectives = _Collectives(events, labels, collective_lanes)

    @cache
    def task(number: int) -> Work | None:
        work = _work_of(labels[number])
        return None if collectives.by_lane and work.activity is Activity.COMMUNICATION else work

    for lane in lanes:
        if lane[0] in devices:
            kept = ~collectives.find_parts(lane)
            starts, lengths, numbers = (_keep(column, kept) for column in events.unmarked[lane].columns())
            is_serial = _map_labels(labels, numbers, _is_serial_kernel)
            yield Stream(lane[0], starts, lengths, numbers, _launch_numbers(events, lane, starts), task, is_serial)
    for lane, is_whole in collectives.by_lane.items():
        starts, lengths, numbers = (column[is_whole] for column in events.unmarked[lane].columns())
        links, is_serial = _launch_numbers(events, lane, starts), np.zeros(len(starts), bool)
        yield Stream(min(devices, default=lane[0]), starts, lengths, numbers, links, collectives.describe, is_serial)


class _Collectives:
    """The collectives of a trace, and which of the device's tasks carry them out."""

    def __init__(self, events: TraceEvents, labels: list[Label], lanes: list[Lane]) -> None:
        self._events, self._labels = events, labels
        self.by_lane: dict[Lane, Array] = {}  # which of a lane's events are whole collectives
        spans, connections = [], []
        for lane in lanes:
            starts, lengths, numbers = events.unmarked[lane].columns()
            is_whole = _map_labels(labels, numbers, partial(_is_whole_collective, events.threads.get(lane, "")))
            if is_whole.any():
                self.by_lane[lane] = is_whole
                spans.append((starts[is_whole] - _ROUNDING, ends_of(starts, lengths)[is_whole] + _ROUNDING))
                connections.append(np.asarray(events.connections[lane])[is_whole])
        if spans:
            self._starts, self._ends = merge_spans(*map(np.concatenate, zip(*spans, strict=True)))
            self._connections = np.setdiff1d(np.concatenate(connections), [NO_CONNECTION])

    def describe(self, number: int) -> Work:
        return ascend_work(self._labels[number].name, core="COMMUNICATION")

    def find_parts(self, lane: Lane) -> Array:
        """Tell for each task of one stream whether it is a part of a collective."""
        starts, _, numbers = self._events.unmarked[lane].columns()
        if not self.by_lane:
            return np.zeros(len(starts), bool)
        latest = np.searchsorted(self._starts, starts, "right") - 1
        is_during = (latest >= 0) & (starts <= self._ends[latest])
        is_connected = np.isin(np.asarray(self._events.connections[lane]), self._connections)
        holds = partial(_map_labels, self._labels, numbers)
        # Some releases give kernels the type Other, so a task may be a kernel without naming a core.
        may_compute = holds(lambda label: _work_of(label).activity is Activity.COMPUTE)
        has_kernels = (may_compute & (~is_during | holds(lambda label: is_core(label.task_type)))).any()
        serves_collectives = (is_connected | holds(lambda label: is_notification(label.name))).any()
        # All tasks of a replayed graph may share one connection, so that alone does not rule a kernel out.
        is_part: Array = is_during
        if has_kernels or not serves_collectives:
            is_part = is_during & is_connected & ~may_compute
        return is_part


def _work_of(label: Label) -> Work:
    return ascend_work(label.name, core=label.task_type)


def _is_whole_collective(thread: str, label: Label) -> bool:
    """Tell a collective from its parts. A graph names it like any other operator: `Default/AllReduce-op7`."""
    activity = ascend_work(label.name).activity
    is_part = thread.startswith("Plane") or bool(label.task_type) or activity is not Activity.COMPUTE
    return activity is Activity.COMMUNICATION or not is_part


def _is_serial_kernel(label: Label) -> bool:
    return not label.is_later_subtask and _work_of(label).activity is Activity.COMPUTE


def _map_labels(labels: list[Label], numbers: Array, test: Callable[[Label], bool]) -> Array:
    """Apply `test` to the label of each event, once for each label that occurs."""
    answers = np.zeros(len(labels), bool)
    present = np.unique(numbers)
    answers[present] = [test(labels[number]) for number in present.tolist()]
    by_event: Array = answers[numbers]
    return by_event


def _keep(column: Array, kept: Array) -> Array:
    """Return the kept part of a column, without a copy if that is all of it: streams take much of the memory."""
    return column if kept.all() else column[kept]


def _launch_numbers(events: TraceEvents, lane: Lane, starts: Array) -> Array:
    """Return the number of each task's launch, or -1 for none. The numbers are hashes, which are never -1."""
    arrivals = events.arrivals.pop(lane, Links())
    order = np.argsort(arrivals.moments, kind="stable")
    places, is_known = look_up(np.asarray(arrivals.moments)[order], starts)
    return np.where(is_known, np.append(np.asarray(arrivals.numbers)[order], -1)[places], -1)
