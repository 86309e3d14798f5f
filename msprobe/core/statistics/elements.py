"""Comparing two tensors element by element, and keeping the worst elements without holding the tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array


class Element(NamedTuple):
    place: int  # in C order
    target: complex
    bench: complex
    gap: float


class ComparedBlock(NamedTuple):
    """A run of elements from both sides."""

    places: Array
    target: Array
    bench: Array
    gaps: Array  # 0 where both hold NaN or the same infinity, and NaN or infinite where only one does

    def take(self, chosen: Array) -> "ComparedBlock":
        return ComparedBlock(*(column[chosen] for column in self))

    def elements(self) -> list[Element]:
        return list(map(Element._make, zip(*(column.tolist() for column in self), strict=True)))


def compare_elements(target_blocks: Iterable[Array], bench_blocks: Iterable[Array]) -> Iterator[ComparedBlock]:
    """Yield, block by block, both sides' elements and the distance between each pair."""
    start = 0
    for blocks in zip(target_blocks, bench_blocks, strict=True):
        target, bench = map(_widen, blocks)
        with np.errstate(all="ignore"):
            if target.dtype == bench.dtype and target.dtype.kind in "iu":  # float64 merges neighbours above 2**53
                high, low = np.maximum(target, bench), np.minimum(target, bench)
                gaps = (high.astype(np.uint64) - low.astype(np.uint64)).astype(np.float64)
            else:
                gaps = np.abs(target - bench).astype(np.float64, copy=False)
                gaps[(target == bench) | ((target != target) & (bench != bench))] = 0
        yield ComparedBlock(np.arange(start, start + len(gaps)), target, bench, gaps)
        start += len(gaps)


class WorstElements:
    """The elements with the highest scores, the first of equals first. NaN is the highest of all."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._scores, self._kept = np.empty(0), ComparedBlock(*[np.empty(0, bool)] * 4)

    def offer(self, compared: ComparedBlock, scores: Array) -> None:
        scores = np.where(np.isnan(scores), np.inf, scores)
        new = np.flatnonzero(scores > (self._scores[-1] if len(self._scores) == self._count else -np.inf))
        if len(new):
            scores = np.append(self._scores, scores[new])
            order = np.argsort(-scores, kind="stable")[: self._count]
            joined = ComparedBlock(*map(np.append, self._kept, compared.take(new)))
            self._scores, self._kept = scores[order], joined.take(order)

    def elements(self) -> list[Element]:
        return self._kept.elements()


def _widen(block: Array) -> Array:
    kind = block.dtype.kind
    return block.astype(
        np.complex128 if kind == "c" else np.int64 if kind in "ib" else np.uint64 if kind == "u" else float
    )
