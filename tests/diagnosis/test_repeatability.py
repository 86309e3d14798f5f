"""Two recordings of one side: the first call that does not repeat, and the switch that may end that."""

import json

import pytest
from recorded_runs import Kernel, normal, torch

import msprobe


def one_step_up(tensor):
    """What another order of atomic additions does."""
    return torch.nextafter(tensor, tensor + 1)


def train():
    table, weight = normal(40, 16).requires_grad_(), normal(16, 16, seed=1).requires_grad_()
    torch.tanh(torch.nn.functional.embedding(torch.arange(30) % 7, table) @ weight).sum().backward()


def on_kernel(operator):
    def work():
        with Kernel(one_step_up, operator):
            train()

    return work


@pytest.mark.parametrize("task", ["tensor", "statistics"])
@pytest.mark.parametrize(
    ("operator", "call"), [("mm", "matmul__.0.forward"), ("embedding_dense_backward", "embedding.0.backward")]
)
def test_the_first_call_that_does_not_repeat_is_named(runs, task, operator, call):
    dumps = runs.record(on_kernel(operator), task=task), runs.record(train, task=task)

    asked, unasked = msprobe.compare(*dumps, repeated=True, jobs=1), runs.compare(*dumps).summary

    (finding,) = asked.findings
    assert finding.call.endswith(call) and finding.kind == "non-determinism"
    assert "torch.use_deterministic_algorithms(True)" in finding.message
    assert unasked.verdict == "pass" and call in unasked.repeatability[0]


def test_a_run_that_repeats_passes(runs):
    comparison = msprobe.compare(runs.record(train), runs.record(train), repeated=True, jobs=1)

    assert comparison.verdict == "pass" and "determinism" not in str(comparison)


def with_environment(dump, **settings):
    (path,) = dump.rglob("dump.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"environment": content["environment"] | settings}))
    return dump


def test_two_devices_are_not_asked_to_repeat_each_other(runs):
    target = with_environment(runs.record(on_kernel("mm"), task="statistics"), device="npu: 910B")

    assert runs.compare(target, runs.record(train, task="statistics")).summary.repeatability == []


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"device": "cuda: any"}, "try the environment variable CUBLAS_WORKSPACE_CONFIG=:4096:8, and then torch.use_"),
        (
            {"device": "npu: any", "CLOSE_MATMUL_K_SHIFT": "1", "deterministic_algorithms": True},
            "try torch.npu.set_deterministic_level(2)",
        ),
    ],
)
def test_the_switches_are_those_of_the_device_that_are_not_on_yet(runs, monkeypatch, settings, advice):
    for variable in ("CUBLAS_WORKSPACE_CONFIG", "CLOSE_MATMUL_K_SHIFT"):  # `seed_all` in an earlier test sets them
        monkeypatch.delenv(variable, raising=False)
    dumps = (with_environment(runs.record(work, task="statistics"), **settings) for work in (on_kernel("mm"), train))

    assert advice in runs.compare(*dumps).summary.repeatability[0]


def test_a_call_that_draws_other_numbers_needs_a_seed(runs):
    dumps = [runs.record(lambda: torch.nn.functional.dropout(normal(20, 20)), task="statistics") for _ in range(2)]

    (finding,) = msprobe.compare(*dumps, repeated=True, jobs=1).findings

    assert finding.call == "Functional.dropout.0.forward" and "seed_all()" in finding.message


def test_dumps_that_are_no_two_recordings_of_one_side_prove_nothing(runs):
    wide, narrow = (runs.record(lambda d=d: normal(8, 8).to(d).tanh()) for d in (torch.float32, torch.bfloat16))

    for target, words in (wide, "the same dump"), (narrow, "torch.bfloat16 in the target"):
        comparison = msprobe.compare(target, wide, repeated=True, jobs=1)
        assert comparison.verdict == "error" and words in comparison.incomplete[0]
        assert "determinism" not in f"{comparison} {msprobe.compare(target, wide, jobs=1)}"


def test_another_argument_is_no_sign_of_non_determinism(runs):
    dumps = (
        runs.record(lambda how=how: torch.nn.functional.gelu(normal(9, 9), approximate=how)) for how in ("tanh", "none")
    )

    summary = runs.compare(*dumps).summary

    assert (summary.findings[0].kind, summary.repeatability) == ("another argument", [])
