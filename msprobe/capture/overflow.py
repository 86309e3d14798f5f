"""The task `overflow_check`: telling the call where NaN or an infinity is born from the calls that inherit it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from msprobe.core.sums import MASK_CEILING, is_lowest


class Symptoms(NamedTuple):
    nan: bool = False
    positive_inf: bool = False
    negative_inf: bool = False
    mask: bool = False  # a constant at the low end of its dtype, which any sum or cast may turn into -inf

    @classmethod
    def of(cls, described: Any) -> "Symptoms":
        return cls(*map(any, zip(*_each(described), strict=True)))

    def joined(self, other: "Symptoms") -> "Symptoms":
        return Symptoms(*map(max, self, other))


def _each(node: Any) -> Iterator[Symptoms]:
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        if counts := node.get("nonfinite"):
            yield Symptoms(*map(bool, counts), mask=is_lowest(node["Min"]))  # type: ignore[misc]
        elif isinstance(value := node.get("value"), int | float):
            yield Symptoms(value != value, value == math.inf, value == -math.inf, value <= MASK_CEILING)
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _each(child)


class OverflowWatch:
    """Lives as long as the run: a NaN born in one step is inherited by all later ones, through the weights."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # -1 for none
        self.births = 0

    @property
    def is_spent(self) -> bool:
        return 0 < self.limit <= self.births

    def is_birth(self, given: Symptoms, made: Symptoms) -> bool:
        # Until a birth is on record, an infinity that a call is given is a constant, which does no harm until it turns
        # into NaN. A NaN has then come from data or weights, and its first appearance is all that there is to show.
        is_explained = self.births > 0
        has_infinity = given.positive_inf or given.negative_inf
        if made.nan and not (is_explained and (given.nan or has_infinity)):
            return True
        if has_infinity or given.nan:
            return False
        return made.positive_inf or (made.negative_inf and not given.mask)
