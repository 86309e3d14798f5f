"""Under data parallelism, the ranks' sketches give those of a single process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from recordings import since
from watched_trainings import Run, assert_close, make_training, train

import msprobe
from msprobe.pytorch import monitor

pytestmark = [pytest.mark.slow, since("2.6")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("runs"), Path(__file__).with_name("ranks_script.py")
    search_path = os.pathsep.join([str(script.parents[2]), *sys.path])
    subprocess.run([sys.executable, script, folder], env=os.environ | {"PYTHONPATH": search_path}, check=True)
    with monitor(*(training := make_training()), folder / "single"):
        train(*training, range(2))
    return folder


def test_replicas_have_the_whole_and_shards_add_up_to_it(runs):
    single = Run(runs / "single")
    for name in ("ddp", "zero", "fsdp_flat", "fsdp_original", "fsdp2"):
        ranks = [Run(runs / name, rank) for rank in range(2)]
        assert {key for rank in ranks for key in rank.channels} == set(single.channels), name
        assert [rank.description.omissions for rank in ranks] == [[], []]
        assert_close((ranks[0].losses + ranks[1].losses) / 2, single.losses)
        for key, channel in single.channels.items():
            if channel.group is not None:
                holders = [rank for rank in ranks if key in rank.channels]
                sketches = [rank.sketches(*key) for rank in holders]
                assert_close(np.mean(sketches, 0) if name == "ddp" else sum(sketches), single.sketches(*key), 1e-4)
                assert {rank.channels[key].shape for rank in holders} == {channel.shape}


@pytest.mark.parametrize("bench", ["single", "ddp", "fsdp2"])
@pytest.mark.parametrize("target", ["ddp", "zero", "fsdp_flat", "fsdp2"])
def test_any_two_kinds_of_data_parallelism_agree(runs, target, bench):
    result = msprobe.compare(runs / target, runs / bench)

    assert (result.findings, result.incomplete) == ([], [])
    assert result.verdict == ("warning" if bench == "single" else "pass")  # a single process has other batches
    assert result.coverage.compared >= 5 * len(list(make_training()[0].parameters()))


def test_a_fault_is_found_across_shards(runs, tmp_path):
    model, optimizer = make_training()
    with monitor(model, optimizer, tmp_path):
        train(model, optimizer, range(1))
        model[3].weight.register_hook(lambda gradient: gradient.flip(0))
        train(model, optimizer, range(1, 2))

    (finding,) = msprobe.compare(tmp_path, runs / "fsdp_flat").findings

    assert (finding.step, finding.row) == (1, "Optimizer.3.Linear.parameters_grad.0.weight")


def test_a_missing_rank_makes_the_comparison_incomplete(runs, tmp_path):
    (tmp_path / "rank0").symlink_to(runs / "ddp/rank0")

    assert "the target has no steps of rank 1" in msprobe.compare(tmp_path, runs / "ddp").incomplete[0]
