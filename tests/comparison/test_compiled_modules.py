"""A compiled module against its eager twin."""

import json

import pytest

torch = pytest.importorskip("torch")

from compiled_models import Model, backend_with, other_rounding, wrong_backward, wrong_forward  # noqa: E402
from torch import nn  # noqa: E402

import msprobe  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using `torch.compile")]


def compile_model(model, tanh):
    return torch.compile(model, backend=backend_with(tanh))


def compile_model_in_place(model, tanh):
    model.compile(backend=backend_with(tanh))
    return model


def wrap_blocks(model, tanh):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend_with(tanh if index == 1 else other_rounding))
    return model


def compile_one_block_in_place(model, tanh):
    model.blocks[1].compile(backend=backend_with(tanh))
    return model


# How the model is compiled, and the faulty module's operator at the levels L0 and mix, and its call at L1.
WAYS = [
    (compile_model, "Module.root.Model", "Compiled.Model.0"),
    (compile_model_in_place, "Module.root.Model", "Compiled.Model.0"),
    (wrap_blocks, "Module.blocks.1.Block", "Compiled.Block.1"),
    (compile_one_block_in_place, "Module.blocks.1.Block", "Compiled.Block.0"),
]


@pytest.fixture
def side(record):
    def side(name, level, change=None, tanh=other_rounding, task="tensor", has_loss=True):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model, tokens = Model(), torch.randint(20, (2, 12))
        model = change(model, tanh) if change else model

        def work():
            logits = model(tokens)
            if has_loss:
                nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()

        return record(work, model, name, level, task=task)

    return side


@pytest.mark.parametrize(("level", "task"), [("L0", "tensor"), ("L1", "statistics"), ("mix", "statistics")])
@pytest.mark.parametrize(("change", "module", "call"), WAYS, ids=[way[0].__name__ for way in WAYS])
def test_a_clean_pair_agrees_and_a_fault_is_laid_on_the_compiled_module(side, level, task, change, module, call):
    eager, clean = side("eager", level, task=task).root, side("clean", level, change, task=task).root
    faults = {tanh: side(tanh.__name__, level, change, tanh, task).root for tanh in (wrong_forward, wrong_backward)}

    for order in (1, -1):
        result = msprobe.compare(*[clean, eager][::order], jobs=1)
        assert (result.verdict, result.findings) == ("warning", []), result
        assert result.coverage.target_only + result.coverage.bench_only == 0, result
        for tanh, faulty in faults.items():
            findings = msprobe.compare(*[faulty, eager][::order], jobs=1).findings
            assert findings and findings[0].call.startswith(f"{call if level == 'L1' else module}."), (tanh, findings)
            assert ("forward" in findings[0].call) is (tanh is wrong_forward)


@pytest.mark.parametrize("level", ["L1", "mix"])
def test_a_compiled_model_is_checked_although_no_call_reads_its_result(side, level):
    eager = side("eager", level, has_loss=False).root
    faulty = side("faulty", level, compile_model, wrong_forward, has_loss=False).root

    assert msprobe.compare(faulty, eager, jobs=1).findings[0].row.endswith(".output.0")


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_other_weights_inside_a_compiled_module_are_named_as_such(side, level):
    def with_other_weight(model, tanh):
        model.blocks[1].out.weight.data *= 2
        return wrap_blocks(model, tanh)

    found = msprobe.compare(side("other", level, with_other_weight).root, side("eager", level).root, jobs=1).findings[0]

    assert found.kind == "other weights" and found.row.endswith("parameters.out.weight")


def test_at_level_l1_the_model_need_not_be_given(record):
    def side(name, change):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = change(Model())
        return record(lambda: model(torch.arange(20).view(2, 10)).square().mean().backward(), name=name).root

    eager, clean = side("eager", lambda model: model), side("clean", lambda model: compile_model(model, other_rounding))
    faulty = side("faulty", lambda model: compile_model(model, wrong_backward))

    assert msprobe.compare(eager, clean, jobs=1).verdict == "warning"
    assert msprobe.compare(eager, faulty, jobs=1).findings[0].call == "Compiled.Model.0.backward"


@pytest.mark.skipif(torch.__version__ < "2.2", reason="it compiles again after each change of the hooks")
@pytest.mark.parametrize("is_in_place", [False, True])
def test_later_steps_are_not_compiled_again(configure, is_in_place):
    torch._dynamo.reset()
    graphs, model, debugger = [], Model(), configure()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = model.compile(backend=backend) or model if is_in_place else torch.compile(model, backend=backend)
    for _ in range(3):
        with debugger.start(model):
            model(torch.arange(20).view(2, 10))
        debugger.step()

    assert len(graphs) == 1


@pytest.mark.parametrize("spans", [7, [{"class": "Model"}], [{"class": "Model", "parent": 0, "first": 0}]])
def test_damaged_spans_leave_the_compiled_module_unmatched(side, spans):
    eager, compiled = side("eager", "L1", task="statistics"), side("compiled", "L1", compile_model, task="statistics")
    (eager.folder / "dump.json").write_text(json.dumps(eager.header | {"module_spans": spans}))

    result = msprobe.compare(compiled.root, eager.root, jobs=1)

    assert result.verdict != "pass" and "are damaged" in str(result)
