"""The order in which a fused projection has the rows of its parts, which its weight's row sums tell."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.shards.fit import Fit, relative_error
from msprobe.comparison.arrange.shards.layout import Layout, SharedArrays
from msprobe.core.statistics.numpy_kernel import Array

_MAX_QUERIES_PER_KEY = 16


class FusedOrder(NamedTuple):
    """The rows come in `groups`, and each group has its share of every part in turn.

    vLLM has a group for each rank, and Megatron's `linear_qkv` one for each key head.
    """

    sizes: tuple[int, ...] = ()  # of the parts
    groups: int = 1


Orders = tuple[FusedOrder, FusedOrder]  # the target's and the bench's
PLAIN: Orders = FusedOrder(), FusedOrder()


def find_orders(fit: Fit, part_sizes: tuple[tuple[int, ...], tuple[int, ...]], likely: Orders) -> Orders:
    """Return the orders with which two weights agree best. `part_sizes` has each side's rows, module by module."""
    rows = fit.target.layout.row_count
    if fit.is_coarse or len(fit.rows) != rows or len(fit.target.layout.lead_shape) != 1:
        return PLAIN
    sums = fit.sums()

    def error(orders: Orders) -> float:
        return relative_error(*(own[np.argsort(_places(order, rows))] for own, order in zip(sums, orders, strict=True)))

    if likely != PLAIN and sum(likely[0].sizes) == rows and error(likely) < fit.error / 8:
        return likely
    return min(_all_orders(rows, part_sizes), key=error)


def with_rows_in_order(layout: Layout, order: FusedOrder, shared: SharedArrays) -> Layout:
    if order.groups == 1 or layout.lead_shape != (sum(order.sizes),):
        return layout
    places = _places(order, layout.row_count)
    return replace(layout, pieces=[piece._replace(rows=shared(places[piece.rows])) for piece in layout.pieces])


def with_columns_in_order(layout: Layout, order: FusedOrder) -> Layout:
    if order.groups == 1 or layout.width != sum(order.sizes):
        return layout
    return replace(layout, column_order=_places(order, layout.width))


def _all_orders(rows: int, part_sizes: tuple[tuple[int, ...], tuple[int, ...]]) -> Iterator[Orders]:
    yield PLAIN
    ratios = [(1, 1), *((queries, 1, 1) for queries in range(1, _MAX_QUERIES_PER_KEY + 1))]
    guessed = [tuple(rows // sum(ratio) * share for share in ratio) for ratio in ratios if rows % sum(ratio) == 0]
    for sizes in [own for own in part_sizes if len(own) > 1] or guessed:
        common = math.gcd(*sizes)
        groups = [count for count in range(1, min(common, 256) + 1) if common % count == 0]
        target, bench = ([1] if len(own) > 1 else groups for own in part_sizes)
        yield from (
            (FusedOrder(sizes, own), FusedOrder(sizes, other)) for own in target for other in bench if own != other
        )


@lru_cache(maxsize=64)
def _places(order: FusedOrder, rows: int) -> Array:
    """Return for each stored row its place among the parts, one after the other."""
    if order.groups == 1:
        return np.arange(rows)
    parts = np.split(np.arange(rows), np.cumsum(order.sizes)[:-1])
    return np.concatenate([part.reshape(order.groups, -1) for part in parts], 1).reshape(-1)
