"""Finding a factor on a whole tensor. Rounding has no direction, so this shows errors that their size would excuse."""

import math
import statistics

from msprobe.comparison.measure.sampled import sample_of
from msprobe.comparison.results import Row
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.tolerances import GAIN_SHARE, GAIN_SIGNIFICANCE
from msprobe.dump.model import Tensor

_FEWEST_RATIOS = 12
_MOST_IN_ONE_ELEMENT = 0.25  # of the norm. A tensor that consists of a few numbers has a direction by chance
_MEDIAN_SPREAD = 1.86  # the standard error of a median of n normal values, in median deviations over the root of n


def find_gain(row: Row, operand: Operand, element_error: float, allowed: float) -> float | None:
    """Return the factor between the two tensors if it is further from 1 than `allowed`, and chance does not explain it.

    `element_error` is the relative error that rounding can leave in a single element.
    """
    deviation, excess = operand.deviation, abs(operand.deviation.gain - 1)
    if not operand.scale or deviation.is_partial:
        return None
    # Where a few outliers make up the norm, their own rounding is a factor on the whole.
    outliers = _share_of_peak(operand)
    if excess > max(allowed + element_error * outliers, GAIN_SHARE * deviation.relative_l2) and outliers < 0.5:
        return deviation.gain
    ratios = _sampled_ratios(row)
    if len(ratios) < _FEWEST_RATIOS:
        return None
    typical = statistics.median(ratios)
    spread = statistics.median(abs(ratio - typical) for ratio in ratios)
    chance = GAIN_SIGNIFICANCE * _MEDIAN_SPREAD * spread / math.sqrt(len(ratios))
    # The whole tensor must bear the sample out, or one would be unlucky sooner or later among many thousands.
    is_borne_out = (deviation.gain - 1) / (typical - 1 or math.inf) > 0.5 or outliers >= 0.1
    return typical if abs(typical - 1) > max(allowed, chance) and is_borne_out else None


def find_gain_of_many_steps(operand: Operand, element_error: float, allowed: float) -> float | None:
    """Do as `find_gain` for a result of unknown code, of which a factor may have reached only one term.

    A sample says nothing here: the rounding of one large logit is a factor on all the small probabilities.
    """
    deviation, excess = operand.deviation, abs(operand.deviation.gain - 1)
    if not operand.scale or deviation.is_partial or (outliers := _share_of_peak(operand)) > _MOST_IN_ONE_ELEMENT:
        return None
    rest = math.sqrt(max(deviation.relative_l2**2 - excess**2, 0.0))
    share = GAIN_SHARE if deviation.estimated else GAIN_SHARE / 2
    least = max(allowed + element_error * outliers, share * deviation.relative_l2, GAIN_SIGNIFICANCE * outliers * rest)
    return deviation.gain if excess > least else None


def _share_of_peak(operand: Operand) -> float:
    return min(operand.deviation.peak / (operand.scale * math.sqrt(operand.size)), 1.0)


def _sampled_ratios(row: Row) -> list[float]:
    """Return the target over the bench for the larger half of the sampled elements. The small ones have cancelled."""
    target, bench = row.target.content, row.bench and row.bench.content
    assert type(target) is Tensor and type(bench) is Tensor
    found, expected = sample_of(target), sample_of(bench)
    if not (found and expected):
        return []
    pairs = {(t, b) for t, b in zip(found, expected, strict=True) if b and b > MASK_CEILING and math.isfinite(t + b)}
    ordered = sorted(pairs, key=lambda pair: (-abs(pair[1]), pair))
    return [t / b for t, b in ordered[: max(len(ordered) // 2, _FEWEST_RATIOS)]]
