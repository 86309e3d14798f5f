"""`msprobe compare` on monitored runs: which steps it takes, what it refuses, and what it writes."""

import json
import shlex

import pytest

pytest.importorskip("torch")

from command import run
from trainings import EVENT, STEPS, at, change_output, train

import msprobe


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "bench")
    train(folder / "clean", is_target=True)
    train(folder / "faulty", is_target=True, before_step=at(EVENT, change_output("up", lambda y: y * 2)))
    return folder


def test_the_files_hold_the_finding_and_the_course(runs, tmp_path):
    ran = run("compare", runs / "faulty", runs / "bench", "-o", tmp_path, "--junit", tmp_path / "junit.xml")

    summary = json.loads(next(tmp_path.glob("summary_*.json")).read_text())
    (finding,), gradients = summary["findings"], summary["course"]["curves"]["gradients"]
    assert ran.status == 1
    assert f"the runs part at step {EVENT}, in the forward stage" in ran.stdout
    assert shlex.split(finding["repro"])[:6] == ["msprobe", "record", "--task", "tensor", "--step", str(EVENT)]
    assert max(gradients[:EVENT]) < 1e-5 < 0.1 < min(gradients[EVENT:])
    assert "Module.up.Linear.forward.0.output.0" in (tmp_path / "junit.xml").read_text()


@pytest.mark.parametrize(("target", "status"), [("clean", 0), ("faulty", 1)])
def test_the_gate_gives_the_saved_result_the_same_verdict(runs, tmp_path, target, status):
    compared = run("compare", runs / target, runs / "bench", "-o", tmp_path)

    assert (compared.status, run("gate", tmp_path).status) == (status, status)


def test_a_policy_that_accepts_the_finding_gives_no_pass_for_the_later_steps(runs, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text('version: 1\naccept:\n  - {match: "Module.up.*", reason: known}\n')

    result = msprobe.compare(runs / "faulty", runs / "bench", policy=policy)

    assert (result.verdict, result.findings) == ("warning", [])
    assert f"the steps after step {EVENT} are not judged" in str(result)


def test_chosen_steps_are_judged_with_the_past_of_the_others(runs):
    def compare(*steps):
        return msprobe.compare(runs / "faulty", runs / "bench", steps=range(*steps))

    assert compare(2, EVENT).verdict == "pass"
    assert [finding.step for finding in compare(EVENT, EVENT + 2).findings] == [EVENT]
    assert compare(STEPS - 1, STEPS + 2).incomplete == [f"not both sides have steps {STEPS} to {STEPS + 1}"]


def test_a_run_that_goes_on_is_a_warning_and_one_that_crashed_is_incomplete(runs, tmp_path):
    seen = []
    with pytest.raises(ZeroDivisionError):
        look_and_crash = at(5, lambda _: seen.append(msprobe.compare(tmp_path, runs / "bench")) or 1 / 0)
        train(tmp_path, before_step=look_and_crash)

    assert (seen[0].verdict, seen[0].incomplete) == ("warning", [])
    assert f"only the bench has steps 5 to {STEPS - 1}" in str(seen[0])
    assert "ends after step 4, because the training raised" in msprobe.compare(tmp_path, runs / "bench").incomplete[0]


def test_the_result_does_not_depend_on_how_many_steps_are_read_at_once(runs, monkeypatch):
    whole = msprobe.compare(runs / "faulty", runs / "bench")
    monkeypatch.setattr("msprobe.comparison.long_runs.distances._CELLS_AT_ONCE", 1)

    in_blocks = msprobe.compare(runs / "faulty", runs / "bench")

    assert str(in_blocks) == str(whole)
    assert in_blocks.to_dataframe().equals(whole.to_dataframe())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "."], "is none"),
        (["absent", "bench"], "does not exist"),
        (["clean", "bench", "--replay"], "--replay is for dumps"),
        (["clean", "bench", "--step", "900"], "no chosen step is on both sides"),
        (["clean", "bench", "--rank", "3"], "no steps of rank 3"),
    ],
)
def test_what_cannot_be_compared_is_refused(runs, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(runs)

    ran = run("compare", *words, "-o", tmp_path / "out")

    assert (ran.status, (tmp_path / "out").exists()) == (2, False)
    assert message in ran.stderr
