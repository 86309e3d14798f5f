"""Finding operators by their recorded names, and what their entries say of a call's arguments."""

import subprocess
import sys

import numpy as np
import pytest

from msprobe.dump.model import Call, Constant, Role, Tensor, Value
from msprobe.dump.names import parse_call_name
from msprobe.operators import references
from msprobe.operators.arguments import (
    argument_of,
    draws_random_numbers,
    guess_module_operator,
    is_ignored,
    is_mask,
    is_weight,
)
from msprobe.operators.entry import Family
from msprobe.operators.table import DEFINITIONS, common_name, family_of, find_operator, is_view, mixes_ranks

T = Tensor("torch.float32", (2, 2))


def call(operator, *args, phase="forward", **kwargs):
    def rows(slot, value):
        if type(value) is list:
            return [row for index, item in enumerate(value) for row in rows(f"{slot}.{index}", item)]
        return [Value(slot, slot, Role.INPUT, value if value is T else Constant(type(value).__name__, value))]

    name, given = f"{operator}.0.{phase}", [*enumerate(args), *kwargs.items()]
    return Call(name, *parse_call_name(name), [row for key, value in given for row in rows(f"input.{key}", value)])


def slots(test, call):
    return [value.slot.removeprefix("input.") for value in call.values if test(call, value)]


@pytest.mark.parametrize(
    ("recorded", "name"),
    [
        *((each, "add") for each in ("Tensor.__radd__", "Tensor.add_", "Aten.add.Tensor", "Mint.add")),
        ("Torch.layer_norm", "layer_norm"),
        ("NPU.npu_rms_norm", "npu_rms_norm"),
        ("atb._npu_paged_attention", "_npu_paged_attention"),
        ("Primitive.matmul.MatMul", "matmul"),
        ("Ascend.ReduceSumD", "sum"),
        ("Distributed.all_reduce", "all_reduce"),
    ],
)
def test_a_spelling_finds_its_operator(recorded, name):
    assert find_operator(recorded).name == name


@pytest.mark.parametrize(
    "recorded",
    [
        "Module.fc.Linear",
        "Cell.act.ReLU",
        "Function.Softmax",
        "Fused.x.Linear",
        "Compiled.add",
        "mine.add",
        "Torch.my_linear",
        "",
    ],
)
def test_a_name_that_a_user_chose_decides_nothing(recorded):
    assert (find_operator(recorded).name, family_of(recorded)) == ("", Family.OPAQUE)


@pytest.mark.parametrize(
    ("target", "bench"),
    [
        ("NPU.npu_fusion_attention", "Functional.scaled_dot_product_attention"),
        ("NPU.npu_rms_norm", "Torch.rms_norm"),
        ("NPU.npu_linear", "Functional.linear"),
        ("Cell.fc.Dense", "Module.fc.Linear"),
        ("Tensor.norm", "Torch.norm"),
    ],
)
def test_equal_operators_have_a_common_name(target, bench):
    assert common_name(target) == common_name(bench)


def test_a_kernel_whose_attributes_are_not_recorded_has_no_reference():
    names = ("Primitive.MatMul", "Primitive.GeLU", "Ascend.Exp", "Functional.embedding_lookup", "Primitive.Mul")

    assert [bool(find_operator(name).reference) for name in names] == [False, False, False, False, True]


def test_collectives_are_told_from_other_operators_of_the_same_name_and_from_sends():
    names = ("Distributed.gather", "Torch.gather", "Distributed.isend", "Distributed.batch_isend_irecv")

    assert list(map(mixes_ranks, names)) == [True, False, False, False]


def test_only_what_never_computes_is_a_view():
    names = ("Tensor.view", "Torch.transpose", "Tensor.unfold", "Functional.unfold", "Tensor.__getitem__")

    assert list(map(is_view, names)) == [True, True, True, False, False]


def test_every_entry_is_consistent():
    names = {definition.operator.name for definition in DEFINITIONS}
    for operator, _, _ in DEFINITIONS:
        assert operator.equals in (None, *names)
        assert {*operator.ignores, *operator.writes} <= {*operator.arguments, "out", "workspace"}
        assert not operator.reference or references.load(operator).forward
        assert operator.reference or not operator.is_elementwise


