"""The task `overflow_check`: telling the call where NaN or an infinity is born from the calls that inherit it."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msprobe.core.statistics.infinities import Infinities, adds_infinities
from msprobe.core.statistics.sums import MASK_CEILING, is_lowest
from msprobe.dump.model import UNINITIALIZED
from msprobe.operators.table import find_operator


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
    for leaf in _leaves(node):
        if counts := leaf.get("nonfinite"):
            nan, positive, negative = map(bool, counts)
            yield Symptoms(nan, positive, negative, is_lowest(leaf["Min"]), positive and not leaf["shape"])
        elif isinstance(value := leaf.get("value"), int | float):
            is_inf = value == math.inf
            yield Symptoms(value != value, is_inf, value == -math.inf, value <= MASK_CEILING, is_inf)


def _leaves(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _leaves(child)


def overflows_behind_mask(operator: str, inputs: Any, outputs: Any) -> bool:
    """Say whether a forward call made infinities beside those that it was given, by the JSON of its values."""
    if not find_operator(operator).keeps_infinities:
        return False
    given = list(_leaves(inputs))
    if any(isinstance(value := leaf.get("value"), float) and not MASK_CEILING < value < math.inf for leaf in given):
        return False  # a mask constant reaches every element
    # A finite mask constant may turn into -inf, so it counts as one.
    masks = [Infinities(sum(leaf["nonfinite"]) + leaf.get("masked", 0), leaf["shape"]) for leaf in _counted(given)]
    results = [Infinities(sum(leaf["nonfinite"][1:]), leaf["shape"]) for leaf in _counted(_leaves(outputs))]
    return any(adds_infinities(masks, result) for result in results)


def _counted(leaves: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    return (leaf for leaf in leaves if leaf.get("nonfinite"))


class Leftovers:
    """The tensors of one step that hold what was in their memory before. A NaN there was not computed."""

    def __init__(self) -> None:
        self._sources = {UNINITIALIZED}

    def removed_from(self, inputs: Any, outputs: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Return the leaves of a call's inputs and outputs, without those whose symptoms may be leftovers."""
        given, made, left_over = [], [], 0
        for leaf in _leaves(inputs):
            if leaf.get("source") in self._sources:
                left_over += sum(leaf.get("nonfinite", ()))
            else:
                given.append(leaf)
        for leaf in _leaves(outputs):
            if leaf.get("kept_source") in self._sources:
                self._sources.add(leaf["source"])
            has_more = "kept_source" in leaf and sum(leaf.get("nonfinite", ())) > left_over
            if has_more or leaf.get("source") not in self._sources:
                made.append(leaf)
        return given, made


class OverflowWatch:
    """Lives as long as the run: a NaN born in one step is inherited by all later ones, through the weights."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # -1 for none
        self.births = 0
        self._has_filled_in_inf = False

    @property
    def is_spent(self) -> bool:
        return 0 < self.limit <= self.births

    def is_birth(self, given: Symptoms, made: Symptoms, adds_infinities: bool) -> bool:
        # Until a birth is on record, a -inf that a call is given is a mask, which does no harm until it turns into NaN.
        # A NaN or +inf has then come from data or unrecorded work, and its first appearance is all there is to show.
        is_explained = self.births > 0
        has_infinity = given.positive_inf or given.negative_inf
        if made.nan and not (is_explained and (given.nan or has_infinity)):
            return True
        if adds_infinities and not is_explained:
            return True
        if given.inf_constant:
            self._has_filled_in_inf |= made.positive_inf
            return False
        if given.positive_inf:
            return (made.positive_inf or made.negative_inf) and not (is_explained or self._has_filled_in_inf)
        if given.nan or (given.negative_inf and is_explained):
            return False
        return made.positive_inf or (made.negative_inf and not (given.mask or given.negative_inf))
