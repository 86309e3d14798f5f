"""Faults of a matrix product that its sampled elements prove, although no sample lets it be computed again.

Noise from the inputs spreads over a product's result at random. It makes no exact zeros, and does not follow the bias.
"""

import math
import statistics
from collections.abc import Iterator

from msprobe.comparison.results import Evidence, Kind
from msprobe.core.statistics.sample import SIZE, sample_values, sampled_places
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.tolerances import BIAS_FACTOR, BIAS_SHARE, MIN_BIAS_PLACES, ZERO_GAP
from msprobe.dump.model import Content, Tensor, dtype_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, family_of_class


def wrong_in_samples(case: Case) -> Judgement | None:
    """A product's error exceeds that of its inputs, and its samples show an unwritten element or another bias."""
    operand, limit, call = case.operand, case.limit, case.pair.target
    if operand is None or limit is None or operand.rms <= limit.inherited + limit.rounding:
        return None
    if not (operand.deviation.estimated and call.is_forward and case.link is Link.RESULT) or case.carried:
        return None
    family = family_of_class(call.operator) if call.is_module else family_of(call.operator)
    if family is not Family.CONTRACTION or case.mismatch or case.doubts or case.row.bench is None:
        return None
    target, bench = _sample(case.row.target.content), _sample(case.row.bench.content)
    if not (target and bench):
        return None
    noise = max(limit.inherited + limit.rounding, limit.worst)
    return _lone_zero(target, bench, noise) or _other_bias(case, target, bench, operand.shape)


def _lone_zero(target: list[float], bench: list[float], noise: float) -> Judgement | None:
    for side, values, others in (("target", target, bench), ("bench", bench, target)):
        for value, other in zip(values, others, strict=True):
            if value == 0 and abs(other) > ZERO_GAP * noise:
                reason = f"an element of the {side} is exactly zero, where the other side has {other:.3g}"
                return Judgement(Outcome.FAULT, reason, Kind.REGION, Evidence.SAMPLES)
    return None


def _other_bias(case: Case, target: list[float], bench: list[float], shape: tuple[int, ...]) -> Judgement | None:
    for bias in _biases(case, shape):
        # A median and a count, because one outlier channel would decide a least-squares fit.
        factors = [(t - b) / each for t, b, each in set(zip(target, bench, bias, strict=True)) if each]
        if len(factors) < MIN_BIAS_PLACES or abs(factor := statistics.median(factors)) < BIAS_FACTOR:
            continue
        if sum(abs(each - factor) < abs(factor) / 2 for each in factors) >= BIAS_SHARE * len(factors):
            reason = f"the target differs from the bench by {factor:.2g} times the bias, which is the same on both"
            return Judgement(Outcome.FAULT, reason, Kind.OFFSET, Evidence.SAMPLES)
    return None


def _biases(case: Case, shape: tuple[int, ...]) -> Iterator[list[float]]:
    """Yield the sample of each input that can be added to all rows of the result."""
    for row in case.pair.rows:
        tensor = row.bench.content if row.bench and not row.target.is_output else None
        if type(tensor) is Tensor and tensor.shape == shape[-1:] and (sample := _sample(tensor)):
            yield sample


def _sample(tensor: Content) -> list[float] | None:
    """Return the elements at the 64 places, which correspond in tensors that broadcast, if all are finite."""
    if type(tensor) is not Tensor:
        return None
    count = math.prod(tensor.shape)
    values = sample_values(tensor.sample, dtype_of(tensor), count)
    if values is None or not all(map(math.isfinite, values)):
        return None
    return list(values) if count > SIZE else [values[place] for place in sampled_places(tensor.shape)]
