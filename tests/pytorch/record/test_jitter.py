"""Recording a control from the bench alone, by changing each result a little."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe.core.errors import UserError
from msprobe.pytorch import PrecisionDebugger


def jitter(dtype="bfloat16", seed=0):
    return {"jitter": {"dtype": dtype, "seed": seed}}


def error(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(64, 64)


@pytest.mark.parametrize("level", ["L0", "L1"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_and_gradients_move_by_about_one_rounding(record, layer, dtype, level):
    x, gradient = torch.randn(64, 64, requires_grad=True), torch.randn(64, 64)

    def work():
        result = layer(x)
        return result, *torch.autograd.grad(result, x, gradient)

    recording = record(work, layer, level=level, common=jitter(dtype))

    for found, expected in zip(recording.result, work(), strict=True):
        assert 0.2 < error(found, expected) / torch.finfo(getattr(torch, dtype)).eps < 0.4
    assert recording.header["config"]["jitter"] == {"dtype": dtype, "seed": 0}


def test_the_seed_alone_decides_and_nothing_else_is_changed(record, layer):
    x = torch.randn(8, 64)
    weight, state, before = layer.weight.clone(), torch.get_rng_state(), layer(x)

    first, again, other = (
        record(lambda: layer(x), layer, name, common=jitter(seed=seed))
        for name, seed in (("first", 1), ("again", 1), ("other", 2))
    )

    assert torch.equal(first.result, again.result) and not torch.equal(first.result, other.result)
    assert first.names == record(lambda: layer(x), layer).names
    assert torch.equal(layer.weight, weight) and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(layer(x), before)


def test_positions_masks_copies_and_updates_stay_exact(record, layer):
    def angles():
        return (torch.arange(300.0) * 0.37).sin()

    def work():
        result = layer(torch.ones(64))
        with torch.no_grad():
            layer.bias.add_(0.123)
        return angles(), result, torch.cat([result.relu().clone()]), result + torch.finfo(torch.float32).min

    bias = layer.bias + 0.123
    sines, result, copy, masked = record(work, layer, common=jitter()).result

    assert torch.equal(sines, angles()) and torch.equal(copy, result.relu()) and torch.equal(layer.bias, bias)
    assert (masked == torch.finfo(torch.float32).min).all()


def test_a_checkpoint_computes_the_same_again(record, layer):
    x = torch.randn(8, 64)

    def gradient(run):
        return torch.autograd.grad(run(lambda x: layer(x).tanh(), x).sum(), layer.weight)[0]

    plain = record(lambda: gradient(lambda f, x: f(x)), layer, "plain", common=jitter())
    saving = record(lambda: gradient(lambda f, x: checkpoint(f, x, use_reentrant=False)), layer, common=jitter())

    assert torch.equal(plain.result, saving.result)


def test_an_unknown_dtype_is_refused(tmp_path):
    with pytest.raises(UserError, match="jitter"):
        PrecisionDebugger(dump_path=tmp_path, jitter="int8")
