"""What the monitor writes for each step, and where it sees steps begin and end."""

import dataclasses
import types
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from recordings import since
from torch import nn
from watched_trainings import Run, assert_close, batch_of, loss_of, make_model, make_training, sketch_of, train

from msprobe import UserError
from msprobe.pytorch import monitor
from msprobe.pytorch.monitoring.monitor import Watch
from msprobe.pytorch.monitoring.options import Options
from msprobe.pytorch.monitoring.parameters import ModelParameters


def test_a_step_has_the_batch_outputs_loss_gradients_state_update_and_settings(tmp_path):
    model, optimizer = make_training(betas=(0.8, 0.9))
    weight, before, output = model[3].weight, model[3].weight.detach().clone(), model(batch_of(0))
    with monitor(model, optimizer, tmp_path):
        (loss,) = train(model, optimizer, [0])
        with torch.no_grad():
            model(batch_of(1))
    run = Run(tmp_path)

    expected = {("batch", "input"): batch_of(0), ("output", "3"): output, ("gradient", "3.weight"): weight.grad}
    expected |= {("weight", "3.weight"): before, ("state", "3.weight", "exp_avg"): optimizer.state[weight]["exp_avg"]}
    for key, tensor in expected.items():
        assert_close(run.sketches(*key)[0], sketch_of(tensor))
        assert run.norms(*key)[0] == pytest.approx(tensor.norm().item())
    assert_close(run.sketches("update", "3.weight")[0], sketch_of(weight - before))
    assert (run.steps, run.losses[0], run.names("output")) == ([0], loss.item(), ["0", "1", "2", "3"])
    assert (run.setting(0, "lr")[0], run.setting(0, "betas.1")[0]) == pytest.approx((0.1, 0.9))
    assert (run.description.failure, run.description.omissions) == (None, [])


def test_only_what_is_asked_for_is_watched(tmp_path):
    model, optimizer = make_training()
    with monitor(model, optimizer, tmp_path, watch=["outputs"], modules=["[03]"]):
        train(model, optimizer, [0])

    assert [key.name for key in Run(tmp_path).channels] == ["0", "3", "loss"]


@pytest.mark.parametrize(
    "wrong",
    [{"model": "m"}, {"optimizer": None}, {"watch": "batch"}, {"watch": 1}, {"modules": ["no"]}, {"first_step": -1}],
    ids=str,
)
def test_a_wrong_argument_is_refused_at_once(tmp_path, wrong):
    model, optimizer = make_training()
    with pytest.raises(UserError, match=next(iter(wrong))[:5]):
        monitor(**{"model": model, "optimizer": optimizer, "folder": tmp_path} | wrong)


@since("2.4")
@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skipped_steps_are_numbered_and_the_rest_is_unscaled(tmp_path, fused):
    for name, scaler in (("scaled", torch.amp.GradScaler("cpu", init_scale=1024)), ("plain", None)):
        model, optimizer = make_training(fused=fused)
        with monitor(model, optimizer, tmp_path / name):
            train(model, optimizer, [0, 1, 2] if scaler else [0, 2], scaler, overflows=[1])
    scaled, plain = Run(tmp_path / "scaled"), Run(tmp_path / "plain")

    assert scaled.block.is_skipped.tolist() == [False, True, False]
    assert scaled.block.loss_scales.tolist() == [1024, 1024, 512]
    assert np.isinf(scaled.norms("gradient", "0.weight")[1]) and scaled.norms("update", "0.weight")[1] == 0
    assert_close(scaled.block.sketches[[0, 2]], plain.block.sketches)


