"""The references of fused NPU operators agree with their documented formulas, written in PyTorch. No NPU is used."""

import numpy as np
import pytest
from against_torch import assert_close, check, constant, integers, normal, reference_of, torch

from msprobe.operators.references.reference import NotComputable

F = torch.nn.functional
X, GAMMA = normal(3, 4, 6), normal(6)
Q, K, V = normal(3, 4, 5, 8), normal(3, 2, 6, 8), normal(3, 2, 6, 8, seed=1)
HIDDEN = (normal(3, 1, 5, 6) > 0) & ~np.eye(5, 6, dtype=bool)
PATTERN = ~np.tri(16, dtype=bool)
AHEAD = np.arange(6) - np.arange(5)[:, None]
LAYOUTS = {  # from BNSD
    "BNSD": lambda x: x,
    "BSND": lambda x: x.swapaxes(1, 2),
    "BSH": lambda x: x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1),
    "SBH": lambda x: LAYOUTS["BSH"](x).swapaxes(0, 1),
    "TND": lambda x: x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]),
}


def rms_norm(x, gamma, epsilon=1e-6):
    factor = torch.rsqrt(x.pow(2).mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon)
    return x * factor * gamma, factor


def rotary(x, cos, sin, mode="half", rotate=None):
    if rotate is not None:
        return x * cos + x @ rotate * sin
    if mode == "half":
        return x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin
    return x * cos + torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (3, 2))) * 1j).flatten(-2) * sin


def dynamic_quant(x, smooth_scales, group_index=None):
    rows = (
        smooth_scales
        if group_index is None
        else smooth_scales.repeat_interleave(group_index.diff(prepend=torch.tensor([0])), 0)
    )
    scale = (x * rows).abs().amax(-1) / 127
    return (x * rows / scale[..., None]).round(), scale


def gating(x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor):
    shares = x.sigmoid() if norm_type else x.softmax(-1)
    groups = (shares + bias).unflatten(1, (group_count, -1))
    dropped = groups.topk(group_select_mode + 1).values.sum(-1).topk(group_count - k_group, largest=False).indices
    indices = groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -np.inf).flatten(1).topk(k).indices
    weights = shares.gather(1, indices)
    return (F.normalize(weights, 1) if norm_type else weights) * routed_scaling_factor, indices


def permute(tokens, indices):
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort()


GROUPS = {"bias": normal(12) / 9, "k_group": 2, "group_count": 4, "routed_scaling_factor": 2.5}
FORMULAS = [
    ("npu_rms_norm", (X, GAMMA), {}, rms_norm),
    ("npu_rms_norm", (X, normal(4, 6)), {"epsilon": 1e-2}, rms_norm),
    ("npu_add_rms_norm", (X, X**2, GAMMA), {}, lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b)),
    ("npu_swiglu", (X,), {}, lambda x: F.silu(x[..., :3]) * x[..., 3:]),
    ("npu_fast_gelu", (X,), {}, lambda x: x * torch.sigmoid(1.702 * x)),
    ("npu_linear", (X[0], normal(5, 6), normal(5)), {}, F.linear),
    ("npu_rotary_mul", (X, normal(1, 4, 6), normal(4, 6)), {}, rotary),
    ("npu_rotary_mul", (X, normal(1, 4, 6), normal(4, 6), "interleave"), {}, rotary),
    ("npu_rotary_mul", (X, normal(1, 4, 6), normal(4, 6)), {"rotate": constant(normal(6, 6))}, rotary),
    (
        "npu_scaled_masked_softmax",
        (normal(3, 4, 5, 6), HIDDEN, 0.5),
        {},
        lambda x, mask, scale: (x * scale).masked_fill(mask, -10000).softmax(-1),
    ),
    ("npu_dynamic_quant", (X,), {"smooth_scales": GAMMA}, dynamic_quant),
    ("npu_dynamic_quant", (X[0],), {"smooth_scales": normal(2, 6), "group_index": np.array([1, 4])}, dynamic_quant),
    (
        "npu_quant_matmul",
        (integers(99, 4, 5), integers(99, 5, 6), GAMMA),
        {"pertoken_scale": normal(4), "bias": integers(99, 6), "output_dtype": torch.float16},
        lambda a, b, scale, pertoken_scale, bias, output_dtype: (a @ b + bias) * scale * pertoken_scale[:, None],
    ),
    (
        "npu_quant_matmul",
        (integers(9, 4, 5), integers(9, 5, 6), GAMMA),
        {"offset": normal(6, seed=1)},
        lambda a, b, scale, offset: ((a @ b) * scale + offset).round().clamp(-128, 127),
    ),
    (
        "npu_grouped_matmul",
        ([X[0], X[1, :2]], [normal(6, 2), normal(6, 3)]),
        {"act_type": 5},
        lambda xs, weights, act_type: [F.silu(x @ w) for x, w in zip(xs, weights, strict=True)],
    ),
    (
        "npu_moe_gating_top_k_softmax",
        (X[0], None, 2),
        {},
        lambda x, _, k: (*x.softmax(-1).topk(k), torch.tensor([[0, 4], [1, 5], [2, 6], [3, 7]])),
    ),
    *(
        ("npu_moe_gating_top_k", (normal(9, 12), 3), GROUPS | {"group_select_mode": n, "norm_type": n}, gating)
        for n in (0, 1)
    ),
    ("npu_moe_token_permute", (X[0], integers(3, 4, 2)), {}, permute),
    (
        "npu_moe_token_unpermute",
        (normal(6, 4), np.array([3, 0, 5, 1, 2, 4]), normal(3, 2)),
        {},
        lambda tokens, indices, probs: torch.einsum("tkd,tk->td", tokens[indices].view(3, 2, 4), probs),
    ),
]


