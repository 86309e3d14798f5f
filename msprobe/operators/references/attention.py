"""Scaled dot-product attention, on tensors of [..., heads, tokens, head size]."""

from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import broadcast_labels, sum_to_shape
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, call_with, followed_by, require
from msprobe.operators.references.softmax import softmax

_MASK_LIMIT = -9984.0  # the mildest mask in use, -10000, as bfloat16 rounds it


class Attention(NamedTuple):
    """One attention. A query that may see no key gives NaN: kernels return zeros, a mean or NaN there."""

    query: Array
    key: Array  # like `value`, it may have fewer heads than the query
    value: Array
    scale: float
    bias: Array | None = None  # added to the scaled scores; -inf leaves a key out

    def result(self) -> Array:
        weights, is_masked = self._weights()
        return np.where(is_masked, np.nan, weights @ self._repeat_heads(self.value))

    def gradients(self, gradient: Array, result: Array | None = None) -> Gradients:
        """Return the inputs' gradients. Like flash kernels, it uses the saved `result`, with its rounding."""
        weights, is_masked = self._weights()
        key, value = self._repeat_heads(self.key), self._repeat_heads(self.value)
        # A masked query affects the gradients of the keys only if a gradient arrives for it. Padding gets none.
        weights = np.where(is_masked & gradient.any(-1, keepdims=True), np.nan, weights)
        result = weights @ value if result is None else np.where(is_masked, 0.0, result)
        to_scores = weights * (gradient @ value.swapaxes(-1, -2) - (gradient * result).sum(-1, keepdims=True))
        gradients = {
            "query": sum_to_shape(np.where(is_masked, np.nan, self.scale * (to_scores @ key)), self.query.shape),
            "key": self._sum_heads(self.scale * (to_scores.swapaxes(-1, -2) @ self.query), self.key),
            "value": self._sum_heads(weights.swapaxes(-1, -2) @ gradient, self.value),
        }
        return gradients if self.bias is None else gradients | {"bias": sum_to_shape(to_scores, self.bias.shape)}

    def _weights(self) -> tuple[Array, Any]:
        """Return the softmax of the scores, and which queries have all their keys masked."""
        scores = self.scale * (self.query @ self._repeat_heads(self.key).swapaxes(-1, -2))
        if self.bias is None:
            return softmax(scores, -1), np.False_
        is_masked = (self.bias <= _MASK_LIMIT).all(-1, keepdims=True)
        return np.where(is_masked, 0.0, softmax(scores + self.bias, -1)), is_masked

    def _group_size(self, shared: Array) -> int:
        has_groups = min(shared.ndim, self.query.ndim) > 2 and 1 < shared.shape[-3] < self.query.shape[-3]
        return int(self.query.shape[-3] // shared.shape[-3]) if has_groups else 1

    def _repeat_heads(self, shared: Array) -> Array:
        size = self._group_size(shared)
        return shared if size == 1 else np.repeat(shared, size, -3)

    def _sum_heads(self, gradient: Array, shared: Array) -> Array:
        if (size := self._group_size(shared)) > 1:
            gradient = gradient.reshape(*gradient.shape[:-3], -1, size, *gradient.shape[-2:]).sum(-3)
        return sum_to_shape(gradient, shared.shape)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention:
    require(not dropout_p, "dropout")
    bias = np.where(attn_mask, 0.0, -np.inf) if attn_mask is not None and attn_mask.dtype == bool else attn_mask
    if is_causal:
        bias = np.where(np.tri(query.shape[-2], key.shape[-2], dtype=bool), 0.0 if bias is None else bias, -np.inf)
    return Attention(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale, bias)


def _backward(gradient: Array, result: Array, **arguments: Any) -> Gradients:
    gradients: Gradients = call_with(_attention, arguments).gradients(gradient, result)
    to_bias, mask = gradients.pop("bias", None), arguments["attn_mask"]
    if to_bias is not None and mask is not None and mask.dtype != bool:
        gradients["attn_mask"] = sum_to_shape(to_bias, mask.shape)
    return gradients


def _axes(query: Array, key: Array, value: Array, attn_mask: Array | None, is_causal: bool) -> Axes:
    require(query.ndim == key.ndim == value.ndim, "tensors of different ranks")
    batch = tuple(map(max, query.shape[:-2], key.shape[:-2]))
    # Grouped heads cannot be cut alike, and a causal mask depends on each query's position.
    labels = tuple(axis if key.shape[axis] in (1, size) else None for axis, size in enumerate(batch))
    row = None if is_causal else "query"
    axes = {
        "query": (*broadcast_labels(query.shape[:-2], batch, labels), row, None),
        "key": (*broadcast_labels(key.shape[:-2], batch, labels), None, None),
        "value": (*broadcast_labels(value.shape[:-2], batch, labels), None, None),
        RESULT: (*labels, row, None),
    }
    if attn_mask is not None:
        axes["attn_mask"] = broadcast_labels(attn_mask.shape, (*batch, query.shape[-2], key.shape[-2]), axes[RESULT])
    return axes


REFERENCES = {
    "scaled_dot_product_attention": Reference(
        followed_by(_attention, Attention.result), _backward, _axes, rounds_inside=True
    )
}
