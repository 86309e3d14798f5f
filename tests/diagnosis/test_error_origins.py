"""Error that a call introduced, error that it inherited, and correct operators that amplify rounding."""

import numpy as np
import pytest
from scenes import blamed, compare, normal, rounded, rows


def three_layers(corrupt=lambda layer, y: y, weight=lambda layer, w: w, batch=lambda x: x):
    def record(dump, is_target):
        x = batch(normal(16, 32)) if is_target else normal(16, 32)
        for layer in range(3):
            w = normal(32, 32, seed=layer + 1) / 6
            w = weight(layer, w) if is_target else w
            y = rounded(x @ w.T, is_target)
            y = corrupt(layer, y) if is_target else y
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


AMPLIFIERS = {
    "Torch.sum": (lambda x: x - x.mean(-1, keepdims=True), lambda x: x.sum(-1)),
    "Torch.rsqrt": (lambda x: np.abs(x) + np.float32(1e-9), lambda x: 1 / np.sqrt(x)),
    "Torch.log": (lambda x: 1 + x / 10_000, np.log),
    "Torch.exp": (lambda x: x * 15, np.exp),
}


@pytest.mark.slow
@pytest.mark.parametrize("operator", AMPLIFIERS)
def test_a_correct_amplifier_raises_no_alarm(tmp_path, operator):
    prepare, apply = AMPLIFIERS[operator]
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


def test_an_extra_call_that_changes_the_values_is_blamed_for_them(tmp_path):
    x = normal(8, 16)

    def record(dump, is_target):
        y = x
        if is_target:
            dump.forward("Tensor.view.0.forward", [y, -1], [y.reshape(-1)])
            dump.forward("Tensor.__mul__.0.forward", [y, 0.9], [y := y * np.float32(0.9)])
            dump.forward("Tensor.__add__.0.forward", [y, 0.01], [y := y + np.float32(0.01)])
        dump.forward("Torch.tanh.0.forward", [y], [np.tanh(y)])

    assert blamed(compare(tmp_path, record)) == [("Tensor.__mul__.0.forward", "other operations")]


@pytest.mark.parametrize(
    ("narrow", "expected"), [({2}, [("Torch.matmul.2.forward", "another dtype")]), ({0, 1, 2}, [])]
)
def test_a_narrow_dtype_is_a_finding_only_where_it_is_the_exception(tmp_path, narrow, expected):
    def record(dump, is_target):
        for number in range(4):
            x, weight = normal(8, 8, seed=number), normal(8, 8, seed=9)
            y = (x @ weight).astype(np.float16 if is_target and number in narrow else np.float32)
            dump.forward(f"Torch.matmul.{number}.forward", [x, weight], [y])

    assert blamed(compare(tmp_path, record)) == expected


@pytest.mark.parametrize(("factor", "is_blamed"), [(1, False), (1.5, True)])
def test_adams_step_may_follow_the_noise_of_a_vanishing_gradient(tmp_path, factor, is_blamed):
    weight, gradient = normal(64, 64) / 10, normal(64, 64, seed=1) / 1000

    def record(dump, is_target):
        moment = rounded(gradient, is_target).copy()
        moment[3, 4] = 1.1e-8 if is_target else 1e-8
        root = np.abs(moment) + np.float32(1e-8)
        updated = weight - np.float32(1e-3 * (factor if is_target else 1)) * moment / root
        dump.forward("Tensor.addcdiv_.0.forward", [weight, moment, root], [updated], {"value": -1e-3})

    assert bool(blamed(compare(tmp_path, record))) == is_blamed


@pytest.mark.parametrize(("shift", "is_blamed"), [(0, False), (1, True)])
def test_an_outlier_may_magnify_the_error_of_its_factor(tmp_path, shift, is_blamed):
    x, gradient = normal(16, 1024), normal(16, 1024, seed=1)
    x[3, 4], gradient[3, 4] = 60, 0

    def record(dump, is_target):
        noisy = gradient + is_target * np.float32(1e-6) * normal(16, 1024, seed=2)
        noisy[3, 4] = 4e-6 * is_target
        product = noisy * x
        product[3, 4] += 1e-3 * shift * is_target
        dump.forward("Torch.mul.0.forward", [noisy, x], [product])

    assert bool(blamed(compare(tmp_path, record))) == is_blamed


@pytest.mark.parametrize(("side", "call"), [(True, "Torch.sign.0.forward"), (False, "Torch.neg.0.forward")])
def test_a_call_that_one_side_omits_is_named(tmp_path, side, call):
    def record(dump, is_target):
        y = normal(8, 16)
        if is_target == side:
            dump.forward("Torch.sign.0.forward", [y], [y := np.sign(y)])
        dump.forward("Torch.neg.0.forward", [y], [-y])

    comparison = compare(tmp_path, record)

    assert blamed(comparison) == [(call, "other operations")]
    assert "Torch.sign.0.forward" in repr(comparison)


def test_nan_from_a_call_without_a_partner_is_a_finding(tmp_path):
    def record(dump, is_target):
        x = normal(8)
        dump.forward("Torch.neg.0.forward", [x], [-x])
        if is_target:
            dump.forward("Torch.log.0.forward", [x], [x := x * np.float32("nan")])
        dump.forward("Torch.abs.0.forward", [x], [abs(x)])

    assert blamed(compare(tmp_path, record, output=tmp_path / "out")) == [("Torch.log.0.forward", "overflow or NaN")]


@pytest.mark.parametrize(("excess", "is_blamed"), [(1e-7, False), (1e-4, True)])
def test_unrecorded_sines_may_have_the_error_of_their_large_angles(tmp_path, excess, is_blamed):
    def record(dump, is_target):
        angles = np.outer(np.arange(1000), np.geomspace(1, 1e-3, 16)) * (1 + excess * is_target)
        table = np.cos(angles).astype(np.float32)
        dump.forward("Torch.neg.0.forward", [table], [-table])

    assert bool(blamed(compare(tmp_path, record))) == is_blamed


def test_joined_gradients_with_stretches_of_pure_rounding_raise_no_alarm(tmp_path):
    """Under a causal mask the first token's query has no gradient, and each side leaves its own rounding there."""

    def record(dump, is_target):
        heads = [normal(4, 64, 64, seed=seed) * np.float32(size) for seed, size in ((1, 0.1), (2, 1))]
        gradients = [part * (1 + is_target * np.float32(2e-6) * normal(4, 64, 64, seed=3)) for part in heads]
        gradients[0][:, 0] = 1e-9 * normal(4, 64, seed=4 + is_target)
        joined = np.concatenate([part.transpose(1, 0, 2).reshape(64, 256) for part in gradients], axis=1)
        arriving = normal(4, 64, 64, seed=6) * (1 + is_target * np.float32(2e-6) * normal(4, 64, 64, seed=7))
        dump.backward("Custom.attention.0.backward", [arriving], gradients)
        dump.backward("Custom.projection.0.backward", [joined], [])

    assert compare(tmp_path, record).verdict == "pass"