def test_micro_batches_give_the_step_of_one_large_batch(tmp_path):
    for count in (1, 4):
        model, optimizer = make_training(torch.optim.SGD)
        with monitor(model, optimizer, tmp_path / str(count)):
            for part in batch_of(0).chunk(count):
                (model(part).square().mean() / count).backward()
            optimizer.step()
    whole, accumulated = Run(tmp_path / "1"), Run(tmp_path / "4")

    assert accumulated.block.passes.tolist() == [4]
    assert_close(accumulated.block.sketches, whole.block.sketches)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_step_with_a_closure_has_its_first_evaluation(tmp_path, kind):
    model, optimizer = make_training(kind)
    first = loss_of(model, 0)
    (gradient,), before = torch.autograd.grad(first, model[0].weight), model[0].weight.detach().clone()

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, 0)).backward()
        return loss

    with monitor(model, optimizer, tmp_path):
        optimizer.step(closure)
        update = model[0].weight - before
        optimizer.step(closure=closure)
    run = Run(tmp_path)

    assert (run.block.passes.tolist(), run.losses[0]) == ([1, 1], first.item())
    assert_close(run.sketches("gradient", "0.weight")[0], sketch_of(gradient))
    assert_close(run.sketches("update", "0.weight")[0], sketch_of(update))


def test_two_optimizers_share_a_step_and_a_new_group_renumbers_the_later_ones(tmp_path):
    model = make_model()
    first, second = torch.optim.SGD([model[0].weight], lr=0.5), torch.optim.SGD(model[3].parameters(), lr=0.25)
    with monitor(model, [first, second], tmp_path):
        for step in range(3):
            if step == 1:
                first.add_param_group({"params": [model[0].bias], "lr": 0.125})
            model[3].bias.requires_grad_(step < 2)
            model.zero_grad()
            loss_of(model, step).backward()
            first.step()
            second.step()
    run = Run(tmp_path)

    assert (run.elements("gradient", "0.bias"), run.elements("gradient", "3.bias")) == ([0, 6, 6], [3, 3, 0])
    assert run.setting(1, "lr").tolist() == [0.25, 0.125, 0.125] and run.setting(2, "lr")[1] == 0.25
    assert run.channel("gradient", "3.weight").group == 1
    assert {(step, channel.key.name, channel.group) for step, channel in run.description.changes} == {
        (1, "3.weight", 2),
        (1, "3.bias", 2),
    }


def test_a_new_dtype_and_a_new_layer_are_noted_from_their_step(tmp_path):
    model, optimizer = make_training()
    with monitor(model, optimizer, tmp_path):
        train(model, optimizer, [0])
        optimizer.add_param_group({"params": model.append(nn.Linear(3, 3))[-1].parameters()})
        with torch.autocast("cpu", torch.bfloat16):
            train(model, optimizer, [1])
    run = Run(tmp_path)

    assert (run.channel("output", "0").dtype, run.elements("gradient", "4.bias")) == ("float32", [0, 3])
    assert (1, run.channel("output", "0")._replace(dtype="bfloat16")) in run.description.changes


