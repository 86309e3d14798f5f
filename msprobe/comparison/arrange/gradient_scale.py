"""The factor between the two sides' gradients before these are reduced, and the ways in which a loss adds up."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from statistics import median
from typing import NamedTuple

from msprobe.comparison.arrange.rank_runs import SideRun

_CLEARLY_CLOSER = 4.0


class GradientScale(NamedTuple):
    factor: float  # on the target's gradients
    is_verified: bool = True  # or else only the gradients that the optimizers get could show whether it is right


def expected_factor(target: SideRun, bench: SideRun) -> float:
    """Return the factor if each side removes its loss scale, and takes the mean over its data-parallel ranks."""
    return bench.data_parallel_size * bench.loss_scale / (target.data_parallel_size * target.loss_scale)


def find_gradient_scale(
    target: SideRun, bench: SideRun, gain: float, error: float, reduced: Iterable[float]
) -> GradientScale:
    """Settle the factor, given the first gradient's `gain` under the expected one and the `error` that is left then.

    A side may also scale its gradients after the backward pass: by its micro-batches, its tokens or its loss scale.
    That is right if the gradients agree as the optimizers get them, whose gains are `reduced`.
    """
    expected = expected_factor(target, bench)
    if not (0 < gain < math.inf) or abs(gain - 1) <= max(error, 1e-6):
        return GradientScale(expected)
    simple = Fraction(expected / gain).limit_denominator(1024) if gain > expected else None
    exact = float(simple) if simple else round(expected / gain) or expected / gain
    factor = exact if abs(exact * gain / expected - 1) <= max(error / 4, 1e-6) else expected / gain
    if gains := list(reduced):
        is_made_up = abs(median(gains) - 1) < min(abs(gain - 1), abs(1 / gain - 1)) / _CLEARLY_CLOSER
        return GradientScale(factor if is_made_up else expected)
    counts = [len({within.batch for within in side.passes}) for side in (target, bench)]
    for usual in (1.0, counts[1] / counts[0]):
        if abs(usual * gain / expected - 1) <= max(error, 1e-6):
            return GradientScale(usual, is_verified=False)
    return GradientScale(expected)


def loss_factors(side: SideRun, batches: int) -> Iterator[float]:
    """Yield the factors on the sum of a side's losses that may give the loss of the whole batch."""
    yield from dict.fromkeys((1 / side.data_parallel_size, 1 / batches, 1.0) if batches > 1 else (1.0,))
