"""What a conversion did to a weight. This runs in a worker process, and claims only what holds for every element."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from msprobe.comparison.measure.tensor_pairs import Source, open_side
from msprobe.comparison.results import Kind, Pattern
from msprobe.core.dtypes import DTYPES, Dtype, coarser
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.diagnosis.checkpoints.explain import Question
from msprobe.diagnosis.checkpoints.hashes import Hashes, can_be_hashed, combined, hashes_of
from msprobe.formats.lazy import Readable, permuted
from msprobe.formats.stored import numpy_dtype

_NARROW_DTYPES = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16")
_MAX_BLOCKS = 6
_MAX_HEAD_SIZE = 1024


def explain_weight(target_source: Source, bench_source: Source | None, question: Question) -> Pattern | None:
    target, bench = _open(target_source), bench_source and _open(bench_source)
    if not can_be_hashed(target) or (bench and not can_be_hashed(bench)):
        return None
    if bench and question.may_be_rounded and (text := _describe_rounding(target, bench)):
        return Pattern(Kind.PRECISION, text)
    text = _describe_other_weight(target, question.lookalikes)
    if bench and not text and question.may_be_reordered:
        text = _describe_reordering(target, bench)
    if bench and not text:
        text = _describe_rows_of_other_parts(target, bench, question.fused_parts)
    return Pattern(Kind.PERMUTED, text) if text else None


def _open(source: Any) -> Readable:
    return open_side("checkpoint", *source).stored


def _hash_both(target: Readable, bench: Readable) -> tuple[Hashes, Hashes]:
    dtype = coarser(target.dtype, bench.dtype)
    return hashes_of(target, dtype), hashes_of(bench, dtype)


def _describe_rounding(target: Readable, bench: Readable) -> str | None:
    stored = coarser(target.dtype, bench.dtype)
    for narrow in (DTYPES[name] for name in _NARROW_DTYPES if name != stored.name and not stored.is_exact):
        for own, other, rounded, whole in (("target", "bench", target, bench), ("bench", "target", bench, target)):
            if _begins_within(rounded, narrow) and hashes_of(rounded, rounded.dtype).equals(hashes_of(whole, narrow)):
                return f"the {own} is the {other} rounded to {narrow.name}, though it is stored as {rounded.dtype.name}"
    return None


def _begins_within(tensor: Readable, dtype: Dtype) -> bool:
    """Say whether the first elements fit a dtype, which rules out most dtypes without reading the rest."""
    values = next(tensor.blocks()).astype(np.float64)
    with np.errstate(all="ignore"):
        return np.array_equal(values, values.astype(numpy_dtype(dtype.name)).astype(np.float64))


def _describe_other_weight(target: Readable, lookalikes: dict[str, object]) -> str | None:
    equal = (name for name, source in lookalikes.items() if Hashes.equals(*_hash_both(target, _open(source))))
    return next((f"the target holds the values of the bench's {name}" for name in equal), None)


def _describe_rows_of_other_parts(target: Readable, bench: Readable, parts: dict[str, object]) -> str | None:
    if not parts:
        return None
    own, partner = _hash_both(target, bench)
    is_found, dtype = np.isin(own.rows, partner.rows), coarser(target.dtype, bench.dtype)
    origins = []
    for name, source in parts.items():
        is_there = np.isin(own.rows, hashes_of(_open(source), dtype).rows)
        origins += [name] if np.any(is_there & ~is_found) else []
        is_found |= is_there
    if not (origins and is_found.all()):
        return None
    return f"the target has rows of the bench's {' and '.join(origins)} here: the fused weight is in another order"


def _describe_reordering(target: Readable, bench: Readable) -> str | None:
    own, other = _hash_both(target, bench)
    if own.unordered != other.unordered:
        return None
    *batch, rows, columns = range(max(len(bench.shape), 2))
    transposed = permuted(bench, (*batch, columns, rows)) if len(bench.shape) > 1 else None
    dtype = coarser(target.dtype, bench.dtype)
    if transposed and transposed.shape == target.shape and own.equals(hashes_of(transposed, dtype)):
        return "the target is the bench transposed"
    if target.shape != bench.shape:
        return "the target holds the bench's values in another shape"
    slices = combined(own.rows, target.shape[0]), combined(other.rows, target.shape[0])
    if len(target.shape) > 2 and _is_permutation(*slices):  # such as stacked experts
        return f"the target has the bench's slices along axis 0 {_describe_blocks(*slices)}"
    if _is_permutation(own.rows, other.rows):
        noun = "rows" if len(target.shape) > 1 else "elements"
        return f"the target has the bench's {noun} {_describe_order(own.rows, other.rows)}"
    if _is_permutation(own.columns, other.columns):
        return f"the target has the bench's columns {_describe_order(own.columns, other.columns)}"
    return "the target holds the bench's values in another order"


def _is_permutation(own: Array, other: Array) -> bool:
    return np.array_equal(np.sort(own), np.sort(other))


def _describe_order(own: Array, other: Array) -> str:
    """Say how one sequence of hashes is a permutation of the other."""
    if len(own) > 2 and np.array_equal(own, other[::-1]):
        return "in reverse order"
    if len(own) % 2 == 0 and np.array_equal(own, np.roll(other, len(own) // 2)):
        return "with the two halves swapped"
    for size in _head_sizes(len(own)):
        for halves, pairs in ((own, other), (other, own)):
            if np.array_equal(halves, pairs.reshape(-1, size // 2, 2).transpose(0, 2, 1).reshape(-1)):
                forms = "split into even and odd ones" if halves is own else "interleaved from two halves"
                return f"{forms} within each {size}, as the other layout of rotary embeddings has them"
    return _describe_blocks(own, other)


def _describe_blocks(own: Array, other: Array) -> str:
    origins = np.empty(len(own), np.int64)
    origins[np.argsort(own, kind="stable")] = np.argsort(other, kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(origins) != 1) + 1).tolist(), len(own)]
    if len(edges) > _MAX_BLOCKS + 1:
        return "in another order"
    return "in the order " + ", ".join(f"{origins[start]}:{origins[stop - 1] + 1}" for start, stop in pairwise(edges))


def _head_sizes(count: int) -> Iterator[int]:
    return (size for size in range(4, min(count, _MAX_HEAD_SIZE) + 1, 2) if count % size == 0)
