"""Faults of a matrix product that its sampled elements prove, although no sample lets it be computed again.

Noise from the inputs spreads over a product's result at random. It makes no exact zeros, and does not follow the bias.
"""

import math
import statistics
from collections.abc import Iterator
from operator import sub

from msprobe.comparison.measure.sampled import sample_of
from msprobe.comparison.results import Evidence, Kind
from msprobe.core.statistics.sample import SIZE, sampled_places
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.tolerances import BIAS_FACTOR, BIAS_SHARE, MIN_BIAS_PLACES, ZERO_GAP, ZERO_SPREAD
from msprobe.dump.model import Content, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, family_of_class

_Elements = tuple[float, float]  # the target's and the bench's at one place


def wrong_in_samples(case: Case) -> Judgement | None:
    """The samples of a product show an element that one side did not write, or another bias."""
    operand, limit, call = case.operand, case.limit, case.pair.target
    if operand is None or limit is None or not (operand.deviation.sketched and call.is_forward):
        return None
    family = family_of_class(call.operator) if call.is_module else family_of(call.operator)
    if family is not Family.CONTRACTION or case.link is not Link.RESULT or case.carried or case.mismatch or case.doubts:
        return None
    target, bench = _sample(case.row.target.content), _sample(case.row.bench.content if case.row.bench else None)
    if not (target and bench):
        return None
    noise = limit.inherited + limit.rounding
    zeros = _unwritten_in_dense_result(target, bench, operand.dtype.smallest)
    if operand.rms <= noise:
        return _describe_zeros(zeros)
    zeros = zeros or _lone_zeros(target, bench, ZERO_GAP * max(noise, limit.worst))
    return _describe_zeros(zeros) or _other_bias(case, target, bench, operand.shape)


def _lone_zeros(target: list[float], bench: list[float], least: float) -> set[_Elements]:
    """Return the places where one side is exactly zero, and the other is more than `least` away."""
    return {pair for pair in zip(target, bench, strict=True) if 0 in pair and abs(sum(pair)) > least}


def _unwritten_in_dense_result(target: list[float], bench: list[float], smallest: float) -> set[_Elements]:
    """Return the lone zeros if there are too many for chance, or if one is the last element, where tiles end."""
    if not (0 in target) ^ (0 in bench):
        return set()
    least = ZERO_SPREAD * max(statistics.median(map(abs, map(sub, target, bench))), smallest)
    size = statistics.median(map(abs, bench))
    zeros = _lone_zeros(target, bench, max(least, size / 20)) if least < size else set()
    return zeros if len(zeros) > 1 or (target[-1], bench[-1]) in zeros else set()


def _describe_zeros(zeros: set[_Elements]) -> Judgement | None:
    if not zeros:
        return None
    target, bench = max(zeros, key=lambda pair: abs(sum(pair)))
    side = "bench" if target else "target"
    reason = f"an element of the {side} is exactly zero, where the other side has {target or bench:.3g}"
    return Judgement(Outcome.FAULT, reason, Kind.REGION, Evidence.SAMPLES)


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
    values = sample_of(tensor)
    if values is None or not all(map(math.isfinite, values)):
        return None
    return list(values) if count > SIZE else [values[place] for place in sampled_places(tensor.shape)]
