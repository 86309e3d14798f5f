"""Where steps begin and end under `msprobe record` and `enable_dataloader`, and what the models are called."""

import copy
import gc
import os
import threading
from contextlib import contextmanager

import pytest
import torch
from recordings import Recording, since
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from msprobe.capture.session import ConfigSource, Session
from msprobe.launcher.models import FindingControl
from msprobe.pytorch.record import step_counter
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.step_counter import StepCounter

FIRST = "Module.0.Linear.forward"
pytestmark = pytest.mark.usefixtures("no_earlier_optimizers")


@pytest.fixture
def launched(tmp_path):
    """Records a block as `msprobe record` records a process."""

    @contextmanager
    def launched(name="dump", level="mix"):
        session = Session(ConfigSource(None, {"dump_path": str(tmp_path / name), "level": level}), "pytorch")
        control = FindingControl(session)
        control.leave_steps_to_counter(None)
        hooks = LoopHooks(StepCounter(control, counts_batches=False))
        try:
            yield
        finally:
            hooks.remove()
            control.close()

    return launched


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def batch(number):
    return torch.full((1, 2), float(number))


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.01)


def steps_in(dump):
    return [Recording(dump, step) for step in range(len(list(dump.glob("step*"))))]


def batches_by_step(dump, call=FIRST):
    """The number of each batch that a call was given."""
    steps = steps_in(dump)
    assert not any("incomplete" in step.header for step in steps)
    return [[row["input_args"][0]["Max"] for name, row in step.data.items() if name.startswith(call)] for step in steps]


def test_a_step_holds_all_batches_of_an_update_and_no_evaluation(launched, tmp_path):
    with launched():
        optimizer = torch.optim.Adam((model := network()).parameters(), foreach=True)
        for number in range(5):
            nn.MSELoss()(model(batch(number)), batch(0)).backward()
            if number % 2:
                optimizer.step()
                with torch.no_grad():
                    model(batch(99))

    assert batches_by_step(tmp_path / "dump") == [[0, 1], [2, 3], [4]]
    first = Recording(tmp_path / "dump")
    assert "Functional.mse_loss.1.backward" in first.names and "omitted" not in first.header


def test_steps_before_the_training_move_aside(launched, tmp_path):
    with launched():
        model = network()
        for number in (7, 8, 9):
            model(batch(number))
        optimizer = sgd(model)
        model(batch(0)).sum().backward()
        optimizer.step()

    assert batches_by_step(tmp_path / "dump") == [[0]]
    assert batches_by_step(tmp_path / "dump/before_training") == [[7], [8], [9]]


def test_an_optimizer_that_is_made_after_the_first_forward_pass(launched, tmp_path):
    with launched():
        model, optimizer = network(), None
        for number in range(2):
            model(batch(number)).sum().backward()
            (optimizer := optimizer or sgd(model)).step()

    assert sorted(os.listdir(tmp_path / "dump")) == ["step0", "step1"]
    assert batches_by_step(tmp_path / "dump") == [[0], [1]]


