import contextlib
import copy
import gc
import pickle
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Outcome, ResNet, Stock, Transformer
from recordings import Recording
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.dump.model import OPTIMIZER_OMISSION

MODELS = {
    "transformer": Transformer,
    "resnet": ResNet,
    "stock": Stock,
    "checkpointed": partial(Transformer, reentrant=False),
    "reentrant": partial(Transformer, reentrant=True),
}


def train(build, debugger=None, autocast=False):
    """All that two optimizer steps leave behind, as bytes."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    left = []
    for _ in range(2):
        optimizer.zero_grad()
        with debugger.start(model) if debugger else contextlib.nullcontext():
            with torch.autocast("cpu", enabled=autocast):
                outcome = model()
            if debugger:
                debugger.save(outcome, "outcome")
            outcome.loss.backward()
            optimizer.step()
        if debugger:
            debugger.step()
        assert type(outcome) is Outcome
        left += [*outcome, *(p.grad for p in model.parameters()), *model.state_dict().values(), torch.get_rng_state()]
    tensors = [(type(t), t.dtype, t.stride(), t.detach().cpu().double().numpy().tobytes()) for t in left]
    return tensors, random.random(), np.random.random()


@pytest.mark.slow
@pytest.mark.parametrize("level", ["L0", "L1", "mix", "debug"])
@pytest.mark.parametrize("model", MODELS)
def test_training_is_bit_identical_at_every_level(configure, tmp_path, model, level):
    assert train(MODELS[model], configure(level=level)) == train(MODELS[model])
    recording = Recording(tmp_path / "dump", step=1)
    assert any("backward" in name or "_grad" in name for name in recording.names)
    assert "incomplete" not in recording.header
    assert recording.header.get("omitted", []) in ([], [] if torch.empty(0).is_cpu else [OPTIMIZER_OMISSION])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tensor", "overflow_check", "structure"])
@pytest.mark.parametrize("model", ["transformer", "resnet"])
def test_training_is_bit_identical_under_every_task_with_autocast_and_all_apis(configure, tmp_path, model, task):
    debugger = configure(task, common={"risk_level": "ALL"})

    assert train(MODELS[model], debugger, autocast=True) == train(MODELS[model], autocast=True)
    assert "incomplete" not in Recording(tmp_path / "dump", step=1).header


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.host_only("a default device is a mode, which turns the fused path off")
def test_the_fused_inference_path_stays_on_and_is_one_call(record, level):
    model = Stock().eval()
    with torch.inference_mode():
        bare = model().logits
        recording = record(model, model, level=level)

    assert not bare[1, 4:].any()  # only the fused path zeroes the padding
    assert torch.equal(recording.result.logits, bare)
    assert ("Fused.TransformerEncoder.0.forward" in recording.names) == (level != "L0")
    assert "incomplete" not in recording.header


@pytest.mark.host_only("the stand-in cannot copy a storage")
def test_nothing_is_patched_and_nothing_stays_behind(configure):
    def state():
        hooks = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)
        wait = vars(torch.distributed.Work)["wait"]
        return [*map(len, hooks), torch._C._len_torch_function_stack(), wait, dict(vars(torch.distributed))]

    model, functions = Transformer(), (F.gelu, torch.relu, torch.Tensor.__add__)
    debugger, before = configure(), state()
    with debugger.start(model):
        model().loss.backward()
        assert (F.gelu, torch.relu, torch.Tensor.__add__) == functions
        assert b"msprobe" not in pickle.dumps(copy.deepcopy(model))

    assert state() == before
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "tensor", "overflow_check"])
def test_no_tensor_and_no_model_is_kept_alive(configure, task):
    model, made = Transformer(), []
    for module in model.blocks.modules():
        module.register_forward_hook(lambda _, args, __: made.append(weakref.ref(args[0])))
    gc.collect()
    gc.disable()  # a cycle would hold memory until the collector happens to run
    try:
        with configure(task).start(model):
            model().loss.backward()
            assert made and not any(reference() is not None for reference in made)
        weight = weakref.ref(model.embed.weight)
        del model, module
        assert weight() is None
    finally:
        gc.enable()


def test_a_dispatch_mode_sees_the_same_operators(record):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen.append(func)
            return func(*args, **kwargs or {})

    def work():
        model.zero_grad()
        with Log() as log:
            log.seen = []
            model().loss.backward()
        return [op for op in log.seen if op is not torch.ops.aten.detach.default]

    model = Transformer()

    assert record(work, model, task="tensor").result == work()


@pytest.mark.host_only("a default device is one more mode")
def test_other_modes_may_begin_and_end_across_the_recording(configure, tmp_path):
    debugger = configure(level="L1", common={"risk_level": "FOCUS"})
    with torch.overrides.BaseTorchFunctionMode():
        debugger.start()
    torch.ones(2) + 1
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode() as other:
        2 * torch.ones(2)
        debugger.stop()
        assert torch.overrides._get_current_function_mode() is other

    assert Recording(tmp_path / "dump").names == ["Tensor.__add__.0.forward", "Tensor.__rmul__.0.forward"]
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("what", ["module", "function", "graph break"])
def test_compiled_code_runs_as_it_would_and_the_dump_says_what_it_lacks(record, monkeypatch, what):
    for optimizer in torch.optim.Optimizer.__subclasses__():  # PyTorch 2.1 strips their hooks for good on compiling
        monkeypatch.setattr(optimizer, "step", lambda: None)
    graphs = []

    def backend(graph, _inputs):
        graphs.append([getattr(n.target, "__name__", n.target) for n in graph.graph.nodes if n.op.startswith("call")])
        return graph

    def function(x):
        x = inner(x).sin()
        if what == "graph break":
            torch._dynamo.graph_break()
        return inner(x) * 2

    def work():
        torch._dynamo.reset()
        compiled = torch.compile(inner if what == "module" else function, backend=backend)
        return compiled(compiled(x)).sum()

    inner, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.ones(3)
    bare, bare_graphs = work(), graphs.copy()
    graphs.clear()
    recording = record(work, inner)

    assert (recording.result, graphs) == (bare, bare_graphs)
    opaque = [f"Module.root.Sequential.forward.{number}" for number in (0, 1)] if what == "module" else []
    assert recording.names == [*opaque, "Tensor.sum.0.forward"]
    assert "torch.compile" in recording.header["omitted"][0]
