"""MindSpore's functions and primitives, and the kernels of an Ascend graph.

Most need nothing here, since their names differ from PyTorch's only in case or by an affix that `bare_name` removes.
"""

from msprobe.operators.entries.definition import define, define_each
from msprobe.operators.entry import Family

# PyTorch's name, and the others. They share its family, but not its reference: their arguments may differ.
SYNONYMS = {
    "add": "bias_add tensor_add adds",
    "sub": "tensor_sub",
    "mul": "muls tensor_mul",
    "div": "real_div divs div_mod div_mods tensor_div",
    "floor_divide": "floor_divides tensor_floordiv",
    "remainder": "floor_mod tensor_mod",
    "pow": "pows tensor_pow",
    "round": "rint",
    "clamp": "clip_by_value",
    "gt": "tensor_gt",
    "ge": "tensor_ge",
    "lt": "tensor_lt",
    "le": "tensor_le",
    "isclose": "approximate_equal",
    "max": "argmax_with_value max_dim",
    "min": "argmin_with_value min_dim",
    "median": "median_dim",
    "norm": "lp_norm",
    "logcumsumexp": "cumulative_logsumexp",
    "det": "matrix_determinant",
    "inverse": "matrix_inverse",
    "matmul": "batch_matmul matmul_ext batch_matmul_ext",
    "linear": "dense",
    "bilinear": "bidense",
    "conv_transpose2d": "conv2d_transpose",
    "conv_transpose3d": "conv3d_transpose",
    "avg_pool2d": "avg_pool",
    "max_pool2d": "max_pool func_max_pool2d max_pool_with_indices max_pool_with_mask max_pool_with_argmax",
    "normalize": "l2_normalize",
    "dropout": "func_dropout",
    "hardshrink": "hshrink",
    "hardsigmoid": "hsigmoid",
    "hardswish": "hswish",
    "silu": "swish",
    "binary_cross_entropy_with_logits": "bce_with_logits_loss",
    "kl_div": "kl_div_loss",
    "embedding": "embedding_lookup",
    "gather": "gather_d gather_elements",
    "stack": "pack",
    "unbind": "unstack unpack",
    "split": "split_with_size split_v",
    "unsqueeze": "expand_dims",
    "repeat_interleave": "repeat_interleave_int repeat_elements",
    "flip": "reverse",
    "pad": "mirror_pad",
    "to": "cast astype to_dtype",
    "numpy": "asnumpy",
}

ENTRIES = [
    define("addn", Family.ADD, "tensors"),
    define("reduce_sum", Family.SUM, equals="sum"),
    define("reduce_mean", Family.MEAN, equals="mean"),
    *define_each("identity trans_data strided_slice", Family.MOVE),
    *define_each("fast_gelu quick_gelu", Family.SMOOTH),
    define("depthwise_conv2d", Family.CONTRACTION, "input weight bias", weights="weight bias"),
    define("sync_batch_norm", Family.NORMALIZATION),
    *define_each("add_layer_norm add_rms_norm", Family.NORMALIZATION, "x1 x2 gamma", weights="gamma"),
    define("flash_attention_score", Family.ATTENTION, "query key value", equals="scaled_dot_product_attention"),
    *define_each("flash_attention prompt_flash_attention incre_flash_attention", Family.ATTENTION, "query key value"),
]

# A dump leaves out a primitive's attributes, such as its axis or `transpose_b`. These have none, so references hold.
WITHOUT_ATTRIBUTES = frozenset(
    {"add", "sub", "mul", "neg", "abs", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos"}
    | {"tanh", "sigmoid", "relu", "silu", "maximum", "minimum"}
)
