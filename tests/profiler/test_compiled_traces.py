"""The C code that reads traces gives the same as its twins in Python."""

import sys
from random import Random

import numpy as np
import pytest
from hard_use.mutations import VALUES
from hypothesis import given, settings
from hypothesis import strategies as st
from profiles import span

from msprobe.profiler.readers.event_fields import event_from
from msprobe.profiler.readers.event_routes import Router
from msprobe.profiler.readers.host import Contexts, nest_in_numpy
from msprobe.profiler.readers.trace_events import TraceEvents

pytest.importorskip("msprobe.profiler.readers._event_routes")
nest_in_c = pytest.importorskip("msprobe.profiler.readers._host").nest_in_c

EVENTS = [
    span("aten::add", "cpu_op", 1, 2),
    span("ProfilerStep#1", "user_annotation", 1, 2),
    span("gemm", "kernel", 1.5, 2.5, correlation=7),
    span("cudaLaunchKernel", "cuda_runtime", 1, 2, correlation=7),
    span("Add", None, "7.5", 2, **{"Task Type": "AI_CORE", "Subtask Id": 2, "connection_id": 4}),
    {"ph": "s", "cat": "async_npu", "ts": "1.000", "id": 5},
    {"ph": "M", "name": "thread_name", "args": {"name": "Plane 0"}},
]
FIELDS = ["ph", "cat", "pid", "tid", "name", "ts", "dur", "id", "args"]
ARGUMENTS = ["correlation", "connection_id", "Task Type", "task type", "Subtask Id"]
LIMITS = [0, 2**31, 2**32, 10**12, 2**53, 2**62 // 1000, 2**61, 2**63, 2**64]
WHOLE = [sign * (limit + offset) for limit in LIMITS for offset in range(-2, 3) for sign in (1, -1)]
TEXTS = [f"{whole}{fraction}" for whole in WHOLE for fraction in ("", ".", ".5", ".903", ".904", ".12345", ".1\t")]
ODD = [*VALUES, *WHOLE, *map(float, WHOLE), "é", "a" * 40, "a" * 39 + "b", "1\0", ".5", "1.2.3", "0" * 5000]


def routed(add, events):
    """The damaged events, and all that the others leave behind, in its order."""
    trace = TraceEvents()
    damaged = add(Router(trace._choose_route), events)
    tables = [[(key, getattr(own, "__dict__", own)) for key, own in table.items()] for table in vars(trace).values()]
    return damaged, tables


def assert_same_in_c(events):
    events = list(map(event_from, events))
    assert routed(Router.add, events) == routed(Router.add_in_python, events)


@pytest.mark.parametrize("field", [*FIELDS, *ARGUMENTS])
def test_any_value_of_a_field_is_read_the_same(field):
    def changed(event, value):
        return event | ({field: value} if field in FIELDS else {"args": event.get("args", {}) | {field: value}})

    values = [*ODD, *TEXTS] if field == "ts" else ODD
    assert_same_in_c([changed(event, value) for value in values * 2 for event in EVENTS])


NUMBERS = st.floats() | st.floats(0, 1e6) | st.integers() | st.text("0123456789. -", max_size=22)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), NUMBERS, NUMBERS, st.integers(0, 3))))
def test_times_are_read_the_same(changes):
    assert_same_in_c([event | {"ts": start, "dur": length, "tid": thread} for event, start, length, thread in changes])


def test_reading_holds_on_to_nothing():
    trace, events = TraceEvents(), [event_from(event | {"ts": ts}) for event in EVENTS for ts in (1, " 1", "x")] * 100
    router = Router(trace._choose_route)
    router.add(events)
    watched = [*events, *router.values(), *(route.columns for route in router.values() if route.columns)]
    before = list(map(sys.getrefcount, watched))

    router.add(events)

    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.parametrize("seed", range(20))
def test_events_are_nested_the_same(seed):
    random, count = Random(seed), seed**2
    starts = np.sort(np.array([17 * 10**17 + random.randrange(200) * 500 for _ in range(count)], np.int64))
    lengths = np.array([random.choice([0, 0.001, 1, 2, 5.3, 40]) for _ in range(count)], float)
    names = [random.randrange(4) for _ in range(count)]

    def nested(nest):
        contexts = Contexts(["aten::add", "aten::mul", "aten::view", "forward"])
        numbers, parents = np.array(names, np.int32), np.empty(count, np.int32)
        nest(starts, lengths, numbers, parents, contexts.number_of)
        return numbers.tolist(), parents.tolist(), contexts.entries

    assert nested(nest_in_c) == nested(nest_in_numpy)
