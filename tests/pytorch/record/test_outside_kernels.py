"""Kernels that bypass the dispatcher. Small packages with the interfaces of Triton and MindSpeed stand in for those."""

import importlib
import sys

import pytest
import torch

import msprobe

pytestmark = pytest.mark.host_only("its kernels write through NumPy")

FILES = {
    "mindspeed/ops/npu_rotary_position_embedding.py": """
import torch
def npu_rotary_position_embedding(x, cos, sin, mode=0, *, gain=1):
    return torch.from_numpy(x.numpy() * cos.numpy() * gain)
""",
    "mindspeed/ops/npu_matmul_add.py": """
def npu_matmul_add_fp32(total_input, grad_output, grad):
    grad.numpy()[:] += grad_output.numpy().T @ total_input.numpy()
""",
    "triton/runtime/jit.py": """
class JITFunction:
    def __init__(self, fn):
        self.fn = fn
    def __getitem__(self, grid):
        return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)
    def run(self, *args, grid, warmup, **kwargs):
        warmup or self.fn(*(getattr(arg, "numpy", lambda: arg)() for arg in args), **kwargs)
        return "the compiled kernel"
""",
    "triton/runtime/autotuner.py": """
from triton.runtime.jit import JITFunction
class Autotuner:
    def __init__(self, fn, blocks):
        self.fn, self.blocks = fn, blocks
    __getitem__ = JITFunction.__getitem__
    def run(self, *args, **kwargs):
        return [self.fn.run(*args, BLOCK=block, **kwargs) for block in self.blocks][-1]
""",
}


@pytest.fixture(autouse=True)
def packages(tmp_path, monkeypatch):
    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in ("triton", "mindspeed")]

    for name, text in FILES.items():
        path = tmp_path / "packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        for package in path.parents[:2]:
            (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "packages")
    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in loaded():
        del sys.modules[name]


def load(module, name=None):
    return getattr(importlib.import_module(module), name or module.rpartition(".")[2])


ROTARY = "mindspeed.ops.npu_rotary_position_embedding"
X = torch.linspace(1, 2, 96, device="cpu").view(8, 12)


def test_a_function_that_was_imported_by_name_is_recorded_and_then_restored(record):
    rotary = load(ROTARY)
    code = rotary.__code__

    recording = record(lambda: rotary(X, X, X))

    assert recording.names == ["MindSpeed.npu_rotary_position_embedding.0.forward"]
    assert torch.equal(recording.result, X * X) and torch.equal(rotary(X, X, X), X * X)
    assert rotary.__code__ is code and not any("msprobe" in type(finder).__module__ for finder in sys.meta_path)


def test_a_module_that_is_first_imported_during_the_step_is_recorded(record):
    assert record(lambda: load(ROTARY)(X, X, X)).names == ["MindSpeed.npu_rotary_position_embedding.0.forward"]


def test_the_gradient_that_a_kernel_adds_into_is_its_output(record):
    add, gradient = load("mindspeed.ops.npu_matmul_add", "npu_matmul_add_fp32"), torch.zeros(12, 12)

    (call,) = record(lambda: add(X, X, gradient)).data.values()

    assert (call["input_args"][2]["Max"], call["output"][0]["Max"]) == (0, gradient.max())


def launching(gain, blocks, in_place):
    def scale(x, out, factor, count, BLOCK):
        out[:] = x * factor * gain

    def work():
        kernel = load("triton.runtime.autotuner", "Autotuner")(load("triton.runtime.jit", "JITFunction")(scale), blocks)
        x = X.sin()
        out = x if in_place else torch.empty_like(x)
        if not in_place:
            out.numpy().fill(blocks[0])  # leftovers
        assert kernel[(1,)](x, out, 2.0, x.numel()) == "the compiled kernel"
        kernel.run(x, out, 2.0, 0, grid=(1,), warmup=True)
        return out.tanh()

    return work


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize(("in_place", "blocks"), [(False, [16, 32, 64]), (True, [16])])
@pytest.mark.parametrize(("gain", "blamed"), [(1.0, []), (1.1, ["Triton.scale.0.forward"])])
def test_a_triton_launch_is_one_call_whatever_its_tuning(record, task, in_place, blocks, gain, blamed):
    target = record(launching(gain, blocks, in_place), name="target", task=task)
    bench = record(launching(1.0, [128], in_place), name="bench", task=task)

    comparison = msprobe.compare(target.root, bench.root, jobs=1)
    assert target.names == ["Tensor.sin.0.forward", "Triton.scale.0.forward", "Tensor.tanh.0.forward"]
    assert [finding.call for finding in comparison.findings] == blamed
    assert comparison.verdict == ("error" if blamed else "pass")
