"""`msprobe record --task monitor` on scripts that know nothing of msprobe."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from command import run

pytest.importorskip("torch")

from recordings import since
from watched_trainings import Run

SCRIPT = Path(__file__).with_name("scripts") / "many_loops.py"


@pytest.mark.slow
@since("2.3")
def test_a_monitored_step_is_the_one_that_record_gives_that_number(tmp_path, capfd):
    command = ["--", sys.executable, SCRIPT]
    ran = run("record", "--task", "monitor", "-o", tmp_path / "run", *command)
    printed = capfd.readouterr().out
    run("record", "--step", "all", "--level", "L0", "-o", tmp_path / "dump", *command)
    monitored = Run(tmp_path / "run")

    assert (ran.status, ran.stderr) == (0, "")
    assert printed == runpy.run_path(str(SCRIPT))["train_all"]()
    assert len(monitored.steps) == len(list(tmp_path.glob("dump/step*"))) > 7
    assert monitored.names("output") == ["0", "model1", "model2"] and monitored.block.is_skipped[1]
    assert monitored.elements("output", "0")[0] == monitored.elements("output", "model1")[4] * 2
    for step in monitored.steps:
        (dump,) = tmp_path.glob(f"dump/step{step}/*/dump.json")
        calls = {name: call for name, call in json.loads(dump.read_text())["data"].items() if "input_args" in call}
        first = next(iter(calls)).rpartition(".")[0]
        squares = sum(call["input_args"][0]["Norm"] ** 2 for name, call in calls.items() if name.startswith(first))
        assert monitored.norms("batch", "input")[step] == pytest.approx(squares**0.5)


def test_a_command_that_trains_nothing_is_explained(tmp_path):
    ran = run("record", "--task", "monitor", "-o", tmp_path, "--", sys.executable, "-c", "pass")

    assert "nothing was recorded" in ran.stderr and "never imported PyTorch" in ran.stderr


def test_the_options_of_a_dump_are_refused(tmp_path):
    ran = run("record", "--task", "monitor", "--step", "3", "-o", tmp_path, "--", "python")

    assert ran.status == 2 and "--step does not apply" in ran.stderr
