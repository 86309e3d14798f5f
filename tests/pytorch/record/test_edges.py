"""Sources, written arguments, and the calls that are recorded by default."""

import math
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from networks import ResNet, Transformer
from recordings import Recording, since
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from msprobe.dump.model import Phase, Role, Tensor
from msprobe.dump.read.dump_json import attach_parents, read_dump

X = torch.tensor([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0]])
INDEX = torch.tensor([1, 0])


def double_into(result, x):
    result.copy_(2 * x)


def store(x, cache):
    cache[0] = x[0]


KERNELS = torch.library.Library("kernels", "DEF")
for schema, kernel in {
    "double_into(Tensor(a!) result, Tensor x) -> ()": double_into,
    "store(Tensor x, Tensor(a!) cache) -> ()": store,
    "undeclared(Tensor x) -> Tensor": lambda x: x.mul_(2).sum(),
}.items():
    KERNELS.impl(KERNELS.define(schema), kernel, "CompositeExplicitAutograd")


def dump_of(recording):
    dump = read_dump(recording.folder / "dump.json")
    assert dump.damage is None
    return dump


def rows_of(recording):
    return {value.name: value for call in dump_of(recording).calls for value in call.values}


@pytest.mark.parametrize(
    ("work", "operators"),
    [
        (
            lambda: (X.view(6), X.T, X.t(), X[0], X[:, None], X.reshape(6), X.float(), X.to(X.device), X.contiguous()),
            "",
        ),
        (lambda: (X.split(1), X.expand(2, 2, 3), torch.empty(2), torch.tensor([1, 2]), X.type(), X.size()), ""),
        (lambda: (X.half(), X.to(torch.int8), X.clone()), "Tensor.half Tensor.to Tensor.clone"),
        (lambda: (X.T.contiguous(), X.T.reshape(6)), "Tensor.contiguous Tensor.reshape"),
        (lambda: X[:, INDEX], "Tensor.__getitem__"),
        # PyTorch 2.1 shows this to no mode. A wrapper on `Tensor.__getitem__` would break `torch.tensor([x, y])`.
        pytest.param(lambda: X[INDEX], "Tensor.__getitem__", marks=since("2.2")),
        (lambda: (-X, ~INDEX, X.clamp(0), X.tril()), "Tensor.__neg__ Tensor.__invert__ Tensor.clamp Tensor.tril"),
        (lambda: (torch.cat([X, X]), X.repeat(1, 2), torch.arange(2)), "Torch.cat Tensor.repeat Torch.arange"),
        (lambda: torch.empty(2, 3).zero_().fill_(1).copy_(X), "Tensor.zero_ Tensor.fill_ Tensor.copy_"),
        (lambda: (torch.ones_like(X), torch.rand(2).multinomial(1)), "Torch.ones_like Torch.rand Tensor.multinomial"),
        (lambda: (torch._log_softmax(X, 0, False), torch.ops.aten.sin(X)), "Torch._log_softmax Aten.sin"),
    ],
)
def test_by_default_a_call_is_recorded_if_it_writes_values(record, work, operators):
    assert [name.rsplit(".", 2)[0] for name in record(work).names] == operators.split()