def test_optimizers_that_step_inside_the_backward_pass_share_a_step(tmp_path):
    model = make_model()
    optimizers = {weight: torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
    with monitor(model, list(optimizers.values()), tmp_path):
        for step in range(2):
            loss_of(model, step).backward()

    assert Run(tmp_path).elements("update", "0.bias") == [6, 6]


class Moody(torch.optim.SGD):
    """Calls the `step` of its base class, which runs the hooks a second time."""

    refuses = False

    def step(self):
        if self.refuses:
            raise MemoryError
        return super().step()


def test_an_update_that_raises_is_no_step_and_spoils_none(tmp_path):
    for name, kind in (("plain", torch.optim.SGD), ("moody", Moody)):
        model, optimizer = make_training(kind)
        with monitor(model, optimizer, tmp_path / name):
            loss_of(model, 0).backward()
            if kind is Moody:
                optimizer.refuses = True
                with pytest.raises(MemoryError):
                    optimizer.step()
                optimizer.refuses = False
            optimizer.step()
            train(model, optimizer, [1, 2])

    assert np.array_equal(Run(tmp_path / "moody").block.sketches, Run(tmp_path / "plain").block.sketches)


def test_a_script_that_calls_only_parts_of_its_model_is_watched(tmp_path):
    model, optimizer = make_training()
    with monitor(model, optimizer, tmp_path):
        model.forward(batch_of(0)).sum().backward()
        optimizer.step()
    run = Run(tmp_path)

    assert (run.elements("batch", "input"), run.elements("output", "3"), run.block.passes) == ([32], [24], [1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model_is_one_output_with_the_same_batch(tmp_path):
    model = torch.jit.script(make_model())
    with monitor(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), tmp_path):
        train(model, optimizer, [0])

    assert (Run(tmp_path).names("batch"), Run(tmp_path).names("output")) == (["input"], [""])


def test_a_foreign_optimizer_gives_no_run_that_could_pass(tmp_path, caplog):
    (model, _), (other, optimizer) = make_training(), make_training()
    with monitor(model, optimizer, tmp_path):
        train(other, optimizer, [0])

    assert "4 of the tensors that Adam updates are no parameters of the model" in caplog.text
    with pytest.raises(UserError, match="holds no tensor of the model: 4 of the tensors"):
        Run(tmp_path)


def test_an_idle_optimizer_does_not_leave_an_earlier_run_to_be_taken_for_this_one(tmp_path):
    model, optimizer = make_training()
    for given in (optimizer, torch.optim.SGD(model.parameters(), lr=0.1)):
        with monitor(model, given, tmp_path):
            train(model, optimizer, [0])

    with pytest.raises(UserError, match=r"wrote no step into .* made no update"):
        Run(tmp_path)
    with monitor(model, optimizer, tmp_path):
        train(model, optimizer, [0])
    assert Run(tmp_path).steps == [0, 2]


@dataclasses.dataclass(slots=True)
class Fields:
    ids: torch.Tensor


class Named(NamedTuple):
    ids: torch.Tensor


class Graph:
    def __init__(self, ids):
        self.ids, self.neighbours = ids, dict.fromkeys(range(50), self)


class TakesAnything(nn.Linear):
    def forward(self, batch):
        return super().forward(torch.ones(2))


def one_step_with(batch, folder):
    model = TakesAnything(2, 1)
    with monitor(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), folder):
        model(batch).backward()
        optimizer.step()
    return Run(folder)


@pytest.mark.parametrize("container", [dict, Fields, Named, Graph, types.SimpleNamespace])
def test_a_batch_is_found_inside_its_container(tmp_path, container):
    assert one_step_with(container(ids=torch.arange(5)), tmp_path).elements("batch", "batch.ids") == [5]


def test_a_tensor_that_cannot_be_read_costs_only_its_channel(tmp_path):
    run = one_step_with([torch.ones(3, device="meta"), torch.ones(3)], tmp_path)

    assert (run.names("batch"), run.description.failure) == (["batch.1"], None)
    assert run.description.omissions == ["the batch of 'batch.0' is left out where reading it raises ValueError"]


def test_an_optimizer_that_the_script_drops_is_not_kept_alive(tmp_path):
    model, optimizer = make_training()
    watch = Watch(ModelParameters([model]), [optimizer], tmp_path, Options())  # as `msprobe record` makes it
    train(model, optimizer, [0])
    dropped, optimizer = weakref.ref(optimizer), torch.optim.SGD(model.parameters(), lr=0.5)
    watch.add_optimizer(optimizer)
    train(model, optimizer, [1])
    watch.close(None)

    assert dropped() is None and Run(tmp_path).setting(1, "lr")[1] == 0.5


def test_an_exception_is_noted_by_its_kind_alone(tmp_path):
    model, optimizer = make_training()
    with pytest.raises(KeyError), monitor(model, optimizer, tmp_path):
        train(model, optimizer, [0])
        raise KeyError("a secret")

    assert Run(tmp_path).description.failure == "the training raised KeyError"


@pytest.mark.parametrize("is_marked", [True, False])
def test_master_weights_stand_for_their_parameters(tmp_path, is_marked):
    model = make_model().bfloat16()
    masters = {weight: weight.detach().float() for weight in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.5)
    with monitor(model, types.SimpleNamespace(optimizer=optimizer), tmp_path):
        model(batch_of(0).bfloat16()).sum().backward()
        for weight, master in masters.items():
            master.grad = weight.grad.float() / 4  # as clipping would leave it
            if is_marked:
                weight.main_param, weight.main_grad, weight.grad = master, weight.grad.float(), None
        optimizer.step()
    run = Run(tmp_path)

    assert_close(run.sketches("gradient", "0.weight")[0], sketch_of(masters[model[0].weight].grad))
    assert (run.channel("update", "0.weight").dtype, run.description.omissions) == ("float32", [])