@pytest.mark.parametrize(("name", "args", "kwargs", "formula"), FORMULAS, ids=[each[0] for each in FORMULAS])
def test_the_reference_agrees_with_the_documented_formula(name, args, kwargs, formula):
    check(f"NPU.{name}", args, kwargs, formula)


@pytest.mark.parametrize(("group_list", "group_list_type"), [([1, 1, 3], 0), ([1, 0, 2], 1)])
def test_rows_past_the_groups_may_hold_anything(group_list, group_list_type):
    weight, bias = normal(3, 6, 2), normal(3, 2)
    groups = {"group_list": np.array(group_list), "group_list_type": group_list_type, "split_item": 3, "group_type": 0}

    (result,) = reference_of("NPU.npu_grouped_matmul").forward(x=[X[0]], weight=[weight], bias=[bias], **groups)

    assert_close(result, np.vstack([X[0, :1] @ weight[0] + bias[0], X[0, 1:3] @ weight[2] + bias[2], [np.nan] * 2]))


def attend(q, k, v, hidden=None):
    mask = None if hidden is None else torch.tensor(~hidden)
    return F.scaled_dot_product_attention(*map(torch.as_tensor, (q, k, v)), mask, scale=0.3, enable_gqa=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({"sparse_mode": 3}, None),
        ({"atten_mask": HIDDEN}, HIDDEN),
        ({"atten_mask": PATTERN, "sparse_mode": 2}, AHEAD > 0),
        ({"atten_mask": PATTERN, "sparse_mode": 3}, AHEAD > 1),
        ({"atten_mask": PATTERN, "sparse_mode": 4, "pre_tockens": 2, "next_tockens": 0}, (AHEAD > 1) | (AHEAD < -1)),
    ],
)
def test_fusion_attention_is_attention_in_each_layout(layout, options, hidden):
    lay_out = LAYOUTS[layout]
    lengths = {"actual_seq_qlen": [5, 10, 15], "actual_seq_kvlen": [6, 12, 18]} if layout == "TND" else {}

    def formula(*tensors, **_):
        places = [lay_out(np.arange(x.size).reshape(x.shape)).ravel().argsort().reshape(x.shape) for x in (Q, K, V)]
        return lay_out(attend(*(x.flatten()[place] for x, place in zip(tensors, places, strict=False)), hidden))

    check(
        "NPU.npu_fusion_attention", (*map(lay_out, (Q, K, V)), 4, layout), {"scale": 0.3} | options | lengths, formula
    )