def test_a_view_uses_up_its_number_and_a_copy_has_a_backward(record):
    x = X.clone().requires_grad_()
    recording = record(lambda: x.reshape(3, 2).T.reshape(6).sum().backward())

    assert [name.removeprefix("Tensor.") for name in recording.names] == [
        "reshape.1.forward",
        "sum.0.forward",
        "sum.0.backward",
        "reshape.1.backward",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize(("build", "task"), [(Transformer, "tensor"), (ResNet, "statistics")])
def test_each_forward_tensor_has_a_source_whose_values_it_shares(record, level, build, task):
    model = build()
    dump = dump_of(record(lambda: model().loss.backward(), model, level=level, task=task))
    calls = [call for call in dump.calls if call.phase is Phase.FORWARD]
    rows = {value.name: value for call in calls for value in call.values if type(value.content) is Tensor}
    weights = {f"parameter:{name}" for name, _ in model.named_parameters()}
    weights |= {f"buffer:{name}" for name, _ in model.named_buffers()}

    assert dump.has_edges and {value.source for value in rows.values()} <= weights | rows.keys()
    for value in rows.values():
        if (first := rows.get(value.source)) and math.prod(first.content.shape) == math.prod(value.content.shape):
            assert value.content.norm == pytest.approx(first.content.norm), value.name


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_sources_follow_views_and_writes(record, mode, task):
    def work():
        with mode():
            y = torch.sin(input=X)
            y.T.unsqueeze_(0)[0, 1:].cos()
            y.add_(X)
            y[0].copy_(X[1])
            y[1] = 0
            y[:] = X
            torch.tanh(X, out=y)

    rows = rows_of(record(work, task=task))
    first, edges = next(iter(rows)), {name: (value.source, value.kept_source) for name, value in rows.items()}

    assert edges["Tensor.cos.0.forward.input.0"] == edges["Tensor.add_.0.forward.input.0"]
    assert edges["Tensor.cos.0.forward.input.0"] == ("Torch.sin.0.forward.output.0", None)
    assert edges["Tensor.add_.0.forward.input.1"] == (first, None)
    writers = ["Tensor.add_.0", "Tensor.copy_.0", "Tensor.__setitem__.0", "Tensor.__setitem__.1", "Torch.tanh.0"]
    writers = [f"{call}.forward.output.0" for call in writers]
    assert [edges[row] for row in writers] == list(zip(writers, [None, *writers[:2], None, None], strict=True))


@pytest.mark.parametrize("write", [lambda y: y.data.add_(1), lambda y: torch._foreach_mul_([y.data], 2)])
@pytest.mark.parametrize("settings", [{"list": ["mm"]}, {"common": {"risk_level": "CORE"}}])
def test_a_write_without_a_record_ends_the_source(record, write, settings):
    def work():
        y = torch.mm(X, X.T)
        write(y)
        torch.mm(y, y)

    assert rows_of(record(work, **settings))["Torch.mm.1.forward.input.1"].source == "Torch.mm.1.forward.input.0"


def test_parameters_in_one_storage_keep_their_own_names(record):
    model, flat, loose = nn.Linear(3, 2), torch.randn(8), nn.Parameter(X.clone())
    model.weight.data, model.bias.data = flat[:6].view(2, 3), flat[6:]
    rows = rows_of(record(lambda: (model(X), loose.T.sin(), loose.cos()), model, level="L1"))

    sources = [rows[f"Functional.linear.0.forward.input.{slot}"].source for slot in (1, 2)]
    assert sources == ["parameter:weight", "parameter:bias"]
    assert rows["Tensor.cos.0.forward.input.0"].source == "parameter:Tensor.sin.0.forward.input.0"


def test_no_memory_is_kept_and_no_address_is_mistaken(record):
    def work():
        for _ in range(20):
            memory = StorageWeakRef(X.sin().untyped_storage())
            assert memory.expired()
            torch.from_numpy(X.cpu().numpy().copy()).cos()

    rows = rows_of(record(work))

    assert all(value.source == name for name, value in rows.items() if ".cos." in name)


def test_the_arguments_that_a_custom_operator_writes_are_its_outputs(record):
    def work():
        result, cache = torch.empty(2, 3), torch.zeros(2, 3)
        torch.ops.kernels.double_into(result, X)
        torch.ops.kernels.store.default(result, cache=cache)
        torch.ops.kernels.undeclared(result)

    _, doubled, stored, undeclared = dump_of(record(work)).calls

    assert (doubled.argument_names, stored.argument_names) == (("result", "x"), ("x",))
    assert [value.content and value.content.max for value in doubled.values] == [None, 5, 10]
    assert stored.values[0].source == doubled.values[-1].name
    assert stored.values[-1].kept_source == "Torch.zeros.0.forward.output.0"
    assert [value.content.max for value in undeclared.values] == [10, 20, 20]


@pytest.mark.host_only("it writes through NumPy")
def test_a_registered_function_fills_the_empty_tensor_that_it_is_given(configure, tmp_path):
    library = types.SimpleNamespace(fill=lambda out: out.numpy().fill(3))
    with configure(level="L1") as debugger:
        debugger.register_custom_api(library, "fill")
        library.fill(torch.empty(2))

    given, made = dump_of(Recording(tmp_path / "dump")).calls[0].values
    assert (given.source, made.source, made.content.min) == ("uninitialized", made.name, 3)


@pytest.mark.host_only("it writes through NumPy")
def test_leftovers_are_no_overflow_and_hide_none(record):
    def work():
        first, second = torch.empty(2, 3), torch.empty(2, 3)
        first.numpy().fill(math.nan), second.numpy().fill(math.nan)
        torch.ops.kernels.double_into(first, X)
        operator.setitem(second, (0, 0), 1.0)
        torch.ops.kernels.store(X, second)
        second[1].copy_(X[1])
        second.log_()

    assert record(work, task="overflow_check").names == ["Tensor.log_.0.forward"]


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_running_statistics_are_inputs_and_outputs(record, level):
    model = nn.Sequential(nn.BatchNorm1d(3))
    rows = rows_of(record(lambda: (model(X), model.eval()(X)), model, level=level))
    before, after = (rows[f"Module.0.BatchNorm1d.forward.0.{lead}buffers.running_mean"] for lead in ("", "output."))

    assert (before.role, before.source, before.content.max) == (Role.PARAMETER, "buffer:0.running_mean", 0)
    assert (after.role, after.content.max) == (Role.OUTPUT, pytest.approx(0.25))
    assert after.source == ("Functional.batch_norm.0.forward.output.1" if level == "mix" else after.name)
    assert rows["Module.0.BatchNorm1d.forward.1.buffers.running_mean"].source == after.source
    assert not [name for name in rows if "forward.1.output.buffers" in name or "norm.1.forward.output.1" in name]


def test_at_level_l0_the_root_encloses_all(record):
    model = nn.Sequential(nn.Linear(3, 2))
    dump = dump_of(record(lambda: model(X), model, level="L0"))
    attach_parents(dump)
    linear, root = dump.calls

    assert (root.name, linear.parent, linear.argument_names) == (
        "Module.root.Sequential.forward.0",
        root.name,
        ("input",),
    )
    assert root.values[-1].source == linear.values[-1].name


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_marked_where_it_has_no_gradients(record, reentrant):
    def block(x):
        with torch.no_grad():
            scale = x.cos()
        return F.gelu(x * scale)

    def work():
        x = X.clone().requires_grad_()
        x.register_hook(torch.sin)
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()

    marked = {call.name: call.recomputed for call in dump_of(record(work, data_mode=["forward"])).calls}

    assert [marked[f"{call}.forward"] for call in ("Tensor.cos.0", "Tensor.cos.1", "Torch.sin.0")] == [
        False,
        True,
        False,
    ]
