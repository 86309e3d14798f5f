"""The gradients that the optimizer gets, in one process: sums over micro-batches, and clipping."""

import contextlib
import json

import pytest
from recorded_runs import Kernel, normal, torch

from msprobe.diagnosis.nonfinite.search_dump import find_anomalies

nn = torch.nn
pytestmark = pytest.mark.slow


def train(runs, noise=0.0, before_update=None, kernel=None, signs=(1, 1), dtype=torch.float32, clip=None, **settings):
    """`noise` disturbs the products, as another device's rounding does."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    rounding = Kernel(lambda y: y.float() * (1 + noise * torch.randn(y.shape)), "mm", "addmm")

    def work():
        for number, sign in enumerate(signs):
            # With opposite signs, the micro-batches' gradients all but cancel.
            x = normal(8, 16, seed=number) if min(signs) > 0 else normal(8, 16) + 1e-3 * normal(8, 16, seed=number + 1)
            with rounding, kernel or contextlib.nullcontext():
                (sign * model(x.to(dtype)).float().square().mean()).backward()
        if before_update:
            with torch._C.DisableTorchFunction():  # as a reduction that no recorder sees
                before_update(model)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip, foreach=False)
        optimizer.step()

    return runs.record(work, model, **{"task": "statistics", "level": "L0", **settings})


def change(alter, layers=slice(None)):
    return lambda model: [weight.grad.copy_(alter(weight.grad)) for weight in model[layers].parameters()]


def edit_records(root, is_kept):
    (path,) = root.glob("*/*/dump.json")
    dump = json.loads(path.read_text())
    path.write_text(json.dumps(dump | {"data": {name: data for name, data in dump["data"].items() if is_kept(name)}}))
    return root


@pytest.mark.parametrize(
    ("noise", "settings"),
    [
        (1e-7, {"signs": (1, -1), "clip": 1e-5, "level": "mix"}),
        (1e-7, {"signs": (1, -1), "level": "L1", "task": "tensor"}),
        (2e-3, {"signs": (1, -1) * 2, "dtype": torch.bfloat16}),
        (2e-3, {"signs": (1,) * 24, "dtype": torch.bfloat16, "clip": 0.1}),
    ],
)
def test_rounding_in_the_sum_is_no_fault(runs, noise, settings):
    compared = runs.compare(train(runs, noise, **settings), train(runs, **settings))

    assert not compared.blamed
    assert {row.verdict for name, row in compared.rows.items() if name.startswith("Optimizer.")} == {"pass"}


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(
    ("alter", "words"),
    [(lambda g: g * 4, "a sum over 4 ranks for a mean"), (torch.Tensor.bfloat16, "values fit bfloat16")],
)
def test_a_wrong_sum_of_right_gradients_is_one_finding(runs, task, alter, words):
    compared = runs.compare(train(runs, 1e-7, change(alter), task=task), train(runs, task=task))

    (finding,) = compared.summary.findings
    assert finding.call.startswith("Optimizer.")
    assert finding.kind == "wrong reduction"
    assert words in finding.message
    assert "4 of 4 parameters" in finding.message


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_clipping_spreads_a_wrong_sum_and_the_parameter_where_it_began_is_named(runs, level):
    wrong = change(lambda g: g.roll(1), slice(2, 3))
    target, bench = (train(runs, 0.0, each, clip=0.01, level=level) for each in (wrong, None))

    assert runs.compare(target, bench).blamed == ["Optimizer.2.Linear.parameters_grad.0"]


def test_a_factor_that_clipping_takes_out_again_is_seen_where_clipping_reads_the_gradient(runs):
    target, bench = (train(runs, 0.0, each, clip=0.01, level="mix") for each in (change(lambda g: 2 * g), None))

    (finding,) = runs.compare(target, bench).summary.findings
    assert finding.call == "Optimizer.0.Linear.parameters_grad.0"
    assert "a sum over 2 ranks for a mean" in finding.message


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_fault_in_backward_comes_first_and_all_clipped_gradients_inherit_it(runs, level):
    wrong = Kernel(lambda gradient: 2 * gradient, "tanh_backward")
    compared = runs.compare(*(train(runs, kernel=each, clip=0.01, level=level) for each in (wrong, None)))

    assert compared.blamed
    assert all("tanh" in call.lower() for call in compared.blamed)
    assert {row.origin for name, row in compared.rows.items() if name.startswith("Optimizer.")} == {"inherited"}


def test_the_optimizer_s_records_are_judged_without_the_modules_gradients_too(runs):
    def alone(*arguments):
        return edit_records(train(runs, *arguments), lambda name: ".forward" in name or name.startswith("Optimizer."))

    bench = alone()

    assert runs.compare(alone(1e-7), bench).summary.verdict == "pass"
    assert len(runs.compare(alone(1e-7, change(lambda g: g * 2)), bench).blamed) == 1


def test_against_a_dump_without_them_they_are_left_out_with_a_note(runs):
    new, old = train(runs, level="L1"), edit_records(train(runs, level="L1"), lambda name: "Optimizer" not in name)

    for sides in ((new, old), (old, new)):
        summary = runs.compare(*sides).summary
        assert summary.verdict == "pass"
        assert any("the optimizer's gradients" in note for note in summary.notes)


def test_they_do_not_hide_that_the_target_stops_early(runs):
    summary = runs.compare(train(runs, signs=(1,)), train(runs, signs=(1, 1))).summary

    assert any("the target stops early" in text for text in summary.incomplete)


def test_overflow_check_finds_a_nan_that_the_sum_brings(runs):
    (anomaly,) = find_anomalies(train(runs, 0.0, change(lambda g: g * torch.nan))).anomalies

    assert anomaly.origin.call.name == "Optimizer.0.Linear.parameters_grad.0"


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_reads_a_gradient_that_is_nothing_but_rounding(runs, foreach):
    """A bias before a batch norm has no effect. Its norm must not fail, nor widen the limits of the other norms."""

    def recorded(autocast):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 4))

        def work():
            with torch.autocast("cpu", enabled=autocast):
                model(normal(32, 32)).float().square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)

        return runs.record(work, model, task="statistics", level="mix")

    result = runs.compare(recorded(True), recorded(False))

    assert result.summary.verdict == "pass"
    rows = [
        row
        for name, row in result.rows.items()
        if name.endswith(("_foreach_norm.0.forward.output.0", "vector_norm.0.forward.output.0"))
    ]
    assert max(row.allowed or 0 for row in rows) < 0.2
