import functools
import math
import operator
import types
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Transformer
from recordings import Recording, since
from torch import nn, relu

from msprobe.pytorch import module_dump, module_dump_end

X = torch.tensor([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0]])
SCALE = 0.5
FOCUS = {"risk_level": "FOCUS"}


NPU = torch.library.Library("npu", "FRAGMENT")
NPU.define("npu_double(Tensor x) -> Tensor")
NPU.impl("npu_double", lambda x: x * 2, "CompositeImplicitAutograd")


def augmented():
    x, total = X.clone(), 0
    x += 1
    total += x


@pytest.mark.parametrize(
    ("work", "operators"),
    [
        (lambda: relu(X), "Torch.relu"),
        (lambda: F.relu(X), "Functional.relu"),
        (lambda: (X + 1, X.add(1), torch.add(X, 1)), "Tensor.__add__ Tensor.add Torch.add"),
        (lambda: (2 * X, X * 2, SCALE * X, X * SCALE), "Tensor.__rmul__ Tensor.__mul__ " * 2),
        (lambda: math.sqrt(2) * (X + 1), "Tensor.__add__ Tensor.__rmul__"),
        (lambda: X.size(0) * X, "Tensor.__rmul__"),
        (lambda: (1 - X, X**2, 2**X, X / 2), "Tensor.__rsub__ Tensor.__pow__ Tensor.__rpow__ Tensor.__truediv__"),
        (lambda: (X @ X.T, X > 0, X // 2, X % 2), "Tensor.__matmul__ Tensor.__gt__ Tensor.__floordiv__ Tensor.__mod__"),
        (lambda: 2 / X, "Tensor.reciprocal Tensor.__mul__"),
        (augmented, "Tensor.__iadd__ Tensor.__radd__"),
        (lambda: (-X, X[0], X.view(6), X.reshape(6), X.to(torch.int8), torch.randn(2), X.size(), repr(X)), ""),
        (lambda: (X.neg(), X.topk(1), X.asin(), X.isnan()), "Tensor.neg Tensor.topk Tensor.asin Tensor.isnan"),
        (lambda: (torch.linalg.norm(X), torch.fft.rfft(X)), "Torch.norm Torch.fft_rfft"),
        (lambda: operator.setitem(X.new_zeros(3), ..., X[0]), "Tensor.__setitem__"),
        (lambda: F.logsigmoid(X), "Functional.logsigmoid"),
        pytest.param(lambda: F.rms_norm(X, [3]), "Functional.rms_norm", marks=since("2.4")),
        (lambda: F.max_pool1d(X, 2), "Functional.max_pool1d"),
        (lambda: torch.cosine_similarity(X, X), "Torch.cosine_similarity"),
        (lambda: F.cosine_similarity(X, X), "Functional.cosine_similarity"),
        (lambda: (torch.ops.npu.npu_double(X), torch.ops.aten.sin(X)), "NPU.npu_double"),
    ],
)
def test_calls_are_named_as_they_were_typed(record, work, operators):
    assert [name.rsplit(".", 2)[0] for name in record(work, common=FOCUS).names] == operators.split()


@pytest.mark.parametrize(
    ("risk", "operators"),
    [
        ("ALL", ["Tensor.clone", "Torch.mm", "Tensor.sin"]),
        ("FOCUS", ["Torch.mm", "Tensor.sin"]),
        ("CORE", ["Torch.mm"]),
    ],
)
def test_risk_level(record, risk, operators):
    recording = record(lambda: torch.mm(X.clone(), X.reshape(3, 2)).sin(), common={"risk_level": risk})

    assert recording.names == [f"{operator}.0.forward" for operator in operators]


@pytest.mark.parametrize(
    ("work", "positional", "keywords"),
    [
        (lambda: F.layer_norm(X, [3], None, None, 1e-5), 5, []),
        (lambda: F.layer_norm(X, [3], eps=1e-5), 2, ["eps"]),
        (lambda: F.softmax(input=X, dim=0), 0, ["input", "dim"]),
        (lambda: F.max_pool1d(X, 2, 1), 3, []),
        (lambda: X.norm(2, dim=0), 2, ["dim"]),
        (lambda: functools.partial(F.softmax, dim=1)(X), 1, ["dim"]),
        (lambda: torch.sum(X, 0, keepdim=True), 2, ["keepdim"]),
    ],
)
def test_arguments_are_recorded_as_they_were_typed(record, work, positional, keywords):
    (call,) = record(work).data.values()

    assert (len(call["input_args"]), list(call["input_kwargs"])) == (positional, keywords)


def test_values_have_the_originals_shapes(record):
    class Anything(nn.Module):
        def forward(self, *values):
            return None

    loop = []
    loop.append(loop)
    values = (
        X,
        X > 0,
        X.long(),
        X[:0],
        X[0, 1],
        np.ones(2),
        X.shape,
        X.dtype,
        slice(1),
        np.float32(2.5),
        object(),
        loop,
    )
    model = nn.Sequential(Anything())

    found = record(lambda: model[0](*values), model, summary_mode="md5").data["Module.0.Anything.forward.0"][
        "input_args"
    ]

    numbers = [tuple(leaf[key] for key in ("Max", "Min", "Mean", "Norm")) for leaf in found[:6]]
    assert numbers[0] == pytest.approx((5, -6, 5 / 6, math.sqrt(91)))
    assert numbers[1:5] == [(True, False, 4 / 6, None), (5, -6, 5 / 6, None), (None,) * 4, (-2,) * 4]
    assert (found[0]["md5"], found[3]["md5"], found[5]["type"]) == ("4e0dadec", "00000000", "numpy.ndarray")
    assert [leaf["value"] for leaf in found[6:10]] == [[2, 3], "torch.float32", [None, 1, None], 2.5]
    assert found[10:] == [None, [None]]


@pytest.mark.parametrize(
    "view",
    [X.T, X[:, 1:], X[:, ::2], X[0].expand(4, 3), (X * 1j).conj(), X.bfloat16().T, (X * 1j).conj().imag],
    ids=range(7),
)
def test_a_view_is_recorded_as_its_contiguous_copy(record, view):
    copy = view.resolve_conj().resolve_neg().contiguous()

    for settings in ({}, {"task": "tensor", "summary_mode": "md5"}):
        recording = record(lambda: (view.abs(), copy.abs()), name=str(len(settings)), **settings)
        leaves = [call["input_args"][0] | {"data_name": None, "source": None} for call in recording.data.values()]
        assert leaves[0] == leaves[1]
    assert torch.equal(recording.tensor("Tensor.abs.0.forward.input.0"), copy)
    assert leaves[0]["md5"] == f"{zlib.crc32(copy.cpu().view(torch.uint8).numpy()):08x}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
def test_both_tasks_describe_a_tensor_alike(record, dtype):
    x = (10 * torch.randn(9, 11)).to(dtype)
    plain, saved = (
        record(x.abs, name=task, task=task).data["Tensor.abs.0.forward"] for task in ("statistics", "tensor")
    )

    assert plain["input_args"][0] | {"data_name": "Tensor.abs.0.forward.input.0.pt"} == saved["input_args"][0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task", ["statistics", pytest.param("tensor", marks=since("2.3"))])  # to save float8
@pytest.mark.host_only("few devices have quantized and sparse tensors")
def test_unusual_tensors_do_not_end_the_recording(record, task):
    def work():
        freed = torch.ones(4)
        freed.untyped_storage().resize_(0)
        nested = torch.nested.nested_tensor([X, X[:1]])
        unsigned = X.abs().to(getattr(torch, "uint16", torch.uint8))
        for tensor in (X.to("meta"), X.to_sparse(), X.to(torch.float8_e4m3fn), unsigned, nested, freed):
            model[0](tensor)
        torch.vmap(torch.sin)(X), torch.func.grad(lambda x: x.sin().sum())(X)

    model = nn.Sequential(nn.Identity())
    recording = record(work, model, task=task)

    assert "incomplete" not in recording.header
    maxima = [recording.data[f"Module.0.Identity.forward.{n}"]["output"][0]["Max"] for n in range(6)]
    assert maxima == [None, 5, 5, 6, 5, None]


def test_an_in_place_call_shows_its_input_as_it_was(record):
    recording = record(lambda: X.clone().relu_(), task="tensor")

    assert torch.equal(recording.tensor("Tensor.relu_.0.forward.input.0"), X)
    assert torch.equal(recording.tensor("Tensor.relu_.0.forward.output.0"), X.relu())


def test_gradients_are_those_of_the_calls_inputs_even_around_an_in_place_change_of_a_view(record):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
    x, arriving = torch.randn(2, 5, 3, requires_grad=True), torch.randn(2, 5, 4)
    recording = record(lambda: model(x).backward(arriving), model, task="tensor")
    between = arriving * (model(x) > 0)

    expected = {
        "Functional.relu.0.backward.input.0": arriving,
        "Functional.relu.0.backward.output.0": between,
        "Module.1.ReLU.backward.0.output.0": between,
        "Functional.linear.0.backward.input.0": between,
        "Functional.linear.0.backward.output.0": x.grad,
        "Functional.linear.0.backward.output.1": model[0].weight.grad,
        "Functional.linear.0.backward.output.2": model[0].bias.grad,
        "Module.0.Linear.parameters_grad.0.weight": model[0].weight.grad,
        "Module.0.Linear.backward.0.input.0": between,
        "Module.0.Linear.backward.0.output.0": x.grad,
    }
    assert [row for row, gradient in expected.items() if not torch.equal(recording.tensor(row), gradient)] == []
    assert recording.names[-4:] == [
        "Functional.linear.0.backward",
        "Module.0.Linear.parameters_grad.0",
        "Module.0.Linear.backward.0",
        "Optimizer.0.Linear.parameters_grad.0",
    ]


def test_a_modules_gradient_is_its_own_share_summed_over_its_uses(record):
    class Square(nn.Module):
        def forward(self, x):
            return x * x + x

    model, x = nn.Sequential(Square()), X.clone().requires_grad_()
    recording = record(lambda: (model(x) + 10 * x).sum().backward(), model, task="tensor")

    assert torch.equal(recording.tensor("Module.0.Square.backward.0.output.0"), 2 * X + 1)


def test_under_autocast_each_use_of_a_weight_has_its_own_gradient(record):
    def work():
        with torch.autocast("cpu"):
            (linear(X).sum() + linear(2 * X).sum()).backward()

    linear = nn.Linear(3, 1)
    recording = record(work, task="tensor")

    shares = [recording.tensor(f"Functional.linear.{n}.backward.output.1").float() for n in range(2)]
    assert torch.equal(torch.cat(shares), torch.stack([X.sum(0), 2 * X.sum(0)]))


def test_custom_functions_and_operators_have_backward_records(record):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 3

        @staticmethod
        def backward(_, gradient):
            return gradient * 3

    x = X.clone().requires_grad_()
    recording = record(lambda: torch.ops.npu.npu_double(Triple.apply(x)).sum().backward(), task="tensor")

    backward = [name for name in recording.names if name.endswith("backward")]
    assert backward == ["Tensor.sum.0.backward", "NPU.npu_double.0.backward", "Function.Triple.0.backward"]
    assert torch.equal(recording.tensor("Function.Triple.0.backward.output.0"), torch.full_like(X, 6))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_calls_are_recorded_and_marked(record, reentrant):
    model = Transformer(reentrant, depth=1)
    data = record(lambda: model().loss.backward(), model).data

    first, again = (data[f"Functional.softmax.{n}.forward"] for n in range(2))
    assert (first.get("is_recompute"), again.get("is_recompute")) == (None, True)
    assert first["output"][0]["sketch"] == again["output"][0]["sketch"]
    assert f"Functional.softmax.{int(reentrant)}.backward" in data
    assert all("output" in call for name, call in data.items() if "parameters_grad" not in name)


def test_a_second_backward_through_one_graph_is_not_passed_over_in_silence(record):
    def work():
        loss = X.clone().requires_grad_().sum()
        loss.backward(retain_graph=True), loss.backward()

    recording = record(work, common=FOCUS)

    assert recording.names == ["Tensor.sum.0.forward", "Tensor.sum.0.backward"]
    assert "more than once" in recording.header["omitted"][0]


def test_stacks_and_parents(record):
    model = Transformer(depth=1)
    recording = record(lambda: model().loss.backward(), model)

    stacks = {name: frames for names, frames in recording.read("stack.json").values() for name in names}
    assert "networks.py" in stacks["Functional.softmax.0.forward"][0]
    assert "weights = F.softmax(" in stacks["Functional.softmax.0.forward"][0]
    parents = recording.read("construct.json")
    assert parents["Functional.softmax.0.backward"] == "Module.blocks.0.attention.Attention.backward.0"
    assert parents["Module.blocks.0.Block.forward.0"] is None


def test_custom_api_and_module_dump(configure, tmp_path):
    library = types.ModuleType("library")
    library.fused = original = lambda x: x.sin().cos()
    debugger, block = configure(level="L1"), nn.Sequential(nn.Tanh())
    debugger.register_custom_api(library, "fused")
    with debugger:
        module_dump(block, "block")
        y = block(X.clone().requires_grad_())
        module_dump_end()
        library.fused(y).backward(X)
    debugger.restore_custom_api(library, "fused")

    calls = ["Module.block.Sequential.forward.0", "library.fused.0.forward", "library.fused.0.backward"]
    assert Recording(tmp_path / "dump").names == [*calls, "Module.block.Sequential.backward.0"]
    assert library.fused is original


def test_save_needs_no_start_and_records_gradients(configure, tmp_path):
    debugger, x = configure("tensor", "debug"), X.clone().requires_grad_()
    debugger.save({"x": x, "n": 3}, "batch")
    debugger.save(x, "plain", save_backward=False)
    debugger.save(x, 5)
    (2 * x).sum().backward()

    recording = Recording(tmp_path / "dump")
    assert recording.names == ["batch.0.debug", "plain.0.debug", "batch_grad.0.debug"]
    assert torch.equal(recording.tensor("batch_grad.0.debug.x"), x.grad)


@pytest.mark.host_only("it writes through NumPy")
def test_a_change_that_leaves_the_version_counter_alone_is_seen(record):
    x = torch.zeros(3)
    data = record(lambda: (x.abs(), x.numpy().fill(2), x.abs())).data

    assert [call["input_args"][0]["Max"] for call in data.values()] == [0, 2]
