"""Captured graphs: `PrecisionDebugger` keeps out of them and says so, and `AclGraphDumper` records inside them."""

import enum
import json
import math

import pytest
import torch
from recordings import Recording
from torch import nn

import msprobe
from msprobe.core.errors import UserError
from msprobe.pytorch import AclGraphDumper, PrecisionDebugger


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.activation = nn.GELU()
        self.register_buffer("gain", torch.ones(width))

    def forward(self, x, residual=None, *, scale=1.0, layer=0):
        return self.down(self.activation(self.up(self.norm(x)))) * self.gain * scale, x


class Decoder(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.layers = nn.Embedding(50, width), nn.ModuleList(Layer(width) for _ in range(2))

    def forward(self, tokens):
        x = self.embed(tokens)
        for number, layer in enumerate(self.layers):
            update, residual = layer(x, None, scale=0.5, layer=number)
            x = update + residual
        return x


BATCHES = [torch.arange(40, device="cpu").roll(shift) for shift in (1, 7)]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Decoder().eval()


@pytest.fixture
def new_dumper(tmp_path):
    made = []

    def new_dumper(name="graph", task="statistics", section=(), **common):
        content = {"task": task, "dump_path": str(tmp_path / name), task: dict(section), **common}
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
        made.append(AclGraphDumper(tmp_path / f"{name}.json"))
        return made[-1]

    yield new_dumper
    for dumper in made:
        dumper.close()


def serve(dumper, model, capture, run=None):
    """Make the calls of vllm-ascend. Return each batch's result."""
    tokens, results = torch.zeros(40, dtype=torch.long), []
    dumper.start(model)
    graph, hidden = capture(lambda: (model if run is None else run)(tokens))
    dumper.step(dump=False)
    for batch in BATCHES:
        tokens.copy_(batch)
        graph.replay()
        results.append(hidden.clone())
        dumper.step()
    return results


def record_eagerly(configure, model, task="statistics"):
    debugger, results = configure(task, "L0", "eager"), []
    for batch in BATCHES:
        tokens = batch.to(model.embed.weight.device)
        with debugger.start(model):
            results.append(model(tokens))
        debugger.step()
    PrecisionDebugger.close()
    return results


@pytest.mark.parametrize("task", ["statistics", "tensor", "overflow_check"])
@pytest.mark.parametrize("level", ["L0", "mix"])
def test_the_debugger_adds_nothing_to_a_capture_and_says_what_is_missing(record, capture, model, task, level):
    tokens = torch.arange(40)
    expected = model(tokens)

    recording = record(lambda: capture(lambda: model(tokens)), model, task=task, level=level)
    graph, hidden = recording.result
    graph.replay()

    assert torch.equal(hidden, expected)
    assert "incomplete" not in recording.header and "captured" in recording.header["omitted"][0]


def test_a_capture_has_only_the_models_kernels(record, capture, model, stand_in):
    tokens = torch.arange(40)
    bare, _ = capture(lambda: model(tokens))

    recorded, _ = record(lambda: capture(lambda: model(tokens)), model).result

    assert [kernel[0] for kernel in recorded._kernels] == [kernel[0] for kernel in bare._kernels]


def test_the_debugger_may_stop_during_a_capture(configure, capture, tmp_path):
    x, debugger = torch.ones(4), configure(level="L1")
    debugger.start()
    x.tanh()

    capture(lambda: (x.sin(), debugger.stop()), warm_up=False)

    assert Recording(tmp_path / "dump").data["Tensor.tanh.0.forward"]["input_args"][0]["Max"] == 1


def test_nothing_is_fetched_during_a_capture_of_an_unknown_kind(configure, stand_in, backend, monkeypatch, tmp_path):
    debugger = configure(level="L1")
    debugger.start()
    torch.ones(4).tanh()
    monkeypatch.setattr(backend, "is_current_stream_capturing", lambda: True)

    debugger.stop()

    assert not stand_in.launches["to_host"] and "Tensor.tanh.0.forward" in Recording(tmp_path / "dump").names


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_replay_that_was_not_seen_is_no_pass(record, capture, model, level):
    tokens = torch.arange(40)
    graph, _ = capture(lambda: model(tokens))

    sides = [record(lambda: (model.embed(tokens), graph.replay()), model, name, level) for name in ("a", "b")]

    assert msprobe.compare(*(side.root for side in sides), jobs=1).verdict == "warning"
    assert "replayed" in sides[0].header["omitted"][0]


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_replays_are_recorded_as_eager_runs_are(new_dumper, configure, capture, model, tmp_path, task):
    expected = record_eagerly(configure, model, task)

    results = serve(new_dumper(task=task), model, capture)

    assert all(map(torch.equal, results, expected))
    graph, eager = (Recording(tmp_path / name, step=1) for name in ("graph", "eager"))
    assert (graph.names, graph.read("construct.json")) == (eager.names, eager.read("construct.json"))
    assert msprobe.compare(graph.root, eager.root, jobs=1).verdict == "pass"


@pytest.mark.parametrize("factor", [1.05, math.nan])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_fault_inside_a_graph_is_named(new_dumper, configure, capture, model, tmp_path, factor, compiled):
    record_eagerly(configure, model)
    model.layers[1].activation.forward = lambda x: nn.functional.gelu(x) * factor
    torch.compiler.reset()

    serve(new_dumper(), model, capture, torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else None)

    comparison = msprobe.compare(tmp_path / "graph", tmp_path / "eager", jobs=1)
    assert comparison.findings[0].call == "Module.layers.1.activation.GELU.forward.0"


def test_a_masked_tensor_that_could_not_be_summed_is_no_pass(new_dumper, capture, model, tmp_path):
    model.layers[1].activation.forward = lambda x: x.masked_fill(x < -1, -1e4)

    for name in ("target", "bench"):
        dumper = new_dumper(name)
        serve(dumper, model, capture)
        dumper.close()

    assert msprobe.compare(tmp_path / "target", tmp_path / "bench", jobs=1).verdict == "warning"


def test_the_hooks_cause_no_recompilation(new_dumper, tmp_path):
    torch.compiler.reset()
    blocks, compilations = nn.ModuleList(Layer(8) for _ in range(13)), []
    dumper = new_dumper()
    dumper.start(blocks)

    def backend(graph, _):
        compilations.append(graph)
        return graph

    for block in blocks[:12]:
        block.compile(fullgraph=True, backend=backend)
    whole = torch.compile(lambda *args, **kwargs: blocks[12](*args, **kwargs), fullgraph=True, backend=backend)

    for number, block in enumerate(blocks[:12]):
        block(torch.ones(2, 8))
        whole(torch.ones(2, 8), {"lengths": [1] * number}, layer=f"number {number}")
    dumper.step()

    assert len(compilations) == 2
    assert sum(".Layer." in name for name in Recording(tmp_path / "graph").names) == 24


def test_unusual_arguments_are_recorded_as_the_debugger_records_them(new_dumper, record, tmp_path):
    layer, kind = Layer(8), enum.Enum("Kind", {"PREFILL": "prefill"}, type=str)
    odd = [kind.PREFILL, 2**64 - 1, torch.Size([2]), slice(1, 2), torch.float16, torch.ones(0), object()]
    eager = record(lambda: layer(torch.ones(2, 8), odd), layer, level="L0")
    dumper = new_dumper()
    dumper.start(layer)

    layer(torch.ones(2, 8), odd)
    dumper.step()

    assert msprobe.compare(tmp_path / "graph", eager.root, jobs=1).verdict == "pass"


def test_a_lack_of_memory_after_a_replay_does_not_reach_the_program(new_dumper, capture, model, stand_in, tmp_path):
    def refuse(name, _):
        if name == "cat":
            raise RuntimeError("out of memory")

    stand_in.refusals.append(refuse)
    serve(new_dumper(), model, capture)

    assert "out of memory" in Recording(tmp_path / "graph").header["omitted"][0]


def test_pieces_of_a_model_in_several_graphs_make_one_step(new_dumper, configure, capture, model, tmp_path):
    record_eagerly(configure, model)
    dumper, x = new_dumper(), torch.zeros(40, 64)
    dumper.start(model)
    graph, result = capture(lambda: model.layers[0].norm(x))
    dumper.step(dump=False)
    tokens = BATCHES[0].to(x.device)

    for factor in (1, 2):  # the second replay overwrites what the first has left
        x.copy_(model.embed(tokens) * factor)
        graph.replay()
        model.layers[0].up(result)
    dumper.step()

    data = Recording(tmp_path / "graph").data
    assert [name.split(".")[-3] for name in data] == ["Embedding", "LayerNorm", "Linear"] * 2
    first, second = (data[f"Module.layers.0.norm.LayerNorm.forward.{n}"]["input_args"][0] for n in (0, 1))
    assert second["Max"] == 2 * first["Max"]


def test_the_host_never_waits_between_a_replay_and_the_step(new_dumper, capture, model, stand_in):
    dumper, tokens = new_dumper(), torch.arange(40)
    dumper.start(model)
    graph, _ = capture(lambda: model(tokens))
    stand_in.launches.clear()

    graph.replay()

    assert dict(stand_in.launches) == {"graph": 1, "cat": 1}


def test_a_graph_from_before_the_start_is_declared_missing(new_dumper, capture, model, tmp_path):
    dumper, tokens = new_dumper(), torch.arange(40)
    graph, _ = capture(lambda: model(tokens))
    dumper.start(model)

    graph.replay()
    dumper.step()

    assert "before start()" in Recording(tmp_path / "graph").header["omitted"][0]


def test_steps_and_modules_are_chosen_by_the_config(new_dumper, capture, model, tmp_path):
    serve(new_dumper(task="tensor", section={"list": ["layers.1.up"]}, step=[1]), model, capture)

    recording = Recording(tmp_path / "graph", step=1)
    assert [path.name for path in recording.root.iterdir()] == ["step1"]
    assert recording.names == ["Module.layers.1.up.Linear.forward.0"]
    assert recording.tensor("Module.layers.1.up.Linear.forward.0.output.0").shape == (40, 256)


def test_the_dumper_has_no_stop_and_refuses_other_tasks(new_dumper):
    assert not hasattr(new_dumper(), "stop")
    with pytest.raises(UserError, match="only the tasks"):
        new_dumper(task="overflow_check")
