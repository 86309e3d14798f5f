"""How far the channels of two monitored runs lie apart in each step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.core.statistics.short_sketch import INTEGER_MODULUS
from msprobe.dump.curves.model import Block, Curves, Numbers, Quantity, Steps

Flags = NDArray[np.bool_]
_CELLS_AT_ONCE = 1 << 17  # steps times columns


class Distances(NamedTuple):
    """Some steps of both sides. The axes are the steps and the pair's columns."""

    target: Block
    bench: Block
    gaps: Numbers  # the L2 distance; NaN where neither side has the tensor, or it cannot be measured
    sizes: Numbers  # the larger of the two norms
    # For gradients and updates, by step: the target's size over the bench's, as the median of all parameters.
    gains: dict[Quantity, Numbers]

    @property
    def steps(self) -> Steps:
        return self.target.steps

    @property
    def sides(self) -> tuple[Block, Block]:
        return self.target, self.bench

    @property
    def relative(self) -> Numbers:
        return np.where(self.gaps == 0, 0, self.gaps / self.sizes)


def measure_blocks(pair: RankPair, steps: Steps) -> Iterator[Distances]:
    """Read and measure the steps, in blocks whose memory does not depend on the length of the run."""
    channels = max(len(side.description.channels) for side in (pair.target, pair.bench))
    count = max(_CELLS_AT_ONCE // max(channels, 1), 8)
    meter = _Meter(pair)
    return (meter.measure(steps[first : first + count]) for first in range(0, len(steps), count))


def median_of_numbers(values: Numbers, default: float = np.nan) -> Numbers:
    """Return each step's median, without NaN. Of two middle values it takes the lower. `np.nanmedian` is far slower."""
    if not values.shape[1]:
        return np.full(len(values), default)
    counts = np.count_nonzero(~np.isnan(values), axis=1)
    middles = np.sort(values, axis=1)[np.arange(len(values)), (counts - 1).clip(0) // 2]
    return np.where(counts > 0, middles, default)


class _Meter:
    def __init__(self, pair: RankPair) -> None:
        self._pair = pair
        self._places = _places_in(pair.target, pair), _places_in(pair.bench, pair)
        self._spans = {quantity: pair.span(quantity) for quantity in (Quantity.GRADIENT, Quantity.UPDATE)}
        self._exact = pair.is_exact
        self._resolution = max(side.description.resolution for side in (pair.target, pair.bench))

    def measure(self, steps: Steps) -> Distances:
        target = _in_columns(self._pair.target.read(steps), self._places[0])
        bench = _in_columns(self._pair.bench.read(steps), self._places[1])
        if not (self._pair.target.description.has_sizes and self._pair.bench.description.has_sizes):
            target, bench = (side._replace(elements=side.elements.clip(max=1)) for side in (target, bench))
        if self._pair.has_sketches:
            differences = target.sketches - bench.sketches
            half = INTEGER_MODULUS // 2
            differences[:, self._exact] = (differences[:, self._exact].astype(float) + half) % INTEGER_MODULUS - half
            gaps, lengths = length(differences), (length(target.sketches), length(bench.sketches))
        else:
            target, bench = (side._replace(sketches=side.sketches[..., :0]) for side in (target, bench))
            gaps, lengths = (abs(target.norms - bench.norms) - self._resolution).clip(0), (target.norms, bench.norms)
        # A device's sum of squares may underflow or overflow where its sketch does not.
        sizes = np.maximum(np.maximum(target.norms, bench.norms), np.maximum(*lengths) / 3)
        gaps[(target.elements == 0) & (bench.elements == 0)] = np.nan
        gaps[~np.isfinite(gaps + sizes)] = np.nan
        gains = {}
        for quantity, span in self._spans.items():
            # Only an update has no exact norm.
            pair = lengths if quantity is Quantity.UPDATE else (target.norms, bench.norms)
            ratios = pair[0][:, span] / pair[1][:, span]
            is_known = (ratios > 0) & (ratios < np.inf) & (pair[1][:, span] > 100 * self._resolution)
            gains[quantity] = median_of_numbers(np.where(is_known, ratios, np.nan), 1.0)
        return Distances(target, bench, gaps, sizes, gains)


def length(sketches: Numbers) -> Numbers:
    lengths: Numbers = np.sqrt(dot(sketches, sketches))
    return lengths


def dot(first: Numbers, second: Numbers) -> Numbers:
    """Return the inner products of sketches, in float64."""
    products: Numbers = np.einsum("...k,...k->...", first, second, dtype=float)
    return products


def _places_in(side: Curves, pair: RankPair) -> NDArray[np.intp]:
    places = {channel.key: place for place, channel in enumerate(side.description.channels)}
    return np.array([places.get(column.channel.key, -1) for column in pair.columns], np.intp)


def _in_columns(block: Block, places: NDArray[np.intp]) -> Block:
    elements, norms, sketches = (each.take(places, axis=1) for each in (block.elements, block.norms, block.sketches))
    elements[:, places < 0] = norms[:, places < 0] = sketches[:, places < 0] = 0
    return block._replace(elements=elements, norms=norms.astype(float), sketches=sketches)
