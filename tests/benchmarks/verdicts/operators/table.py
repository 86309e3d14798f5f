"""The operators under test. Each is one API call, which no other part of the network makes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

BATCH, TOKENS, WIDTH = 2, 24, 96
ROWS = BATCH * TOKENS
_DICE = torch.Generator().manual_seed(0)
ROW_INDICES = torch.randint(ROWS, (ROWS,), generator=_DICE)  # with repeats
COLUMN_INDICES = torch.randint(WIDTH, (BATCH, TOKENS, WIDTH), generator=_DICE)
LABELS = torch.randint(WIDTH, (ROWS,), generator=_DICE)
MASK = torch.rand(BATCH, TOKENS, WIDTH, generator=_DICE) < 0.4
BAG_STARTS = torch.arange(0, ROWS, 3)
IS_TOKEN = torch.arange(TOKENS) < torch.tensor([TOKENS, TOKENS - 7])[:, None]
CAUSAL_AND_PADDED = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril() & IS_TOKEN[:, None, None, :]


class Operator(NamedTuple):
    api: str  # the middle of the call's recorded name
    call: Callable[..., torch.Tensor]
    # From two activations of shape (BATCH, TOKENS, WIDTH), and `w(*shape)`, which gives a weight.
    arguments: Callable[..., tuple[torch.Tensor, ...]] = lambda a, b, w: (a,)


@torch.library.custom_op("vendor::gated_square", mutates_args=())
def gated_square(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Stands for a fused kernel that msprobe has never heard of."""
    return x * x.abs() * torch.sigmoid(gate)


@torch.library.custom_op("vendor::gated_square_grad", mutates_args=())
def gated_square_grad(gradient: torch.Tensor, x: torch.Tensor, gate: torch.Tensor) -> list[torch.Tensor]:
    share = torch.sigmoid(gate)
    return [gradient * 2 * x.abs() * share, gradient * x * x.abs() * share * torch.sigmoid(-gate)]


