"""Runs in which modules get the bench's inputs and gradients."""

import json
import subprocess
import sys

import pytest
import torch
from recordings import Recording
from torch import nn
from torch.utils.checkpoint import checkpoint

import msprobe
from msprobe.core.errors import UserError
from msprobe.pytorch import PrecisionDebugger


class Scaled(nn.Linear):
    """A layer with a place for a fault in each direction."""

    gain = gradient_gain = 1.0

    def forward(self, x):
        x = x.view_as(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * self.gradient_gain)
        return super().forward(x) * self.gain


class Block(nn.Module):
    between = 1.0

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), Scaled(32, 64), Scaled(64, 32)
        self.act, self.skip = nn.ReLU(inplace=True), nn.Identity()

    def forward(self, x, cache=None):
        hidden = self.up(self.norm(x))
        self.act(hidden)  # only its effect in place is used
        return self.skip(x) + self.down(x=hidden * self.between)


class Net(nn.Module):
    cache = None
    is_checkpointed = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(20, 32), nn.ModuleList(Block() for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x, cache=self.cache)
        return x


def record(path, model, level="L0", task="tensor", tokens=16, config=None, steps=1, **options):
    if config:
        path.with_suffix(".json").write_text(json.dumps(config))
    debugger = PrecisionDebugger(config and path.with_suffix(".json"), task, path, level, **options)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    try:
        for _ in range(steps):
            with debugger.start(model):
                result = model(torch.arange(tokens)[None])
                if result.requires_grad:
                    result.float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            debugger.step()
    finally:
        debugger.close()
    return result


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    record(path := tmp_path_factory.mktemp("isolation") / "bench", Net())
    return path


def isolate(tmp_path, bench, model, task="statistics", **options):
    record(tmp_path / "target", model, task=task, isolate=bench, **options)
    return msprobe.compare(tmp_path / "target", bench, jobs=1)


def named(result):
    return sorted(finding.call for finding in result.findings)


def reasons(result):
    return " ".join(f"{row[0]}: {row[1]}" for row in result.to_dataframe()[["NPU Name", "Reason"]].values)


def test_a_module_gets_the_benchs_input_and_gradient_in_its_own_dtype(tmp_path, bench):
    record(tmp_path / "target", Net().bfloat16(), isolate=bench)

    target, recorded = Recording(tmp_path / "target"), Recording(bench)
    for call in ("Module.blocks.2.up.Scaled.forward.0", "Module.blocks.0.down.Scaled.backward.0"):
        assert target.data[call]["is_isolated"] is True
        assert torch.equal(target.tensor(f"{call}.input.0"), recorded.tensor(f"{call}.input.0").bfloat16())
    assert target.data["Module.blocks.0.act.ReLU.backward.0"]["is_isolated"] is True
    assert "is_isolated" not in target.data["Module.blocks.0.Block.forward.0"]


def test_the_same_model_gives_the_same_bits(tmp_path, bench):
    result = isolate(tmp_path, bench, Net(), "tensor")

    assert result.verdict == "pass"
    assert result.to_dataframe()["MaxAbsErr"].max() == 0


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_all_faults_of_one_percent_are_named_although_they_share_a_line(tmp_path, bench, task):
    model = Net().bfloat16()
    model.blocks[0].up.gain = model.blocks[2].up.gain = model.blocks[1].up.gradient_gain = 1.01

    assert named(isolate(tmp_path, bench, model, task=task)) == [
        "Module.blocks.0.up.Scaled.forward.0",
        "Module.blocks.1.up.Scaled.backward.0",
        "Module.blocks.2.up.Scaled.forward.0",
    ]


def test_a_small_fault_is_found_behind_a_gross_one(tmp_path, bench):
    model = Net().bfloat16()
    model.blocks[0].up.gain, model.blocks[0].down.gain = -3.0, 1.01

    assert named(isolate(tmp_path, bench, model)) == [
        "Module.blocks.0.down.Scaled.forward.0",
        "Module.blocks.0.up.Scaled.forward.0",
    ]


def test_the_code_between_modules_is_laid_on_the_module_around_it(tmp_path, bench):
    model = Net().bfloat16()
    model.blocks[0].between = model.blocks[2].between = 1.5

    assert named(isolate(tmp_path, bench, model)) == [f"Module.blocks.{n}.Block.forward.0" for n in (0, 2)]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_a_small_factor_between_modules_is_laid_once_on_each_module_around_it(tmp_path, bench, task):
    model = Net().bfloat16()
    model.blocks[0].between = model.blocks[2].between = 1.02

    assert named(isolate(tmp_path, bench, model, task)) == [f"Module.blocks.{n}.Block.forward.0" for n in (0, 2)]


