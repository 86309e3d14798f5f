"""What a summary leads with: one finding for one mistake, and what the differences come to."""

import re

import pytest
from recorded_runs import Kernel, normal, torch

nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.parametrize("task", ["tensor", "statistics"])


def test_one_wrong_epsilon_in_every_layer_is_one_finding(runs, task):
    def recorded(eps):
        torch.manual_seed(0)
        layers = [layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.LayerNorm(16, eps=eps))]
        model, x = nn.Sequential(*layers), normal(8, 16)
        return runs.record(lambda: model(x), model, task=task)

    bench = recorded(1e-5)

    assert runs.compare(recorded(1e-5), bench).summary.verdict == "pass"
    (finding,) = runs.compare(recorded(1e-3), bench).summary.findings
    assert (finding.call, finding.kind) == ("Functional.layer_norm.0.forward", "another argument")
    assert finding.repeats == tuple(f"Functional.layer_norm.{number}.forward" for number in (1, 2, 3))


def test_the_effect_of_a_training_step_is_its_loss(runs, task):
    def recorded(gain):
        x, wanted = torch.full((4, 4), 3.0, requires_grad=True), torch.ones(4, 4)

        def work():
            with Kernel(lambda y: y * gain, "relu"):
                F.mse_loss(F.relu(x), wanted).backward()

        return runs.record(work, task=task)

    bench = recorded(1)

    for gain, loss in ((1, 4), (2, 25)):
        (effect,) = runs.compare(recorded(gain), bench).summary.effects
        assert effect.startswith(f"the loss (Functional.mse_loss.0.forward.output.0): {loss} against 4")


def test_the_effect_of_a_generation_is_the_first_token_that_differs(runs, task):
    def recorded(wrong_at=None):
        successors, start = torch.eye(256).roll(1, 1), torch.tensor([10])

        def work():
            token = start
            for number in range(4):
                with Kernel(lambda y, shift=5 * (number == wrong_at): y.roll(shift, -1), "embedding"):
                    token = F.embedding(token, successors).argmax(-1)

        return runs.record(work, task=task)

    bench = recorded()
    faulty = runs.compare(recorded(wrong_at=2), bench)

    assert runs.compare(recorded(), bench).summary.effects[0].startswith("all 4 generated tokens agree")
    assert faulty.blamed == ["Functional.embedding.2.forward"]
    token, scores = faulty.summary.effects
    assert token.startswith("generated token 3 of 4 is the first that differs (Tensor.argmax.2.forward): 18 against 13")
    assert scores.startswith("the scores for it (Tensor.argmax.2.forward.input.0): relative error")


def test_the_effect_of_a_fault_in_backward_is_the_error_of_the_gradients(runs, task):
    def recorded(gain):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), normal(8, 64)

        def work():
            with Kernel(lambda y: y * gain, "tanh_backward"):
                model(x).sum().backward()

        return runs.record(work, model, task=task)

    _, gradients = runs.compare(recorded(1.5), recorded(1)).summary.effects

    error = re.match(r"the parameters' gradients: relative error (\S+),", gradients)[1]
    assert float(error) == pytest.approx(0.5, rel=0.35)  # a sketch varies by 13%


def test_a_far_larger_error_from_the_same_line_is_a_finding_of_its_own(runs, task):
    def recorded(*gains):
        inputs = [normal(16, 16, seed=seed) for seed in range(len(gains))]

        def work():
            for x, gain in zip(inputs, gains, strict=True):
                with Kernel(lambda y, gain=gain: y * gain, "tanh"):
                    torch.tanh(x)

        return runs.record(work, task=task)

    findings = runs.compare(recorded(1.001, 1.002, 2), recorded(1, 1, 1)).summary.findings

    assert {finding.call: finding.repeats for finding in findings} == {
        "Torch.tanh.0.forward": ("Torch.tanh.1.forward",),
        "Torch.tanh.2.forward": (),
    }


def test_a_dump_of_results_alone_has_one_finding_and_no_false_alarm(runs, task):
    def recorded(dtype, gain=1.0):
        torch.manual_seed(0)
        layers = [layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.LayerNorm(64))]
        model, x = nn.Sequential(layers[0], nn.Tanh(), *layers[1:]).to(dtype), normal(8, 64).to(dtype)

        def work():
            with Kernel(lambda y: y + gain - 1, "tanh"):
                model(x)

        return runs.record(work, task=task, data_mode=["output"])

    bench = recorded(torch.float32)

    assert runs.compare(recorded(torch.bfloat16), bench).blamed == []
    assert runs.compare(recorded(torch.float32, 1.1), bench).blamed == ["Torch.tanh.0.forward"]
