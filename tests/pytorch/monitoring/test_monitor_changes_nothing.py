"""A monitored training has the same bits as one that nobody watches."""

import contextlib
import copy
import itertools
import pickle
import threading

import numpy as np
import pytest
import torch
from recordings import since
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_trainings import Run, batch_of, make_model, make_training, train

from msprobe.pytorch import monitor


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.first, self.body, self.is_reentrant = nn.Linear(4, 4), make_model(dropout=0.3), is_reentrant

    def forward(self, x):
        return checkpoint(self.body, self.first(x), use_reentrant=self.is_reentrant)


def outcome_of(model, losses):
    return [tensor.tolist() for tensor in (*losses, *model.parameters(), torch.get_rng_state())]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_checkpointing_and_autocast(tmp_path, is_reentrant, autocast):
    def run(watch):
        torch.manual_seed(0)
        model = Checkpointed(is_reentrant)
        optimizer = torch.optim.AdamW(model.parameters())
        with watch(model, optimizer, tmp_path), torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            return outcome_of(model, train(model, optimizer, range(3)))

    assert run(monitor) == run(lambda *_: contextlib.nullcontext())
    assert Run(tmp_path).elements("output", "body.0") == [48] * 3  # without the second run of the checkpoint


@pytest.mark.slow
@since("2.5")
@pytest.mark.parametrize("is_compiled_first", [False, True])
@pytest.mark.parametrize("part", ["model", "block", "optimizer"])
def test_compiled_code_has_the_same_graphs(tmp_path, part, is_compiled_first):
    def run(watch):
        graphs = []

        def backend(graph, _):
            graphs.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
            return graph.forward

        def compile_part():
            if part == "block":
                model[0] = torch.compile(model[0], backend=backend, fullgraph=True)
            elif part == "optimizer":
                optimizer.step = torch.compile(optimizer.step, backend=backend)
            return torch.compile(model, backend=backend, fullgraph=True) if part == "model" else model

        torch.compiler.reset()
        model = make_model(dropout=0.3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        called = compile_part() if is_compiled_first else model
        losses = train(called, optimizer, range(2 * is_compiled_first))
        with watch(called, optimizer, tmp_path):
            called = called if is_compiled_first else compile_part()
            losses += train(called, optimizer, range(3))
        return outcome_of(model, losses), graphs

    assert run(monitor) == run(lambda *_: contextlib.nullcontext())
    watched = Run(tmp_path)
    assert watched.elements("batch", "input") == [32] * 3 and watched.elements("update", "0.weight") == [24] * 3
    assert watched.names("output") == ([""] if part == "model" else ["0", "1", "2", "3"])


def test_the_fast_path_of_a_transformer_stays_on(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with monitor(model, optimizer, tmp_path), torch.no_grad(), torch.profiler.profile() as profile:
        model(batch_of(0)[None])

    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def test_copies_of_the_model_and_the_optimizer_hold_nothing_of_the_monitor(tmp_path):
    model, optimizer = make_training()
    with monitor(model, optimizer, tmp_path):
        train(model, optimizer, [0])
        assert b"msprobe" not in pickle.dumps((model, optimizer))
        train(*copy.deepcopy((model, optimizer)), [1])

    assert Run(tmp_path).steps == [0]


@pytest.mark.usefixtures("no_earlier_optimizers")
@pytest.mark.parametrize("counts_steps", [False, True])
@pytest.mark.parametrize(
    ("monitor_starts_first", "monitor_ends_first"), list(itertools.product([False, True], repeat=2))
)
def test_a_debugger_may_overlap_in_any_order(
    tmp_path, configure, counts_steps, monitor_starts_first, monitor_ends_first
):
    def run(name, debugs):
        model, optimizer = make_training()
        watch = monitor(model, optimizer, tmp_path / name)
        if monitor_starts_first:
            watch.start()
        if debugs:
            debugger = configure(common={"enable_dataloader": counts_steps})
            debugger.start(model)
        watch.start()
        torch.autograd.backward(model(batch_of(0)).sum())
        optimizer.step()
        if monitor_ends_first:
            watch.stop()
        if debugs:
            debugger.stop()
            debugger.close()
        losses = train(model, optimizer, [1])
        watch.stop()
        return outcome_of(model, losses), Run(tmp_path / name).block.sketches.tolist()

    call = nn.Module.__call__
    try:
        assert run("both", debugs=True) == run("alone", debugs=False)
    finally:
        nn.Module.__call__ = call  # a wrapper that was left under another would slow the other tests down
    assert not any("contiguous" in path.read_text() for path in tmp_path.glob("dump/step*/*/dump.json"))


class InThreads(nn.Module):
    """Like `DataParallel`, which needs GPUs."""

    def __init__(self):
        super().__init__()
        self.inner = make_model()

    def forward(self, x):
        results = {}
        threads = [
            threading.Thread(target=lambda n=n, part=part: results.update({n: self.inner(part)}))
            for n, part in enumerate(x.chunk(4))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return torch.cat([results[n] for n in range(4)])


def test_threads_may_run_the_model(tmp_path):
    model = InThreads()
    with monitor(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), tmp_path):
        train(model, optimizer, range(5))
    run = Run(tmp_path)

    assert run.elements("output", "inner.3") == [24] * 5 and np.all(run.block.passes == 1)
