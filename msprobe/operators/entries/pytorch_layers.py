"""PyTorch's operators that combine many elements: products, norms, reductions, pooling, losses and optimizers."""

from typing import Any

from msprobe.operators.entries.definition import Definition, define, define_each
from msprobe.operators.entry import Family


def _layers(names: str, arguments: str, reference: str | None = None) -> list[Definition]:
    return define_each(names, Family.CONTRACTION, arguments, reference, weights="weight bias")


def _norm(name: str, arguments: str, weights: str = "weight bias", **fields: Any) -> Definition:
    return define(name, Family.NORMALIZATION, arguments, "norms", weights=weights, **fields)


def _max_pool(name: str, arguments: str) -> Definition:
    return define(name, Family.KINK, f"{arguments} return_indices", "pooling", also=f"{name}_with_indices")


_PRODUCTS = [
    *_layers("linear", "input weight bias", "products"),
    define("matmul", Family.CONTRACTION, "input other", "products", also="mm bmm imatmul linalg_matmul"),
    define("rmatmul", Family.CONTRACTION, "other input", "products:matmul"),
    *define_each("mv dot vdot", Family.CONTRACTION, "input other", "products:matmul"),
    define("addmm", Family.CONTRACTION, "input mat1 mat2", "products", weights="input mat2", keeps_infinities=True),
    define("baddbmm", Family.CONTRACTION, "input batch1 batch2", "products", keeps_infinities=True),
    define("addmv", Family.CONTRACTION, "input mat vec", "products"),
    define("addbmm", Family.CONTRACTION, "input batch1 batch2"),
    define("addr", Family.CONTRACTION, "input vec1 vec2"),
    define("outer", Family.MULTIPLY, "input other", "products", also="ger"),
    define("kron", Family.MULTIPLY, "input other"),
    define("einsum", Family.CONTRACTION, "equation first second third fourth", "products"),
    *_layers("bilinear", "input1 input2 weight bias"),
    *define_each(
        "inner trilinear tensordot chain_matmul multi_dot vecdot scaled_mm int_mm grouped_mm", Family.CONTRACTION, ""
    ),
    *_layers("conv1d conv2d conv3d", "input weight bias stride padding dilation groups", "convolutions:conv"),
    *_layers(
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        "input weight bias stride padding output_padding groups dilation",
        "convolutions:conv_transpose",
    ),
    *_layers("convolution", "input weight bias stride padding dilation transposed output_padding groups"),
    *_layers("conv_tbc", "input weight bias pad"),
]

_ATTENTION = [
    define(
        "scaled_dot_product_attention",
        Family.ATTENTION,
        "query key value attn_mask dropout_p is_causal scale enable_gqa",
        "attention",
        masks="attn_mask",
    ),
    define(
        "multi_head_attention_forward",
        Family.OPAQUE,
        "query key value embed_dim_to_check num_heads in_proj_weight in_proj_bias bias_k bias_v add_zero_attn "
        "dropout_p out_proj_weight out_proj_bias training key_padding_mask need_weights attn_mask",
        weights="in_proj_weight in_proj_bias out_proj_weight out_proj_bias",
        masks="key_padding_mask attn_mask",
    ),
    define("softmax", Family.EXPONENTIAL, "input dim _stacklevel dtype", "softmax", also="special_softmax"),
    define("softmin", Family.EXPONENTIAL, "input dim _stacklevel dtype", "softmax"),
    define("log_softmax", Family.SMOOTH, "input dim _stacklevel dtype", "softmax", also="special_log_softmax"),
    define("logsumexp", Family.SMOOTH, "input dim keepdim", "softmax", also="special_logsumexp"),
    define("logcumsumexp", Family.SMOOTH, "input dim"),
    define("glu", Family.SMOOTH, "input dim"),
]

