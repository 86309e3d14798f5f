"""The attention kernels of `torch_npu` and ATB, after their manuals. None of this has been run against an NPU.

A true element of `atten_mask` leaves a key out, and the scale is 1 by default: both unlike PyTorch's attention.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.attention import Attention
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, call_with, require

_UNLIMITED = 2**31 - 1
Lengths = Sequence[int] | Array | None


class _Masking(NamedTuple):
    mask: Array | None = None
    sparse_mode: int = 0
    before: int = _UNLIMITED  # how far a query sees in either direction
    after: int = _UNLIMITED

    def bias(self, sequence: int, queries: int, keys: int) -> Array | None:
        if self.mask is None:
            return None
        require(self.sparse_mode in range(5), f"sparse_mode {self.sparse_mode}")
        # In modes 2 to 4 the mask is a fixed pattern. In 3 and 4, the last query lines up with the last key.
        ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries if self.sparse_mode > 2 else 0)
        is_hidden = ahead > 0 if self.sparse_mode in (2, 3) else (ahead > self.after) | (-ahead > self.before)
        if self.sparse_mode < 2:
            own = self.mask[sequence % len(self.mask)] if self.mask.ndim > 2 else self.mask
            is_hidden = (own[..., :queries, :keys] != 0) | (is_hidden & (self.sparse_mode == 0))
        return np.where(is_hidden, -np.inf, 0.0)


class _Batch(NamedTuple):
    """A call as one attention for each sequence."""

    attentions: list[Attention]
    layout: str
    heads: int
    result: Array  # all NaN, which is what the rows past a sequence's length stay
    query_ends: Lengths = None
    key_ends: Lengths = None


def _sequences(tensor: Array, layout: str, heads: int, ends: Lengths = None) -> list[Array]:
    """Return a view of each sequence as [heads, tokens, head size]. `ends` are the cumulative lengths in TND."""
    require(layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), f"the layout {layout!r}")
    if layout == "TND":
        return [tensor[start:end].swapaxes(0, 1) for start, end in pairwise([0, *np.asarray(ends)])]
    if layout.endswith("H"):
        tensor, layout = tensor.reshape(*tensor.shape[:2], heads, -1), layout.replace("H", "ND")
    return list(tensor.transpose([layout.index(axis) for axis in "BNSD"]))


def _blank_result(queries: list[Array], values: list[Array], layout: str) -> Array:
    heads, tokens, size = len(queries[0]), queries[0].shape[1], values[0].shape[-1]
    sizes = {"B": len(queries), "N": heads, "S": tokens, "D": size, "H": heads * size}
    sizes["T"] = sum(query.shape[1] for query in queries)
    return np.full([sizes[axis] for axis in layout], np.nan)


def _from_pages(cache: Array, block_table: Array, lengths: Lengths, heads: int, has_heads_first: bool) -> list[Array]:
    """Collect each sequence from a cache of [blocks, block size, ...], or of [blocks, heads, block size, head size]."""
    pages = cache.swapaxes(1, 2) if has_heads_first else cache.reshape(*cache.shape[:2], heads, -1)
    places = [np.divmod(np.arange(length), pages.shape[1]) for length in np.asarray(lengths)]
    return [pages[blocks[page], slot].swapaxes(0, 1) for blocks, (page, slot) in zip(block_table, places, strict=False)]


def _reference(batch_of: Callable[..., _Batch], axes: Callable[..., Axes] | None = None) -> Reference:
    @wraps(batch_of)
    def forward(**arguments: Any) -> Array:
        batch = batch_of(**arguments)
        places = _sequences(batch.result, batch.layout, batch.heads, batch.query_ends)
        for attention, place in zip(batch.attentions, places, strict=True):
            if attention.key.size:
                place[:, : attention.query.shape[1]] = attention.result()
        return batch.result

    return Reference(forward, axes=axes, rounds_inside=True)


def _fusion_attention(
    query: Array,
    key: Array,
    value: Array,
    head_num: int,
    input_layout: str,
    pse: Array | None = None,
    atten_mask: Array | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    actual_seq_qlen: Lengths = None,
    actual_seq_kvlen: Lengths = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
) -> _Batch:
    require(keep_prob == 1, "dropout")
    layout = input_layout.upper()
    key_heads = head_num * key.shape[-1] // query.shape[-1] if layout.endswith("H") else key.shape[layout.index("N")]
    masking = _Masking(atten_mask, sparse_mode, pre_tockens, next_tockens)
    queries = _sequences(query, layout, head_num, actual_seq_qlen)
    keys, values = (_sequences(each, layout, key_heads, actual_seq_kvlen) for each in (key, value))
    attentions = []
    for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        bias = masking.bias(index, q.shape[1], k.shape[1])
        if pse is not None:  # it is added before the scale
            require(pse.ndim == 4 and pse.shape[2:] == (q.shape[1], k.shape[1]), "a compressed pse")
            bias = scale * pse[index % len(pse)] + (0 if bias is None else bias)
        attentions.append(Attention(q, k, v, scale, bias))
    size = values[0].shape[-1] * (head_num if layout.endswith("H") else 1)
    result = np.full((*query.shape[:-1], size), np.nan)
    return _Batch(attentions, layout, head_num, result, actual_seq_qlen, actual_seq_kvlen)


def _fusion_attention_backward(gradient: Array, **arguments: Any) -> Gradients:
    batch = call_with(_fusion_attention, arguments)
    gradients = {name: np.full(arguments[name].shape, np.nan) for name in ("query", "key", "value")}
    places = {
        name: _sequences(total, batch.layout, len(getattr(batch.attentions[0], name)), ends)
        for (name, total), ends in zip(gradients.items(), (batch.query_ends, *[batch.key_ends] * 2), strict=True)
    }
    for index, incoming in enumerate(_sequences(gradient, batch.layout, batch.heads, batch.query_ends)):
        if batch.attentions[index].key.size:
            own = batch.attentions[index].gradients(incoming)
            for name in places:
                places[name][index][...] = own[name]
    return gradients


def _fusion_attention_axes(input_layout: str, atten_mask: Array | None, pse: Array | None) -> Axes:
    layout = input_layout.upper()
    labels = tuple(axis if axis == "B" else None for axis in layout)
    axes = dict.fromkeys(("query", "key", "value", RESULT), labels)
    for name, tensor in (("atten_mask", atten_mask), ("pse", pse)):
        if tensor is not None and "B" in layout and tensor.ndim > 2 and tensor.shape[0] > 1:
            axes[name] = ("B", *[None] * (tensor.ndim - 1))
    return axes


def _infer_attention(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: Array | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    block_table: Array | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
    inner_precise: int = 0,
    softmax_lse_flag: bool = False,
) -> _Batch:
    layout, _, result_layout = input_layout.partition("_")
    result_layout, key_heads = result_layout or layout, num_key_value_heads or num_heads
    queries = _sequences(query, layout, num_heads, actual_seq_lengths)
    if block_table is not None:
        require(key.ndim in (3, 4), "a cache in a private layout")
        keys, values = (
            _from_pages(x, block_table, actual_seq_lengths_kv, key_heads, x.ndim == 4) for x in (key, value)
        )
    else:
        keys, values = (_sequences(each, layout, key_heads, actual_seq_lengths_kv) for each in (key, value))
    result = _blank_result(queries, values, result_layout)
    masking = _Masking(atten_mask, sparse_mode, pre_tokens, next_tokens)
    if layout == "TND":
        require(len(result) == len(query), "padding after the last sequence")
    else:
        if queries[0].shape[1] == 1:  # one step of decoding has no window, and its mask may be [batch, keys]
            is_flat = atten_mask is not None and atten_mask.ndim == 2
            masking = _Masking(np.expand_dims(atten_mask, 1) if is_flat else atten_mask, 1)  # type: ignore[arg-type]
        else:
            queries = _unpadded(queries, actual_seq_lengths)
        keys, values = _unpadded(keys, actual_seq_lengths_kv), _unpadded(values, actual_seq_lengths_kv)
    require(atten_mask is not None or masking.sparse_mode < 2, "a sparse mode without its mask")
    attentions = [
        Attention(q, k, v, scale, masking.bias(index, q.shape[1], k.shape[1]))
        for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True))
    ]
    return _Batch(attentions, result_layout, num_heads, result, actual_seq_lengths)


def _unpadded(sequences: list[Array], lengths: Lengths) -> list[Array]:
    """Cut each sequence to its length. A single length holds for all of them."""
    if lengths is None or not len(lengths):
        return sequences
    return [sequence[:, : lengths[index % len(lengths)]] for index, sequence in enumerate(sequences)]


def _prompt_attention(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: Array | None = None,
    actual_seq_lengths: Lengths = None,
    actual_seq_lengths_kv: Lengths = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
) -> _Batch:
    tensors = (query, key, value, atten_mask, actual_seq_lengths, actual_seq_lengths_kv, None)
    return _infer_attention(
        *tensors, num_heads, scale_value, pre_tokens, next_tokens, input_layout, num_key_value_heads, sparse_mode
    )


def _incremental_attention(
    query: Array,
    key: Array,
    value: Array,
    atten_mask: Array | None = None,
    actual_seq_lengths: Lengths = None,  # here, of the keys
    block_table: Array | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> _Batch:
    tensors = (query, key, value, atten_mask, None, actual_seq_lengths, block_table)
    return _infer_attention(
        *tensors, num_heads, scale_value, input_layout=input_layout, num_key_value_heads=num_key_value_heads
    )


def _paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Array,
    context_lens: Array,
) -> _Batch:
    require(key_cache.ndim == 4 and key_cache.shape[2] == num_kv_heads, "a cache in a private layout")
    ends = np.arange(1, len(query) + 1)
    queries = _sequences(query, "TND", num_heads, ends)
    keys, values = (_from_pages(x, block_table, context_lens, num_kv_heads, False) for x in (key_cache, value_cache))
    attentions = [Attention(*each, scale_value) for each in zip(queries, keys, values, strict=True)]
    return _Batch(attentions, "TND", num_heads, _blank_result(queries, values, "TND"), ends)


def _packed_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    seq_len: Array,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
) -> _Batch:
    require(mask.ndim == 2 and mask.max() <= 0, "a mask other than one additive matrix")
    ends = np.cumsum(seq_len)
    attentions = [
        Attention(q, k, v, scale_value, mask[: q.shape[1], : q.shape[1]])
        for q, k, v in zip(*(_sequences(x, "TND", num_heads, ends) for x in (query, key, value)), strict=True)
    ]
    return _Batch(attentions, "TND", num_heads, np.full((*query.shape[:2], value.shape[-1]), np.nan), ends)


REFERENCES = {
    "npu_fusion_attention": _reference(_fusion_attention, _fusion_attention_axes)._replace(
        backward=_fusion_attention_backward
    ),
    "npu_fused_infer_attention_score": _reference(_infer_attention),
    "npu_prompt_flash_attention": _reference(_prompt_attention),
    "npu_incre_flash_attention": _reference(_incremental_attention),
    "_npu_paged_attention": _reference(_paged_attention),
    "_npu_flash_attention": _reference(_packed_attention),
}