def test_the_table_needs_no_numpy():
    code = (
        "import sys, msprobe.operators.arguments as a; a.find_operator('Torch.add'); sys.exit('numpy' in sys.modules)"
    )

    subprocess.run([sys.executable, "-c", code], check=True)


def test_arguments_are_named_by_the_entry_and_then_by_the_recorder():
    known, unknown = call("Torch.cat", [T, T], axis=1), call("mine.blend", T, T, T, rate=1)
    known.argument_names = unknown.argument_names = ("left", "right")

    assert [argument_of(known, value) for value in known.values] == ["tensors", "tensors", "dim"]
    assert [argument_of(unknown, value) for value in unknown.values] == ["left", "right", None, "rate"]


@pytest.mark.parametrize(
    ("test", "recorded", "expected"),
    [
        (is_ignored, call("Tensor.copy_", T, T), ["0"]),
        (is_ignored, call("Tensor.copy_", T, phase="backward"), []),
        (is_ignored, call("Torch.baddbmm", T, T, T, beta=0.0), ["0"]),
        (is_ignored, call("Torch.baddbmm", T, T, T), []),
        (is_ignored, call("Torch.add", T, T, out=T), ["out"]),
        (is_ignored, call("NPU.npu_apply_adam_w", out=[T, T, T]), []),
        (is_ignored, call("Distributed.all_gather", [T, T], T), ["0.0", "0.1"]),
        (is_weight, call("Functional.batch_norm", T, T, T, T, T), ["3", "4"]),
        (is_weight, call("Torch.batch_norm", T, T, T, T, T), ["1", "2"]),
        (is_weight, call("Torch.addmm", T, T, T), ["0", "2"]),
        (is_mask, call("Functional.scaled_dot_product_attention", T, T, T, T), ["3"]),
        (is_mask, call("NPU.npu_fusion_attention", T, T, T, atten_mask=T), ["atten_mask"]),
    ],
)
def test_an_entry_says_what_each_argument_is_for(test, recorded, expected):
    assert slots(test, recorded) == expected


@pytest.mark.parametrize(
    ("recorded", "is_random"),
    [
        (call("Functional.dropout", T), True),
        (call("Functional.dropout", T, 0.0), False),
        (call("Functional.dropout", T, 0.1, False), False),
        (call("Torch.dropout", T, 0.1, train=False), False),
        (call("Functional.rrelu", T), False),
        (call("Torch.randn", 0), True),
        (call("Functional.scaled_dot_product_attention", T, T, T), False),
        (call("Functional.scaled_dot_product_attention", T, T, T, T, 0.1), True),
        (call("NPU.npu_fusion_attention", T, T, T, keep_prob=0.9), True),
        (call("VF.lstm", T, [T], [T], True, 2, 0.1, True), True),
        (call("Module.drop.Dropout", T), False),
    ],
)
def test_dropout_is_random_only_in_training_and_at_a_rate(recorded, is_random):
    assert draws_random_numbers(recorded) is is_random


@pytest.mark.parametrize(
    ("class_name", "parameters", "expected"),
    [
        ("Linear", {"weight": [[1, 2], [0, 1]]}, [-1, -1]),
        ("Conv1D", {"weight": [[1, 2], [0, 1]], "bias": [1, 1]}, [2, 2]),
        ("LlamaRMSNorm", {"weight": [2, 3]}, [2, -3]),
        ("LayerNorm", {"weight": [2, 3], "bias": [1, 1]}, [3, -2]),
        ("ReLU", {}, [1, 0]),
        ("NewGELUActivation", {}, [0.841192, -0.158808]),
    ],
)
def test_a_class_name_suggests_a_reference(class_name, parameters, expected):
    reference = references.load(guess_module_operator(call(f"Module.layer.{class_name}", T)))

    result = reference.forward(input=np.array([1.0, -1.0]), **{k: np.array(v, float) for k, v in parameters.items()})

    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_other_calls_suggest_nothing():
    assert not any(guess_module_operator(call(name, T)) for name in ("Module.x.Conv1d", "Function.Linear"))
