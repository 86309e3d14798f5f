"""Reading a Chrome trace into one profile for each device, or into one for the host if it has no device tasks."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from msprobe.core.errors import UserError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.profile_records import Platform, Profile, Work
from msprobe.profiler.readers.ascend_streams import ascend_streams
from msprobe.profiler.readers.host import Contexts, HostThread
from msprobe.profiler.readers.overruns import Overruns
from msprobe.profiler.readers.timeline import (
    NO_STEP,
    ProfileBuilder,
    Stream,
    Tasks,
    find_distinct_pairs,
    in_chunks,
    look_up,
)
from msprobe.profiler.readers.trace_events import Lane, Links, TraceEvents
from msprobe.profiler.readers.trace_stretches import read_events
from msprobe.profiler.task_names import gpu_work, host_work

_COARSEST_START = 1  # microseconds


def read_trace(slices: Sequence[Path], jobs: int = 1) -> list[Profile]:
    path, events = slices[0], TraceEvents()
    files = [read_events(own, events, jobs) for own in slices]
    problems = [problem for file in files for problem in file.problems]
    names = list(events.names)
    # Each graph numbers its own iterations, so those of several are not the steps of the run.
    marks = events.steps or (next(iter(events.iterations.values())) if len(events.iterations) == 1 else {})
    contexts, steps = Contexts(names), _Steps(marks)
    threads = {lane: HostThread(track, contexts) for lane, track in events.host.items() if track.starts}
    ascend = list(ascend_streams(events))
    if streams := ascend or list(_gpu_streams(events, names)):
        events.host.clear()
        launches = _Launches(events.launches, threads)
        platform = Platform.ASCEND if ascend else Platform.GPU
        profiles = [Profile(path, platform, device=device) for device in dict.fromkeys(s.device for s in streams)]
        for profile in profiles:
            own = [stream for stream in streams if stream.device == profile.device]
            _add_device_tasks(profile, own, launches, contexts, steps)
    else:
        profiles = [_host_profile(path, list(threads.values()), contexts, steps)]
    if not (profiles := [profile for profile in profiles if profile.tallies]):
        cause = "; ".join(problems) or f"{path} holds no operator and no device task"
        raise UserError(cause, remedy="profile a step in which the model runs, and let the profiler finish its file")
    for profile in profiles:
        profile.rank, profile.problems, profile.is_trace = files[0].rank, list(problems), True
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
        """Return the step of each moment. A device runs behind the host, so its later tasks belong to the last step."""
        numbers = self._numbers[np.searchsorted(self._starts, moments, "right")]
        return np.where(is_on_host & (moments > self._end), NO_STEP, numbers)


class _Launches:
    """When, and inside which operator, each task was launched."""

    def __init__(self, by_lane: dict[Lane, Links], threads: dict[Lane, HostThread]) -> None:
        numbers, moments, contexts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
        while by_lane:
            lane, links = by_lane.popitem()
            numbers.append(np.asarray(links.numbers))
            moments.append(own := np.asarray(links.moments))
            for (part,) in in_chunks(own):
                contexts.append(threads[lane].contexts_at(part) if lane in threads else np.zeros(len(part), np.int32))
        threads.clear()  # the host's events take most of the memory, and are not needed again
        self._numbers: Array = np.concatenate(numbers)
        self._moments: Array = np.concatenate(moments)
        self._contexts: Array = np.concatenate(contexts)
        del numbers, moments, contexts
        order = np.argsort(self._numbers, kind="stable")
        for column in (self._numbers, self._moments, self._contexts):
            column[:] = column[order]

    def find(self, links: Array, starts: Array) -> tuple[Array, Array, Array]:
        """Return for each task whether its launch is known, the launch's time or else its start, and the context."""
        places, is_known = look_up(self._numbers, links)
        if not is_known.any():
            return is_known, starts, np.zeros(len(starts), np.int32)
        return is_known, np.where(is_known, self._moments[places], starts), self._contexts[places] * is_known


def _gpu_streams(events: TraceEvents, names: list[str]) -> Iterator[Stream]:
    def work_of(is_copy: bool, number: int) -> Work:
        return gpu_work(names[number], is_copy)

    for is_copy, tracks in ((False, events.kernels), (True, events.copies)):
        describe = partial(work_of, is_copy)
        for lane, track in tracks.items():
            if track.starts:
                yield Stream(lane[0], *track.columns(), np.asarray(events.correlations[is_copy, lane]), describe)


def _add_device_tasks(
    profile: Profile, streams: list[Stream], launches: _Launches, contexts: Contexts, steps: _Steps
) -> None:
    works: list[Work | None] = []
    builder, overruns = ProfileBuilder(profile, works), Overruns(_COARSEST_START)
    described = cache(lambda describe, number: describe(number))
    for stream in streams:
        columns = stream.starts, overruns.shorten(stream.starts, stream.lengths, stream.is_serial), stream.names
        for starts, lengths, numbers, links in in_chunks(*columns, stream.links):
            is_known, moments, launchers = launches.find(links, starts)
            names, own_contexts, places = find_distinct_pairs(numbers, launchers)
            found = zip((described(stream.describe, name) for name in names), own_contexts, strict=True)
            works[:] = [work and work._replace(launched_by=contexts.launcher(context)) for work, context in found]
            builder.add(Tasks(starts, lengths, places, steps.at(moments, is_known)))
    overruns.add_note_to(builder.finish())


def _host_profile(path: Path, threads: list[HostThread], contexts: Contexts, steps: _Steps) -> Profile:
    works = [host_work(name)._replace(launched_by=contexts.launcher(n)) for n, (name, _) in enumerate(contexts.entries)]
    has_gloo = any(work.name.startswith("gloo:") for work in works)  # then a c10d operator only queues the collective
    counted = [None if has_gloo and work.name.startswith("c10d::") else work for work in works]
    builder = ProfileBuilder(Profile(path, Platform.HOST), counted)
    for thread in threads:
        columns = thread.starts, thread.lengths, thread.contexts, thread.own_times()
        for starts, lengths, numbers, own_times in in_chunks(*columns):
            builder.add(Tasks(starts, lengths, numbers, steps.at(starts, True), own_times))
    return builder.finish()
