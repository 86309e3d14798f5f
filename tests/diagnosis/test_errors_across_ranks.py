"""An error is blamed on the rank where it began, whichever rank is read first."""

import numpy as np
import pytest
from dump_builder import DumpBuilder
from scenes import normal, rounded

import msprobe


def compare_ranks(folder, run, count):
    """`run(dumps, is_target)` records all ranks of one side."""
    for side in ("target", "bench"):
        dumps = [DumpBuilder(folder / side / "step0" / f"rank{rank}") for rank in range(count)]
        run(dumps, side == "target")
        for dump in dumps:
            dump.save()
    return msprobe.compare(folder / "target", folder / "bench", jobs=1)


def origins(result):
    return [(finding.rank, finding.call) for finding in result.findings]


def linear(dump, number, x, seed, factor=1.0, is_target=False):
    w = normal(32, 32, seed=seed) / 6
    y = rounded(x @ w.T, is_target) * np.float32(factor if is_target else 1)
    dump.forward(f"Functional.linear.{number}.forward", [x, w], [y])
    return y


def tensor_parallel(bad_kernel=None, bad_data=None, bad_sum=False):
    def run(dumps, is_target):
        xs = [normal(16, 32, seed=rank + 50 * (is_target and rank == bad_data)) for rank in range(3)]
        for layer in range(2):
            parts = [
                linear(dump, layer, xs[rank], 10 * layer + rank, 1.05 if (rank, layer) == bad_kernel else 1, is_target)
                for rank, dump in enumerate(dumps)
            ]
            total = sum(parts[:2] if bad_sum and is_target else parts)
            for dump, part in zip(dumps, parts, strict=True):
                dump.forward(f"Distributed.all_reduce.{layer}.forward", [part], [total])
            xs = [total] * 3

    return run


@pytest.mark.slow
@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("fault", ["kernel", "data"])
def test_the_other_ranks_inherit_through_a_collective(tmp_path, rank, fault):
    run = tensor_parallel(bad_kernel=(rank, 0)) if fault == "kernel" else tensor_parallel(bad_data=rank)
    result = compare_ranks(tmp_path, run, 3)

    rows = result.to_dataframe()
    sums = rows[rows["NPU Name"] == "Distributed.all_reduce.0.forward.output.0"]
    assert origins(result) == [(rank, "Functional.linear.0.forward")]
    assert list(sums["Origin"]) == ["inherited"] * 3
    assert result.findings[0].inherited_rows == (rows["Origin"] == "inherited").sum()


def test_a_wrong_sum_of_right_parts_is_blamed_on_the_collective(tmp_path):
    result = compare_ranks(tmp_path, tensor_parallel(bad_sum=True), 3)

    assert {call for _, call in origins(result)} == {"Distributed.all_reduce.0.forward"}


def pipeline(flow, fault=None, depth=40):
    """Each stage is deep enough to gather more rounding than one call explains."""

    def run(dumps, is_target):
        x = normal(16, 32)
        for stage, rank in enumerate(flow):
            if stage:
                dumps[rank].forward("Distributed.recv.0.forward", [None], [x])
            for layer in range(depth):
                y = x * np.float32(1 + 4e-7 * is_target + 0.05 * (is_target and (rank, layer) == fault))
                dumps[rank].forward(f"Tensor.__mul__.{layer}.forward", [x, 1.0], [y])
                x = y
            dumps[rank].forward("Distributed.send.0.forward", [x], [x])

    return run


@pytest.mark.slow
@pytest.mark.parametrize("flow", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_rounding_that_another_stage_sends_is_no_fault(tmp_path, flow):
    assert compare_ranks(tmp_path, pipeline(flow), 3).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("flow", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("rank", range(3))
def test_a_late_call_of_an_early_stage_is_blamed(tmp_path, flow, rank):
    result = compare_ranks(tmp_path, pipeline(flow, fault=(rank, 30)), 3)

    assert origins(result) == [(rank, "Tensor.__mul__.30.forward")]


def test_wrong_data_that_is_only_passed_on_is_still_blamed(tmp_path):
    def run(dumps, is_target):
        x = normal(16, 32, seed=is_target)
        dumps[1].forward("Distributed.recv.0.forward", [None], [x])
        for dump in dumps:
            dump.forward("Distributed.send.0.forward", [x], [x])

    assert origins(compare_ranks(tmp_path, run, 2)) == [(0, "Distributed.send.0.forward")]


def test_gradients_that_are_averaged_unrecorded_inherit_from_the_rank_at_fault(tmp_path):
    def run(dumps, is_target):
        gradients = [normal(16, 32, seed=rank) * np.float32(1 + 0.1 * rank * is_target) for rank in range(2)]
        for rank, dump in enumerate(dumps):
            dump.backward("Tensor.view.0.backward", [normal(16, 32, seed=rank)], [gradients[rank]])
            dump.forward("Torch.neg.0.forward", [sum(gradients) / 2], [-sum(gradients) / 2])

    assert origins(compare_ranks(tmp_path, run, 2)) == [(1, "Tensor.view.0.backward")]
