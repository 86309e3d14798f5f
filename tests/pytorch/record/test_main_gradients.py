"""Layers that add their weight's gradient straight into `main_grad`, as Megatron's do by default."""

import math

import pytest
import torch
from torch import nn

import msprobe


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.save_for_backward(x)
        ctx.weight, ctx.layer = weight, layer
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        weight, layer = ctx.weight, ctx.layer
        with torch._C.DisableTorchFunction():  # as a compiled extension, which no mode sees
            true, leaving = gradient.t() @ ctx.saved_tensors[0] * layer.fault, gradient @ weight
            if layer.fusion is None:
                return leaving, true, None
            weight.main_grad += true
            if layer.fusion == "unflagged":
                return leaving, None, None
            weight.grad_added_to_main_grad = True
            return leaving, torch.full_like(weight, 0 if hasattr(weight, "zero_out_wgrad") else layer.leftovers), None


def move_to_main_grad(weight):
    is_placeholder = hasattr(weight, "grad_added_to_main_grad") and not hasattr(weight, "zero_out_wgrad")
    with torch._C.DisableTorchFunction():
        if weight.grad is not None and not is_placeholder:
            weight.main_grad += weight.grad
        weight.grad = None


class Layer(nn.Module):
    def __init__(self, fusion, leftovers, fault=1.0):
        super().__init__()
        self.fusion, self.leftovers, self.fault = fusion, leftovers, fault
        self.weight = nn.Parameter(torch.randn(16, 16) / 4)
        self.weight.main_grad = torch.zeros(16, 16)
        self.weight.register_post_accumulate_grad_hook(move_to_main_grad)

    def forward(self, x):
        return Product.apply(x, self.weight, self)


@pytest.fixture
def train(record):
    def train(name, fusion, leftovers=math.nan, fault=1.0, is_tied=False, rows=8, last_scale=1.0, **settings):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(16, 16), Layer(fusion, leftovers), nn.Tanh(), Layer(fusion, leftovers, fault)
        )
        if is_tied:
            model[0].weight = model[3].weight
            model[0].weight.zero_out_wgrad = True
        batches = torch.randint(16, (3, rows))

        def work():
            for batch, scale in zip(batches, (1.0, 1.0, last_scale), strict=True):
                (model(batch).square().sum() * scale).backward()

        return record(work, model, name, **settings)

    return train


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("fusion", ["flagged", "unflagged"])
def test_each_micro_batch_has_the_gradients_of_the_unfused_run(train, fusion, is_tied, level):
    fused, plain = (train(str(each), each, is_tied=is_tied, level=level, task="tensor") for each in (fusion, None))

    for number in range(3):
        for layer in ("0.Embedding", "1.Layer", "3.Layer"):
            row = f"Module.{layer}.parameters_grad.{number}.weight"
            torch.testing.assert_close(fused.tensor(row), plain.tensor(row))
    assert msprobe.compare(fused.root, plain.root, jobs=1).verdict == "pass"


@pytest.mark.parametrize(
    ("level", "culprit"), [("L0", "Module.3.Layer.parameters_grad.0"), ("L1", "Function.Product.1.backward")]
)
def test_a_wrong_fused_gradient_is_named(train, level, culprit):
    target, bench = train("target", "flagged", 7.0, fault=2.0, level=level), train("bench", "flagged", 0.5, level=level)

    assert msprobe.compare(target.root, bench.root, jobs=1).findings[0].call == culprit


def test_an_input_of_the_weights_shape_does_not_hide_a_fused_gradient(train):
    target, bench = (train(str(fault), "unflagged", fault=fault, rows=16, level="L0") for fault in (2.0, 1.0))

    assert msprobe.compare(target.root, bench.root, jobs=1).findings[0].call == "Module.3.Layer.parameters_grad.0"


@pytest.mark.parametrize(("scale", "verdict"), [(1e-3, "pass"), (1e-6, "warning")])
def test_the_rounding_of_the_running_sum_is_no_fault(train, scale, verdict):
    fused, plain = (train(str(each), each, last_scale=scale, level="L0") for each in ("flagged", None))

    assert msprobe.compare(fused.root, plain.root, jobs=1).verdict == verdict


def test_nan_in_the_placeholder_is_no_overflow(train):
    assert train("dump", "flagged", task="overflow_check").names == []