_TORCH_BATCH_NORM = "input weight bias running_mean running_var training momentum eps cudnn_enabled"
_NORMS = [
    _norm("layer_norm", "input normalized_shape weight bias eps cudnn_enable", also="native_layer_norm"),
    _norm("rms_norm", "input normalized_shape weight eps", also="fused_rms_norm", weights="weight"),
    _norm(
        "group_norm",
        "input num_groups weight bias eps cudnn_enabled",
        orders={"native_group_norm": "input weight bias batch channels positions num_groups eps"},
    ),
    _norm(
        "batch_norm",
        "input running_mean running_var weight bias training momentum eps",
        orders={
            "Torch.batch_norm Aten.batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm "
            "batch_norm_impl_index": _TORCH_BATCH_NORM
        },
        writes="running_mean running_var",
    ),
    _norm(
        "instance_norm",
        "input running_mean running_var weight bias use_input_stats momentum eps",
        orders={"Torch.instance_norm Aten.instance_norm": _TORCH_BATCH_NORM.replace("training", "use_input_stats")},
        writes="running_mean running_var",
    ),
    define("normalize", Family.NORMALIZATION, "input p dim eps out", "norms"),
    *define_each("quantized_batch_norm local_response_norm cosine_similarity var_mean std_mean", Family.NORMALIZATION),
    define("weight_norm", Family.NORMALIZATION, "v g dim", weights="v g"),
]

_REDUCTIONS = [
    define("sum", Family.SUM, "input dim keepdim", "reductions"),
    define("mean", Family.MEAN, "input dim keepdim", "reductions"),
    define("cumsum", Family.SUM, "input dim", "reductions"),
    *define_each("nansum trace", Family.SUM),
    define("nanmean", Family.MEAN, "input dim keepdim"),
    define("diff", Family.ADD, "input n dim prepend append"),
    *define_each("var std", Family.NORMALIZATION, "input dim unbiased keepdim", "reductions"),
    # `torch.norm` and `torch.linalg.norm` are recorded under one name, and differ on matrices.
    define("norm", Family.OPAQUE, "input p dim keepdim out dtype", "reductions", also="linalg_norm"),
    define(
        "vector_norm",
        Family.OPAQUE,
        "input p dim keepdim dtype",
        "reductions",
        also="linalg_vector_norm Tensor.norm",
        equals="norm",
    ),
    *define_each("amax amin", Family.KINK, "input dim keepdim", "reductions"),
    define("aminmax", Family.KINK),
    *define_each("any all", Family.COUNT, "input dim keepdim", "reductions"),
    define("count_nonzero", Family.COUNT, "input dim", "reductions"),
    *define_each("nonzero argwhere histc bincount unique unique_consecutive allclose", Family.COUNT),
    *define_each("prod cumprod cdist pairwise_distance foreach_norm", Family.OPAQUE),
    define("det", Family.OPAQUE, also="linalg_det"),
    define("inverse", Family.OPAQUE, also="inv linalg_inv"),
]

_SELECTIONS = [
    # In `max(a, b)`, `dim` is the second tensor.
    *define_each("max min argmax argmin", Family.SELECTION, "input dim keepdim", "selections"),
    define("topk", Family.SELECTION, "input k dim largest sorted", "selections"),
    *define_each("sort argsort", Family.SELECTION, "input dim descending stable", "selections"),
    define("kthvalue", Family.SELECTION, "input k dim keepdim"),
    *define_each("median nanmedian mode cummax cummin", Family.SELECTION, "input dim keepdim"),
    define("bucketize", Family.STEP, "input boundaries", "selections"),
    define("searchsorted", Family.STEP, "sorted_sequence input", "selections"),
]

_POOLING = [
    definition
    for n in (1, 2, 3)
    for definition in (
        _max_pool(f"max_pool{n}d", "input kernel_size stride padding dilation ceil_mode"),
        define(
            f"avg_pool{n}d",
            Family.MEAN,
            "input kernel_size stride padding ceil_mode count_include_pad divisor_override",
            "pooling",
        ),
        define(f"adaptive_avg_pool{n}d", Family.MEAN, "input output_size", "pooling"),
        _max_pool(f"adaptive_max_pool{n}d", "input output_size"),
    )
]

