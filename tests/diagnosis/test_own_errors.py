"""A call is held against what its own inputs give, however noisy these are."""

from contextlib import nullcontext

import pytest
from recorded_runs import Kernel, normal, torch

F = torch.nn.functional


def perceptron(dtype, kernel=None):
    """Three products, of which `kernel` computes the last."""
    x, weights = normal(16, 64).to(dtype), [(normal(64, 64, seed=seed) / 8).to(dtype) for seed in (1, 2, 3)]

    def work():
        hidden = F.gelu(F.linear(F.gelu(F.linear(x, weights[0])), weights[1]))
        with kernel or nullcontext():
            hidden = F.linear(hidden, weights[2])
        return torch.tanh(hidden)

    return work


def test_a_fault_as_small_as_the_noise_of_bfloat16_is_found_by_a_reference(runs):
    bench = runs.record(perceptron(torch.float32))
    clean = runs.compare(runs.record(perceptron(torch.bfloat16)), bench)
    faulty = runs.compare(runs.record(perceptron(torch.bfloat16, Kernel(lambda y: y * 1.012, "mm"))), bench)

    assert clean.summary.verdict == "pass"
    (finding,) = faulty.summary.findings
    assert (finding.call, finding.rule) == ("Functional.linear.2.forward", "wrong_for_own_inputs")
    assert finding.evidence == "reference"
    assert finding.error_out < 3 * clean.rows[finding.row].deviation.relative_l2


def test_a_fault_of_the_bench_is_laid_on_the_bench(runs):
    bench = runs.record(perceptron(torch.float32, Kernel(lambda y: y * 1.05, "mm")))

    (finding,) = runs.compare(runs.record(perceptron(torch.bfloat16)), bench).summary.findings

    assert finding.call == "Functional.linear.2.forward"
    assert "the bench is 5.0e-02 off what its own inputs give" in finding.message


def gelu_by_erf(x):
    return x * 0.5 * (1.0 + torch.erf(x * 0.7071067811865476))


def gelu_by_tanh(x):
    return x * 0.5 * (1.0 + torch.tanh(0.7978845608 * (x + x.pow(3) * 0.044715)))


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_another_formula_is_a_fault_only_if_it_is_another_function(runs, task):
    x, first, second = normal(16, 32), normal(32, 32, seed=1) / 4, normal(32, 32, seed=2) / 4

    def recorded(gelu):
        return runs.record(lambda: F.linear(gelu(F.linear(x, first)), second), task=task)

    bench = recorded(F.gelu)

    assert runs.compare(recorded(gelu_by_erf), bench).blamed == []
    (finding,) = runs.compare(recorded(gelu_by_tanh), bench).summary.findings
    assert (finding.rule, finding.kind) == ("other_formula", "other operations")
    assert "gelu_by_tanh" in "".join(finding.stack)


@pytest.mark.parametrize(
    ("task", "level", "gain", "advice"),
    [
        ("statistics", "mix", 1.04, 'record with the task "tensor"'),
        ("tensor", "L0", 1.055, 'record at level "mix"'),
        ("tensor", "mix", 1.055, "add --replay"),
    ],
)
def test_an_undecided_row_says_what_would_decide_it(runs, task, level, gain, advice):
    """Each `gain` is more than rounding typically explains, and less than it may at most."""

    class WithoutReference(torch.nn.Module):
        def forward(self, x):
            return torch.sinc(x)

    def recorded(dtype, gain=1.0):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), WithoutReference()).to(dtype)
        x = normal(16, 32).to(dtype)

        def work():
            with Kernel(lambda y: y * gain, "sinc"):
                model(x)

        return runs.record(work, model, task=task, level=level)

    bench = recorded(torch.float32)
    doubtful = runs.compare(recorded(torch.bfloat16, gain), bench).summary

    assert runs.compare(recorded(torch.bfloat16), bench).summary.verdict == "pass"
    assert doubtful.verdict == "warning"
    assert "not decided" in doubtful.warnings[0]
    assert doubtful.warnings[0].endswith(advice)
