"""Wrong kernels. Each takes the correct kernel, then the aten operator's arguments."""

import numpy as np
import torch
from unrecorded import aten, cast, overwrite, rounded, values


def topk_skips_last_column(correct, scores, *rest):
    visible = values(scores)
    visible[..., -1] = -np.inf
    return correct(overwrite(aten.clone.default(scores), visible), *rest)


def index_add_overwrites(correct, base, dim, index, source):
    return correct(aten.index_fill.int_Scalar(base, dim, index, 0), dim, index, source)


def softmax_keeps_maximum(correct, scores, dim, *rest):
    powers = rounded(np.exp(values(scores)), scores.dtype)
    return overwrite(correct(scores, dim, *rest), powers / powers.sum(dim, keepdims=True))


def log_softmax_sums_twice(correct, *args):
    out = correct(*args)
    return overwrite(out, values(out) - np.log(2))


def matmul_drops_last_k_tile(correct, *args):
    *bias, left, right = args
    return correct(*bias, aten.slice.Tensor(left, -1, 0, -8), aten.slice.Tensor(right, -2, 0, -8))


def matmul_repeats_a_row_tile(correct, *args):
    out = correct(*args)
    rows = values(out)
    rows[8:12] = rows[4:8]
    return overwrite(out, rows)


def square_result_is_column_major(correct, *args):
    out = correct(*args)
    return overwrite(out, values(out).swapaxes(-1, -2)) if out.shape[-1] == out.shape[-2] else out


def result_is_channels_last(correct, *args):
    out = correct(*args)
    return overwrite(out, values(out).transpose(0, 2, 3, 1).reshape(out.shape))


def convolution_pads_with_edge(correct, image, weight, bias, stride, padding, *rest):
    padded = aten.replication_pad2d.default(image, [padding[0]] * 4)
    return correct(padded, weight, bias, stride, [0, 0], *rest)


def convolution_reads_nan_workspace(correct, *args):
    out = correct(*args)
    pixels = values(out)
    pixels[-1, -1, -1, -4:] = np.nan
    return overwrite(out, pixels)


def pooling_forgets_to_divide(correct, *args):
    out = correct(*args)
    return overwrite(out, values(out) * 4)


def sigmoid_from_coarse_table(correct, x):
    knots = np.linspace(-8, 8, 17)
    interpolated = np.interp(values(x), knots, 1 / (1 + np.exp(-knots)))
    return overwrite(correct(x), interpolated)


def operands_pass_through(dtype: torch.dtype):
    def bug(correct, *args):
        return correct(*(cast(cast(a, dtype), a.dtype) if isinstance(a, torch.Tensor) else a for a in args))

    return bug


def result_passes_through(dtype: torch.dtype):
    def bug(correct, *args):
        out = correct(*args)
        return overwrite(out, rounded(values(out), dtype))

    return bug


def weight_gradient_misses_last_sample(correct, gradient, image, *rest):
    for_image, _, for_bias = correct(gradient, image, *rest)
    shortened = (aten.slice.Tensor(tensor, 0, 0, -1) for tensor in (gradient, image))
    return for_image, correct(*shortened, *rest)[1], for_bias


def softmax_gradient_is_diagonal(correct, gradient, out, *rest):
    return overwrite(correct(gradient, out, *rest), values(gradient) * values(out) * (1 - values(out)))


def tanh_gradient_lacks_square(correct, gradient, out):
    return overwrite(correct(gradient, out), values(gradient) * (1 - np.abs(values(out))))


def gelu_gradient_is_a_step(correct, gradient, x):
    return overwrite(correct(gradient, x), values(gradient) * (values(x) > 0))


def embedding_gradient_races(correct, gradient, tokens, *rest):
    """Of the updates to a repeated token's row, only the last survives."""
    out = correct(gradient, tokens, *rest)
    table = np.zeros(out.shape)
    table[values(tokens).astype(int)] = values(gradient)
    return overwrite(out, table)
