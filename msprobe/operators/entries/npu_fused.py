"""The fused operators of `torch_npu`, and of the Ascend Transformer Boost (ATB), with their schemas' argument names."""

from typing import Any

from msprobe.operators.entries.definition import Definition, define, define_each
from msprobe.operators.entry import Family


def _attention(name: str, arguments: str = "query key value", masks: str = "atten_mask", **fields: Any) -> Definition:
    equals = "scaled_dot_product_attention"
    return define(name, Family.ATTENTION, arguments, "npu_attention", masks=masks, equals=equals, **fields)


_LAYERS = [
    define("npu_rms_norm", Family.NORMALIZATION, "input gamma epsilon", "npu", weights="gamma", equals="rms_norm"),
    # Its second result is not written on the Atlas inference series.
    define("npu_add_rms_norm", Family.NORMALIZATION, "x1 x2 gamma epsilon", "npu", weights="gamma", meaningless=(1,)),
    define("npu_gemma_rms_norm", Family.NORMALIZATION, "input gamma epsilon", weights="gamma"),
    define("npu_add_layer_norm", Family.NORMALIZATION, "x1 x2 gamma beta epsilon", weights="gamma beta"),
    define("npu_swiglu", Family.SMOOTH, "input dim", "npu"),
    define("npu_fast_gelu", Family.SMOOTH, "input", "activations:quick_gelu", is_elementwise=True),
    define("npu_silu", Family.SMOOTH, "input", "activations:silu", is_elementwise=True, equals="silu"),
    define("npu_gelu", Family.SMOOTH, equals="gelu"),
    define(
        "npu_linear", Family.CONTRACTION, "input weight bias", "products:linear", weights="weight bias", equals="linear"
    ),
    *define_each("npu_conv2d npu_conv3d npu_conv_transpose2d", Family.CONTRACTION, "input weight bias"),
    define("npu_rotary_mul", Family.ADD, "input r1 r2 rotary_mode rotate", "npu"),
    define("npu_scaled_masked_softmax", Family.EXPONENTIAL, "input mask scale fixed_triu_mask", "npu", masks="mask"),
    define("npu_dropout", Family.RANDOM, "input p"),
    define("npu_dtype_cast", Family.MOVE, "input dtype", equals="to", keeps_infinities=True),
    define("npu_format_cast", Family.MOVE),
    # `out` holds the weight and both moments, which it reads as well.
    define(
        "npu_apply_adam_w",
        Family.STEEP,
        "beta1_power beta2_power lr weight_decay beta1 beta2 epsilon grad max_grad_norm amsgrad maximize",
        writes="out",
    ),
]

_QUANTIZED_AND_EXPERTS = [
    define("npu_dynamic_quant", Family.STEP, "input", "npu_experts"),
    define("npu_quantize", Family.STEP),
    define("npu_dequant_swiglu_quant", Family.STEP, skips_last_rows=True),
    define("npu_quant_matmul", Family.CONTRACTION, "x1 x2 scale", "npu_experts", weights="x2"),
    define("npu_weight_quant_batchmatmul", Family.CONTRACTION, "x weight", weights="weight"),
    define(
        "npu_grouped_matmul", Family.CONTRACTION, "x weight", "npu_experts", weights="weight bias", skips_last_rows=True
    ),
    define("npu_moe_gating_top_k_softmax", Family.SELECTION, "x finished k", "npu_experts"),
    # Its third result is allocated always, and written only with `out_flag`.
    define("npu_moe_gating_top_k", Family.SELECTION, "x k", "npu_experts", meaningless=(2,)),
    define("npu_moe_token_permute", Family.LOOKUP, "tokens indices num_out_tokens padded_mode", "npu_experts"),
    define("npu_moe_token_unpermute", Family.LOOKUP, "permuted_tokens sorted_indices probs", "npu_experts"),
]

_ATTENTION = [
    # Result 3 is empty. Without dropout, its seed and offset (4 and 5) are variables that nothing has set.
    _attention(
        "npu_fusion_attention",
        "query key value head_num input_layout pse padding_mask atten_mask scale keep_prob pre_tockens next_tockens "
        "inner_precise prefix actual_seq_qlen actual_seq_kvlen sparse_mode gen_mask_parallel sync",
        also="npu_fusion_attention_v2 npu_fusion_attention_v3",
        masks="atten_mask padding_mask",
        meaningless=(3, 4, 5),
    ),
    # Its second result is a placeholder without `softmax_lse_flag`.
    _attention("npu_fused_infer_attention_score", ignores="workspace", meaningless=(1,)),
    _attention("npu_prompt_flash_attention"),
    _attention("npu_incre_flash_attention"),
]

# They write an argument, and return nothing. A reference's results are the written arguments.
_ATB = [
    define(
        "_npu_rotary_embedding",
        Family.ADD,
        "positions query key head_size cos_sin_cache is_neox_style",
        writes="query key",
    ),
    define(
        "_npu_reshape_and_cache",
        Family.MOVE,
        "key value key_cache value_cache slot_indices",
        writes="key_cache value_cache",
    ),
    define("_npu_reshape_and_cache_siso", Family.MOVE, "key key_cache slot_indices", writes="key_cache"),
    define(
        "_npu_paged_attention",
        Family.ATTENTION,
        "query key_cache value_cache num_kv_heads num_heads scale_value block_table context_lens out",
        "npu_attention",
        writes="out",
        ignores="out workspace",
    ),
    define(
        "_npu_flash_attention",
        Family.ATTENTION,
        "query key value mask seq_len scale_value num_heads num_kv_heads out",
        "npu_attention",
        writes="out",
        ignores="out",
        masks="mask",
    ),
]

ENTRIES = [*_LAYERS, *_QUANTIZED_AND_EXPERTS, *_ATTENTION, *_ATB]