@since("2.3")
@pytest.mark.parametrize("fused", [False, True])
def test_an_update_that_the_scaler_skips_is_a_step(launched, tmp_path, fused):
    with launched():
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
        for number in range(3):
            optimizer.zero_grad()
            scaler.scale(model(batch(number)).sum() * (torch.inf if number == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert scaler.get_scale() == 2
    assert batches_by_step(tmp_path / "dump") == [[0], [1], [2]]


def test_two_optimizers_of_one_model_make_one_step(launched, tmp_path):
    with launched():
        model = network()
        optimizers = [torch.optim.SGD([weight], 0.01) for weight in model.parameters()]
        _unused = sgd(model)
        for number in range(2):
            model(batch(number)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    assert batches_by_step(tmp_path / "dump") == [[0], [1]]


def test_a_step_of_a_gan_has_both_updates_and_the_generators_backward_pass(launched, tmp_path):
    with launched():
        generator, critic = network(), network()
        for_generator, for_critic = sgd(generator), sgd(critic)
        for number in range(2):
            fake = generator(batch(number))
            critic(fake.detach()).sum().backward()
            for_critic.step()
            critic(fake).sum().backward()
            for_generator.step()

    assert batches_by_step(tmp_path / "dump") == [[0], [1]]
    assert {"Module.0.Linear.backward.0", "Module.model1.0.Linear.backward.1"} < set(Recording(tmp_path / "dump").names)


def test_an_optimizer_that_never_steps_is_waited_for_only_once(launched, tmp_path):
    with launched():
        model = network()
        used, _idle = (torch.optim.SGD([weight], 0.01) for weight in model.parameters())
        for number in range(4):
            model(batch(number)).sum().backward()
            used.step()

    assert batches_by_step(tmp_path / "dump") == [[0, 1], [2], [3]]


def test_the_calls_of_a_closure_are_recorded_and_the_update_is_not(launched, tmp_path):
    with launched():
        optimizer = torch.optim.LBFGS((model := network()).parameters(), lr=0.01, max_iter=2, max_eval=5)
        for number in range(2):

            def closure(number=number):
                optimizer.zero_grad()
                (loss := model(batch(number)).sum()).backward()
                return loss

            optimizer.step(closure)

    assert batches_by_step(tmp_path / "dump") == [[0, 0], [1, 1]]
    assert not any(name.startswith("Tensor.dot") for name in Recording(tmp_path / "dump").names)


def test_optimizers_that_step_inside_the_backward_pass_do_not_cut_it_short(launched, tmp_path):
    with launched():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizers = {weight: torch.optim.SGD([weight], 0.01) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        for number in range(2):
            model(batch(number)).sum().backward()

    assert batches_by_step(tmp_path / "dump") == [[0], [1]]
    assert "Functional.linear.0.backward" in Recording(tmp_path / "dump").names


def test_a_step_that_never_ends_is_cut_off(launched, tmp_path, monkeypatch):
    monkeypatch.setattr(step_counter, "MAX_CALLS", 3)
    with launched():
        _optimizer = sgd(model := network())
        for number in range(9):
            model(batch(number))

    (step,) = steps_in(tmp_path / "dump")
    assert "no optimizer made a step in 3 calls" in step.header["incomplete"]
    assert sum(name.startswith(FIRST) for name in step.names) == 3


def test_without_an_optimizer_a_step_ends_when_a_model_is_called_again(launched, tmp_path):
    with launched():
        model, other = network(), nn.Linear(2, 2)
        for number in range(2):
            other(checkpoint(model, batch(number).requires_grad_(), use_reentrant=True)).sum().backward()

    assert batches_by_step(tmp_path / "dump") == [[0, 0], [1, 1]]  # the second of each is the checkpoint's
    assert "Module.model1.root.Linear.forward.0" in Recording(tmp_path / "dump", 1).names


def test_parts_that_are_called_directly_have_their_names_in_the_model(launched, tmp_path):
    with launched():
        model = copy.deepcopy(nn.ModuleDict({"encoder": network(), "decoder": nn.Linear(2, 2)}))
        for number in range(2):
            model["decoder"](model["encoder"](batch(number)))

    assert batches_by_step(tmp_path / "dump", "Module.encoder.0.Linear.forward") == [[0], [1]]
    weight = Recording(tmp_path / "dump").data["Functional.linear.1.forward"]["input_args"][1]
    assert weight["source"] == "parameter:decoder.weight"


def test_a_holder_that_is_garbage_gives_no_name(launched, tmp_path):
    with launched():
        holder = nn.ModuleList([model := network(), nn.Tanh()])
        holder.cycle = [holder]
        gc.collect()  # it is now old, and no collection is due for a long time
        del holder
        model(batch(0))

    assert batches_by_step(tmp_path / "dump") == [[0]]


def test_a_model_may_run_in_another_thread(launched, tmp_path):
    with launched():
        model = network()
        (thread := threading.Thread(target=lambda: [model(batch(number)) for number in range(2)])).start()
        thread.join()

    assert batches_by_step(tmp_path / "dump", "Functional.linear") == [[0], [1]]


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_wrappers_change_no_name(launched, record, tmp_path, level):
    wrapped = network()
    wrapped[0] = checkpoint_wrapper(wrapped[0])
    with launched("wrapped", level), torch.no_grad():
        nn.DataParallel(wrapped)(torch.ones(2))
    model, x = network(), torch.ones(2)
    with torch.no_grad():
        by_hand = record(lambda: model(x), model, level=level)

    found = Recording(tmp_path / "wrapped")
    assert [name for name in found.names if "Module" in name] == [name for name in by_hand.names if "Module" in name]
    assert found.data[f"{FIRST}.0"]["parameters"]["weight"]["source"] == "parameter:0.weight"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_compiled_code_stays_in_one_graph_and_keeps_its_name(launched, tmp_path):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    with launched():
        model = nn.Sequential(nn.Linear(2, 2), torch.compile(network(), backend=backend, fullgraph=True))
        optimizer = sgd(model)
        for number in range(3):
            model(batch(number)).sum().backward()
            optimizer.step()
    torch._dynamo.reset()

    assert graphs
    assert batches_by_step(tmp_path / "dump") == [[0], [1], [2]]
    assert "Module.1.Sequential.forward.0" in Recording(tmp_path / "dump").names


def test_the_work_of_a_data_loader_is_not_recorded(launched, tmp_path):
    with launched():
        model, transform = network(), nn.Linear(2, 2)
        _optimizer = sgd(model)
        for x in DataLoader(range(2), collate_fn=lambda numbers: transform(batch(0)).sin() * 0 + numbers[0]):
            model(x)

    assert batches_by_step(tmp_path / "dump") == [[0, 1]]
    assert not any("sin" in name or "model1" in name for name in Recording(tmp_path / "dump").names)


def one_ahead(loader):
    """Fetch each batch before the one ahead of it is used, as Accelerate does."""
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


@pytest.mark.parametrize("order", [iter, one_ahead, list])
def test_enable_dataloader_counts_updates_under_accumulation(configure, tmp_path, order):
    optimizer = sgd(model := network())
    debugger = configure(level="L1", common={"enable_dataloader": True})
    for number, x in enumerate(order(DataLoader([batch(number) for number in range(5)]))):
        model(x).sum().backward()
        if number in (1, 3, 4):
            optimizer.step()
            with torch.no_grad():
                [model(x) for x in DataLoader([batch(99)])]
    debugger.close()

    assert batches_by_step(tmp_path / "dump", "Functional.linear.0.forward") == [[0], [2], [4]]
    assert batches_by_step(tmp_path / "dump", "Functional.linear.1.forward") == [[1], [3], []]


def test_enable_dataloader_keeps_the_first_number_and_leaves_no_hook_behind(configure, tmp_path):
    call = nn.Module.__call__
    debugger = configure(level="L1", common={"enable_dataloader": True})
    debugger.set_init_step(50)
    for x in DataLoader([batch(8), batch(9)]):
        x.mean()
    optimizer = sgd(model := network())
    for x in DataLoader([batch(0)]):
        model(x).sum().backward()
        optimizer.step()
    debugger.close()

    assert sorted(os.listdir(tmp_path / "dump")) == ["before_training", "step50"]
    assert "Functional.linear.0.backward" in Recording(tmp_path / "dump", 50).names
    assert nn.Module.__call__ is call


@since("2.6")
@pytest.mark.host_only("the stage runs on gloo")
def test_a_pipeline_s_dry_run_begins_no_step(launched, tmp_path, monkeypatch):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = network()
        schedule = ScheduleGPipe(PipelineStage(model, 0, 1, torch.device("cpu")), 2, nn.functional.mse_loss)
        with launched(level="L0"):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            schedule.step(torch.ones(4, 2), target=torch.ones(4, 2))
            optimizer.step()
    finally:
        torch.distributed.destroy_process_group()

    names = Recording(tmp_path / "dump").names
    assert [name for name in names if name.startswith(FIRST)] == [f"{FIRST}.0", f"{FIRST}.1"]
    assert names[-1] == "Optimizer.0.Linear.parameters_grad.0"
