"""Deciding, as each call ends, whether NaN or infinity begins in it. A leaf is the JSON of one tensor or constant."""

import math
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

from msprobe.core.statistics.sums import MASK_CEILING, is_lowest
from msprobe.diagnosis.nonfinite.kinds import INF, MINUS_INF, NAN, NONE, NonFiniteKinds, kinds_of_numbers
from msprobe.diagnosis.nonfinite.masks import Infinities, adds_infinities
from msprobe.dump.model import UNINITIALIZED, Phase
from msprobe.operators.table import find_operator

Leaf = dict[str, Any]
_LARGEST = {"torch.float16": 65504.0, "torch.bfloat16": 3.38e38, "torch.float32": 3.4e38}


class OriginFinder:
    """Lives as long as the run: a NaN that begins in one step reaches all later ones, through the weights."""

    def __init__(self) -> None:
        self.origin_count = 0
        self.saturates = False  # whether the device gives a dtype's largest value in place of an infinity
        self._has_filled_in_inf = False
        self.begin_step()

    def begin_step(self) -> None:
        self._forward_kinds: dict[tuple[str, int], NonFiniteKinds] = {}
        self._uninitialized_sources = {UNINITIALIZED}

    def add_call(self, operator: str, number: int, phase: Phase, data: dict[str, Any], origins_before: int) -> bool:
        """Say whether the call is an origin, and count it if so. `origins_before` is the count as the call began."""
        overflows = False
        if self.saturates:
            data = _with_infinities(data)
        if phase is Phase.PARAMETER_GRADIENTS:
            given, made = NAN if self.origin_count else NONE, _kinds_of_leaves(_leaves(data))
        else:
            inputs, outputs = self._initialized_leaves(data)
            given, made = _kinds_of_leaves(inputs), _kinds_of_leaves(outputs)
        if phase is Phase.FORWARD:
            overflows = _overflows_behind_mask(operator, inputs, outputs)
            self._forward_kinds[operator, number] = given | made
        elif self.origin_count:
            given |= self._forward_kinds.get((operator, number), NONE)
        has_origin_inside = self.origin_count > origins_before
        if has_origin_inside or not self._is_origin(given, made, overflows):
            return False
        self.origin_count += 1
        return True

    def _is_origin(self, given: NonFiniteKinds, made: NonFiniteKinds, overflows_behind_mask: bool) -> bool:
        # Until an origin is known, a -inf that a call is given is a mask, which does no harm until it turns into NaN.
        # A NaN or +inf has then come from data or unrecorded work, and its first appearance is all there is to show.
        is_explained = self.origin_count > 0
        if NAN in made and not (is_explained and given & (NAN | INF | MINUS_INF)):
            return True
        if overflows_behind_mask and not is_explained:
            return True
        if NonFiniteKinds.SCALAR_INF in given:
            self._has_filled_in_inf |= INF in made
            return False
        if INF in given:
            return (INF in made or MINUS_INF in made) and not (is_explained or self._has_filled_in_inf)
        if NAN in given or (MINUS_INF in given and is_explained):
            return False
        return INF in made or (MINUS_INF in made and not given & (NonFiniteKinds.MASK_CONSTANT | MINUS_INF))

    def _initialized_leaves(self, data: dict[str, Any]) -> tuple[list[Leaf], list[Leaf]]:
        """Return a call's inputs and outputs, less those from `empty` and its like: a NaN there was not computed."""
        arguments, sources = dict(data), self._uninitialized_sources
        results = [arguments.pop("output", None), arguments.pop("changed_buffers", None)]
        inputs, outputs, uninitialized_count = [], [], 0
        for leaf in _leaves(arguments):
            if leaf.get("source") in sources:
                uninitialized_count += sum(leaf.get("nonfinite", ()))
            else:
                inputs.append(leaf)
        for leaf in _leaves(results):
            if leaf.get("kept_source") in sources:
                sources.add(leaf["source"])
            has_more = "kept_source" in leaf and sum(leaf.get("nonfinite", ())) > uninitialized_count
            if has_more or leaf.get("source") not in sources:
                outputs.append(leaf)
        return inputs, outputs


def _leaves(node: Any) -> Iterator[Leaf]:
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _leaves(child)


def _with_infinities(node: Any) -> Any:
    """Return a copy of a record in which a tensor that reaches its dtype's limit counts as having an infinity."""
    if isinstance(node, list):
        return list(map(_with_infinities, node))
    if not isinstance(node, dict):
        return node
    if not isinstance(node.get("type"), str):
        return {key: _with_infinities(child) for key, child in node.items()}
    if not (node.get("nonfinite") and (limit := _LARGEST.get(node["dtype"]))):
        return node
    nan, positive, negative = node["nonfinite"]
    return node | {"nonfinite": [nan, positive or int(node["Max"] >= limit), negative or node.get("lowest", 0)]}


def _kinds_of_leaves(leaves: Iterable[Leaf]) -> NonFiniteKinds:
    found = NONE
    for leaf in leaves:
        if counts := leaf.get("nonfinite"):
            numbers: Iterable[float] = compress((math.nan, math.inf, -math.inf), counts)
            is_mask = is_lowest(leaf["Min"])
        elif isinstance(value := leaf.get("value"), int | float):
            numbers, is_mask = [value], value <= MASK_CEILING
        else:
            continue
        if is_mask:
            found |= NonFiniteKinds.MASK_CONSTANT
        if (kinds := kinds_of_numbers(numbers)) is not NONE:
            found |= kinds
            if INF in kinds and not leaf.get("shape"):
                found |= NonFiniteKinds.SCALAR_INF
    return found


def _overflows_behind_mask(operator: str, inputs: list[Leaf], outputs: list[Leaf]) -> bool:
    """Say whether a forward call made infinities beside those that it was given."""
    if not find_operator(operator).keeps_infinities:
        return False
    constants = [value for leaf in inputs if isinstance(value := leaf.get("value"), float)]
    if kinds_of_numbers(constants) or any(value <= MASK_CEILING for value in constants):
        return False  # a mask constant reaches every element
    given, made = ([leaf for leaf in side if leaf.get("nonfinite")] for side in (inputs, outputs))
    # A finite mask constant may turn into -inf, so it counts as one.
    masks = [Infinities(sum(leaf["nonfinite"]) + leaf.get("masked", 0), leaf["shape"]) for leaf in given]
    return any(adds_infinities(masks, Infinities(sum(leaf["nonfinite"][1:]), leaf["shape"])) for leaf in made)
