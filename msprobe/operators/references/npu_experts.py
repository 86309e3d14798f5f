"""The quantised products and mixture-of-experts operators of `torch_npu`, after the formulas in its manuals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.activations import gelu, quick_gelu, silu
from msprobe.operators.references.axes import Labels, along_axes
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, call_with, require
from msprobe.operators.references.selections import ranked
from msprobe.operators.references.softmax import softmax
from msprobe.operators.references.special import sigmoid

Tensors = Sequence[Array] | None
_INT8 = (None, "torch.int8")
_ACTIVATIONS: dict[int, Callable[[Array], Any]] = {  # by `act_type`
    0: lambda x: x,
    1: lambda x: np.maximum(x, 0),
    2: lambda x: gelu(x, "tanh"),
    4: quick_gelu,
    5: silu,
}


def _dynamic_quant(
    input: Array, smooth_scales: Array | None = None, group_index: Array | None = None, dst_type: str | None = None
) -> tuple[Array, Array]:
    require(dst_type in _INT8, "other types than int8")
    if smooth_scales is not None and group_index is not None:
        groups = np.searchsorted(group_index, np.arange(input.size // input.shape[-1]), "right")
        with_unused = np.vstack([smooth_scales, np.full(input.shape[-1], np.nan)])
        smooth_scales = with_unused[groups].reshape(input.shape)
    smoothed = input if smooth_scales is None else input * smooth_scales
    scale = np.abs(smoothed).max(-1) / 127
    return np.round(smoothed / scale[..., None]), np.asarray(scale)


def _scaled_product(x: Array, weight: Array, bias: Any, scale: Any, row_scale: Any) -> Any:
    """Multiply and scale. An integer bias is added before the scaling, and a float one after."""
    require(scale is None or scale.dtype.kind == "f", "a scale that is encoded in an integer")
    for operand in (x, weight):
        require(operand.dtype.kind == "f" or np.abs(operand).max(initial=0) <= 128, "packed int4")
    product = x.astype(np.float64) @ weight.astype(np.float64)  # exact, and BLAS has no integers
    is_early = bias is not None and bias.dtype.kind != "f"
    scaled = (product + bias if is_early else product) * (1 if scale is None else scale)
    scaled = scaled if row_scale is None else scaled * row_scale[:, None]
    return scaled if bias is None or is_early else scaled + bias


def _quant_matmul(
    x1: Array,
    x2: Array,
    scale: Array,
    offset: Array | None = None,
    pertoken_scale: Array | None = None,
    bias: Array | None = None,
    output_dtype: str | None = None,
) -> Any:
    require(output_dtype in (*_INT8, "torch.float16", "torch.bfloat16", "torch.float32"), f"{output_dtype} results")
    result = _scaled_product(x1, x2, bias, scale, pertoken_scale) + (0 if offset is None else offset)
    return np.clip(np.round(result), -128, 127) if output_dtype in _INT8 else result


def _group_sizes(group_list: Any, group_list_type: int) -> Array:
    require(group_list_type in (0, 1), "a list of groups and their sizes")
    return np.asarray(group_list) if group_list_type else np.diff(group_list, prepend=0)


def _grouped_matmul(
    x: Sequence[Array],
    weight: Sequence[Array],
    bias: Tensors = None,
    scale: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Any = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    act_type: int = 0,
    output_dtype: str | None = None,
) -> tuple[Array, ...]:
    require(group_type in (None, -1, 0), "groups along the summed axis")
    require(not scale or output_dtype in ("torch.float16", "torch.bfloat16", "torch.float32"), "integer results")
    is_stacked = len(weight) == 1 and weight[0].ndim == 3  # one tensor for all groups, and so are bias and scale
    count = len(weight[0] if is_stacked else weight)

    def by_group(tensors: Tensors) -> Any:
        return [None] * count if not tensors else tensors[0] if is_stacked else tensors

    inputs, unused_rows = list(x), 0
    row_scales: Sequence[Any] = per_token_scale or [None] * count
    if len(x) == 1 and group_list is not None:
        ends = np.cumsum(_group_sizes(group_list, group_list_type))
        inputs, unused_rows = np.split(x[0], ends)[:-1], len(x[0]) - ends[-1]
        row_scales = np.split(per_token_scale[0], ends)[:-1] if per_token_scale else row_scales
    groups = zip(inputs, by_group(weight), by_group(bias), by_group(scale), row_scales, strict=True)
    results = [_ACTIVATIONS[act_type](_scaled_product(*group)) for group in groups]
    if split_item in (0, 1) and not (is_stacked and len(x) == 1):  # one tensor of each gives one result
        return tuple(results)
    return (np.concatenate([*results, np.full((unused_rows, results[0].shape[-1]), np.nan)]),)


def _gating_top_k_softmax(x: Array, finished: Array | None = None, k: int = 1) -> tuple[Array, Array, Array]:
    probs = softmax(x, -1)
    chosen = ranked(probs, -1, descending=True)[..., :k]
    indices = chosen if finished is None else np.where(finished[..., None], x.shape[-1], chosen)
    row_indices = np.arange(chosen.size).reshape(k, -1).T.reshape(chosen.shape)
    return np.take_along_axis(probs, chosen, -1), indices, row_indices


def _softmax_scores(x: Array, finished: Array | None) -> tuple[Array, int]:
    require(finished is None or not finished.any(), "finished rows, whose index is that of no expert")
    return softmax(x, -1), -1


def _expert_probabilities(x: Array, norm_type: int) -> Any:
    require(norm_type in (0, 1), f"norm_type {norm_type}")
    return sigmoid(x) if norm_type else softmax(x, -1)


def _expert_scores(
    x: Array, bias: Array | None, k_group: int, group_count: int, group_select_mode: int, norm_type: int
) -> tuple[Array, int]:
    """Return what the experts are ranked by, with -inf for those outside the best groups."""
    scores = _expert_probabilities(x, norm_type) + (0 if bias is None else bias)
    groups = scores.reshape(len(x), group_count, -1)
    group_scores = np.sort(groups, -1)[..., -2 if group_select_mode else -1 :].sum(-1)
    is_kept = np.argsort(ranked(group_scores, -1, descending=True), -1) < k_group
    return np.where(is_kept[..., None], groups, -np.inf).reshape(x.shape), -1


def _gating_top_k(
    x: Array,
    k: int,
    bias: Array | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Array, Array, Array | None]:
    require(not renorm, "renorm")
    probs = _expert_probabilities(x, norm_type)
    scores, _ = _expert_scores(x, bias, k_group, group_count, group_select_mode, norm_type)
    chosen = ranked(scores, -1, descending=True)[:, :k]
    weights = np.take_along_axis(probs, chosen, -1)
    weights = weights / (weights.sum(-1, keepdims=True) + eps) if norm_type else weights
    return weights * routed_scaling_factor, chosen, probs if out_flag else None


def _token_permute(
    tokens: Array, indices: Array, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Array, Array]:
    require(not padded_mode and num_out_tokens in (None, 0, indices.size), "padded or dropped tokens")
    order = np.argsort(indices.ravel(), kind="stable")
    return tokens[order // (indices.size // len(tokens))], np.argsort(order)


def _token_permute_backward(gradient: Array, **arguments: Any) -> Gradients:
    tokens, places = arguments["tokens"], call_with(_token_permute, arguments)[1]
    return {"tokens": gradient[places].reshape(len(tokens), -1, tokens.shape[-1]).sum(1)}


def _token_unpermute(
    permuted_tokens: Array, sorted_indices: Array, probs: Array | None = None, padded_mode: bool = False
) -> Any:
    require(not padded_mode, "padded tokens")
    rows = permuted_tokens[sorted_indices]
    return rows if probs is None else (rows.reshape(*probs.shape, -1) * probs[..., None]).sum(1)


def _token_unpermute_backward(
    gradient: Array, permuted_tokens: Array, sorted_indices: Array, probs: Array | None
) -> Gradients:
    weights, total = np.ones((len(gradient), 1)) if probs is None else probs, np.zeros(permuted_tokens.shape)
    places = sorted_indices.reshape(weights.shape)
    np.add.at(total, places, gradient[:, None] * weights[..., None])
    to_probs = {} if probs is None else {"probs": (permuted_tokens[places] * gradient[:, None]).sum(-1)}
    return {"permuted_tokens": total, **to_probs}


def _quant_axes(input: Array, group_index: Array | None) -> Axes:
    return along_axes(input, -1) if group_index is None else {}


def _quant_matmul_axes(x1: Array, x2: Array, pertoken_scale: Array | None) -> Axes:
    if x1.ndim != 2 or x2.ndim != 2:
        return {}
    axes: dict[str, Labels] = {"x1": ("row", None), RESULT: ("row", None)}
    return axes if pertoken_scale is None else axes | {"pertoken_scale": ("row",)}


REFERENCES = {
    "npu_dynamic_quant": Reference(_dynamic_quant, axes=_quant_axes),
    "npu_quant_matmul": Reference(_quant_matmul, axes=_quant_matmul_axes, rounds_inside=True),
    "npu_grouped_matmul": Reference(_grouped_matmul, rounds_inside=True),
    "npu_moe_gating_top_k_softmax": Reference(_gating_top_k_softmax, rounds_inside=True, ranking=(1, _softmax_scores)),
    "npu_moe_gating_top_k": Reference(_gating_top_k, rounds_inside=True, ranking=(1, _expert_scores)),
    "npu_moe_token_permute": Reference(_token_permute, _token_permute_backward),
    "npu_moe_token_unpermute": Reference(_token_unpermute, _token_unpermute_backward, rounds_inside=True),
}
