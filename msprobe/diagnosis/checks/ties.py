"""Whether as many elements could have been tipped by rounding, where no reference can check them one by one."""

import math

from msprobe.comparison.results import Evidence, Kind, Row
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.noise.operands import Operand, operand_of
from msprobe.diagnosis.tolerances import (
    FLIPS_PER_ERROR,
    GAIN_SHARE,
    GROSS,
    MARGIN,
    MAX_FLIPPED,
    NEGLIGIBLE,
    SWAPS_PER_ERROR,
)
from msprobe.dump.model import Constant, Content, Phase, Role, Tensor, dtype_of
from msprobe.operators.arguments import argument_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, family_of_class

_CAN_FLIP = (Family.STEP, Family.SELECTION, Family.COUNT, Family.KINK, Family.MOVE, Family.RANDOM, Family.OPAQUE)
_SAMPLED = 64


def describe_possible_ties(case: Case) -> str | None:
    """Say why the differing elements of a result that jumps may come from rounding, or return None."""
    deviation, target, bench = case.row.deviation, case.row.target.content, case.row.bench and case.row.bench.content
    if deviation is None or type(target) is not Tensor or type(bench) is not Tensor or not deviation.differing:
        return None
    family = family_of(case.pair.target.operator) if case.link is Link.RESULT else Family.OPAQUE
    scores = [parent.operand for parent in case.parents if parent.operand]
    if family not in _CAN_FLIP or case.link in (Link.VIEW, Link.WEIGHT) or target.checksum is not None:
        return None
    if family is Family.SELECTION and _is_unordered(case) and scores and _has_same_sum(target, bench, scores[0]):
        return "the same values as far as their sum shows, and no order was asked for"
    if family is Family.SELECTION and case.operand:
        return None  # whichever of two tied scores is chosen, its value is the same
    share = _share_that_may_flip(family, scores, bench, case)
    if not share:
        return None
    count = math.prod(bench.shape)
    if family is Family.COUNT:
        is_few = deviation.max_abs <= most_flips(share, max(x.size for x in scores)) or deviation.peak <= 1
        is_few = is_few and (
            deviation.peak > 1 or deviation.differing <= most_flips(share * scores[0].size / count, count)
        )
    elif deviation.is_partial:
        is_few = count <= 4 or deviation.relative_l2 < GROSS or deviation.gain == 1
    elif deviation.estimated:
        # The sample counts the wrong elements, and the size of the whole error shows how many they are at least.
        seen = min(count, _SAMPLED)
        step = max(2 * deviation.peak, 1) if family is not Family.STEP or deviation.peak <= 1 else 1
        if family is Family.SELECTION:  # a tipped index may lie anywhere along the axis, however small the bench's is
            step = max([step, *(length for x in scores for length in x.shape)])
        at_least = count * (deviation.rms / step) ** 2 / 2
        by_sample = deviation.differing * seen / count if dtype_of(bench).is_exact else 0
        is_few = by_sample <= most_flips(share, seen) and at_least <= most_flips(share, count)
    else:
        is_few = deviation.differing <= most_flips(share, count)
    if not is_few or not _is_still_a_ranking(family, scores, target, bench):
        return None
    own = case.row.own_error
    if own and own.evidence is Evidence.SAMPLES and max(own.target.excess, (own.bench or own.target).excess) <= 1:
        return "rounding tipped a tie: in the sampled elements, each side is right for its own inputs"
    remedy = 'record with the task "tensor"' if deviation.estimated else 'record at level "mix", and add --replay'
    return f"not decided: no more elements differ than rounding may have tipped; to check each of them, {remedy}"


def only_places_infinities(case: Case) -> bool:
    """Say whether the call only moves values, and was given the infinities that its indices or its mask place."""
    call = case.pair.target
    if (
        case.link is not Link.RESULT
        or family_of(call.operator) not in (Family.MOVE, Family.LOOKUP)
        or holds_nan(case.row)
    ):
        return False
    given = (value.content for value in call.values if not value.is_output)
    return any(number in (math.inf, -math.inf) for content in given for number in _extremes(content))


def holds_nan(row: Row) -> bool:
    contents = row.target.content, row.bench.content if row.bench else None
    return any(number != number for content in contents for number in _extremes(content))


def _extremes(content: Content) -> tuple[object, ...]:
    if type(content) is Tensor:
        return content.max, content.min
    return (content.value,) if type(content) is Constant else ()


def after_a_hidden_tie(case: Case, reason: str) -> tuple[str, Judgement] | None:
    """Excuse a row that `routers.hidden_ties` has marked, unless its difference is one that no tie makes."""
    if case.link is Link.WEIGHT or (case.mismatch and case.mismatch.kind in (Kind.NONFINITE, Kind.DTYPE)):
        return None
    return "after_a_hidden_tie", Judgement(Outcome.EXCUSED, reason)


