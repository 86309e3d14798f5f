import csv
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from faulty_kernels import Faulty
from networks import ResNet, Stock, Transformer
from torch import nn
from torch.utils import checkpoint

from msprobe.pytorch.free_benchmark.preheat import Preheat

MODES = ["improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu"]


@pytest.fixture
def perturb(configure, tmp_path):
    """The result of the last step's work, and the rows of all steps."""

    def perturb(work, mode, steps=1, **section):
        device = "cpu" if mode == "to_cpu" else "npu"
        debugger = configure("free_benchmark", "L1", pert_mode=mode, fuzz_device=device, **section)
        for _ in range(steps):
            with debugger:
                result = work()
            debugger.step()
        files = sorted(tmp_path.glob("dump/step*/rank0/free_benchmark.csv"))
        return result, [row for path in files for row in csv.DictReader(path.read_text().splitlines())]

    return perturb


def train():
    torch.manual_seed(0)
    models = Transformer(), Transformer(False).bfloat16(), Transformer(True), ResNet().bfloat16(), Stock()
    losses = [model().loss for model in models]
    with torch.autocast("cpu"):
        losses.append(models[0]().loss)
    for loss in losses:
        loss.backward()
    states = [tensor for model in models for tensor in (*model.buffers(), *(p.grad for p in model.parameters()))]
    return [*losses, *states, torch.get_rng_state()]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("mode", MODES)
def test_checking_changes_no_bit_of_the_training(perturb, caplog, mode, stage):
    plain = train()

    checked, rows = perturb(train, mode, fuzz_stage=stage)

    assert all(torch.equal(*pair) for pair in zip(plain, checked, strict=True))
    assert "raised" not in caplog.text and " of 0 calls" not in caplog.text
    assert {"no_change": not rows, "change_value": rows}.get(mode, True)


def test_a_row_has_the_ratio_of_the_two_results(perturb):
    def work():
        torch.cumsum(torch.tensor([1.0, 2.0, 4.0]), 0)
        torch.sort(torch.tensor([3.0, 1.0]))  # only its indices change
        torch.mul(torch.tensor([1.0, -1.0]), 2)

    _, rows = perturb(work, "change_value")

    assert [list(row.values()) for row in rows] == [
        ["0", "change_value", "forward", "0", "Torch.cumsum.0.forward", "3.0", "torch.float32", "torch.Size([3])", ""],
        [
            *["0", "change_value", "forward", "0", "Torch.mul.0.forward", "symbol_flipping", "torch.float32"],
            "torch.Size([2])",
            "",
        ],
    ]


def test_the_backward_stage_judges_gradients(perturb):
    def work():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        (x.square() + x * 3).sum().backward()

    _, rows = perturb(work, "change_value", fuzz_stage="backward")

    assert [(row["api_name"], row["stage"], row["max_rel"]) for row in rows] == [
        ("Tensor.square.0.forward", "backward", "1.0")
    ]


def test_no_change_finds_a_kernel_that_is_not_deterministic(perturb):
    counter = itertools.count()
    with Faulty("tanh", lambda result: result.add_(1e-3 * next(counter))):
        _, rows = perturb(lambda: F.dropout(torch.tanh(torch.ones(4)).exp()), "no_change")

    assert [row["api_name"] for row in rows] == ["Torch.tanh.0.forward"]


@pytest.mark.parametrize("mode", ["improve_precision", "to_cpu"])
def test_fix_hands_on_the_second_result(perturb, mode):
    def work():
        x = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
        with Faulty("tanh", lambda result: result.mul_(result.dtype is torch.float32)):
            (y := torch.tanh(x)).sum().backward()
        z = y.detach().clone()
        z[:2].mul_(2)
        return y, z, x.grad

    (y, z, gradient), rows = perturb(work, mode, handler_type="fix")

    assert y.dtype is gradient.dtype is torch.bfloat16 and not rows
    assert y.tolist() == pytest.approx([0.76] * 4, abs=0.01) and z.tolist() == pytest.approx(
        [1.52] * 2 + [0.76] * 2, 0.01
    )
    assert gradient.tolist() == pytest.approx([0.42] * 4, abs=0.01)


def test_a_fixed_model_trains_like_the_plain_one(perturb):
    plain = train()

    fixed, _ = perturb(train, "improve_precision", handler_type="fix")

    for own, other in zip(fixed[:-1], plain[:-1], strict=True):
        assert own.dtype is other.dtype
        assert (own.float() - other.float()).nan_to_num(0).norm() <= 0.3 * other.float().nan_to_num(
            0, 0, 0
        ).norm() + 1e-3


def test_lists_choose_calls_and_an_idle_mode_says_so(perturb, caplog):
    _, rows = perturb(lambda: torch.tensor([1.0, 2.0]).exp().exp(), "change_value", scope=["Tensor.exp.1.forward"])
    assert [row["api_name"] for row in rows] == ["Tensor.exp.1.forward"]

    perturb(lambda: torch.ones(2).exp(), "improve_precision", list=["exp", "conv"])
    assert 'nothing to alter; no call is named like "conv"' in caplog.text


def test_preheating_tightens_the_threshold_step_by_step(perturb):
    _, rows = perturb(lambda: torch.tensor([1.0, 1.2]).abs(), "change_value", 6, if_preheat=True)

    assert [row["step"] for row in rows] == ["4"]  # 2.05, 1.525, 1.2625, 1.13; then it doubles again


def test_a_threshold_freezes_where_the_cpu_disagrees():
    preheat = Preheat(steps=9, most_samples=9)
    for samples in ([(1.1, True), (1.5, False)], [(1.0, True)]):
        for sample in samples:
            preheat.add("add", *sample)
        preheat.end_step()

    assert preheat.threshold("add", 1.0002) == 1.5


@pytest.mark.skipif(not hasattr(checkpoint, "create_selective_checkpoint_contexts"), reason="needs PyTorch 2.4")
def test_selective_checkpointing_and_a_generator_of_ones_own_are_left_alone(perturb):
    def work():
        torch.manual_seed(0)
        model, generator = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)), torch.Generator().manual_seed(1)
        contexts = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        x = torch.poisson(torch.ones(6, 8), generator)
        checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts).square().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    assert torch.equal(perturb(work, "no_change")[0], work())


def test_fix_lifts_a_call_out_of_autocast_and_leaves_alone_what_it_cannot_replace(perturb):
    def work():
        for options in ({"sparse": True}, {"max_norm": 1}):
            nn.Embedding(4, 4, **options).bfloat16()(torch.arange(2)).sum().backward()
        torch.ones(2, 3).bfloat16().t_()
        with torch.autocast("cpu"):
            return torch.mm(torch.tensor([[1.001, -1.0]]), torch.ones(2, 1))

    result, _ = perturb(work, "improve_precision", handler_type="fix")

    assert result.dtype is torch.bfloat16 and result.item() == pytest.approx(0.001, 0.01)
