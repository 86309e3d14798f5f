"""Equal weights pass in any two formats and forms, and a checkpoint that is not whole never does."""

import json
import os
import pickle
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from saved_models import (  # noqa: E402
    EMBEDDING,
    HEAD_WEIGHT,
    KEY_HEADS,
    as_megatron,
    fused,
    llama,
    save_distributed,
    save_pt,
    save_ranks,
    save_safetensors,
    save_shards,
    save_torch_dist,
)

from msprobe.core.errors import UserError  # noqa: E402

pytestmark = pytest.mark.slow
WEIGHTS = llama()


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def with_older_names(weights):
    names = {"decoder.": "encoder.", "linear_qkv": "query_key_value", "linear_proj": "dense"}
    names |= {"linear_fc1": "dense_h_to_4h", "linear_fc2": "dense_4h_to_h", "pre_mlp_layernorm": "post_attention_norm"}
    for name in list(weights):
        older = name
        for new, old in names.items():
            older = older.replace(new, old)
        weights[f"language_model.{older}"] = weights.pop(name)


FORMS = {
    "safetensors": save_safetensors,
    "shards": save_shards,
    "shards without an index": lambda path, weights: save_shards(path, weights, has_index=False),
    "an index": lambda path, weights: save_shards(path, weights) / "model.safetensors.index.json",
    "bin shards": lambda path, weights: save_shards(path, weights, "pytorch_model", ".bin"),
    "wrappers": lambda path, weights: save_pt(path, prefixed("module._orig_mod.", weights)),
    "nested": lambda path, weights: save_pt(path, {"net": weights, "optimizer": {"m": torch.ones(2, 2)}, "epoch": 3}),
    "distributed": lambda path, weights: save_distributed(path, {"app": {"model": weights}}),
    "fused": lambda path, weights: save_safetensors(path, fused(weights)),
    "bfloat16": lambda path, weights: save_pt(path, {name: own.bfloat16() for name, own in weights.items()}),
    "float16": lambda path, weights: save_pt(path, {name: own.half() for name, own in weights.items()}),
    "torch_dist": save_torch_dist,
    "tp": lambda path, weights: save_ranks(path, as_megatron(weights), tp=4),
    "tp, pp and vpp": lambda path, weights: save_ranks(path, as_megatron(weights), tp=2, pp=2, vpp=2),
    "older names": lambda path, weights: save_ranks(
        path, as_megatron(weights), tp=2, change=lambda _, model: with_older_names(model)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_agrees_with_a_plain_file_and_with_megatron(tmp_path, judge, form):
    own = FORMS[form](tmp_path / "own", WEIGHTS)
    plain, ranks = (
        save_safetensors(tmp_path / "plain", WEIGHTS),
        save_ranks(tmp_path / "pp", as_megatron(WEIGHTS), pp=2),
    )

    summaries = [judge(own, plain), judge(ranks, own)]

    assert [summary.verdict for summary in summaries] == ["pass", "pass"]
    assert summaries[0].coverage.compared == len(WEIGHTS)


@pytest.mark.parametrize("sizes", [{"ep": 2}, {"tp": 2, "pp": 2, "ep": 2}])
def test_experts_get_their_global_numbers(tmp_path, judge, sizes):
    weights = llama(has_experts=True)
    ranks = save_ranks(tmp_path / "ranks", as_megatron(weights), **sizes)

    assert judge(ranks, save_safetensors(tmp_path / "plain", weights)).verdict == "pass"
    assert judge(ranks, save_torch_dist(tmp_path / "dist", weights)).verdict == "pass"


def test_stacked_experts_pair_with_mixtrals_single_ones(tmp_path, judge):
    w1, w3, w2 = torch.randn(2, 6, 4), torch.randn(2, 6, 4), torch.randn(2, 4, 6)
    stacked = {"mlp.experts.gate_up_proj": torch.cat([w1, w3], 1), "mlp.experts.down_proj": w2}
    single = {
        f"block_sparse_moe.experts.{number}.{name}.weight": stack[number]
        for name, stack in {"w1": w1, "w2": w2, "w3": w3}.items()
        for number in range(2)
    }

    summary = judge(save_pt(tmp_path / "stacked", stacked), save_safetensors(tmp_path / "single", single))

    assert (summary.verdict, summary.coverage.compared) == ("pass", 6)


TWO_RANKS = """
import os, sys, torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

os.chdir(sys.argv[1])
other = os.fork()
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=int(bool(other)), world_size=2)
mesh = init_device_mesh("cpu", (2,))
weights = torch.load("whole.pt")
shards = {name: distribute_tensor(own, mesh, [Shard(own.ndim - 1)]) for name, own in weights.items()}
dcp.save(shards, checkpoint_id="dcp")
dist.barrier()
os._exit(os.waitstatus_to_exitcode(os.wait()[1]) if other else 0)
"""


def test_dtensors_that_two_ranks_saved_are_joined(tmp_path, judge):
    pytest.importorskip("torch.distributed.tensor._api")
    whole = save_pt(tmp_path / "whole", WEIGHTS | {"odd.weight": torch.randn(3, 5), "one.bias": torch.randn(1)})
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", TWO_RANKS, tmp_path], check=True, env=environment, timeout=300)

    summary = judge(tmp_path / "dcp", whole)

    assert (summary.verdict, summary.coverage.compared) == ("pass", len(WEIGHTS) + 2)
    assert "in 2 files" in summary.layouts[0]


def test_tied_weights_may_be_stored_once(tmp_path, judge):
    tied = WEIGHTS | {HEAD_WEIGHT: WEIGHTS[EMBEDDING]}
    embedding, head = (
        save_safetensors(tmp_path / kept.partition(".")[0], {name: tied[name] for name in tied if name != dropped})
        for kept, dropped in ((EMBEDDING, HEAD_WEIGHT), (HEAD_WEIGHT, EMBEDDING))
    )

    for other in (save_pt(tmp_path / "both", tied), save_ranks(tmp_path / "pp", as_megatron(tied), pp=2), head):
        assert judge(embedding, other).verdict == "pass"
    assert [each.kind for each in judge(embedding, save_pt(tmp_path / "untied", WEIGHTS)).findings] == [
        "missing weight"
    ]


@pytest.mark.parametrize(("padding", "verdict"), [(torch.zeros(3, 16), "pass"), (torch.rand(14, 16), "warning")])
def test_padding_passes_only_where_it_is_known_to_be_padding(tmp_path, judge, padding, verdict):
    padded = WEIGHTS | {EMBEDDING: torch.cat([WEIGHTS[EMBEDDING], padding])}

    assert judge(save_pt(tmp_path / "padded", padded), save_pt(tmp_path / "plain", WEIGHTS)).verdict == verdict


def test_a_vocabulary_that_lacks_real_tokens_fails(tmp_path, judge):
    short = save_shards(tmp_path / "short", WEIGHTS | {EMBEDDING: WEIGHTS[EMBEDDING][:48]})
    (short / "config.json").write_text(json.dumps({"vocab_size": 50}))

    summary = judge(short, save_ranks(tmp_path / "ranks", as_megatron(WEIGHTS)))

    assert [(each.call, each.kind) for each in summary.findings] == [(EMBEDDING, "another shape")]


def test_key_heads_that_nothing_states_are_found_from_the_values(tmp_path, judge):
    grouped = {name.replace("qkv_proj", "linear_qkv"): own for name, own in fused(WEIGHTS, groups=KEY_HEADS).items()}

    assert judge(save_pt(tmp_path / "grouped", grouped), save_pt(tmp_path / "plain", WEIGHTS)).verdict == "pass"


def test_a_weight_whose_split_is_not_known_is_joined_to_its_partners_shape(tmp_path, judge):
    whole = as_megatron(WEIGHTS) | {"decoder.mixer.A_log": torch.randn(8)}
    one, two, again = (save_ranks(tmp_path / name, whole, tp=tp) for name, tp in (("a", 1), ("b", 2), ("c", 2)))

    assert (judge(two, one).verdict, judge(two, again).verdict) == ("pass", "pass")


def test_buffers_that_a_model_computes_may_be_left_out(tmp_path, judge):
    buffers = {"model.rotary_emb.inv_freq": torch.rand(2), "model.layers.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}

    assert judge(save_pt(tmp_path / "new", WEIGHTS), save_pt(tmp_path / "old", WEIGHTS | buffers)).verdict == "pass"


def test_other_names_pair_by_the_users_table_and_else_say_so(tmp_path, judge):
    weight, other = torch.randn(4, 4), torch.randn(4, 4)
    target = save_pt(tmp_path / "target", {"wo.weight": weight, "wq.weight": other})
    bench = save_pt(tmp_path / "bench", {"o_proj.weight": weight, "q_proj.weight": other})

    assert "--module_names" in judge(target, bench).incomplete[0]
    names, rows = {"names": {"wo": "o_proj"}}, {"wq.weight": "q_proj.weight"}
    assert judge(target, bench, module_names=names, data_mapping=rows).verdict == "pass"


def test_training_state_is_compared_if_both_sides_have_it(tmp_path, judge):
    sides = [
        save_distributed(tmp_path / str(rate), {"model": WEIGHTS, "optimizer": {"lr": rate, "m": torch.ones(2) * rate}})
        for rate in (0.1, 0.2)
    ]

    assert {each.call for each in judge(*sides).findings} == {"optimizer.lr", "optimizer.m"}


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("harm", [os.remove, cut_short, lambda path: path.write_bytes(b"\0" * path.stat().st_size)])
@pytest.mark.parametrize(
    ("form", "file"),
    [
        ("shards", "model-00002-of-00003.safetensors"),
        ("shards without an index", "model-00003-of-00003.safetensors"),
        ("bin shards", "pytorch_model-00001-of-00003.bin"),
        ("distributed", "__0_0.distcp"),
        ("tp, pp and vpp", "iter_0000010/mp_rank_01_001/model_optim_rng.pt"),
    ],
)
def test_a_bad_shard_is_named_even_if_both_sides_have_it(tmp_path, judge, form, file, harm):
    sides = [FORMS[form](tmp_path / side, WEIGHTS) for side in ("target", "bench")]
    for side in sides:
        harm(side / file)

    summary = judge(*sides)

    assert (summary.verdict, summary.findings) == ("error", [])
    assert file in summary.incomplete[0]


@pytest.mark.parametrize("harm", [os.remove, cut_short])
@pytest.mark.parametrize(
    ("form", "file"), [("distributed", ".metadata"), ("tp", "latest_checkpointed_iteration.txt"), ("an index", "")]
)
def test_a_bad_table_of_contents_is_refused(tmp_path, judge, form, file, harm):
    own = FORMS[form](tmp_path / "own", WEIGHTS)
    harm(own / file)

    with pytest.raises(UserError, match="own"):
        judge(own, save_distributed(tmp_path / "other", WEIGHTS))


def test_a_distributed_checkpoint_further_down_is_not_passed_over(tmp_path, judge):
    save_distributed(tmp_path / "weights", WEIGHTS)
    save_pt(tmp_path / "rng_state", torch.ones(3))

    with pytest.raises(UserError, match="weights is a distributed checkpoint"):
        judge(tmp_path, tmp_path)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_of_a_checkpoint_runs_code(tmp_path, judge):
    planted, plain = Planted(tmp_path / "ran"), save_pt(tmp_path / "plain", WEIGHTS)
    distributed, ranks = save_torch_dist(tmp_path / "dist", WEIGHTS), save_ranks(tmp_path / "tp", as_megatron(WEIGHTS))
    metadata = pickle.loads((distributed / ".metadata").read_bytes())
    metadata.planner_data = planted
    (distributed / ".metadata").write_bytes(pickle.dumps(metadata))
    for file in (distributed / "common.pt", *ranks.rglob("*.pt")):
        content = torch.load(file, weights_only=False)
        content["args"].hook = planted
        torch.save(content, file)

    assert (judge(distributed, plain).verdict, judge(ranks, plain).verdict) == ("pass", "pass")
    assert not planted.path.exists()


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, judge):
    own, plain = save_shards(tmp_path / "own", WEIGHTS), save_safetensors(tmp_path / "plain", WEIGHTS)
    (own / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {EMBEDDING: "../plain.safetensors"}}))

    with pytest.raises(UserError, match="not in its folder"):
        judge(own, plain)
