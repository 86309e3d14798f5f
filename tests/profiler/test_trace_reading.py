"""A trace gives the same events and the same damage, whether it is read at once, one by one or by workers."""

import gzip
import json
import re
from random import Random

import numpy as np
import pytest
from hard_use.mutations import VALUES, mutated
from profiles import ascend_trace, gpu_trace, profile, save, span

from msprobe.core.errors import UserError
from msprobe.profiler.readers import event_routes, event_stream, host, read_profiles, timeline, trace_stretches
from msprobe.profiler.readers.host import Contexts, HostThread
from msprobe.profiler.readers.trace_events import TraceEvents

CALLS = [([f"aten::outer{n % 2}", f"aten::é{n}"], {f"Kernel{n % 3}": 20.5}) for n in range(4)]
EVENTS = [
    *gpu_trace(CALLS, steps=2)["traceEvents"],
    *(event | {"id": str(event["id"])} if "id" in event else event for event in ascend_trace(CALLS)),
    span("Iteration 1", "Iteration Time", 1.25, 5),
    span("Add", None, "7.5", "2", **{"Task Type": "AI_CORE", "Subtask Id": 1, "connection_id": 4}),
]
# Each looks like the end of an event, or is read differently by one parser than by the other.
TRAPS = ['"}, {\\"ph\\": "', '[{"a": 1}, {"b": 2}]', "NaN", "-Infinity", "1e999", "9" * 5000, '"\\ud800"', '"\t"']
TRAPS += ["[" * 5000 + "]" * 5000, '1, "ts": 3', "9" * 30, "1700000000000000.125", '"\udcff"']


def damaged_trace(random):
    events = [dict(event) for event in EVENTS]
    for _ in range(random.choice([0, 1, 3])):
        random.choice(events)[random.choice([*EVENTS[0], "id", "other"])] = random.choice([*VALUES, *["TRAP"] * 30])
    trace = random.choice([events, {"distributedInfo": {"rank": 3}, "traceEvents": events, "more": [{}, {"a": 1}]}])
    text = json.dumps(trace, indent=random.choice([None, 1]), ensure_ascii=False).replace("\ud800", "\\ud800")
    content = re.sub('"TRAP"', lambda _: random.choice(TRAPS), text).encode(errors="surrogateescape")
    for _ in range(random.choice([0, 0, 1, 3])):
        content = mutated(b" " + content, random)  # with the space, it is damaged as text and not as a tree
    content = gzip.compress(content) if random.random() < 0.2 else content
    return content[: random.randrange(len(content) + 1)] if random.random() < 0.2 else content


def plain(value):
    """The same content as lists, so that the order of keys counts."""
    if isinstance(value, dict):
        return [(key, plain(inner)) for key, inner in value.items()]
    return plain(vars(value)) if hasattr(value, "__dict__") else value


def read(path, jobs=1):
    try:
        stream = trace_stretches.read_events(path, events := TraceEvents(), jobs)
    except UserError as error:
        return error.cause
    return plain(events), stream.problems, stream.rank


def test_parsing_a_window_at_once_gives_the_same_as_one_event_at_a_time(tmp_path, monkeypatch):
    for seed in range(150):
        random = Random(seed)
        path = save(tmp_path / "trace.json", damaged_trace(random))
        monkeypatch.setattr(event_stream, "_WINDOW", random.choice([1500, 4000, 1 << 18]))
        monkeypatch.setattr(event_routes, "_MAX_KINDS", random.choice([3, 1000]))

        with monkeypatch.context() as patch:
            patch.setattr(event_routes, "IS_COMPILED", False)
            patch.setattr(event_stream, "_UP_TO_LAST_EVENT", re.compile("(?!)"))
            one_by_one = read(path)

        assert read(path) == one_by_one, f"seed {seed}"


def test_a_sound_trace_is_parsed_at_once_but_for_its_last_event(tmp_path):
    stream = event_stream.EventStream(save(tmp_path / "trace.json", json.dumps(EVENTS, indent=1)))

    assert [len(events) for events in stream] == [len(EVENTS) - 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text,
        lambda text: text[: len(text) * 2 // 3],
        lambda text: text.replace('"dur": 86', '"dur": -1'),
        lambda text: text.replace('"Computing"', '"x", "y": [' + '{"a": 1}, ' * 200 + "{}]"),
    ],
    ids=["whole", "cut", "bad events", "wrong guesses"],
)
def test_workers_read_the_same_as_one_process(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(trace_stretches, "STRETCH", 1000)
    trace = {"distributedInfo": {"rank": 3}, "traceEvents": EVENTS}
    path = save(tmp_path / "trace.json", damage(json.dumps(trace, indent=1, ensure_ascii=False)))

    assert read(path, jobs=2) == read(path)
    assert trace_stretches.read_stretch(path, *trace_stretches._guess_event_ends(path)[:2])


@pytest.mark.slow
def test_ranks_that_workers_read_give_the_same_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(read_profiles, "WORTH_WORKERS", 0)
    for rank in range(3):
        save(tmp_path / f"rank{rank}.trace.json", gpu_trace(CALLS[rank:], steps=2, rank=rank))
    save(tmp_path / "rank3.trace.json", "damaged")

    (alone, expected), (ran, result) = (profile("summary", tmp_path, "--jobs", jobs) for jobs in (1, 2))

    assert (ran.status, result) == (alone.status, expected)
    assert "rank3.trace.json is not a Chrome trace" in result["incomplete"][0]


@pytest.mark.parametrize("numbers", [[], [5], [3, -1, 3, 0, -1], [2**31 - 1, -1, 7], [2**40 + 1, 2**40, 2**40 + 1]])
def test_distinct_numbers_are_found_as_by_sorting(numbers):
    found = timeline.find_distinct(np.array(numbers, np.int64))

    assert [part.tolist() for part in found] == [part.tolist() for part in np.unique(numbers, return_inverse=True)]


@pytest.mark.parametrize("chunk", [7, 1000])
def test_an_operator_lies_in_the_nearest_earlier_one_that_covers_its_middle(monkeypatch, chunk):
    monkeypatch.setattr(host, "_nest", host.nest_in_numpy)
    monkeypatch.setattr(timeline, "CHUNK", chunk)
    random, track = Random(0), timeline.Track()
    for _ in range(300):
        track.add(random.randrange(200) * 1000, random.choice([0, 1, 2, 5, 40]), 0)

    thread = HostThread(track, Contexts(["aten::add"]))

    ends, middles = (thread.starts + thread.lengths * scale for scale in (1000, 500))
    assert thread.parents.tolist() == [max(np.flatnonzero(ends[:n] > middles[n]), default=-1) for n in range(300)]