def test_a_small_factor_on_a_blocks_result_is_not_laid_on_the_blocks_after_it(tmp_path, bench):
    model = Net().bfloat16()
    model.blocks[0].forward = lambda x, cache: Block.forward(model.blocks[0], x) * 1.02

    assert named(isolate(tmp_path, bench, model)) == ["Module.blocks.0.Block.forward.0"]


def test_a_rounded_temperature_is_no_factor_between_modules(tmp_path):
    class Tempered(Net):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.tensor(4.61))  # bfloat16 makes 4.625 of it

        def forward(self, tokens):
            return self.embed(tokens) * self.temperature.exp()

    record(tmp_path / "bench", Tempered())

    assert not isolate(tmp_path, tmp_path / "bench", Tempered().bfloat16()).findings


def test_a_tied_weight_under_autocast_raises_no_alarm(tmp_path):
    def tied():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 32), nn.LayerNorm(32), nn.Linear(32, 20))
        model[2].weight = model[0].weight
        return model

    record(tmp_path / "bench", tied())
    with torch.autocast("cpu", torch.bfloat16):
        assert not isolate(tmp_path, tmp_path / "bench", tied()).findings


def test_at_level_mix_a_call_between_modules_is_named(tmp_path):
    record(tmp_path / "bench", Net(), "mix")
    model = Net().bfloat16()
    model.blocks[1].between, model.blocks[2].down.gain = 1.5, 1.01

    findings = isolate(tmp_path, tmp_path / "bench", model, level="mix").findings

    first, second = sorted(findings, key=lambda finding: finding.modules[-1])
    assert (first.modules[-1], first.call.split(".")[1]) == ("Module.blocks.1.Block.forward.0", "__mul__")
    assert second.modules[-1] == "Module.blocks.2.down.Scaled.forward.0"


def test_other_weights_are_named_as_such(tmp_path, bench):
    model = Net()
    model.blocks[1].up.weight.data *= 1.01

    (finding,) = isolate(tmp_path, bench, model.bfloat16()).findings

    assert (finding.call, finding.kind) == ("Module.blocks.1.up.Scaled.forward.0", "other weights")


def test_weights_that_an_optimizer_has_rounded_apart_are_no_fault(tmp_path):
    record(tmp_path / "bench", Net(), steps=2)

    assert not isolate(tmp_path, tmp_path / "bench", Net().bfloat16(), steps=2).findings


@pytest.mark.parametrize("choice", [{"select": ["Block"]}, {"select": ["blocks.?"]}, {"depth": 2}])
def test_whole_blocks_are_chosen_by_class_path_or_depth(tmp_path, bench, choice):
    model = Net().bfloat16()
    record(tmp_path / "target", model, config={"load": {"path": str(bench), **choice}})

    data = Recording(tmp_path / "target").data
    chosen = {name for name in data if data[name].get("is_isolated") and "embed" not in name}
    assert chosen == {f"Module.blocks.{n}.Block.{phase}.0" for n in range(3) for phase in ("forward", "backward")}


def test_a_block_with_a_cache_is_reported_as_not_isolated(tmp_path, bench):
    model = Net()
    model.cache = type("Cache", (), {})()
    model.cache.layers = [torch.ones(3)]

    result = isolate(tmp_path, bench, model, config={"load": {"select": ["Block", "Embedding"]}})

    assert result.verdict == "warning"
    assert "not isolated: input.cache is a Cache, whose tensors cannot be replaced" in reasons(result)


def test_a_missing_file_leaves_one_module_not_isolated(tmp_path):
    record(bench := tmp_path / "bench", Net())
    (Recording(bench).folder / "dump_tensor_data/Module.blocks.1.up.Scaled.forward.0.input.0.pt").unlink()

    result = isolate(tmp_path, bench, Net())

    assert result.verdict == "warning"
    assert "Module.blocks.1.up.Scaled.forward.0.output.0: not isolated: cannot read" in reasons(result)


def test_a_run_in_which_nothing_could_be_isolated_is_incomplete(tmp_path, bench):
    result = isolate(tmp_path, bench, Net(), tokens=8)

    assert "no module was: input.0 has the shape [1, 8], and the bench's [1, 16]" in result.incomplete[0]


def test_a_run_that_was_isolated_with_another_bench_is_not_held_to_rounding(tmp_path, bench):
    record(tmp_path / "target", Net().bfloat16(), task="statistics", isolate=bench)
    record(tmp_path / "other", Net().bfloat16(), task="statistics")

    assert "not isolated: its inputs are not those of this bench" in reasons(
        msprobe.compare(tmp_path / "target", tmp_path / "other")
    )