def test_fusion_attention_adds_pse_before_the_scale():
    def formula(q, k, v, heads, layout, pse, scale):
        return F.scaled_dot_product_attention(q, k, v, pse * scale, scale=scale, enable_gqa=True)

    check("NPU.npu_fusion_attention", (Q, K, V, 4, "BNSD", constant(normal(3, 4, 5, 6))), {"scale": 0.3}, formula)


def test_attention_with_dropout_is_refused():
    with pytest.raises(NotComputable):
        reference_of("NPU.npu_fusion_attention").forward(
            query=Q, key=K, value=V, head_num=4, input_layout="BNSD", keep_prob=0.9
        )


HEADS = {"num_heads": 4, "num_key_value_heads": 2}


def test_prompt_attention_is_causal_by_default_once_it_has_a_mask():
    tensors = dict(zip(("query", "key", "value"), map(LAYOUTS["BSH"], (Q, K, V)), strict=True))

    result = reference_of("NPU.npu_prompt_flash_attention").forward(
        **tensors, **HEADS, atten_mask=HIDDEN, scale_value=0.3
    )

    assert_close(result, LAYOUTS["BSH"](attend(Q, K, V, HIDDEN | (AHEAD > 0)).numpy()))


def test_inference_attention_leaves_out_padding_and_may_change_the_layout():
    lengths = {"actual_seq_lengths": [5, 2, 5], "actual_seq_lengths_kv": [6, 3, 6]}
    expected = attend(Q, K, V).numpy()
    expected[1, :, :2], expected[1, :, 2:] = attend(Q[1, :, :2], K[1, :, :3], V[1, :, :3]).numpy(), np.nan

    result = reference_of("NPU.npu_fused_infer_attention_score").forward(
        query=Q, key=K, value=V, scale=0.3, input_layout="BNSD_BSND", **HEADS, **lengths
    )

    assert_close(result, expected.swapaxes(1, 2))


def test_paged_attention_reads_only_each_sequences_own_part_of_the_cache():
    lengths, table = np.array([6, 1, 4]), np.array([[4, 0], [2, -1], [1, 5]])
    keys, values = np.full((2, 6, 3, 2, 8), np.nan)
    for row, length in enumerate(lengths):
        for token in range(length):
            place = table[row, token // 3], token % 3
            keys[place], values[place] = K[row, :, token], V[row, :, token]
    expected = attend(Q[:, :, :1], K, V, np.arange(6) >= lengths[:, None, None, None]).numpy()
    paged = {"block_table": table, "block_size": 3, **HEADS}

    of_atb = reference_of("atb._npu_paged_attention").forward(
        query=Q[:, :, 0],
        key_cache=keys,
        value_cache=values,
        num_kv_heads=2,
        num_heads=4,
        scale_value=0.3,
        block_table=table,
        context_lens=lengths,
        out=None,
    )
    incremental = reference_of("NPU.npu_incre_flash_attention").forward(
        query=Q[:, :, :1],
        key=keys.swapaxes(1, 2),
        value=values.swapaxes(1, 2),
        input_layout="BNSD",
        **{"actual_seq_lengths": list(lengths), "scale_value": 0.3, **paged},
    )
    packed = reference_of("NPU.npu_fused_infer_attention_score").forward(
        query=Q[:, :, 0],
        key=keys.reshape(6, 3, 16),
        value=values.reshape(6, 3, 16),
        scale=0.3,
        **{"actual_seq_lengths": [1, 2, 3], "actual_seq_lengths_kv": list(lengths), "input_layout": "TND", **paged},
    )

    assert_close(of_atb, expected[:, :, 0])
    assert_close(incremental, expected)
    assert_close(packed, expected[:, :, 0])


def test_packed_self_attention_adds_its_mask():
    query, key, value = (LAYOUTS["TND"](x[:, :, :5]) for x in (Q, K, V))
    settings = {"seq_len": np.array([5, 5, 5]), "scale_value": 0.3, "num_heads": 4, "num_kv_heads": 2}

    result = reference_of("atb._npu_flash_attention").forward(
        query=query, key=key, value=value, mask=PATTERN * -1e4, **settings
    )

    assert_close(result, LAYOUTS["TND"](attend(Q, K[:, :, :5], V[:, :, :5], PATTERN[:5, :5]).numpy()))
