"""Faults of a product that stay within its limit in a statistics dump, and that its samples prove."""

import pytest
from recorded_runs import Kernel, normal, torch


def without_bias(bias):
    return Kernel(lambda y: y - bias, "addmm")


def doubled_bias(bias):
    return Kernel(lambda y: y + bias, "addmm")


def unwritten_column(bias):
    return Kernel(lambda y: y.index_fill(-1, torch.tensor([-1]), 0), "addmm")


def record(runs, dtype, level, fault=None, outlier=1.0):
    """Record two layers. The second has the fault, and one channel that is `outlier` times as large."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1024)).requires_grad_(False)
    for seed, layer in enumerate(model, 1):
        layer.weight.copy_(normal(*layer.weight.shape, seed=seed) / 8)
        layer.bias.copy_(normal(*layer.bias.shape, seed=seed + 2) / 30)
    model[1].weight[0] *= outlier
    model[1].bias[0] *= outlier
    model.to(dtype)

    def work():
        hidden = model[0](normal(32, 64).to(dtype))
        with fault(model[1].bias) if fault else Kernel(None):
            model[1](hidden)

    return runs.record(work, model, task="statistics", level=level)


@pytest.mark.parametrize(
    ("level", "call"), [("mix", "Functional.linear.1.forward"), ("L0", "Module.1.Linear.forward.0")]
)
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (without_bias, "constant offset", "times the bias"),
        (doubled_bias, "constant offset", "times the bias"),
        (unwritten_column, "bad region", "an element of the target is exactly zero"),
    ],
)
def test_the_fault_is_named_under_the_noise_of_bfloat16(runs, level, call, fault, kind, words):
    compared = runs.compare(record(runs, torch.bfloat16, level, fault), record(runs, torch.float32, level))

    (finding,) = compared.summary.findings
    row = compared.rows[finding.row]
    assert (finding.call, finding.rule, finding.kind) == (call, "wrong_in_samples", kind)
    assert words in finding.message and row.deviation.relative_l2 < row.allowed


@pytest.mark.parametrize("outlier", [1.0, 1000.0])
def test_a_noisy_kernel_is_no_fault(runs, outlier):
    def noisy(bias):
        return Kernel(lambda y: y * (1 + 0.02 * normal(*y.shape, seed=9)), "addmm")

    target, bench = (
        record(runs, torch.bfloat16, "mix", noisy, outlier),
        record(runs, torch.float32, "mix", None, outlier),
    )

    assert runs.compare(target, bench).summary.verdict == "pass"


def beside_an_outlier(dtype, column=None):
    x, weight, bias = (
        normal(48, 96),
        normal(400, 96, seed=1) / 10,
        torch.zeros(400).index_fill(0, torch.tensor(3), 5000),
    )
    arguments = [tensor.to(dtype) for tensor in (x, weight, bias)]

    def work():
        with Kernel(lambda y: y if column is None else y.index_fill(1, torch.tensor(column), 0), "addmm"):
            torch.nn.functional.linear(*arguments)

    return work


@pytest.mark.parametrize(("task", "column"), [("statistics", 399), ("tensor", 37)])
def test_an_outlier_channel_does_not_hide_a_column_of_zeros(runs, task, column):
    bench = runs.record(beside_an_outlier(torch.float32), task=task)

    clean = runs.compare(runs.record(beside_an_outlier(torch.bfloat16), task=task), bench)
    faulty = runs.compare(runs.record(beside_an_outlier(torch.bfloat16, column), task=task), bench)

    assert (clean.summary.verdict, faulty.blamed) == ("pass", ["Functional.linear.0.forward"])


def test_a_bias_that_cancels_the_product_is_no_fault(runs):
    def record_in(dtype):
        layer, x = torch.nn.Linear(64, 80).requires_grad_(False), 6 + normal(48, 64) / 10
        layer.weight.copy_(normal(80, 64, seed=1) / 8)
        layer.bias.copy_(-layer.weight @ x.mean(0))
        model, x = torch.nn.Sequential(layer).to(dtype), x.to(dtype)
        return runs.record(lambda: model(x), model, task="statistics", level="L0")

    assert runs.compare(record_in(torch.bfloat16), record_in(torch.float32)).summary.verdict == "pass"
