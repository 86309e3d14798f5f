"""A pair of contents is read once, however many hard links name it, and the results stay the same."""

import os

import numpy as np
import pytest
from dump_builder import record_pair

from msprobe.comparison.measure.resume import ResumablePool, ResumeFolder
from msprobe.comparison.request import Request
from msprobe.comparison.results import Verdict
from msprobe.core.pools.in_process import InProcessPool
from msprobe.core.pools.pool import Failure
from msprobe.diagnosis.own_error import groups
from msprobe.pipeline.stages import Run

CALLS = 4
RANDOM = np.random.default_rng(0)
WEIGHT, INPUTS = RANDOM.standard_normal((256, 256), np.float32), RANDOM.standard_normal((CALLS, 1, 256), np.float32)


def record(builder, is_target):
    for number, x in enumerate(INPUTS):
        y = x @ WEIGHT.T * np.float32(1.01 if is_target else 1)
        dtype = np.float16 if is_target else np.float32
        builder.forward(
            f"Functional.linear.{number}.forward", [x.astype(dtype), WEIGHT.astype(dtype)], [y.astype(dtype)]
        )


def weight_file(side, number):
    return side / "dump_tensor_data" / f"Functional.linear.{number}.forward.input.1.npy"


def link_weights(*sides):
    for side in sides:
        for number in range(1, CALLS):
            weight_file(side, number).unlink()
            os.link(weight_file(side, 0), weight_file(side, number))


def compare(target, bench, pool=None):
    (table,) = Run(Request(target, bench)).tables(pool or InProcessPool(), lambda *_: None)
    return list(table.rows())


def outcome(rows):
    return [(row.difference, row.own_error, row.verdict, row.reason) for row in rows]


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().removeprefix("rchar:"))


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux to count the bytes")
def test_a_linked_weight_is_read_once_to_measure_it_and_to_compute_its_calls_again(tmp_path):
    sides = record_pair(tmp_path, record)
    with_copies = compare(*sides)
    link_weights(*sides)

    before = bytes_read()
    with_links = compare(*sides)

    assert bytes_read() - before < 1.5 * (WEIGHT.nbytes + WEIGHT.nbytes // 2)
    assert outcome(with_links) == outcome(with_copies)
    assert sum(row.own_error is not None for row in with_links) == CALLS


def test_a_file_with_the_statistics_of_the_linked_ones_is_still_read(tmp_path):
    target, bench = record_pair(tmp_path, record)
    link_weights(target, bench)
    weight_file(target, 1).unlink()
    np.save(weight_file(target, 1), WEIGHT[::-1].astype(np.float16))

    weights = compare(target, bench)[1::3]

    assert [row.verdict is Verdict.ERROR for row in weights[:2]] == [False, True]


def test_each_link_to_a_damaged_file_is_reported_under_its_own_name(tmp_path):
    target, bench = record_pair(tmp_path, record)
    link_weights(target, bench)
    os.truncate(weight_file(target, 0), 1000)

    for row in compare(target, bench)[1::3]:
        assert row.verdict is Verdict.ERROR and row.target.file in row.reason


def test_calls_that_are_too_large_to_keep_in_memory_give_the_same_results(tmp_path, monkeypatch):
    sides = record_pair(tmp_path, record)
    link_weights(*sides)
    in_groups = compare(*sides)

    monkeypatch.setattr(groups, "_MAX_KEPT_BYTES", 0)

    assert outcome(compare(*sides)) == outcome(in_groups)


class PoolThatLosesWorkers(InProcessPool):
    """Each task that computes the call `linear.2` again costs its worker."""

    def run(self, function, tasks):
        for index, result in super().run(function, tasks):
            is_lost = ".own_error." in function and "linear.2.forward.output" in repr(tasks[index].arguments)
            yield index, Failure("its worker process timed out", worker_lost=True) if is_lost else result


@pytest.mark.parametrize("is_predicted", [True, False])
def test_a_lost_worker_costs_only_the_call_that_it_was_computing(tmp_path, monkeypatch, is_predicted):
    sides = record_pair(tmp_path, record)
    link_weights(*sides)
    monkeypatch.setattr("msprobe.diagnosis.own_error.doubtful_rows._predicts_doubt", lambda row: is_predicted)

    results = compare(*sides, PoolThatLosesWorkers())[2::3]

    assert [row.own_error is None for row in results] == [False, False, True, False]
    assert [row.unreadable is not None for row in results] == [False, False, True, False]


def test_a_resumed_run_takes_over_what_was_computed_again(tmp_path):
    sides = record_pair(tmp_path, record)
    link_weights(*sides)
    first, second = (ResumablePool(InProcessPool(), ResumeFolder(tmp_path, *sides, resumes=True)) for _ in range(2))

    whole, resumed = compare(*sides, first), compare(*sides, second)

    assert (first.reused, second.reused) == (0, 1)
    assert repr(outcome(resumed)) == repr(outcome(whole))
