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
    inf_constant: bool = False  # +inf as a single number, such as a value to fill in

    @classmethod
    def of(cls, described: Any) -> "Symptoms":
        return cls(*map(any, zip(*_each(described), strict=True)))

    def joined(self, other: "Symptoms") -> "Symptoms":
        return Symptoms(*map(max, self, other))


def _each(node: Any) -> Iterator[Symptoms]:
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        if counts := node.get("nonfinite"):
            nan, positive, negative = map(bool, counts)
            yield Symptoms(nan, positive, negative, is_lowest(node["Min"]), positive and not node["shape"])
        elif isinstance(value := node.get("value"), int | float):
            is_inf = value == math.inf
            yield Symptoms(value != value, is_inf, value == -math.inf, value <= MASK_CEILING, is_inf)
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _each(child)


class OverflowWatch:
    """Lives as long as the run: a NaN born in one step is inherited by all later ones, through the weights."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # -1 for none
        self.births = 0
        self._has_filled_in_inf = False

    @property
    def is_spent(self) -> bool:
        return 0 < self.limit <= self.births

    def is_birth(self, given: Symptoms, made: Symptoms) -> bool:
        # Until a birth is on record, a -inf that a call is given is a mask, which does no harm until it turns into NaN.
        # A NaN or +inf has then come from data or unrecorded work, and its first appearance is all there is to show.
        is_explained = self.births > 0
        has_infinity = given.positive_inf or given.negative_inf
        if made.nan and not (is_explained and (given.nan or has_infinity)):
            return True
        if given.inf_constant:
            self._has_filled_in_inf |= made.positive_inf
            return False
        if given.positive_inf:
            return (made.positive_inf or made.negative_inf) and not (is_explained or self._has_filled_in_inf)
        if given.nan or (given.negative_inf and is_explained):
            return False
        return made.positive_inf or (made.negative_inf and not (given.mask or given.negative_inf))