gated_square.register_autograd(
    lambda ctx, gradient: tuple(gated_square_grad(gradient, *ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def rows(x):
    return x.view(ROWS, WIDTH)


def signal(x):
    return x.transpose(1, 2)


def image(x):
    return signal(x).reshape(BATCH, WIDTH, 4, 6)


def heads(x, count=6):
    return x.view(BATCH, TOKENS, 6, 16)[:, :, :count].transpose(1, 2)


def both(a, b, w):
    return a, b


def as_signal(a, b, w):
    return (signal(a),)


def as_image(a, b, w):
    return (image(a),)


def grouped_heads(a, b, w):
    return heads(a), heads(b, 2), heads(b)[:, 2:4]


# fmt: off
OPERATORS = {
    # Products
    "conv1d": Operator("conv1d", lambda x, k, c: F.conv1d(x, k, c, stride=2, padding=1),
        lambda a, b, w: (signal(a), w(128, WIDTH, 3), w(128))),
    "conv1d_depthwise": Operator("conv1d", lambda x, k: F.conv1d(x, k, padding=3, groups=WIDTH),
        lambda a, b, w: (signal(a), w(WIDTH, 1, 4))),
    "conv2d_dilated": Operator("conv2d", lambda x, k: F.conv2d(x, k, padding=2, dilation=2, groups=4),
        lambda a, b, w: (image(a), w(64, WIDTH // 4, 3, 3))),
    "conv_transpose1d": Operator("conv_transpose1d", lambda x, k: F.conv_transpose1d(x, k, stride=2),
        lambda a, b, w: (signal(a), w(WIDTH, 32, 4))),
    "conv_transpose2d": Operator("conv_transpose2d", lambda x, k: F.conv_transpose2d(x, k, stride=2),
        lambda a, b, w: (image(a), w(WIDTH, 16, 2, 2))),
    "einsum": Operator("einsum", lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k),
        lambda a, b, w: (heads(a), heads(b))),
    "baddbmm": Operator("baddbmm", lambda c, q, k: torch.baddbmm(c, q, k, beta=0.5, alpha=0.125),
        lambda a, b, w: (w(TOKENS, TOKENS), a, signal(b))),
    "addmm": Operator("addmm", lambda c, x, k: torch.addmm(c, x, k),
        lambda a, b, w: (rows(b), rows(a), w(WIDTH, WIDTH))),
    "matmul_broadcast": Operator("matmul", lambda x, k: torch.matmul(x, k), lambda a, b, w: (heads(a), w(6, 16, 20))),
    "attention_masked_gqa": Operator("scaled_dot_product_attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, CAUSAL_AND_PADDED, enable_gqa=True), grouped_heads),
    "attention_biased": Operator("scaled_dot_product_attention",
        lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, scale=0.1),
        lambda a, b, w: (heads(a), heads(b), heads(b), w(6, TOKENS, TOKENS))),
    # Norms
    "group_norm": Operator("group_norm", lambda x, k, c: F.group_norm(x, 8, k, c),
        lambda a, b, w: (image(a), w(WIDTH), w(WIDTH, 1)[:, 0])),
    "instance_norm": Operator("instance_norm", lambda x: F.instance_norm(x), as_signal),
    "rms_norm": Operator("rms_norm", lambda x, k: F.rms_norm(x, (WIDTH,), k, 1e-6), lambda a, b, w: (a, w(WIDTH))),
    "normalize": Operator("normalize", lambda x: F.normalize(x, dim=-1)),
    # Reductions and scans
    "logsumexp": Operator("logsumexp", lambda x: torch.logsumexp(x, 1)),
    "var": Operator("var", lambda x: torch.var(x, 1)),
    "std": Operator("std", lambda x: x.std(-1, keepdim=True)),
    "vector_norm": Operator("(linalg_)?vector_norm", lambda x: torch.linalg.vector_norm(x, dim=-1)),
    "mean": Operator("mean", lambda x: x.mean(1)),
    "amax": Operator("amax", lambda x: torch.amax(x, 1)),
    "cosine_similarity": Operator("cosine_similarity", lambda x, y: F.cosine_similarity(x, y, dim=1), both),
    "cumprod": Operator("cumprod", lambda x: torch.cumprod(x, 1), lambda a, b, w: (torch.sigmoid(a + 3),)),
    "logcumsumexp": Operator("logcumsumexp", lambda x: torch.logcumsumexp(x, 1)),
    "softmin": Operator("softmin", lambda x: F.softmin(x, dim=1)),
    # Lookups and moves
    "embedding": Operator("embedding", lambda table: F.embedding(ROW_INDICES, table),
        lambda a, b, w: (w(ROWS, WIDTH),)),
    "embedding_bag": Operator("embedding_bag", lambda table: F.embedding_bag(ROW_INDICES, table, BAG_STARTS),
        lambda a, b, w: (rows(a),)),
    "index_select": Operator("index_select", lambda x: torch.index_select(x, 0, ROW_INDICES),
        lambda a, b, w: (rows(a),)),
    "index_add": Operator("index_add", lambda x, y: x.index_add(0, ROW_INDICES, y), lambda a, b, w: (rows(a), rows(b))),
    "scatter_add": Operator("scatter_add", lambda x, y: x.scatter_add(2, COLUMN_INDICES, y), both),
    "where": Operator("where", lambda x, y: torch.where(MASK, x, y), both),
    "masked_fill": Operator("masked_fill", lambda x: x.masked_fill(MASK, 0.0)),
    "roll": Operator("roll", lambda x: torch.roll(x, 3, 1)),
    "pad_reflect": Operator("pad", lambda x: F.pad(x, (2, 2), mode="reflect"), as_signal),
    "pixel_shuffle": Operator("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), as_image),
    # Element by element
    "lerp": Operator("lerp", lambda x, y: torch.lerp(x, y, 0.3), both),
    "addcmul": Operator("addcmul", lambda x, y, k: torch.addcmul(x, y, k, value=0.5), lambda a, b, w: (a, b, w(WIDTH))),
    "maximum": Operator("maximum", lambda x, y: torch.maximum(x, y), both),
    "logaddexp": Operator("logaddexp", lambda x, y: torch.logaddexp(x, y), both),
    "softplus": Operator("softplus", lambda x: F.softplus(x, beta=2.0)),
    "elu": Operator("elu", lambda x: F.elu(x)),
    "mish": Operator("mish", lambda x: F.mish(x)),
    "glu": Operator("glu", lambda x: F.glu(x)),
    "hardswish": Operator("hardswish", lambda x: F.hardswish(x)),
    "leaky_relu": Operator("leaky_relu", lambda x: F.leaky_relu(x, 0.2)),
    "tanh": Operator("tanh", lambda x: torch.tanh(x)),
    "erf": Operator("erf", lambda x: torch.erf(x)),
    "gated_square": Operator("gated_square", lambda x, y: torch.ops.vendor.gated_square(x, y), both),
    # Resampling and pooling
    "nearest": Operator("interpolate", lambda x: F.interpolate(x, size=(6, 9), mode="nearest"), as_image),
    "bicubic": Operator("interpolate", lambda x: F.interpolate(x, size=(5, 8), mode="bicubic"), as_image),
    "avg_pool1d": Operator("avg_pool1d", lambda x: F.avg_pool1d(x, 3, 2, 1), as_signal),
    "adaptive_avg_pool": Operator("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (3, 4)), as_image),
    "adaptive_max_pool": Operator("adaptive_max_pool2d", lambda x: F.adaptive_max_pool2d(x, (2, 3)), as_image),
    # Losses
    "smoothed_cross_entropy": Operator("cross_entropy",
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1, reduction="none"), lambda a, b, w: (rows(a),)),
    "binary_cross_entropy": Operator("binary_cross_entropy_with_logits",
        lambda x, y: F.binary_cross_entropy_with_logits(x, y), lambda a, b, w: (a, torch.sigmoid(b).detach())),
    "kl_div": Operator("kl_div", lambda x, y: F.kl_div(x, y, reduction="batchmean", log_target=True),
        lambda a, b, w: (F.log_softmax(a, 1), F.log_softmax(b, 1))),
    "huber": Operator("huber_loss", lambda x, y: F.huber_loss(x, y, reduction="none"), both),
}
# fmt: on
