"""The config files of `TrainerMon` and `TrainerMonitorV2`, and what is refused of mindstudio-probe's monitors."""

import json

import pytest
from command import run

import msprobe.mindspore
from msprobe.core.errors import UserError
from msprobe.pytorch import TrainerMon

GRADIENTS = {"wg_distribution": True}


@pytest.mark.parametrize(
    ("config", "status", "words"),
    [
        (GRADIENTS | {"collect_times": 1e8, "_comment": "", "targets": {"a": {"input": "x"}}}, 0, "for TrainerMon\n"),
        ({"monitors": {"module": {}}, "rank": 0}, 0, "for TrainerMonitorV2\n"),
        ({"wg_distrbution": True}, 2, 'did you mean "wg_distribution"?'),
        (GRADIENTS | {"cc_distribution": {"enabled": True}}, 2, 'did you mean "enable"?'),
        (GRADIENTS | {"alert": {"rules": [{"rule_name": "AnomalyNaN"}]}}, 2, 'did you mean "AnomalyNan"?'),
        (GRADIENTS | {"alert": {"rules": [{"rule_name": "AnomalyTurbulence"}]}}, 2, "has no threshold"),
        (GRADIENTS | {"l2_targets": {"linear": []}}, 2, 'did you mean "linear_hook"?'),
        (GRADIENTS | {"step_interval": 0}, 2, "make it 1 or more"),
        (GRADIENTS | {"ops": ["nrom"]}, 0, 'did you mean "norm"?'),
        (GRADIENTS | {"format": "tensorboard"}, 0, "csv2tensorboard_by_step"),
        (GRADIENTS | {"owner": "me"}, 0, "there is no such key"),
        ({"targets": {}}, 0, "nothing is recorded"),
        ({"monitors": {"weight_grads": {"enabled": True}}}, 2, 'did you mean "weight_grad"?'),
        ({"monitors": {"weight_grad": {}}}, 0, "nothing is recorded"),
        ({"monitors": {"module": {}}, "framework": "ms"}, 2, "only PyTorch"),
        ({"task": "tensor", "rank": [0], "dump_path": "out"}, 0, "for the task tensor"),
    ],
)
def test_validate_says_what_would_go_unnoticed(tmp_path, config, status, words):
    (tmp_path / "config.json").write_text(json.dumps(config))

    ran = run("config", "validate", tmp_path / "config.json")

    assert ran.status == status and words in ran.stdout


def test_a_misspelt_key_is_refused_before_the_training_starts(tmp_path):
    (tmp_path / "config.json").write_text('{"wg_distrbution": true}')

    with pytest.raises(UserError, match='did you mean "wg_distribution"'):
        TrainerMon(tmp_path / "config.json")


def test_what_is_left_out_names_its_replacement():
    assert "msprobe compare" in run("data2db", "--db", "out", "--data", "run").stderr
    with pytest.raises(UserError, match="PrecisionDebugger"):
        msprobe.mindspore.TrainerMon("config.json")
