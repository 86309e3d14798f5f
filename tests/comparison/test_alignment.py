"""Two sides that made different calls."""

import json
from collections import Counter

import numpy as np
import pytest
from dump_builder import record_pair
from scenes import blamed, compare, normal, rows

import msprobe


class Recorder:
    """Numbers each operator's calls, as mindstudio-probe does."""

    def __init__(self, dump):
        self.dump, self._counts = dump, Counter()

    def __call__(self, operator, result, *inputs):
        self.dump.forward(f"{operator}.{self._counts[operator]}.forward", inputs, [result])
        self._counts[operator] += 1
        return result

    def linear(self, x, layer, factor=1):
        w = normal(16, 16, seed=layer + 1) / 4
        return self("Functional.linear", x @ w.T * np.float32(factor), x, w)

    def tanh(self, x):
        return self("Torch.tanh", np.tanh(x), x)


def with_extra_calls(side, faulty_layer=None):
    def record(dump, is_target):
        call, x = Recorder(dump), normal(8, 16)
        for layer in range(4):
            if layer == 1 and is_target == (side == "target"):
                call.tanh(call.linear(x, 50))
            x = call.tanh(call.linear(x, layer, 1.5 if is_target and layer == faulty_layer else 1))

    return record


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize("side", ["target", "bench"])
def test_extra_calls_shift_no_later_pair_and_are_reported_once(tmp_path, side, mode):
    result = compare(tmp_path, with_extra_calls(side), mode)

    assert (result.verdict, result.findings) == ("warning", [])
    assert result.coverage.compared == 4 * 5
    assert str(result).count(f"only the {side} has 2 calls, from Functional.linear.1.forward") == 1


def test_a_fault_behind_extra_calls_is_named_as_the_target_names_it(tmp_path):
    result = compare(tmp_path, with_extra_calls("target", faulty_layer=2))

    assert [call for call, _ in blamed(result)] == ["Functional.linear.3.forward"]
    assert rows(result).loc["Functional.linear.3.forward.output.0", "Bench Name"].startswith("Functional.linear.2.")


def test_a_backward_call_follows_its_forward(tmp_path):
    x, g = normal(8, 16), normal(8, 16, seed=3)

    def record(dump, is_target):
        call = Recorder(dump)
        if is_target:
            call.tanh(x * 7)
        y = call.tanh(x)
        dump.backward(f"Torch.tanh.{int(is_target)}.backward", [g], [g * (1 - y * y)])

    table = rows(compare(tmp_path, record))

    assert table.loc["Torch.tanh.1.backward.output.0", "Bench Name"] == "Torch.tanh.0.backward.output.0"
    assert table.loc["Torch.tanh.1.backward.output.0", "Verdict"] == "pass"


def test_calls_in_another_order_still_pair(tmp_path):
    def record(dump, is_target):
        call, x = Recorder(dump), normal(8, 16)
        for step in (1, 0) if is_target else (0, 1):
            call.tanh(x) if step else call.linear(x, 0)

    assert compare(tmp_path, record).verdict == "pass"


def test_operands_in_another_order_still_pair(tmp_path):
    x, w = normal(8, 16), normal(16, seed=1)

    def record(dump, is_target):
        dump.forward("Tensor.__mul__.0.forward", [w, x] if is_target else [x, w], [x * w])

    assert compare(tmp_path, record).verdict == "pass"


def test_a_recomputed_call_pairs_with_the_first_run_of_the_bench(tmp_path):
    x, g = normal(8, 16), normal(8, 16, seed=3)

    def record(dump, is_target):
        call = Recorder(dump)
        y = call.tanh(call.linear(x, 0))
        call("Torch.neg", -y, y)
        dump.backward("Torch.neg.0.backward", [-g], [g])
        if is_target:
            call.tanh(call.linear(x, 0))
        dump.backward(f"Torch.tanh.{int(is_target)}.backward", [g], [g * (1 - y * y)])

    result = compare(tmp_path, record)

    assert (result.verdict, result.coverage.target_only) == ("pass", 0)


