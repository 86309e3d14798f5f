"""Small Transformers models in one process, whose two sides batch, pad or decode the same tokens differently."""

import copy

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5")

import torch
import transformers
from torch import nn

import msprobe
from msprobe.pytorch import PrecisionDebugger

pytestmark = pytest.mark.slow

IDS = torch.randint(2, 60, (4, 7), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def make(kind):
    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **SIZES)).eval()
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **SIZES)).eval()
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **SIZES, initializer_range=0.3)).eval()


@pytest.fixture(params=["tensor", "statistics"])
def compare(request, tmp_path_factory):
    """Return a function that records two runs, each of which is given a model of its own, and compares them."""

    def record_and_compare(kind, target, bench, change=lambda model: None, **options):
        folder = tmp_path_factory.mktemp("pair")
        for name, work in (("target", target), ("bench", bench)):
            model = make(kind)
            if name == "target":
                change(model)
            with PrecisionDebugger(task=request.param, level="L0", dump_path=str(folder / name)).start(model):
                work(model)
            PrecisionDebugger.close()
        return msprobe.compare(folder / "target", folder / "bench", jobs=1, **options)

    return record_and_compare


def generate(ids, **settings):
    return lambda model: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **settings)


def read(ids, **settings):
    return torch.no_grad()(lambda model: model(ids, **settings))


def spoil(path, wrong):
    """Return a change that passes a module's results, and the number of its call, through `wrong`."""

    def change(model):
        module, calls = model.get_submodule(path), iter(range(100))
        module.forward = lambda x, forward=module.forward: wrong(forward(x), next(calls))

    return change


def test_a_decoder_is_compared_at_each_token_that_it_generates(compare):
    path = "decoder.block.0.layer.2.DenseReluDense.wo"
    sides = generate(IDS[:2]), lambda model: [generate(ids[None], use_cache=False)(model) for ids in IDS[:2]]

    clean = compare("t5", *sides)
    faulty = compare("t5", *sides, spoil(path, lambda result, call: result * (1.01 if call == 3 else 1)))

    assert clean.verdict == "pass"
    assert faulty.findings[0].call.startswith(f"Module.{path}.")


def test_beams_are_followed_from_row_to_row(compare, monkeypatch):
    sides = generate(IDS[:1], num_beams=3), generate(IDS[:1], num_beams=3, use_cache=False)

    clean = compare("llama", *sides)
    monkeypatch.setattr(transformers.DynamicCache, "reorder_cache", lambda *_: None)
    faulty = compare("llama", *sides)

    assert clean.verdict == "pass"
    assert faulty.findings[0].call.startswith("Module.model.layers.0.self_attn.LlamaAttention.")


def test_each_copy_of_a_prompt_in_a_batch_counts(compare):
    path, factors = "model.layers.1.mlp.down_proj", torch.tensor([1, 1, 1.01])[:, None, None]

    faulty = compare("llama", read(IDS[:1].repeat(3, 1)), read(IDS[:1]), spoil(path, lambda x, _: x * factors))

    assert faulty.findings[0].call.startswith(f"Module.{path}.")


def test_blocks_of_features_that_have_changed_places_are_found(compare):
    faulty = compare("llama", read(IDS[:1].repeat(2, 1)), read(IDS[:1]), spoil("lm_head", lambda x, _: x.roll(32, -1)))

    assert faulty.findings[0].call.startswith("Module.lm_head.")


def test_micro_batches_with_tied_weights_and_learned_positions_pass(compare):
    def train(count):
        return lambda model: [(model(ids, labels=ids).loss / count).backward() for ids in IDS.chunk(count)]

    assert compare("gpt2", train(2), train(1)).verdict == "pass"


def test_positions_that_count_the_padding_harm_only_a_model_that_learns_them(compare):
    padded = torch.cat([torch.zeros(1, 3, dtype=torch.long), IDS[:1]], 1)
    sides = read(padded, attention_mask=(padded != 0).long()), read(IDS[:1])

    assert compare("llama", *sides).verdict == "pass"
    assert compare("gpt2", *sides).findings[0].call.startswith("Module.transformer.wpe.")


def test_the_scores_of_the_last_tokens_are_compared_with_those_of_all(compare):
    assert compare("llama", read(IDS, logits_to_keep=3), read(IDS)).verdict == "pass"


def test_a_prompt_that_only_one_side_has_is_a_warning(compare):
    comparison = compare("llama", read(IDS), read(IDS[1:2]))

    assert comparison.verdict == "warning" and "only the target has 21 tokens of 3 sequences" in str(comparison)


class FusedMLP(nn.Module):
    def __init__(self, mlp, name):
        super().__init__()
        self.name, self.down_proj = name, mlp.down_proj
        self.add_module(name, copy.deepcopy(mlp.gate_proj))
        self.get_submodule(name).weight.data = torch.cat([mlp.gate_proj.weight.data, mlp.up_proj.weight.data])

    def forward(self, x):
        gate, up = self.get_submodule(self.name)(x).chunk(2, -1)
        return self.down_proj(nn.functional.silu(gate) * up)


@pytest.mark.parametrize(
    ("name", "options"), [("gate_up_proj", {}), ("w13", {"module_names": {"fused": {"w13": ["gate_proj", "up_proj"]}}})]
)
def test_a_fused_projection_is_compared_with_its_parts(compare, name, options):
    def fuse(model, error=0.0):
        for layer in model.model.layers:
            layer.mlp = FusedMLP(layer.mlp, name)
        layer.mlp.get_submodule(name).weight.data[-1] += error

    clean = compare("llama", read(IDS), read(IDS), fuse, **options)
    faulty = compare("llama", read(IDS), read(IDS), lambda model: fuse(model, 0.01), **options)

    assert clean.verdict == "pass"
    assert faulty.findings[0].row == f"Module.model.layers.1.mlp.{name}.Linear.forward.0.parameters.weight"
