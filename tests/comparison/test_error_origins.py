"""Error that a call introduced, error that it inherited, and honest operators that amplify rounding."""

import numpy as np
import pytest
from scenes import blamed, compare, normal, rounded, rows


def three_layers(spoil=lambda layer, y: y, weight=lambda layer, w: w, batch=lambda x: x):
    def record(dump, is_target):
        x = batch(normal(16, 32)) if is_target else normal(16, 32)
        for layer in range(3):
            w = normal(32, 32, seed=layer + 1) / 6
            w = weight(layer, w) if is_target else w
            y = rounded(x @ w.T, is_target)
            y = spoil(layer, y) if is_target else y
            dump.forward(f"Functional.linear.{layer}.forward", [x, w], [y], line=f"y = self.fc{layer}(x)")
            x = np.tanh(y)
            dump.forward(f"Torch.tanh.{layer}.forward", [y], [x])

    return record


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
def test_rounding_alone_raises_no_alarm(tmp_path, mode):
    result = compare(tmp_path, three_layers(), mode)

    assert (result.verdict, result.findings) == ("pass", [])


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
def test_one_fault_is_one_finding_and_the_rest_inherit(tmp_path, mode):
    result = compare(tmp_path, three_layers(lambda layer, y: y * np.float32(1.01) if layer == 1 else y), mode)

    (finding,) = result.findings
    origins = rows(result)["Origin"].dropna()
    assert finding.call == "Functional.linear.1.forward"
    assert "self.fc1(x)" in finding.source
    assert finding.error_in < finding.allowed < finding.error_out == pytest.approx(0.01, rel=0.05)
    assert list(origins.index[origins == "introduced"]) == ["Functional.linear.1.forward.output.0"]
    assert finding.inherited_rows == (origins == "inherited").sum() > 0


def test_a_far_larger_fault_shows_after_a_small_one(tmp_path):
    factors = {0: 1.0001, 1: 1.0, 2: 2.0}

    result = compare(tmp_path, three_layers(lambda layer, y: y * np.float32(factors[layer])))

    assert [call for call, _ in blamed(result)] == ["Functional.linear.0.forward", "Functional.linear.2.forward"]


def test_other_weights_are_a_cause_of_their_own(tmp_path):
    result = compare(tmp_path, three_layers(weight=lambda layer, w: w * np.float32(1.1) if layer == 2 else w))

    assert blamed(result) == [("Functional.linear.2.forward", "other weights")]


def test_other_data_is_a_cause_of_its_own(tmp_path):
    result = compare(tmp_path, three_layers(batch=lambda x: normal(*x.shape, seed=77)))

    assert blamed(result) == [("Functional.linear.0.forward", "other input data")]


def test_a_wrong_gradient_is_blamed_on_its_backward_call(tmp_path):
    x, w, g = normal(16, 32), normal(32, 32, seed=1), normal(16, 32, seed=2)

    def record(dump, is_target):
        dump.forward("Torch.matmul.0.forward", [x, w], [x @ w], line="y = x @ w")
        dump.backward("Torch.matmul.0.backward", [g], [g @ (w if is_target else w.T)])

    (finding,) = compare(tmp_path, record).findings

    assert (finding.call, finding.kind) == ("Torch.matmul.0.backward", "wrong gradient")
    assert "x @ w" in finding.source


HONEST = {
    "Torch.sum": (lambda x: x - x.mean(-1, keepdims=True), lambda x: x.sum(-1)),
    "Torch.rsqrt": (lambda x: np.abs(x) + np.float32(1e-9), lambda x: 1 / np.sqrt(x)),
    "Torch.log": (lambda x: 1 + x / 10_000, np.log),
    "Torch.exp": (lambda x: x * 15, np.exp),
}


@pytest.mark.parametrize("operator", HONEST)
def test_an_honest_amplifier_raises_no_alarm(tmp_path, operator):
    prepare, apply = HONEST[operator]
    x = normal(64, 256)

    def record(dump, is_target):
        y = rounded(prepare(x), is_target)
        dump.forward("Torch.clone.0.forward", [prepare(x)], [y]).forward(f"{operator}.0.forward", [y], [apply(y)])

    result = compare(tmp_path, record)

    assert result.findings == []
    assert rows(result)["RelativeL2"].iloc[-1] > 0


def test_a_long_sum_in_another_order_raises_no_alarm(tmp_path):
    x = np.abs(normal(8, 200_000))

    def record(dump, is_target):
        dump.forward("Torch.sum.0.forward", [x], [np.cumsum(x, -1)[:, -1] if is_target else x.sum(-1)])

    result = compare(tmp_path, record)

    assert result.verdict == "pass"
    assert rows(result)["RelativeL2"].iloc[-1] > 8 * np.finfo(np.float32).eps
