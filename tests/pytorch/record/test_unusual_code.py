"""Code that bends PyTorch's usual rules is recorded as far as it can be, and the rest is said."""

import functools

import pytest
import torch
from command import compare
from recordings import since
from torch import nn

NEEDS_JIT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
X = torch.arange(6.0).view(2, 3)


def stale_view():
    x = X.clone().requires_grad_() * 1
    first, _ = x.chunk(2)
    x.mul_(2)
    return first.argmax()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda model: torch.jit.script(model)(X), marks=NEEDS_JIT),
        pytest.param(lambda model: torch.jit.trace(model, X)(X), marks=NEEDS_JIT),
        lambda model: torch.autograd.functional.jacobian(model, X[None], vectorize=True),
        pytest.param(
            lambda model: torch.func.jacfwd(model)(X), marks=pytest.mark.host_only("the stand-in fails in it")
        ),
        lambda model: torch.func.functionalize(model)(X),
        lambda model: stale_view(),
    ],
    ids=["script", "trace", "vectorized jacobian", "jacfwd", "functionalize", "stale view"],
)
def test_it_runs_as_ever_and_does_not_end_the_recording(record, work, task):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    recording = record(lambda: work(model), model, task=task)

    assert torch.equal(recording.result, work(model))
    assert recording.names and "incomplete" not in recording.header


@pytest.mark.parametrize("options", [{"foreach": True}, pytest.param({"fused": True}, marks=since("2.4")), {}])
@pytest.mark.host_only("an accelerator's optimizers have other defaults")
def test_an_optimizer_step_is_recorded_or_said_to_be_missing(record, options):
    weight = nn.Parameter(X.clone())
    weight.grad = X.clone()
    recording = record(torch.optim.Adam([weight], **options).step)

    assert ("omitted" in recording.header) == bool(options)
    assert ("Tensor.addcdiv_.0.forward" in recording.names) != bool(options)


@pytest.mark.host_only("few devices have sparse tensors")
def test_a_huge_sparse_tensor_is_not_made_dense(record):
    sparse = torch.sparse_coo_tensor([[0], [1]], [2.0], (10**6, 10**6), check_invariants=True)
    (leaf, _) = record(lambda: sparse @ torch.ones(10**6, 1)).data["Tensor.__matmul__.0.forward"]["input_args"]

    assert (leaf["shape"], leaf["Max"]) == ([10**6, 10**6], None)


def test_backward_in_a_later_window_has_its_parameter_gradients(configure, tmp_path):
    model, debugger = nn.Sequential(nn.Linear(3, 1)), configure()
    with debugger.start(model):
        loss = model(X).sum()
    with debugger.start(model):
        loss.backward()

    assert "Module.0.Linear.parameters_grad" in next(tmp_path.glob("dump/*/*/dump.json")).read_text()


def fill_a_row(buffer):
    buffer[0] = X[0, :2]


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        (lambda buffer: torch.addmm(buffer, X, X.T, beta=0), "pass"),
        (fill_a_row, "warning"),
        (lambda buffer: (fill_a_row(buffer), buffer[0].sin()), "warning"),
        (lambda buffer: (fill_a_row(buffer), buffer.sin()), "error"),
    ],
    ids=["not read", "filled in part", "the filled part is used", "the leftovers are used"],
)
def test_leftovers_in_a_buffer_are_no_fault_until_they_are_used(record, tmp_path, use, verdict):
    runs = [record(functools.partial(use, X.new_full((2, 2), left)), name=f"{left}") for left in (1, 7)]

    assert compare(tmp_path, *(run.root for run in runs)).summary["verdict"] == verdict
