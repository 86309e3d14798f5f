"""Which ranks hold copies of a parameter, as the first steps of a run show it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from msprobe.dump.curves.model import Block, Description, Quantity

_LEAST_ELEMENTS = 8  # smaller gradients can be equal by chance, and so can norms
_STEPS_AGAINST_CHANCE = 3


class Replica(NamedTuple):
    name: str  # of the parameter
    leader: int  # the lowest rank that holds it
    rank: int


def find_replicas(firsts: Iterable[tuple[int, Description, Block]]) -> list[Replica]:
    """Return the copies that must stay equal, given each rank's first steps.

    A name says nothing: shards, experts and pipeline stages have the same names on their ranks, and their biases and
    norms begin with the same constants. So ranks must have an equal gradient, or begin with an equal matrix.
    """
    holders: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for rank, description, block in firsts:
        for evidence in (*_gradient_evidence(description, block), *_weight_evidence(description, block)):
            holders[evidence].append(rank)
    leaders: dict[tuple[str, int], int] = {}
    for (name, _), (leader, *others) in holders.items():
        for rank in others:
            leaders[name, rank] = min(leader, leaders.get((name, rank), leader))
    return [Replica(name, leader, rank) for (name, rank), leader in leaders.items()]


def _gradient_evidence(description: Description, block: Block) -> Iterator[tuple[str, Hashable]]:
    is_telling = np.isfinite(block.norms) & (block.norms > 1e3 * description.resolution) & ~block.is_skipped[:, None]
    for column, channel in enumerate(description.channels):
        if channel.key.quantity is Quantity.GRADIENT and len(rows := np.flatnonzero(is_telling[:, column])):
            is_enough = description.has_sketches and block.elements[rows[0], column] >= _LEAST_ELEMENTS
            if len(rows) >= (count := 1 if is_enough else _STEPS_AGAINST_CHANCE):
                values = (each[rows[:count], column].tobytes() for each in (block.norms, block.sketches))
                yield channel.key.name, (channel.start, channel.shape, *values)


def _weight_evidence(description: Description, block: Block) -> Iterator[tuple[str, Hashable]]:
    """Yield each matrix's values. A rank with all the matrices of another one is a copy of it in all its parameters."""
    weights = {
        channel: (channel.start, block.sketches[0, column].tobytes()) if block.norms[0, column] > 0 else None
        for column, channel in enumerate(description.channels)
        if channel.key.quantity is Quantity.WEIGHT and channel.start is not None and description.has_sketches
    }
    matrices = {
        channel: values for channel, values in weights.items() if values and sum(n > 1 for n in channel.shape) > 1
    }
    # Experts may begin as copies of one layer, and pipeline stages from one seed. Only the last stage has a loss.
    counts = Counter(matrices.values())
    copied = {channel.module for channel, values in matrices.items() if counts[values] > 1}
    if not matrices or not any(channel.key.quantity is Quantity.LOSS for channel in description.channels):
        return
    whole = frozenset(matrices.values())
    for channel in weights:
        if channel.module not in copied:
            yield channel.key.name, (channel.start, channel.shape, matrices.get(channel, whole))
