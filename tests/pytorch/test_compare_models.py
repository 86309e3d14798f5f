"""Two models in one process: what is found, what is not an alarm, and what is left as it was."""

import copy
import dataclasses
import random
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from msprobe import UserError
from msprobe.pytorch import compare_models
from msprobe.testing import assert_models_close

WIDTH = 32
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.act, self.drop = nn.GELU(), nn.Dropout(0.3)
        self.scale, self.residual, self.detaches = WIDTH**-0.5, 1.0, False

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        mixed = (q @ (k.detach() if self.detaches else k).mT * self.scale).softmax(-1) @ v
        return self.residual * x + self.drop(self.act(self.out(mixed)))


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.randn(12, WIDTH))
        self.temperature, self.call = 8.0, lambda block, x: block(x)

    def forward(self, tokens, target=None):
        x = self.embed(tokens) + self.positions
        for block in self.blocks:
            x = self.call(block, x)
        logits = self.head(x) / self.temperature
        return Output(logits, None if target is None else nn.functional.cross_entropy(logits.float().mT, target))


class Calling(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def tokens():
    return torch.arange(48).view(4, 12) * 7 % 50


def twins(bench, dtype=torch.float32):
    return copy.deepcopy(bench).to(dtype), bench


def scale_output(module, factor):
    module.register_forward_hook(lambda module, args, output: output * factor)


def scale_gradient(module, factor):
    def hook(module, args):
        own = args[0].clone()
        own.register_hook(lambda gradient: gradient * factor)
        return own

    module.register_forward_pre_hook(hook)


def named(comparison):
    return [finding.call for finding in comparison.findings]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_copy_in_another_dtype_passes_forward_and_backward(dtype, tokens):
    if dtype is torch.float16 and torch.__version__ < "2.2":
        pytest.skip("needs float16 on the CPU")
    comparison = compare_models(*twins(Net().eval(), dtype), tokens, target=tokens, msprobe_backward=True)

    assert comparison.verdict == "pass", comparison
    assert "output.loss" in comparison.effects[0]
    assert comparison.effects[1].startswith("the parameters' gradients: relative error")
    assert len(comparison.to_dataframe()) == comparison.coverage.compared


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_each_faulty_module_is_a_finding_with_its_line(dtype, tokens):
    target, bench = twins(Net().eval(), dtype)
    for module in (target.blocks[0].out, target.blocks[1].out, target.blocks[1].norm):
        scale_output(module, 1.01)

    comparison = compare_models(target, bench, tokens)

    assert named(comparison) == [
        "Module.blocks.0.out.Linear.forward.0",
        "Module.blocks.1.norm.LayerNorm.forward.0",
        "Module.blocks.1.out.Linear.forward.0",
    ]
    assert "self.out(mixed)" in comparison.findings[0].source
    assert all(call in repr(comparison) for call in named(comparison))


def test_faults_between_modules_are_laid_on_the_module_whose_code_it_is(tokens):
    target, bench = twins(Net().eval(), torch.bfloat16)
    target.blocks[0].scale *= 1.5
    target.blocks[1].residual, target.temperature = 1.02, 8.1

    comparison = compare_models(target, bench, tokens, msprobe_backward=True)

    assert named(comparison) == [
        "Module.blocks.0.Block.forward.0",
        "Module.blocks.1.Block.forward.0",
        "Module.Net.forward.0",
    ]
    assert "self.out(mixed)" in comparison.findings[0].source
    assert "def forward(self, x)" in comparison.findings[1].source


def test_a_wrong_weight_and_a_wrong_buffer_are_found_once_each(tokens):
    target, bench = twins(Net().eval(), torch.bfloat16)
    with torch.no_grad():
        target.embed.weight.mul_(1.01)
        target.blocks[1].qkv.weight[3, 4] += 0.5
        target.positions[5] = 0

    findings = compare_models(target, bench, tokens).findings

    assert {finding.kind for finding in findings} == {"other weights"}
    assert {finding.row for finding in findings} == {
        "Module.embed.Embedding.forward.0.parameters.weight",
        "Module.blocks.1.qkv.Linear.forward.0.parameters.weight",
        "Module.Net.forward.0.parameters.positions",
    }


def test_faults_in_backward_alone_are_found_only_with_backward(tokens):
    target, bench = twins(Net().eval(), torch.bfloat16)
    target.blocks[1].detaches = True
    assert compare_models(target, bench, tokens).verdict == "pass"
    scale_gradient(target.blocks[0].out, 1.01)

    comparison = compare_models(target, bench, tokens, msprobe_backward=True)

    assert named(comparison) == ["Module.blocks.1.Block.backward.0", "Module.blocks.0.out.Linear.backward.0"]


def test_eager_attention_may_round_large_scores_that_the_fused_bench_does_not():
    def eager(factor):
        return Calling(lambda self, q, k, v: (q @ k.mT * factor).softmax(-1) @ v)

    fused = Calling(lambda self, q, k, v: nn.functional.scaled_dot_product_attention(q, k, v))
    q, k, v = torch.randn(3, 1, 2, 32, 64).bfloat16()
    inputs = q / 4 + 1, k + 4, v
    fused.register_buffer("unused", torch.zeros(1))  # which makes it a float32 model

    assert_models_close(eager(1 / 8), fused, *inputs, msprobe_backward=True)
    assert compare_models(eager(1 / 4), fused, *inputs).verdict == "error"
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_cut_graph_is_one_finding():
    bench = Calling(lambda self, x: self.b(self.a(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    target = copy.deepcopy(bench)
    target.function = lambda self, x: self.b(self.a(x).detach())

    assert named(compare_models(target, bench, torch.randn(4, 8), msprobe_backward=True)) == [
        "Module.Calling.backward.0"
    ]


def test_checkpointing_on_one_side_is_no_fault(tokens):
    target, bench = twins(Net().eval(), torch.bfloat16)
    target.call = lambda block, x: checkpoint(lambda x: block(x.neg().relu() * 0 + x), x, use_reentrant=False)
    assert_models_close(target, bench, tokens, msprobe_backward=True)

    target.call = lambda block, x: checkpoint(block, x, use_reentrant=True)
    with pytest.raises(UserError, match="reentrant"):
        compare_models(target, bench, tokens, msprobe_backward=True)


class Cache:
    def __init__(self):
        self.keys = [torch.ones(2, 8)]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(4, 8, max_norm=0.5), nn.BatchNorm1d(8)
        self.act, self.drop = nn.ReLU(inplace=True), nn.Dropout()
        self.calls, self.log, self.calls_left = 0, [], [100]
        self.norm.bias.requires_grad_(False)

    def forward(self, x, cache, fail=lambda: None):
        self.calls += 1
        self.log.append(random.random())
        self.act(x)
        cache.keys[0].add_(1)
        cache.keys.append(x)
        result = self.drop(self.norm(x + self.embed(torch.arange(4)))) + cache.keys[0].sum()
        fail()
        return result


@pytest.mark.parametrize("failing_run", [None, 0, 1, 4, 5])
def test_models_arguments_and_random_state_are_left_as_they_were(failing_run, tmp_path, monkeypatch):
    def state():
        modules = [module for model in models for module in model.modules()]
        tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
        return (
            [(sorted(vars(module)), module.training, len(module._forward_hooks)) for module in modules],
            [(id(t), t.tolist(), t.requires_grad, t.grad is None or t.grad.tolist()) for t in (*tensors, x)],
            [(model.calls, list(model.log)) for model in models],
            ([key.tolist() for key in cache.keys], torch.get_rng_state().tolist(), random.getstate()),
        )

    def fail():
        if next(runs) == failing_run:
            raise KeyError("the model's own")

    monkeypatch.chdir(tmp_path)
    models, x, cache, runs = twins(Stateful()), torch.randn(4, 8, requires_grad=True), Cache(), iter(range(100))
    models[0].norm.weight.grad = torch.ones(8)
    before = state()

    if failing_run is None:
        assert_models_close(*models, x, cache, msprobe_backward=True)
    else:
        with pytest.raises(KeyError, match="the model's own"):
            compare_models(*models, x, cache, fail, msprobe_backward=True)

    assert state() == before
    assert not list(tmp_path.iterdir())


def test_running_statistics_are_compared():
    target, bench = twins(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    target[1].momentum = 0.2

    (finding,) = compare_models(target, bench, torch.randn(16, 8)).findings

    assert finding.row == "Module.1.BatchNorm1d.forward.0.state.running_mean"


def test_a_wrong_value_that_is_only_written_into_a_cache_is_found():
    def storing(factor):
        return Calling(lambda self, x, cache: cache.keys.append(x * factor) or x + 1)

    assert compare_models(storing(1), storing(1), torch.randn(4, 8), Cache()).verdict == "pass"
    assert compare_models(storing(2), storing(1), torch.randn(4, 8), Cache()).verdict == "error"


def test_work_in_place_is_a_fault_only_where_it_spoils_a_tensor():
    def pair(function):
        return [Calling(function, act=nn.ReLU(inplace=inplace)) for inplace in (True, False)]

    x = torch.randn(4, 8)
    assert_models_close(*pair(lambda self, x: self.act(x * 2)), x, msprobe_backward=True)
    assert named(compare_models(*pair(lambda self, x: self.act(x) + x), x)) == ["Module.Calling.forward.0"]


def test_dropout_is_no_alarm_and_is_named_where_only_one_side_has_it(tokens):
    target, bench = twins(Net().train(), torch.bfloat16)
    assert compare_models(target, bench, tokens, msprobe_backward=True).verdict == "pass"

    comparison = compare_models(target, bench.eval(), tokens)

    assert named(comparison) == [f"Module.blocks.{n}.drop.Dropout.forward.0" for n in (0, 1)]
    assert comparison.findings[0].kind == "random state"
    assert "only one side is in training mode" in repr(comparison)


def test_other_random_numbers_are_a_warning_that_the_assertion_can_accept():
    target = nn.Sequential(Calling(lambda self, x: x * (torch.rand(x.shape) < 0.5) * 2), nn.Tanh())
    bench, x = nn.Sequential(nn.Dropout(), nn.Tanh()), torch.randn(8, 8)

    with pytest.raises(AssertionError, match=r"(?s)not fully checked.*draws random numbers"):
        assert_models_close(target, bench, x)
    assert_models_close(target, bench, x, msprobe_allow_warnings=True, msprobe_backward=True)


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_modules_that_only_one_side_has_count_as_code_of_the_enclosing_one(factor):
    inner = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    fused = Calling(lambda self, x: nn.functional.linear(x, inner[0].weight, inner[0].bias).relu() * factor)

    comparison = compare_models(nn.Sequential(fused), nn.Sequential(inner), torch.randn(4, 8))

    assert named(comparison) == ([] if factor == 1 else ["Module.0.Calling.forward.0"])
    assert "2 modules of the bench had no like call" in repr(comparison)


def test_modules_pair_within_a_wrapper_and_by_given_names():
    def autocast(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.model(x)

    target, bench = twins(nn.Sequential(OrderedDict(a=nn.Linear(8, 8), b=nn.Linear(8, 8))))
    x = torch.randn(16, 8)
    assert_models_close(Calling(autocast, model=target), nn.DataParallel(bench), x, msprobe_backward=True)
    scale_output(target.b, 1.05)
    renamed = nn.Sequential(OrderedDict(first=target.a, second=target.b))

    assert named(compare_models(Calling(autocast, model=target), bench, x)) == ["Module.model.b.Linear.forward.0"]
    assert named(compare_models(renamed, bench, x)) == ["Module.Sequential.forward.0"]
    assert named(compare_models(renamed, bench, x, msprobe_names={"second": "b"})) == ["Module.second.Linear.forward.0"]
    with pytest.raises(UserError, match="the bench has no such module"):
        compare_models(renamed, bench, x, msprobe_names={"second": "c"})


@pytest.mark.slow
def test_compiled_code_is_compared_as_a_whole():
    target, bench = twins(nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())))
    x = torch.randn(4, 8)
    assert_models_close(torch.compile(bench, backend="eager"), bench, x, msprobe_backward=True)
    target[1][1] = nn.Softsign()
    target[1] = torch.compile(target[1], backend="eager")

    comparison = compare_models(target, bench, x)

    assert named(comparison) == ["Module.1.Sequential.forward.0"]
    assert "compiled code is compared as a whole" in repr(comparison)


def test_a_module_that_is_called_twice_is_one_finding():
    shared = nn.Linear(8, 8)
    target, bench = twins(nn.Sequential(shared, nn.Tanh(), shared))
    scale_output(target[0], 1.01)

    assert named(compare_models(target, bench, torch.randn(4, 8))) == ["Module.0.Linear.forward.0"]


@pytest.mark.parametrize(
    ("target", "verdict", "text"),
    [
        (lambda self, x: {"a": x.sin(), "b": x.cos()[0]}, "pass", "agree"),
        (lambda self, x: {"a": x.sin(), "b": x.sin()[0]}, "error", "output.b"),
        (lambda self, x: x.sin(), "warning", "the bench's output.1 could not be paired"),
        (lambda self, x: (x.sin(), x.cos()[0], 3), "warning", "values that are no tensors"),
        (lambda self, x: (x.sin()[1:], x.cos()[0]), "error", "shape [3, 8] against [4, 8]"),
        (lambda self, x: (x.sin() / 0, x.cos()[0]), "error", "NaN or infinities"),
        (lambda self, x: Cache(), "error", "no tensors that can be compared"),
    ],
)
def test_outputs_of_another_form_never_pass_unchecked(target, verdict, text):
    comparison = compare_models(Calling(target), Calling(lambda self, x: (x.sin(), x.cos()[0])), torch.randn(4, 8))

    assert comparison.verdict == verdict
    assert text in repr(comparison)


@pytest.mark.skipif(torch.__version__ < "2.2", reason="needs float16 on the CPU")
def test_an_overflow_of_float16_is_not_rounded_into_the_bench():
    target, bench = twins(
        nn.Sequential(nn.Linear(8, 8), Calling(lambda self, x: x * 1e3 * 1e3), nn.Tanh()), torch.float16
    )

    first = compare_models(target, bench, torch.randn(4, 8)).findings[0]

    assert (first.call, first.kind) == ("Module.1.Calling.forward.0", "overflow or NaN")


def test_nan_on_both_sides_is_no_pass():
    comparison = compare_models(*twins(nn.Linear(2, 2), torch.bfloat16), nn.Parameter(torch.tensor([1.0, torch.nan])))

    assert comparison.incomplete == ["output.0 holds NaN on both sides, which cannot be compared"]


def test_what_cannot_be_compared_is_refused():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    for target, options, text in [
        (model, {}, "the same model"),
        (torch.sin, {}, "no torch.nn.Module"),
        (nn.LazyLinear(8), {}, "weights without values"),
        (nn.Linear(8, 8), {"msprobe_backwards": True}, "no option msprobe_backwards"),
    ]:
        with pytest.raises(UserError, match=text):
            compare_models(target, model, x, **options)


def test_keywords_reach_the_models_whatever_their_names():
    models = [Calling(lambda self, target, bench, msprobe_backward: target * bench * msprobe_backward) for _ in "tb"]

    assert_models_close(*models, target=torch.ones(2), bench=2, msprobe_kwargs={"msprobe_backward": 3})


def test_a_notebook_gets_the_findings_as_escaped_html():
    target, bench = twins(nn.Sequential(OrderedDict({"<b>&": nn.Linear(8, 8)})))
    scale_output(target[0], 2)

    html = compare_models(target, bench, torch.randn(4, 8))._repr_html_()

    assert "Module.&lt;b&gt;&amp;.Linear.forward.0" in html
    assert "<b>" not in html


def test_importing_the_assertion_does_not_import_pytorch():
    code = "import sys, msprobe.testing; from msprobe.pytorch import compare_models; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("page", ["README.md", "docs/two-models.md"])
def test_the_documented_example_names_the_module_that_it_says(page, capsys):
    text = (Path(__file__).parents[2] / page).read_text()

    exec(re.search(r"```python\n(import copy.*?)```", text, re.DOTALL)[1], {})

    assert re.findall(r"Suspect +(\S+)", capsys.readouterr().out) == ["Module.linear2.Linear.forward.0"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_left_padding_is_no_alarm_between_two_kinds_of_attention(dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    bench = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    target = copy.deepcopy(bench).to(dtype)
    target.set_attn_implementation("eager")
    batch = {"input_ids": torch.randint(50, (3, 12)), "attention_mask": torch.ones(3, 12, dtype=torch.long).triu()}

    clean = compare_models(target, bench, **batch, msprobe_backward=True)
    target.model.layers[1].self_attn.o_proj.register_forward_hook(lambda module, args, out: out * 1.01)
    faulty = compare_models(target, bench, **batch)

    assert clean.verdict == "pass" and "3 positions of left padding" in str(clean), clean
    assert [finding.call for finding in faulty.findings] == ["Module.model.layers.1.self_attn.o_proj.Linear.forward.0"]


@pytest.mark.slow
@pytest.mark.parametrize("is_the_bench", [False, True])
def test_compiled_code_really_runs_compiled_then_and_afterwards(is_the_bench):
    def faulty_compiler(graph, _inputs):
        return lambda *args: [result * 1.5 for result in graph(*args)]

    torch._dynamo.reset()
    compiled, eager = twins(nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())))
    compiled[1], x = torch.compile(compiled[1], backend=faulty_compiler), torch.randn(4, 8)

    comparison = compare_models(*((eager, compiled) if is_the_bench else (compiled, eager)), x)

    assert named(comparison) == ["Module.1.Sequential.forward.0"]
    torch.testing.assert_close(compiled(x), eager(x) * 1.5)
