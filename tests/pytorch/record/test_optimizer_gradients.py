"""The `Optimizer` records of one process."""

import copy

import pytest
import torch
from recordings import Recording, since
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

FIRST, LAST = (f"Optimizer.{path}.Linear.parameters_grad" for path in (0, 2))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def backward(model, scale=1.0):
    (model(torch.randn(3, 4).to(model[0].weight)).square().sum() * scale).backward()


def names_in(recording):
    return [name for name in recording.names if name.startswith("Optimizer.")]


def holds(recording, row, gradient):
    return torch.equal(recording.tensor(row), gradient.cpu())


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_without_an_optimizer_stop_records_the_sum_over_the_micro_batches(record, model, level):
    model.own = nn.Parameter(torch.ones(()))
    recording = record(lambda: [backward(model, model.own) for _ in range(2)], model, level=level, task="tensor")

    assert recording.names[-3:] == ["Optimizer.root.Sequential.parameters_grad.0", f"{FIRST}.0", f"{LAST}.0"]
    assert holds(recording, f"{LAST}.0.bias", model[2].bias.grad)


def test_each_step_of_an_optimizer_gets_its_clipped_gradients(record, model):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []

    def work():
        for _ in range(2):
            backward(model)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            seen.append(model[0].weight.grad.clone())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    recording = record(work, model, level="L0", task="tensor")

    assert names_in(recording) == [f"{FIRST}.0", f"{LAST}.0", f"{FIRST}.1", f"{LAST}.1"]
    assert all(holds(recording, f"{FIRST}.{number}.weight", seen[number]) for number in (0, 1))
    assert not _global_optimizer_pre_hooks


def test_two_optimizers_each_record_their_own_modules(record, model):
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (model[2], model[0])]

    def work():
        backward(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    assert names_in(record(work, model, level="L0")) == [f"{LAST}.0", f"{FIRST}.0"]


@pytest.mark.parametrize("updates", [False, True])
def test_a_later_stop_replaces_the_record_unless_an_optimizer_has_used_it(configure, tmp_path, model, updates):
    debugger, optimizer, seen = configure("tensor", "L0"), torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        with debugger.start(model):
            backward(model)
        seen.append(model[0].weight.grad.clone())
        assert holds(Recording(tmp_path / "dump"), f"{FIRST}.{updates * (len(seen) - 1)}.weight", seen[-1])
        if updates:
            optimizer.step()
            optimizer.zero_grad()
    model.zero_grad()
    with debugger.start(model), torch.no_grad():
        model(torch.ones(1, 4))
    debugger.step()

    recording, kept = Recording(tmp_path / "dump"), seen if updates else seen[-1:]
    assert len(names_in(recording)) == 2 * len(kept)
    assert len(list(recording.folder.glob("dump_tensor_data/Optimizer.*"))) == 4 * len(kept)
    assert all(holds(recording, f"{FIRST}.{number}.weight", gradient) for number, gradient in enumerate(kept))
    assert holds(recording, "Module.0.Linear.parameters_grad.0.weight", seen[0])  # it shared a file with the first


def test_nothing_is_recorded_without_a_backward_pass_a_model_or_gradients(record, model):
    assert not names_in(record(lambda: (backward(model), model.zero_grad()), model, "cleared"))
    assert not names_in(record(lambda: backward(model), None, "no_model"))
    assert not names_in(record(lambda: model(torch.ones(4)), model, "stale"))
    assert not names_in(record(lambda: backward(model), model, "forward", data_mode=["forward"]))


def test_a_tied_weight_is_recorded_under_each_owner(record, model):
    model[2].weight = model[0].weight
    recording = record(lambda: backward(model), model, task="tensor")

    assert all(holds(recording, f"{name}.0.weight", model[0].weight.grad) for name in (FIRST, LAST))


@pytest.mark.parametrize("is_marked", [False, True])
def test_master_weights_give_their_own_gradients(record, model, is_marked):
    masters = list(copy.deepcopy(model).parameters())
    pairs = list(zip(model.bfloat16().parameters(), masters, strict=True))
    optimizer = torch.optim.SGD(masters[::-1] if is_marked else masters, 0.1)
    for parameter, master in pairs if is_marked else ():
        parameter.main_param = master

    def work():
        backward(model)
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float() / 3, None
        optimizer.step()

    assert holds(record(work, model, level="L0", task="tensor"), f"{FIRST}.0.weight", masters[0].grad)


@since("2.4")
@pytest.mark.host_only("the scaler is made for the CPU")
@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_s_scale_is_taken_out(record, model, fused):
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")

    def work():
        scaler.scale(model(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)

    assert holds(record(work, model, level="L0", task="tensor"), f"{LAST}.0.bias", torch.ones(4))


def test_main_grad_is_recorded_unless_only_an_unknown_part_of_it_was_reduced(record, model):
    for parameter in model.parameters():
        parameter.main_grad = torch.full_like(parameter, 3.0)
    model[2].weight.main_param_sharded = True
    model[2].bias.data = torch.zeros(100)[:4]  # as the distributed optimizer keeps a float32 parameter

    recording = record(lambda: backward(model), model, task="tensor")

    assert names_in(recording) == [f"{FIRST}.0"]
    assert holds(recording, f"{FIRST}.0.bias", torch.full((4,), 3.0))


@since("2.4")
@pytest.mark.slow
@pytest.mark.host_only("it compiles for the CPU")
def test_a_compiled_optimizer_is_not_compiled_anew_in_each_step(configure, model):
    debugger, optimizer = configure(level="L0"), torch.optim.SGD(model.parameters(), 0.1)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for step in range(3):
        with debugger.start(model):
            backward(model)
        with torch._dynamo.config.patch(error_on_recompile=step == 2):
            update()
        debugger.step()