def test_a_small_input_that_differs_beside_an_extra_call_keeps_its_pair(tmp_path):
    x = normal(4, 16)

    def record(dump, is_target):
        if is_target:
            dump.forward("Torch.relu.0.forward", [normal(3)], [normal(3)])
        bias = normal(16, seed=2) / 1000 * is_target
        y = x + bias
        dump.forward("Functional.layer_norm.0.forward", [x, [16], np.ones(16, np.float32), bias], [y])
        for number in range(4):
            dump.forward(f"Torch.neg.{number}.forward", [y], [y := -y])

    assert blamed(compare(tmp_path, record)) == [("Functional.layer_norm.0.forward", "other weights")]


def attention_calls(layout):
    """Four heads of four tokens, so that the shapes do not tell the layouts apart."""
    q, k, v, result, *gradients = (normal(2, 4, 4, 8, seed=seed) for seed in range(8))
    hidden = np.triu(np.ones((4, 4), bool), 1)

    def record(dump, is_target):
        dump.forward("Torch.tanh.0.forward", [q], [np.tanh(q)])
        if is_target:
            name, extra = "NPU.npu_fusion_attention.0", normal(2, 4, 4, 8, seed=9)
            arguments = {"scale": 0.5, "atten_mask": hidden}
            dump.forward(f"{name}.forward", [q, k, v, 4, layout], [result * 50, result, extra], arguments)
            dump.backward(f"{name}.backward", [gradients[3], None, None], gradients[:3])
        else:
            name = "Functional.scaled_dot_product_attention.0"
            dump.forward(f"{name}.forward", [q], [result], {"value": v, "key": k, "attn_mask": ~hidden, "scale": 0.5})
            dump.backward(f"{name}.backward", [gradients[3]], gradients[:3])

    return record


def test_fused_attention_pairs_its_values_by_meaning_however_wrong_they_are(tmp_path):
    table = rows(compare(tmp_path, attention_calls("BNSD"), "statistics"))

    found = {
        name.partition(".0.")[2]: partner.partition(".0.")[2]
        for name, partner in table["Bench Name"].dropna().items()
        if name.startswith("NPU.") and partner.startswith("Functional.")
    }
    assert found == {
        "forward.input.0": "forward.input.0",
        "forward.input.1": "forward.input.key",
        "forward.input.2": "forward.input.value",
        "forward.input.scale": "forward.input.scale",
        "forward.input.atten_mask": "forward.input.attn_mask",
        "forward.output.0": "forward.output.0",
        "backward.input.0": "backward.input.0",
        **{f"backward.output.{place}": f"backward.output.{place}" for place in range(3)},
    }


def test_fused_attention_in_another_layout_stays_unmatched(tmp_path):
    assert compare(tmp_path, attention_calls("BSND")).coverage.compared == 2


def test_gradients_of_parameters_pair_with_and_without_a_number(tmp_path):
    x = normal(8, 16)

    def record(dump, is_target):
        dump.forward("Module.fc.Linear.forward.0", [x], [x * 2])
        dump.gradients("Module.fc.Linear.parameters_grad" + (".0" if is_target else ""), weight=x)

    assert compare(tmp_path, record).verdict == "pass"


def test_a_gradient_that_the_original_took_from_another_node_is_left_out(tmp_path):
    x, g = normal(8, 16), normal(8, 16, seed=3)

    def record(dump, is_target):
        dump.forward("Functional.relu.0.forward", [x], [np.maximum(x, 0)], {"inplace": True})
        if not is_target:
            dump.forward("Tensor.to.0.forward", [np.maximum(x, 0)], [np.maximum(x, 0)])
            dump.backward("Tensor.to.0.backward", [g], [g * (x > 0)])
        dump.backward("Functional.relu.0.backward", [g], [g * (x > 0) if is_target else g])

    target, bench = record_pair(tmp_path, record)
    header = json.loads((target / "dump.json").read_text())
    (target / "dump.json").write_text(json.dumps(header | {"format_version": 2, "environment": {"device": "cpu"}}))

    assert msprobe.compare(target, bench, jobs=1).verdict == "pass"