def may_have_crossed_a_kink(case: Case) -> bool:
    """Say whether the gradient of a module such as `ReLU` is off by the few elements whose inputs noise can tip."""
    call, gradient, limit = case.pair.target, case.operand, case.limit
    if not (call.is_module and call.phase is Phase.BACKWARD and case.link is Link.RESULT and gradient and limit):
        return False
    if case.mismatch or call.is_isolated or family_of_class(call.operator) is not Family.KINK:
        return False
    arriving = next(filter(None, (operand_of(row) for row in case.pair.rows if row.target.role is Role.INPUT)), None)
    if arriving is None or gradient.rms <= limit.passing:
        return False
    saved = (each.operand for each in case.parents if each.operand and each.operand.deviation != arriving.deviation)
    share = max((x.error for x in saved), default=0.0)  # about as many inputs lie within one error of the kink
    if share * arriving.size < 1e-3:
        return False
    flips, peak = most_flips(share, arriving.size), arriving.deviation.peak
    moved = (math.sqrt(flips) * arriving.scale + peak) / math.sqrt(gradient.size)
    is_scaled = abs(gradient.deviation.gain - 1) > GAIN_SHARE * gradient.deviation.relative_l2
    return gradient.rms <= limit.passing + moved and not is_scaled


def is_at_a_pole(case: Case) -> bool:
    """Say whether a few elements of a steep function are infinite on one side, as noise next to zero makes them."""
    deviation, operand = case.row.deviation, case.operand
    if case.link is not Link.RESULT or not (deviation and operand and deviation.nonfinite_mismatches):
        return False
    if family_of(case.pair.target.operator) not in (Family.STEEP, Family.POWER):
        return False
    sides = [value.content for value in (case.row.target, case.row.bench) if value and type(value.content) is Tensor]
    if len({tensor.max != tensor.max for tensor in sides}) > 1:
        return False  # a pole gives an infinity, and no NaN
    noisy = [parent.operand for parent in case.parents if parent.operand and parent.error and not parent.carried]
    # Elements within one error of zero are about as common as that error is large.
    share = max((x.error for x in noisy if x.deviation.nearest_zero < x.max_abs), default=0.0)
    return bool(share) and deviation.nonfinite_mismatches <= min(most_flips(share, operand.size), operand.size / 100)


def is_size_that_ties_change(case: Case) -> bool:
    """Say whether one axis is a little longer on one side, shortly after integers that were chosen by noisy floats."""
    target, bench = case.row.target.content, case.row.bench and case.row.bench.content
    if type(target) is not Tensor or type(bench) is not Tensor or len(target.shape) != len(bench.shape):
        return False
    noise = max((parent.noise for parent in case.parents if parent.operand is None and not parent.error), default=0.0)
    sizes = [(own, other) for own, other in zip(target.shape, bench.shape, strict=True) if own != other]
    if len(sizes) != 1 or not noise:
        return False
    return abs(sizes[0][0] - sizes[0][1]) <= most_flips(SWAPS_PER_ERROR * noise, sizes[0][1])


def _share_that_may_flip(family: Family, scores: list[Operand], result: Tensor, case: Case) -> float:
    """Return the share of the result's elements that is expected to change with the errors of the scores."""
    error = max((x.error for x in scores), default=0.0)
    if family is Family.SELECTION and not scores:
        return MAX_FLIPPED if case.parents else 0.0  # equal integers, which devices rank in any order
    if family in (Family.SELECTION, Family.OPAQUE, Family.RANDOM) and scores:
        x = max(scores, key=lambda operand: operand.error)
        if case.link is Link.UNTRACED and error < NEGLIGIBLE:
            return 0.0
        # Narrow scores are often exactly equal. Logits lie far from zero, so their error counts against their spread.
        rms = max(error, x.dtype.epsilon / 4 if family is Family.SELECTION else 0.0) * x.scale
        spread = math.sqrt(max(x.scale**2 - x.mean**2, 1e-4 * x.scale**2)) or 1.0
        ranked = max(math.prod(result.shape) * (x.shape[-1] if x.shape else 1) / x.size, 1)
        return min(
            SWAPS_PER_ERROR * rms / spread * max(min(ranked, 256) / 4, 1 if family is Family.SELECTION else 4),
            MAX_FLIPPED,
        )
    steps = max(abs(result.max or 0), abs(result.min or 0), 4) / 4  # with a threshold at each integer
    return min(FLIPS_PER_ERROR * error * (1 if family is Family.COUNT else steps), MAX_FLIPPED)


def most_flips(share: float, count: int) -> float:
    """Return how many of `count` elements rounding may tip, if each is tipped with the probability `share`.

    The number of rare events varies by its own root. One swap is always allowed, unless that is all there is.
    """
    expected = share * count
    return min(expected + 3 * math.sqrt(expected), MAX_FLIPPED * count) + (
        2 if count >= 16 else 1 if count > 4 or expected > 1e-3 else 0
    )


def _is_unordered(case: Case) -> bool:
    call = case.pair.target
    return any(argument_of(call, v) == "sorted" and v.content == Constant("bool", False) for v in call.values)


def _has_same_sum(target: Tensor, bench: Tensor, scores: Operand) -> bool:
    if target.mean is None or bench.mean is None:
        return dtype_of(bench).is_exact
    error = MARGIN * (scores.error + scores.dtype.epsilon)
    return abs(target.mean - bench.mean) <= (math.sqrt(error) if dtype_of(bench).is_exact else error) * abs(
        bench.max or 0
    )


def _is_still_a_ranking(family: Family, scores: list[Operand], target: Tensor, bench: Tensor) -> bool:
    """Say whether a whole sort still gives each index once, as far as the mean of its indices shows."""
    is_sort = family is Family.SELECTION and all(x.shape == bench.shape for x in scores) and dtype_of(bench).is_exact
    if not (is_sort and scores) or target.mean is None or bench.mean is None:
        return True
    return math.isclose(target.mean, bench.mean, rel_tol=1e-2)
