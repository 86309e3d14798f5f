"""Operators that look up, join or rearrange elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import Dims, along_axes
from msprobe.operators.references.reference import (
    RESULT,
    Axes,
    Gradients,
    Reference,
    call_with,
    followed_by,
    is_tensor,
    require,
)
from msprobe.operators.references.windows import Sizes, per_axis

_PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_MOST_REPEATS = 8  # terms at one index. Their roundings stay within what any kernel is allowed


def _rearranging(forward: Callable[..., Any], axes: Callable[..., Axes] | None = None) -> Reference:
    """Make the reference of an operator that copies elements of `input`, and fills the rest with `value` or zeros."""

    def backward(gradient: Array, input: Array, **others: Any) -> Gradients:
        # Rearranging the elements' numbers shows where each gradient belongs. Number 0 collects those of the filling.
        numbers = np.arange(1, input.size + 1).reshape(input.shape)
        sources = call_with(forward, others | {"input": numbers, "value": 0})
        sums = np.bincount(np.ravel(sources), gradient.ravel(), input.size + 1)
        return {"input": sums[1:].reshape(input.shape)}

    return Reference(followed_by(forward, np.asarray), backward, axes)


def _as_tuple(first: Sizes, *others: int | None) -> tuple[int, ...]:
    return tuple(first) if isinstance(first, Sequence) else (first, *(each for each in others if each is not None))


def _tile(
    input: Array,
    dims: Sizes,
    second: int | None = None,
    third: int | None = None,
    fourth: int | None = None,
    fifth: int | None = None,
    sixth: int | None = None,
) -> Array:
    return np.tile(input, _as_tuple(dims, second, third, fourth, fifth, sixth))


def _gather(input: Array, dim: int, index: Array) -> Array:
    # Unlike that of `np.take_along_axis`, this index may be smaller than the input.
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return np.asarray(input[tuple(places)])


def _gather_axes(input: Array, dim: int, index: Array) -> Axes:
    sizes = enumerate(zip(input.shape, index.shape, strict=True))
    labels = tuple(axis if size == count and axis != dim % input.ndim else None for axis, (size, count) in sizes)
    return dict.fromkeys(("input", "index", RESULT), labels)


def _index_add(input: Array, dim: int, index: Array, source: Array, alpha: float = 1) -> Array:
    require(input.ndim and source.ndim, "a tensor without axes")
    repeats = np.unique(index, return_counts=True)[1].max(initial=0)
    require(repeats <= _MOST_REPEATS, "long sums at one index, which kernels round after each term")
    total = input.copy()
    np.add.at(np.moveaxis(total, dim, 0), index.ravel(), alpha * np.moveaxis(source, dim, 0))
    return total


def _index_add_backward(gradient: Array, dim: int, index: Array, alpha: float) -> Gradients:
    return {"input": gradient, "source": alpha * gradient.take(index.ravel(), dim)}


def _index_add_axes(input: Array, dim: int) -> Axes:
    labels = tuple(None if axis == dim % input.ndim else axis for axis in range(input.ndim))
    return dict.fromkeys(("input", "source", RESULT), labels)


def _pad(input: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Array:
    widths = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode != "constant":
        return np.asarray(np.pad(input, widths, _PAD_MODES[mode]))
    sizes = zip(widths, input.shape, strict=True)
    kept = input[tuple(slice(max(-before, 0), size + min(after, 0)) for (before, after), size in sizes)]
    return np.pad(kept, np.maximum(widths, 0), constant_values=value or 0)


def _getitem(input: Array, indices: Any) -> Any:
    is_sequence = isinstance(indices, list | tuple)
    items = list(indices) if is_sequence else [indices]
    # A dump writes the list in `x[[0, 1]]` and the tuple in `x[0, 1]` alike.
    require(not (is_sequence and all(isinstance(item, int | list) for item in items)), "a list of plain indices")
    # PyTorch applies integers first. NumPy takes them for arrays, which may move the axes that arrays select.
    has_arrays = any(isinstance(item, list | tuple) or (is_tensor(item) and item.ndim) for item in items)
    has_integers = any(isinstance(item, int) or (is_tensor(item) and not item.ndim) for item in items)
    has_slices = any(item is None or item is ... or isinstance(item, slice | str) for item in items)
    require(not (has_arrays and has_integers and has_slices), "integers, slices and tensors in one index")
    return input[tuple(... if isinstance(item, str) else item for item in items)]


def _embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Array:
    require(max_norm is None, "max_norm, which changes the weight")
    return weight[input]


def _embedding_backward(
    gradient: Array, input: Array, weight: Array, padding_idx: int | None, scale_grad_by_freq: bool
) -> Gradients:
    total = np.zeros(weight.shape)
    np.add.at(total, input, gradient)
    if scale_grad_by_freq:
        total /= np.maximum(np.bincount(input.ravel(), minlength=len(total)), 1)[:, None]
    if padding_idx is not None:  # -1 is the last row to `F.embedding`, and no row to `torch.embedding`
        total[padding_idx] = 0 if padding_idx != -1 or not total[-1].any() else np.nan
    return {"weight": total}


def _embedding_axes(input: Array) -> Axes:
    tokens = tuple(range(input.ndim))
    return {"input": tokens, "weight": (None, "column"), RESULT: (*tokens, "column")}


def _cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    return np.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)  # an empty cache has that shape


def _cat_backward(gradient: Array, tensors: Sequence[Array], dim: int) -> dict[str, Any]:
    ends = np.cumsum([0 if x.shape == (0,) else x.shape[dim] for x in tensors])
    parts = zip(np.split(gradient, ends[:-1], dim), tensors, strict=True)
    return {"tensors": [part.reshape(tensor.shape) for part, tensor in parts]}


def _roll(input: Array, shifts: Sizes, dims: Dims = None) -> Array:
    return np.roll(input, shifts, None if dims is None else per_axis(dims, 1) or None)


def _matrix_axes(input: Array) -> Axes:
    return along_axes(input, (-2, -1))


REFERENCES = {
    "embedding": Reference(followed_by(_embedding, np.asarray), _embedding_backward, _embedding_axes),
    "gather": _rearranging(_gather, _gather_axes),
    "index_select": _rearranging(lambda input, dim, index: input.take(index.ravel(), dim), along_axes),
    "index_add": Reference(_index_add, _index_add_backward, _index_add_axes),
    "take_along_dim": _rearranging(
        lambda input, indices, dim=None: np.take_along_axis(input, indices.ravel() if dim is None else indices, dim)
    ),
    "getitem": _rearranging(_getitem),
    "cat": Reference(_cat, _cat_backward),
    "stack": Reference(
        lambda tensors, dim=0: np.stack(tensors, dim),
        lambda gradient, dim: {"tensors": list(np.moveaxis(gradient, dim, 0))},  # type: ignore[dict-item]
    ),
    "tile": _rearranging(_tile),
    "repeat_interleave": _rearranging(lambda input, repeats, dim=None, output_size=None: input.repeat(repeats, dim)),
    "flip": _rearranging(lambda input, dims, second=None, third=None: np.flip(input, _as_tuple(dims, second, third))),
    "roll": _rearranging(_roll, lambda input, dims: along_axes(input, dims)),
    "tril": _rearranging(lambda input, diagonal=0: np.tril(input, diagonal), _matrix_axes),
    "triu": _rearranging(lambda input, diagonal=0: np.triu(input, diagonal), _matrix_axes),
    "pad": _rearranging(_pad, lambda input, pad: along_axes(input, range(-(len(pad) // 2), 0))),
}
