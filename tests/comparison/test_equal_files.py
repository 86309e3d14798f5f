"""A pair of contents is read once, however many hard links name it, and the results stay the same."""

import os

import numpy as np
import pytest
from dump_builder import record_pair

from msprobe.comparison.request import Request
from msprobe.comparison.results import Verdict
from msprobe.core.pools.in_process import InProcessPool
from msprobe.pipeline.stages import Run

CALLS = 4
RANDOM = np.random.default_rng(0)
WEIGHT, INPUTS = RANDOM.standard_normal((128, 128), np.float32), RANDOM.standard_normal((CALLS, 1, 128), np.float32)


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


def compare(target, bench):
    (table,) = Run(Request(target, bench)).tables(InProcessPool(), lambda *_: None)
    return list(table.rows())


def outcome(rows):
    return [(row.difference, row.own_error, row.verdict, row.reason) for row in rows]


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().removeprefix("rchar:"))


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux to count the bytes")
def test_a_linked_weight_is_read_once_to_measure_it_and_once_to_compute_its_calls_again(tmp_path):
    sides = record_pair(tmp_path, record)
    with_copies = compare(*sides)
    link_weights(*sides)

    before = bytes_read()
    with_links = compare(*sides)

    assert bytes_read() - before < 4 * (WEIGHT.nbytes + WEIGHT.nbytes // 2)  # copies take 8 times, and all else 1.5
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