_RESAMPLING = [
    define(
        "interpolate",
        Family.OPAQUE,
        "input size scale_factor mode align_corners recompute_scale_factor antialias",
        "pooling",
        also="upsample",
    ),
    define("grid_sample", Family.OPAQUE, "input grid mode padding_mode align_corners"),
    define("unfold", Family.OPAQUE, also="im2col"),
    define("fold", Family.OPAQUE, also="col2im"),
]

_LOSSES = [
    define(
        "cross_entropy",
        Family.LOSS,
        "input target weight size_average ignore_index reduce reduction label_smoothing",
        "losses",
        orders={"cross_entropy_loss": "input target weight reduction ignore_index label_smoothing"},
    ),
    define(
        "nll_loss",
        Family.LOSS,
        "input target weight size_average ignore_index reduce reduction",
        "losses",
        orders={"Aten.nll_loss nll_loss_forward nll_loss2d": "input target weight reduction ignore_index"},
    ),
    define("mse_loss", Family.LOSS, "input target size_average reduce reduction", "losses"),
    define("l1_loss", Family.KINK, "input target size_average reduce reduction", "losses"),
    define("smooth_l1_loss", Family.LOSS, "input target size_average reduce reduction beta", "losses"),
    define("huber_loss", Family.LOSS, "input target reduction delta", "losses"),
    define("kl_div", Family.LOSS, "input target size_average reduce reduction log_target", "losses"),
    define("binary_cross_entropy", Family.LOSS, "input target weight size_average reduce reduction", "losses"),
    define(
        "binary_cross_entropy_with_logits",
        Family.LOSS,
        "input target weight size_average reduce reduction pos_weight",
        "losses",
        orders={
            "Torch.binary_cross_entropy_with_logits": "input target weight pos_weight reduction",
            "Aten.binary_cross_entropy_with_logits": "input target weight pos_weight reduction",
        },
    ),
    *define_each("ctc_loss cosine_embedding_loss margin_ranking_loss triplet_margin_loss", Family.LOSS, ""),
]

_RECURRENT = [
    *define_each(
        "lstm gru rnn_tanh rnn_relu",
        Family.OPAQUE,
        "input hx params has_biases num_layers dropout_p training bidirectional batch_first",
        weights="params",
    ),
    *define_each(
        "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
        Family.OPAQUE,
        "input hx w_ih w_hh b_ih b_hh",
        weights="w_ih w_hh b_ih b_hh",
    ),
]

# They take lists of tensors, and write the first. The fused steps write their state too.
_OPTIMIZERS = [
    *define_each("foreach_add foreach_sub foreach_lerp foreach_addcmul", Family.ADD),
    define("foreach_mul", Family.MULTIPLY),
    *define_each("foreach_div foreach_addcdiv foreach_sqrt foreach_rsqrt foreach_reciprocal", Family.STEEP),
    define("foreach_pow", Family.POWER),
    *define_each("foreach_maximum foreach_minimum foreach_abs foreach_clamp_min foreach_clamp_max", Family.KINK),
    define("foreach_neg", Family.MOVE),
    *define_each("foreach_zero foreach_copy", Family.MOVE, ignores="input"),
    *define_each(
        "fused_adam fused_adamw",
        Family.STEEP,
        "input grads exp_avgs exp_avg_sqs max_exp_avg_sqs state_steps",
        writes="exp_avgs exp_avg_sqs max_exp_avg_sqs",
    ),
    define("fused_adagrad", Family.STEEP, "input grads state_sums state_steps", writes="state_sums"),
    define("fused_sgd", Family.ADD, "input grads momentum_buffer_list", writes="momentum_buffer_list"),
]

ENTRIES = [
    *(*_PRODUCTS, *_ATTENTION, *_NORMS, *_REDUCTIONS, *_SELECTIONS),
    *(*_POOLING, *_RESAMPLING, *_LOSSES, *_RECURRENT, *_OPTIMIZERS),
]