def test_checkpointing_on_the_target_alone_raises_no_alarm(tmp_path, bench):
    model = Net().bfloat16()
    model.is_checkpointed = True

    assert not isolate(tmp_path, bench, model).findings


def test_a_module_that_works_in_place_does_so_in_inference_mode_too(tmp_path, bench):
    with torch.inference_mode():
        expected = Net()(torch.arange(16)[None])
        record(tmp_path / "target", Net(), isolate=bench)

    assert torch.equal(Recording(tmp_path / "target").tensor("Module.root.Net.forward.0.output.0"), expected)
    assert (
        Recording(tmp_path / "target").data["Module.blocks.0.down.Scaled.before_isolation.forward.0"]["input"]["x"][
            "Min"
        ]
        == 0
    )


def test_ties_that_a_cast_makes_in_a_pooling_are_a_warning(tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.image, self.pool = nn.Parameter(1 + torch.rand(1, 4, 32, 32) / 16), nn.MaxPool2d(2)

        def forward(self, _tokens):
            return self.pool(self.image * 1)

    record(tmp_path / "bench", Pooled())
    result = isolate(tmp_path, tmp_path / "bench", Pooled().bfloat16())

    assert result.verdict == "warning"
    assert "the gradient has only changed places" in reasons(result)


def test_a_list_of_calls_is_loaded_without_a_recording(tmp_path, bench):
    names = ["Module.blocks.2.Block.forward.0"]
    model = Net()
    model.blocks[0].up.gain = 5.0

    result = record(tmp_path / "target", model, config={"load": {"path": str(bench), "modules": names}})

    assert torch.equal(result, Recording(bench).tensor("Module.root.Net.forward.0.output.0"))
    assert not (tmp_path / "target").exists()


def test_a_listed_call_that_is_recorded_hands_its_own_result_on(tmp_path, bench):
    names = ["Module.blocks.2.Block.forward.0", "Module.absent.Linear.forward.0"]
    model = Net()
    model.blocks[2].down.gain = 2.0

    result = isolate(tmp_path, bench, model, config={"load": {"modules": names}})

    assert named(result)[0] == "Module.blocks.2.down.Scaled.forward.0"
    assert 'Module.absent.Linear.forward.0 is in "load.modules", and the' in " ".join(str(result).split())
    assert {"Module.root.Net.forward.0.output.0"} <= set(result.to_dataframe().query("Verdict == 'error'")["NPU Name"])


def test_a_bench_without_tensors_is_refused_before_the_run(tmp_path):
    record(tmp_path / "bench", Net(), task="statistics")

    with pytest.raises(UserError, match="holds no inputs of modules: it has the task statistics"):
        PrecisionDebugger(dump_path=tmp_path / "target", isolate=tmp_path / "bench")


@pytest.mark.slow
def test_the_command_isolates_an_unchanged_script(tmp_path):
    model = "import torch; torch.manual_seed(0); m = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())"
    scope = {}
    exec(model, scope)
    debugger = PrecisionDebugger(task="tensor", dump_path=tmp_path / "bench", level="L0")
    with debugger.start(scope["m"]):
        scope["m"](torch.ones(2, 8))
    debugger.close()
    options = ["--isolate", "bench", "--level", "L0", "-o", "target"]
    script = [sys.executable, "-c", f"{model}; m(torch.zeros(2, 8))"]

    subprocess.run([sys.executable, "-m", "msprobe", "record", *options, "--", *script], cwd=tmp_path, check=True)

    assert Recording(tmp_path / "target").data["Module.0.Linear.forward.0"]["input_args"][0]["Min"] == 1


@pytest.mark.skipif(torch.__version__ < "2.2", reason="needs float16 on the CPU")
def test_gradients_that_underflow_to_the_same_values_are_not_taken_for_one_tensor(tmp_path):
    class Faint(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.exact, self.rounded = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)

        def forward(self, _tokens):
            x = 4 * torch.eye(32, 16, dtype=self.exact.weight.dtype)
            signs = torch.arange(512.0).view(32, 16).cos().sign()
            results = [layer(x.clone().requires_grad_()).float() for layer in (self.rounded, self.exact)]
            total = ((0.57 * results[0] + 4 * results[1]) * signs).sum() * 2.0**-24  # the smallest step of float16
            return total - total.detach() + 0.5

    record(tmp_path / "bench", Faint())

    assert not isolate(tmp_path, tmp_path / "bench", Faint().half(), "tensor").findings
