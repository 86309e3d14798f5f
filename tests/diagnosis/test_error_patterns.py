"""The kind of a finding, from what its error looks like."""

import ml_dtypes
import numpy as np
import pytest
from scenes import blamed, compare, compare_outputs, normal, rounded

from msprobe.comparison.results import Kind
from msprobe.core.pools.pool import Failure, WorkerPool

BENCH = normal(4, 32, 32)


def changed(index, value):
    target = BENCH.copy()
    target[index] = value
    return target


FAULTS = {
    "scale": (BENCH * 8, Kind.SCALE, "8 times the bench"),
    "slight scale": (BENCH * np.float32(0.999), Kind.SCALE, "(1 - 0.001) times"),
    "offset": (BENCH - np.float32(0.5), Kind.OFFSET, "minus 0.5"),
    "bias": (BENCH + normal(32, seed=3), Kind.OFFSET, "axis 2"),
    "factor by row": (BENCH * (1 + normal(4, 32, 1, seed=3) / 9), Kind.SCALE, "each row"),
    "transposed": (BENCH.swapaxes(1, 2), Kind.PERMUTED, "transposed"),
    "reversed": (BENCH[::-1], Kind.PERMUTED, "another order"),
    "zeros": (BENCH * 0, Kind.REGION, "all zeros"),
    "tail": (changed(np.s_[..., 29:], 0), Kind.REGION, "zero in [:, :, 29:32]"),
    "row": (changed(np.s_[2, 5], normal(32, seed=3)), Kind.REGION, "[2, 5, :]"),
    "element": (changed((1, 2, 3), 9), Kind.REGION, "element at [1, 2, 3]"),
    "elements": (changed(np.s_[0, 0, :6], 9), Kind.REGION, "6 elements at [0, 0, 0], [0, 0, 1]"),
    "nan": (changed((3, 0, 1), np.nan), Kind.NONFINITE, "[3, 0, 1]"),
    "bfloat16": (BENCH.astype(ml_dtypes.bfloat16).astype(np.float32), Kind.PRECISION, "bfloat16"),
    "noise": (BENCH + normal(4, 32, 32, seed=3) / 9, Kind.UNEXPLAINED, "relative error"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_with_its_place_or_size(tmp_path, fault):
    target, kind, words = FAULTS[fault]

    (finding,) = compare_outputs(tmp_path, np.ascontiguousarray(target), BENCH).findings

    assert finding.kind == kind
    assert words in finding.message


@pytest.mark.parametrize(("gap", "verdict"), [(1e-7, "warning"), (1e-2, "error")])
def test_another_winner_is_excused_only_by_a_tie(tmp_path, gap, verdict):
    scores = np.array([[0.1, 1.0, 1.0 - gap, 0.3]], np.float32)

    def record(dump, is_target):
        dump.forward("Torch.argmax.0.forward", [rounded(scores, is_target), -1], [np.array([1 + is_target])])

    assert compare(tmp_path, record).verdict == verdict


@pytest.mark.parametrize(
    ("name", "operand", "results"), [("Torch.argmax", -1, [[1], [0]]), ("Torch.gt", 0.5, [[False, True], [True] * 2])]
)
def test_a_flip_whose_scores_cannot_be_read_again_is_not_excused(tmp_path, monkeypatch, name, operand, results):
    def run(pool, function, tasks, run=WorkerPool.run):
        return (
            enumerate([Failure("MemoryError")] * len(tasks))
            if ".own_error." in function
            else run(pool, function, tasks)
        )

    def record(dump, is_target):
        scores = rounded(np.array([0.1, 1.0], np.float32), is_target)
        dump.forward(f"{name}.0.forward", [scores, operand], [np.array(results[is_target])])

    monkeypatch.setattr(WorkerPool, "run", run)
    result = compare(tmp_path, record)

    assert result.verdict == "error" and "could not be computed again: MemoryError" in result.incomplete[0]


@pytest.mark.parametrize(("is_sorted", "is_blamed"), [(False, False), (True, True)])
def test_the_top_k_may_come_in_any_order_where_none_was_asked_for(tmp_path, is_sorted, is_blamed):
    scores = normal(8, 16)

    def record(dump, is_target):
        indices = np.argsort(-scores)[:, :3][:, :: -1 if is_target else 1].copy()
        values = np.take_along_axis(scores, indices, -1)
        dump.forward("Torch.topk.0.forward", [scores, 3], [values, indices], {"sorted": is_sorted})

    assert bool(blamed(compare(tmp_path, record))) == is_blamed


@pytest.mark.parametrize("name", ["Tensor.__gt__", "Torch.floor"])
@pytest.mark.parametrize(("place", "verdict"), [((0, 0), "warning"), ((5, 5), "error")])
def test_a_flip_is_excused_only_at_the_threshold(tmp_path, name, place, verdict):
    x = normal(64, 64)
    x[0, 0], x[5, 5] = -1e-9, -0.3

    def record(dump, is_target):
        own = rounded(x, is_target).copy()
        own[0, 0] = 1e-9 if is_target else -1e-9
        arguments, result = ([0], own > 0) if "gt" in name else ([], np.floor(own))
        if is_target:
            result[place] = 1 if "gt" in name else 0
        dump.forward(f"{name}.0.forward", [own, *arguments], [result])

    assert compare(tmp_path, record).verdict == verdict
