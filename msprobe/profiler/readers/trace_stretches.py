"""Reading one large trace with several processes, each of which takes a stretch of the file at a time.

Where an event ends is only guessed. The guess is right if every stretch before it reads without a flaw. From the first
stretch with a flaw on, the file is left to the caller, so damage is counted and described as in a small file.
"""

import json
import math
import re
from itertools import pairwise
from pathlib import Path

from msprobe.core.files.reading import reading_from
from msprobe.core.pools.pool import BATCH_BYTES, Task, WorkerPool
from msprobe.profiler.readers.event_stream import EventStream, Place
from msprobe.profiler.readers.trace_events import TraceEvents

STRETCH = 16 << 20  # bytes
_FEWEST_STRETCHES = 4  # fewer are read before a worker has started
_MOST_WORKERS = 4  # each takes about 50 MB, and with more the time goes into what follows the reading
_SEARCHED = 64 << 10
_EVENT_END = re.compile(rb'\}\s*,\s*\{\s*"')


def read_events(path: Path, events: TraceEvents, jobs: int) -> EventStream:
    """Add a file's events to `events`. Return the stream that read its end, which has the rank and the problems."""
    ends = _guess_event_ends(path) if jobs > 1 else []
    # With the size of a whole batch, a stretch goes to its worker alone.
    tasks = [Task((path, start, end), BATCH_BYTES) for start, end in pairwise([0, *ends])]
    place, rank, arrived, wanted = Place(), None, {}, 0
    with WorkerPool(min(jobs, _MOST_WORKERS), timeout=math.inf) as pool:
        for index, result in pool.run(f"{__name__}:read_stretch", tasks):
            arrived[index] = result
            while type(arrived.get(wanted)) is tuple:  # a `Failure` is of another type
                later, characters, lines, later_rank = arrived.pop(wanted)
                events.extend(later)
                place = Place(ends[wanted], place.characters + characters, place.lines + lines)
                rank, wanted = rank if wanted else later_rank, wanted + 1
            if wanted in arrived:
                break
    stream = EventStream(path, place)
    stream.rank = rank
    events.read(stream)
    return stream


def read_stretch(path: Path, start: int, end: int) -> tuple[TraceEvents, int, int, int | None] | None:
    """Return the events between two bytes, the characters and lines that they take, and the rank. None for a flaw."""
    events, stream = TraceEvents(), EventStream(path, Place(start), end)
    events.read(stream)
    return None if stream.problems or not stream.size else (events, *stream.size, stream.rank)


def _guess_event_ends(path: Path) -> list[int]:
    """Return bytes at which an event seems to end, about a stretch apart. A compressed or small file has none."""
    ends: list[int] = []
    with reading_from(path), path.open("rb") as file:
        size, head = path.stat().st_size, file.read(4)
        if size < _FEWEST_STRETCHES * STRETCH or head.startswith(b"\x1f\x8b") or json.detect_encoding(head) != "utf-8":
            return []
        for near in range(STRETCH, size, STRETCH):
            file.seek(near)
            if match := _EVENT_END.search(file.read(min(_SEARCHED, STRETCH))):
                ends.append(near + match.start() + 1)
    return ends
