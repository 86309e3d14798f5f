"""A Chrome trace as profiles: one for each device, or else one for the host."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.core.errors import UserError
from msprobe.core.numpy_kernel import Array
from msprobe.profiler.events import EventStream
from msprobe.profiler.host import Contexts, Thread
from msprobe.profiler.model import Activity, Platform, Profile, Work
from msprobe.profiler.naming import ascend_work, gpu_work, host_work
from msprobe.profiler.timeline import CHUNK, NO_STEP, Reduction, Tasks, Track
from msprobe.profiler.trace_events import Lane, Links, TraceEvents

_HARDWARE, _COLLECTIVES = "Ascend Hardware", ("HCCL", "Communication")


class _Stream(NamedTuple):
    device: str
    track: Track
    links: Array  # the number of each task's launch
    describe: Callable[[str], Work | None]


def read_trace(slices: Sequence[Path]) -> list[Profile]:
    path, files = slices[0], list(map(EventStream, slices))
    events = TraceEvents(files)
    problems = [problem for file in files for problem in file.problems]
    names = list(events.names)
    contexts, steps = Contexts(names), _Steps(events.steps)
    threads = {lane: Thread(track, contexts) for lane, track in events.host.items() if track.starts}
    ascend = list(_ascend_streams(events, names))
    if streams := ascend or list(_gpu_streams(events)):
        events.host.clear()
        launches = _Launches(events.launches, threads)
        platform = Platform.ASCEND if ascend else Platform.GPU
        profiles = [Profile(path, platform, device=device) for device in dict.fromkeys(s.device for s in streams)]
        for profile in profiles:
            own = [stream for stream in streams if stream.device == profile.device]
            _add_device_tasks(profile, own, names, launches, contexts, steps)
    else:
        profiles = [_host_profile(path, list(threads.values()), contexts, steps)]
    if not (profiles := [profile for profile in profiles if profile.tallies]):
        cause = "; ".join(problems) or f"{path} holds no operator and no device task"
        raise UserError(cause, remedy="profile a step in which the model runs, and let the profiler finish its file")
    for profile in profiles:
        profile.rank, profile.problems = files[0].rank, problems
        profile.step_lengths = {number: length for number, (_, length) in events.steps.items()}
        profile.device = profile.device if len(profiles) > 1 else None
    if not streams and any(track.starts for track in events.unmarked.values()) and not events.processes:
        profiles[0].notes.append(f"{path} does not name its processes, so no event counts as a device's")
    return profiles


class _Steps:
    def __init__(self, spans: dict[int, tuple[int, float]]) -> None:
        ordered = sorted((start, length, number) for number, (start, length) in spans.items())
        self._starts = np.array([start for start, _, _ in ordered], np.int64)
        self._numbers = np.array([NO_STEP, *(number for _, _, number in ordered)], np.int32)
        self._end = ordered[-1][0] + round(ordered[-1][1] * 1000) if ordered else 0

    def at(self, moments: Array, is_on_host: Array | bool) -> Array:
        """A device runs behind the host, so what it does after the last step has ended still belongs to that."""
        numbers = self._numbers[np.searchsorted(self._starts, moments, "right")]
        return np.where(is_on_host & (moments > self._end), NO_STEP, numbers)


class _Launches:
    """When, and inside which operator, each task was launched."""

    def __init__(self, by_lane: dict[Lane, Links], threads: dict[Lane, Thread]) -> None:
        numbers, moments, contexts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
        while by_lane:
            lane, links = by_lane.popitem()
            numbers.append(np.asarray(links.numbers))
            moments.append(own := np.asarray(links.moments))
            for part in np.split(own, range(CHUNK, len(own), CHUNK)):
                contexts.append(threads[lane].contexts_at(part) if lane in threads else np.zeros(len(part), np.int32))
        threads.clear()  # the host's events take most of the memory, and are not needed again
        self._numbers: Array = np.concatenate(numbers)
        self._moments: Array = np.concatenate(moments)
        self._contexts: Array = np.concatenate(contexts)
        del numbers, moments, contexts
        order = np.argsort(self._numbers, kind="stable")
        for column in (self._numbers, self._moments, self._contexts):
            column[:] = column[order]

    def of(self, links: Array, starts: Array) -> tuple[Array, Array, Array]:
        """Whether each launch is known; its moment, or else the task's start; and its context."""
        places, is_known = _look_up(self._numbers, links)
        if not is_known.any():
            return is_known, starts, np.zeros(len(starts), np.int32)
        return is_known, np.where(is_known, self._moments[places], starts), self._contexts[places] * is_known


