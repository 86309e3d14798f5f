"""Each way in which a conversion goes wrong is named, at its weight."""

import json

import pytest

torch = pytest.importorskip("torch")

from command import compare  # noqa: E402
from saved_models import HEAD, as_megatron, fused, llama, save_pt, save_ranks, save_safetensors, save_shards  # noqa: E402

from msprobe.core.config_check.ckpt_compare.ckpt_comparator import compare_checkpoints  # noqa: E402
from msprobe.core.errors import UserError  # noqa: E402

pytestmark = pytest.mark.slow
WEIGHTS = llama()
NARROW = {name: tensor.bfloat16() for name, tensor in WEIGHTS.items()}
Q, K, V = (f"model.layers.1.self_attn.{letter}_proj.weight" for letter in "qkv")


def found(summary):
    return {finding.call: f"{finding.kind}: {finding.message}" for finding in summary.findings}


def with_one_element_moved(weight):
    weight = weight.clone()
    weight[3, 5] += 0.01
    return weight


FAULTS = {
    "transposed": (
        Q,
        lambda w: w.T,
        "permuted values: shape [16, 32] against [32, 16]; the target is the bench transp",
    ),
    "square transposed": (K, lambda w: w.T, "the target is the bench transposed"),
    "reshaped": (Q, lambda w: w.reshape(16, 32), "in another shape"),
    "rows reversed": (Q, lambda w: w.flip(0), "the bench's rows in reverse order"),
    "columns reversed": (Q, lambda w: w.flip(1), "the bench's columns in reverse order"),
    "a vector reversed": ("model.norm.weight", lambda w: w.flip(0), "elements in reverse order"),
    "rotary": (Q, lambda w: w.reshape(-1, HEAD // 2, 2, 16).transpose(1, 2).reshape(w.shape), "within each 4, as the"),
    "shards swapped": (Q, lambda w: w.roll(8, 0), "rows in the order 24:32, 0:24"),
    "another layer": (
        K,
        lambda w: WEIGHTS[K.replace("1", "2")],
        "the values of the bench's model.layers.2.self_attn.k",
    ),
    "scaled by 1%": (Q, lambda w: w * 1.01, "constant scale"),
    "one element": (Q, with_one_element_moved, "only the element at [3, 5]"),
    "other values": (Q, lambda w: w.flatten().cos().reshape(w.shape) * w.flip(0), "other weights"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_also_behind_a_cast(tmp_path, judge, fault, dtype):
    name, change, words = FAULTS[fault]
    faulty = {own: tensor.to(dtype) for own, tensor in (WEIGHTS | {name: change(WEIGHTS[name])}).items()}

    findings = found(judge(save_safetensors(tmp_path / "target", faulty), save_pt(tmp_path / "bench", WEIGHTS)))

    assert list(findings) == [name]
    assert words in findings[name]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_float32_weights_that_went_through_a_narrow_dtype_are_all_named(tmp_path, judge, dtype):
    rounded = {name: tensor.to(getattr(torch, dtype)).float() for name, tensor in WEIGHTS.items()}

    findings = found(judge(save_pt(tmp_path / "target", rounded), save_pt(tmp_path / "bench", WEIGHTS)))

    assert findings.keys() == WEIGHTS.keys()
    assert all(f"the target is the bench rounded to {dtype}" in text for text in findings.values())


def test_one_weight_in_a_narrower_dtype_is_named_in_a_note(tmp_path, judge):
    summary = judge(
        save_pt(tmp_path / "target", WEIGHTS | {Q: WEIGHTS[Q].half()}), save_pt(tmp_path / "bench", WEIGHTS)
    )

    assert summary.verdict == "pass"
    assert summary.notes == [f"the target has 1 weight rounded to float16, where the bench has float32: {Q}"]


def test_one_narrow_dtype_on_both_sides_explains_no_difference(tmp_path, judge):
    target = save_pt(tmp_path / "target", NARROW | {Q: (WEIGHTS[Q] * 1.001).bfloat16()})

    assert judge(target, save_pt(tmp_path / "bench", NARROW)).verdict == "warning"


def with_noise(size, names=WEIGHTS):
    generator = torch.Generator().manual_seed(1)
    noisy = {name: WEIGHTS[name] * (1 + size * torch.randn(WEIGHTS[name].shape, generator=generator)) for name in names}
    return NARROW | {name: tensor.bfloat16() for name, tensor in noisy.items()}


@pytest.mark.parametrize(("noise", "verdict"), [(3e-6, "pass"), (8e-3, "pass"), (0.2, "error")])
def test_gradients_under_their_parameters_names_are_judged_as_plain_tensors(tmp_path, judge, noise, verdict):
    assert judge(save_pt(tmp_path / "npu", with_noise(noise)), save_pt(tmp_path / "gpu", NARROW)).verdict == verdict


def test_a_change_of_all_matrices_and_no_vector_is_not_taken_for_two_runs(tmp_path, judge):
    merged = with_noise(8e-3, [name for name in WEIGHTS if "proj" in name])

    summary = judge(save_pt(tmp_path / "merged", merged), save_pt(tmp_path / "base", NARROW))

    assert (summary.verdict, summary.notes) == ("error", [])


def test_the_checkpoints_of_two_trainings_differ_and_a_note_says_how_to_judge_them(tmp_path, judge):
    summary = judge(save_shards(tmp_path / "npu", with_noise(8e-3)), save_shards(tmp_path / "gpu", NARROW))

    assert summary.verdict == "error" and "msprobe.pytorch.monitor" in summary.notes[0]


@pytest.mark.parametrize("save_whole", [save_pt, lambda path, weights: save_pt(path, fused(weights))])
def test_a_missing_weight_fails_on_either_side(tmp_path, judge, save_whole):
    lacking = save_pt(tmp_path / "lacking", {name: tensor for name, tensor in WEIGHTS.items() if name != K})
    whole = save_whole(tmp_path / "whole", WEIGHTS)

    for sides, side in (((lacking, whole), "target"), ((whole, lacking), "bench")):
        ((name, text),) = found(judge(*sides)).items()
        assert "layers.1" in name and "k_proj" in name
        assert text == f"missing weight: the {side} lacks this weight of shape [16, 16]"


@pytest.mark.parametrize("name", ["quantizer.ema_count", "model.scaler.weight", "cls_token"])
def test_a_missing_weight_is_not_taken_for_training_state(tmp_path, judge, name):
    whole = save_pt(tmp_path / "whole", WEIGHTS | {name: torch.rand(2, 3)})

    assert list(found(judge(save_pt(tmp_path / "lacking", WEIGHTS), whole))) == [name]


def test_a_missing_weight_is_not_excused_by_an_equal_one(tmp_path, judge):
    whole = {"a.0.weight": WEIGHTS[Q], "a.1.weight": WEIGHTS[Q], "b.weight": torch.ones(4), "c.weight": torch.ones(4)}
    lacking = {name: whole[name] for name in ("a.0.weight", "b.weight")}

    summary = judge(save_safetensors(tmp_path / "lacking", lacking), save_safetensors(tmp_path / "whole", whole))

    assert list(found(summary)) == ["a.1.weight", "c.weight"]


@pytest.mark.parametrize(
    ("order", "name", "words"),
    [
        ({"attention": ("q_proj", "v_proj", "k_proj")}, "self_attn.qkv_proj.weight[k_proj]", "self_attn.v_proj"),
        ({"attention": ("k_proj", "q_proj", "v_proj")}, "self_attn.qkv_proj.weight[q_proj]", "in another order"),
        ({"groups": 2}, "self_attn.qkv_proj.weight[q_proj]", "in another order"),
        ({"mlp": ("up_proj", "gate_proj")}, "mlp.gate_up_proj.weight[gate_proj]", "mlp.up_proj"),
    ],
)
def test_a_fused_weight_in_another_order_is_permuted(tmp_path, judge, order, name, words):
    target = save_pt(tmp_path / "target", fused(WEIGHTS, **order))

    against_parts = judge(target, save_pt(tmp_path / "parts", WEIGHTS))
    against_fused = judge(target, save_pt(tmp_path / "fused", fused(WEIGHTS)))

    assert words in found(against_parts)[f"model.layers.0.{name}"]
    assert {each.kind for each in (*against_parts.findings, *against_fused.findings)} == {"permuted values"}


def test_a_transposed_part_is_named_against_a_fused_weight(tmp_path, judge):
    target = save_pt(tmp_path / "target", WEIGHTS | {Q: WEIGHTS[Q].T})

    ((name, text),) = found(judge(target, save_ranks(tmp_path / "ranks", as_megatron(WEIGHTS), tp=2))).items()

    assert (name, text.endswith("the target is the bench transposed")) == (Q, True)


def test_megatrons_attention_must_be_grouped_by_head(tmp_path, judge):
    summary = judge(
        save_ranks(tmp_path / "ranks", as_megatron(WEIGHTS, groups=1)), save_pt(tmp_path / "plain", WEIGHTS)
    )

    assert {finding.kind for finding in summary.findings} == {"permuted values"}


def test_swapped_experts_of_one_stack_are_named(tmp_path, judge):
    stack, rest = torch.randn(4, 6, 8), {Q: WEIGHTS[Q]}
    sides = [
        save_pt(tmp_path / f"{n}", rest | {"experts.down_proj": w}) for n, w in enumerate((stack[[0, 2, 1, 3]], stack))
    ]

    assert "slices along axis 0 in the order 0:1, 2:3, 1:2, 3:4" in found(judge(*sides))["experts.down_proj"]


def test_replicas_that_differ_are_a_finding_even_if_both_sides_have_them(tmp_path, judge):
    name = "decoder.layers.2.input_layernorm.weight"

    def drift(folder, model):
        model[name] *= 1.001 if folder == "mp_rank_01" else 1

    ranks = save_ranks(tmp_path / "ranks", as_megatron(WEIGHTS), tp=2, change=drift)

    text = "drifted replica: the target's replicas in mp_rank_00 and mp_rank_01 lie 1.0e-03 apart"
    assert found(judge(ranks, ranks)) == found(judge(ranks, save_pt(tmp_path / "plain", WEIGHTS))) == {name: text}


def test_the_command_fails_and_writes_its_reports(tmp_path):
    faulty = {name: tensor for name, tensor in WEIGHTS.items() if name != K} | {V: WEIGHTS[V].flip(0)}

    ran = compare(
        tmp_path, save_safetensors(tmp_path / "hf", faulty), save_ranks(tmp_path / "mg", as_megatron(WEIGHTS))
    )

    assert (ran.status, ran.rows[V]["Verdict"], ran.rows[Q]["Verdict"]) == (1, "error", "pass")
    assert ran.rows[V]["Reason"].endswith("rows in reverse order")
    assert ran.summary["coverage"] == {"compared": len(faulty), "target_only": 0, "bench_only": 1, "unreadable": 0}
    assert "2 weights differ by more than rounding explains" in ran.stdout


def test_compare_checkpoints_finds_a_gated_projection_equal_at_any_tp(tmp_path):
    whole, norm = as_megatron(WEIGHTS), "decoder.layers.3.input_layernorm.weight"
    one, split = save_ranks(tmp_path / "a", whole), save_ranks(tmp_path / "b", whole | {norm: whole[norm] + 0.5}, 2, 2)

    result = compare_checkpoints(str(one), str(split / "iter_0000010"), str(tmp_path / "similarity.json"))

    assert result == json.loads((tmp_path / "similarity.json").read_text())
    assert result["decoder.layers.3.mlp.linear_fc1.weight"] == {"l2": 0.0, "cos": 1.0, "numel": 768, "shape": [48, 16]}
    assert result.keys() == whole.keys()
    assert {name: entry["l2"] for name, entry in result.items() if entry["l2"]} == {norm: pytest.approx(2.0)}
    with pytest.raises(UserError, match="exists already"):
        compare_checkpoints(one, split, tmp_path / "similarity.json")


def test_compare_checkpoints_gives_both_of_two_unequal_shapes(tmp_path):
    sides = [save_pt(tmp_path / str(rows), {"fc.weight": torch.ones(rows, 2)}) for rows in (3, 4)]

    result = compare_checkpoints(*sides, tmp_path / "similarity.json")

    assert result == {"fc.weight": {"l2": None, "cos": None, "numel": [6, 8], "shape": [[3, 2], [4, 2]]}}


def test_compare_checkpoints_refuses_a_shard_that_does_not_load(tmp_path):
    one, two = (save_ranks(tmp_path / str(tp), as_megatron(WEIGHTS), tp=tp) for tp in (1, 2))
    (two / "iter_0000010/mp_rank_01/model_optim_rng.pt").write_bytes(b"PK")

    with pytest.raises(UserError, match="mp_rank_01"):
        compare_checkpoints(one, two, tmp_path / "similarity.json")
    assert not (tmp_path / "similarity.json").exists()
