"""The callback for the Hugging Face `Trainer`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from recordings import Recording

from msprobe import UserError

pytestmark = pytest.mark.slow


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(Path(__file__).parents[1] / "launcher/scripts/trainer.py"))
    return names["make_trainer"], names["results_of"]


def callback_for(debugger):
    from msprobe.integrations.huggingface import RecordingCallback  # it takes seconds to import

    return RecordingCallback(debugger)


def test_a_step_holds_the_batches_of_one_update_and_changes_nothing(script, configure, tmp_path):
    make_trainer, results_of = script
    (bare := make_trainer()).train()
    debugger = configure(common={"step": [0, 2]})
    (recorded := make_trainer([callback_for(debugger)])).train()
    debugger.close()

    assert results_of(recorded) == results_of(bare)
    assert sorted(os.listdir(tmp_path / "dump")) == ["step0", "step2"]
    for recording in (Recording(tmp_path / "dump", step) for step in (0, 2)):
        assert sum(name.startswith("Module.lm_head.Linear.forward") for name in recording.names) == 3
        assert not {"incomplete", "omitted"} & set(recording.header)
        assert not any("adamw" in name for name in recording.names)


def test_a_resumed_run_goes_on_counting(script, configure, tmp_path):
    make_trainer, _ = script
    make_trainer(save_strategy="steps", save_steps=2).train()
    make_trainer([callback_for(configure())]).train(resume_from_checkpoint="checkpoints/checkpoint-2")

    assert os.listdir(tmp_path / "dump") == ["step2"]


def test_a_monitored_run_is_numbered_by_the_global_step_through_a_resume(script, tmp_path):
    from watched_trainings import Run

    from msprobe.integrations.huggingface import MonitorCallback

    make_trainer, results_of = script
    (bare := make_trainer()).train()
    (watched := make_trainer([MonitorCallback("run")], save_strategy="steps", save_steps=2)).train()
    whole = Run(tmp_path / "run")
    for folder in ("run", "new"):
        make_trainer([MonitorCallback(folder)]).train(resume_from_checkpoint="checkpoints/checkpoint-2")

    assert results_of(watched) == results_of(bare)
    assert (whole.steps, whole.block.passes.tolist(), whole.description.omissions) == ([0, 1, 2], [3, 3, 3], [])
    assert whole.losses == pytest.approx([entry["loss"] for entry in bare.state.log_history if "loss" in entry])
    assert (Run(tmp_path / "run").steps, Run(tmp_path / "new").steps) == ([0, 1, 2], [2])
    assert Run(tmp_path / "run").block.sketches.tolist() == whole.block.sketches.tolist()


def test_a_config_path_in_place_of_the_debugger_is_refused():
    with pytest.raises(UserError, match="was given a str"):
        callback_for("config.json")


def test_the_rest_of_msprobe_does_not_import_transformers():
    code = "import sys, msprobe.integrations, msprobe.launcher.models; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