def _look_up(ordered: Array, wanted: Array) -> tuple[Array, Array]:
    places = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return places, ordered[places] == wanted if len(ordered) else np.zeros(len(wanted), bool)


def _gpu_streams(events: TraceEvents) -> Iterator[_Stream]:
    for tracks, describe in ((events.kernels, _kernel), (events.copies, _copy)):
        for (device, _), track in tracks.items():
            if track.starts:
                yield _Stream(device, track, np.asarray(events.correlations[id(track)]), describe)


def _kernel(name: str) -> Work:
    return gpu_work(name, is_copy=False)


def _copy(name: str) -> Work:
    return gpu_work(name, is_copy=True)


def _ascend_streams(events: TraceEvents, names: list[str]) -> Iterator[_Stream]:
    """A collective shows in a process of its own, with its parts, and again among the device's tasks."""

    def whole_collective(name: str) -> Work | None:
        work = ascend_work(name)
        return work if work.activity is Activity.COMMUNICATION else None

    def task(name: str) -> Work | None:
        work = ascend_work(name)
        return None if has_collectives and work.activity is Activity.COMMUNICATION else work

    tracks = {lane: track for lane, track in events.unmarked.items() if track.starts}
    # A file that was cut off may lack the names of its processes. Flows end only on the device.
    devices = {process for process, name in events.processes.items() if name == _HARDWARE}
    devices = devices or {process for process, _ in events.arrivals if process not in events.processes}
    talks = {lane: track for lane, track in tracks.items() if events.processes.get(lane[0]) in _COLLECTIVES}
    has_collectives = any(whole_collective(names[n]) for track in talks.values() for n in set(track.names))
    for lane, track in tracks.items():
        if lane[0] in devices or lane in talks:
            arrivals = events.arrivals.pop(lane, Links())
            order = np.argsort(arrivals.moments, kind="stable")
            places, is_known = _look_up(np.asarray(arrivals.moments)[order], np.asarray(track.starts))
            links = np.where(is_known, np.append(np.asarray(arrivals.numbers)[order], -1)[places], -1)  # no hash is -1
            device = lane[0] if lane[0] in devices else min(devices, default=lane[0])
            yield _Stream(device, track, links, whole_collective if lane in talks else task)


def _add_device_tasks(
    profile: Profile, streams: list[_Stream], names: list[str], launches: _Launches, contexts: Contexts, steps: _Steps
) -> None:
    works: list[Work | None] = []
    reduction = Reduction(profile, works)
    described = cache(lambda describe, number: describe(names[number]))
    for _, track, links, describe in streams:
        for begin in range(0, len(links), CHUNK):
            starts, lengths, numbers = (column[begin : begin + CHUNK] for column in track.columns())
            is_known, moments, launchers = launches.of(links[begin : begin + CHUNK], starts)
            keys, places = np.unique((numbers.astype(np.int64) << 32) + launchers, return_inverse=True)
            found = ((described(describe, key >> 32), key & 0xFFFFFFFF) for key in keys.tolist())
            works[:] = [work and work._replace(launched_by=contexts.launcher(context)) for work, context in found]
            reduction.add(Tasks(starts, lengths, places, steps.at(moments, is_known)))
    reduction.finish()


def _host_profile(path: Path, threads: list[Thread], contexts: Contexts, steps: _Steps) -> Profile:
    works = [host_work(name)._replace(launched_by=contexts.launcher(n)) for n, (name, _) in enumerate(contexts.entries)]
    has_gloo = any(work.name.startswith("gloo:") for work in works)  # then a c10d operator only queues the collective
    reduction = Reduction(
        Profile(path, Platform.HOST), [None if has_gloo and work.name.startswith("c10d::") else work for work in works]
    )
    for thread in threads:
        columns = thread.starts, thread.lengths, thread.contexts, thread.own_times()
        for begin in range(0, len(thread.starts), CHUNK):
            starts, lengths, numbers, own_times = (column[begin : begin + CHUNK] for column in columns)
            reduction.add(Tasks(starts, lengths, numbers, steps.at(starts, True), own_times))
    return reduction.finish()
