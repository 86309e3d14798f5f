"""How large the error of a sum of gradients may be, given the errors of its shares."""

import math
import statistics
from collections.abc import Iterable

from msprobe.core.dtypes import Dtype, coarser
from msprobe.diagnosis.noise.limits import Limit
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.reductions.shares import Shares
from msprobe.diagnosis.tolerances import UNSEEN_STEPS, rounding, summation_steps

_MAX_CANCELLATION = 1e6


def typical_factor(gradients: Iterable[tuple[Operand | None, Shares | None]]) -> float:
    """Return how a sum's size typically relates to that of its shares, after any mean, loss scale and clipping."""
    ratios = [sum_.scale / math.sqrt(shares.scales) for sum_, shares in gradients if sum_ and shares and shares.scales]
    return statistics.median_low(ratios) if ratios else 1.0


def limit_of_reduction(gradient: Operand, shares: Shares, factor: float, wire: Dtype) -> Limit:
    """Return the limit for a sum of `shares`, or for a part of it. `factor` is the `typical_factor` of its step."""
    size, together = math.sqrt(shares.scales), 0.0
    if size:
        cancellation = 1.0
        if shares.target and shares.bench:
            length = math.hypot(*shares.bench)
            uncancelled = math.sqrt(shares.sketched_scales)
            cancellation = min(max(uncancelled / length, 1.0), _MAX_CANCELLATION) if length else 1.0
            # The errors may all point one way while the shares do not, as after a difference in the weights.
            together = math.dist(shares.target, shares.bench) / length * gradient.scale if length else 0.0
        factor = max(factor, gradient.scale * cancellation / size)
    scale = max(gradient.scale, factor * size)
    inherited = max(factor * math.sqrt(shares.errors), together)
    # Gradients are added up in their own dtype, so that each addition rounds.
    dtype = coarser(coarser(gradient.dtype, shares.dtype), wire)
    roundings = max(summation_steps(shares.count) - 0.5, 1.0)
    own = roundings * (rounding(dtype, UNSEEN_STEPS) * scale + dtype.smallest * max(factor, 1.0) / 2)
    # A shard may hold just the elements with the most error.
    parts = max(math.prod(shares.shape) / gradient.size, 1.0) if shares.shape else 1.0
    worst = inherited * math.sqrt(parts * (1 if together else shares.count))
    return Limit(inherited, own, worst, max(scale, factor * math.sqrt(shares.terms)))
