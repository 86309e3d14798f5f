"""Copies of a parameter on several ranks must stay equal, and shards, experts and stages are no copies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", minversion="2.6")

from long_runs import replicated_trainings
from long_runs.replicated_trainings import AT, STEPS

import msprobe
from msprobe.dump.curves.checksums import are_known_equal
from msprobe.dump.curves.find_runs import open_run

pytestmark = pytest.mark.slow
NORM = "Optimizer.1.LayerNorm.parameters_grad.0.weight"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, tests = tmp_path_factory.mktemp("runs"), Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tests, tests.parent)))}
    subprocess.run([sys.executable, replicated_trainings.__file__, folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize(
    ("scene", "copies"),
    {
        "data_parallel": 8,
        "reduced_inside_the_step": 8,
        "tensor_parallel": 6,
        "expert_parallel": 6,
        "copied_experts": 4,
        "fully_sharded": 0,
        "pipeline": 0,
    }.items(),
)
def test_a_healthy_layout_passes(runs, scene, copies):
    result = msprobe.check_run(runs / scene)

    assert result.verdict == "pass" and f"the copies of {copies} parameters" in repr(result), result


@pytest.mark.parametrize(
    ("scene", "step", "rank", "row"),
    [
        ("never_reduced", 0, 0, NORM),
        ("reduction_stops", AT, 0, NORM),
        ("gradients_only", AT, 0, NORM),
        ("wrong_update", AT, 0, "Optimizer.step.2.weight.update"),
        ("wrong_last_update", STEPS - 1, 0, "Optimizer.step.2.weight.update"),
        ("overwritten", AT, 2, "Weights.2.weight"),
        ("never_broadcast", 0, 0, "Weights.0.weight"),
    ],
)
def test_a_drift_is_named_at_its_step_and_rank(runs, scene, step, rank, row):
    (finding,) = msprobe.check_run(runs / scene).findings

    assert (finding.kind, finding.step, finding.rank, finding.row) == ("drifted replica", step, rank, row)


def test_a_comparison_reports_a_drift_that_both_sides_share(runs, tmp_path):
    result = msprobe.compare(runs / "wrong_update", runs / "wrong_update", tmp_path)

    assert [(each.kind, each.step, each.wrong_side) for each in result.findings] == [
        ("drifted replica", AT, side) for side in ("target", "bench")
    ]
    assert msprobe.compare(runs / "data_parallel", runs / "data_parallel").verdict == "pass"


def test_equal_copies_are_read_once(runs):
    ranks, _ = open_run(runs / "data_parallel")
    steps, names = ranks[0].description.steps, {"0.weight"}

    assert not are_known_equal(ranks[0], ranks[1], names, steps)
    for curves in ranks.values():
        curves.read(steps)
    ranks[0].read(steps[:2])
    assert are_known_equal(ranks[0], ranks[1], names, steps)


@pytest.mark.parametrize(("step", "verdict"), [(AT - 1, "pass"), (AT, "error")])
def test_a_drift_after_the_chosen_steps_is_no_finding(runs, step, verdict):
    assert msprobe.compare(runs / "wrong_update", runs / "wrong_update", steps=[step]).verdict == verdict


def test_a_missing_rank_makes_the_run_incomplete(runs, tmp_path):
    shutil.copytree(runs / "data_parallel", tmp_path / "run", ignore=shutil.ignore_patterns("rank1"))

    assert "no steps of rank 1" in msprobe.check_run(tmp_path / "run").incomplete[0]
