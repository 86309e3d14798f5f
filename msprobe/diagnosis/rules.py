"""The rules that judge a row whose two tensors differ. The first of `RULES` that answers decides.

A difference is a fault until something explains it. A finding's `rule` is the name of the function that found it.
Each rule's docstring states the situation in which it answers. In any other, it returns None.
"""

import math
from collections.abc import Callable

from msprobe.comparison.results import Evidence, Kind, OwnError, Verdict
from msprobe.diagnosis import control_limits
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.checkpoints.weight_rules import stored_weight
from msprobe.diagnosis.checks import forms, ties
from msprobe.diagnosis.checks.sampled_products import wrong_in_samples
from msprobe.diagnosis.dataflow.traces import UNBOUNDED
from msprobe.diagnosis.judgements import (
    RECORD_TENSORS,
    blamed_on_other_calls,
    describe_own_error,
    describe_size,
    new_difference,
    undecided,
)
from msprobe.diagnosis.tolerances import (
    ADDED_EPSILON,
    AFTER_A_FAULT,
    CANCELLED,
    CLEAR,
    CONTROL_MARGIN,
    CONTROL_WIDEST,
    FORM_ERROR,
    GROSS,
    GROSS_GAIN,
    LARGE_ANGLE_ERROR,
    MARGIN,
    SKETCH_SPREAD,
)
from msprobe.dump.model import UNINITIALIZED, Constant
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

EXPLAINED = Judgement(Outcome.EXPLAINED)
_JUMPING = (Family.STEP, Family.SELECTION)


def uninitialized_memory(case: Case) -> Judgement | None:
    """The tensor comes from `empty`, and nothing has written it yet."""
    call = case.pair.target
    is_empty = family_of(call.operator) is Family.UNINITIALIZED and case.link is Link.RESULT
    # A kernel that the recorder cannot see may have filled it, so it is leftovers only to a call that fills it.
    is_leftover = case.row.target.source == UNINITIALIZED
    if is_empty or (is_leftover and any(value.kept_source == UNINITIALIZED for value in call.values)):
        return Judgement(Outcome.EXCUSED, "not checked: uninitialised memory")
    return None


def plainly_rounding(case: Case) -> Judgement | None:
    """The error is small and within its limit, and nothing else is known. It spares most rows the later rules."""
    operand, limit, row = case.operand, case.limit, case.row
    if operand is None or limit is None or case.mismatch or case.carried or case.doubts or case.other_sources:
        return None
    if row.own_error or row.noise or row.formula_gap is not None or case.target_calls:
        return None
    is_small = operand.rms < LARGE_ANGLE_ERROR and operand.deviation.relative_l2 < GROSS
    return (
        EXPLAINED
        if is_small and operand.judged_rms <= limit.passing and operand.deviation.spike <= limit.spike
        else None
    )


def epsilon_at_another_scale(case: Case) -> Judgement | None:
    """A number is added to a tensor that carries the loss scale, as in `norm + 1e-6`, and is too small to matter."""
    call, operand = case.pair.target, case.operand
    if not (call.may_depend_on_scale and operand and case.link is Link.RESULT) or case.mismatch:
        return None
    has_number = any(value.slot == "input.1" and type(value.content) is Constant for value in call.values)
    is_small = operand.deviation.relative_l2 < ADDED_EPSILON
    return EXPLAINED if is_small and has_number and family_of(call.operator) is Family.ADD else None


def wrong_for_own_inputs(case: Case) -> Judgement | None:
    """One side's result is not what a reference makes of that side's inputs, and the other side's is."""
    own = case.row.own_error
    if (
        own is None
        or own.bench is None
        or case.link is not Link.RESULT
        or (case.mismatch and case.mismatch.kind is Kind.DTYPE)
    ):
        return None
    for side, wrong, right in (("target", own.target, own.bench), ("bench", own.bench, own.target)):
        # A reference that fits neither side says nothing of them.
        if wrong.excess > max(1, CLEAR * right.excess) and (right.excess <= 1 or right.error < wrong.error / 8):
            if case.mismatch and case.mismatch.kind is Kind.NONFINITE:
                is_overflow = wrong.error == math.inf  # which may do no harm
                return (
                    None
                    if is_overflow
                    else Judgement(Outcome.FAULT, case.mismatch.reason, Kind.NONFINITE, own.evidence)
                )
            return Judgement(Outcome.FAULT, describe_own_error(case, side, wrong), evidence=own.evidence)
    return None


def wrong_unmatched_call(case: Case) -> Judgement | None:
    """A call that only the target makes is wrong for its own inputs, by about as much as shows here."""
    for pair in case.target_calls:
        for own in (row.own_error for row in pair.rows if row.own_error):
            error = case.operand.error if case.operand else math.inf
            if own.target.excess > CLEAR and own.target.error / 8 < error:
                reason = f"only the target makes this call, and {describe_own_error(case, 'target', own.target)}"
                return Judgement(Outcome.FAULT, reason, evidence=own.evidence, culprit=pair.target)
    return None


def other_formula(case: Case) -> Judgement | None:
    """The two sides' own calls compute nearly the same function, and yet not the same."""
    gap, operand = case.row.formula_gap, case.operand
    if gap is None or operand is None or not max(operand.dtype.epsilon / 2, 1e-5) < gap < FORM_ERROR:
        return None
    reason = f"from the same inputs and without rounding, the two sides' calls give results {gap:.1e} apart"
    evidence = Evidence.SAMPLES if operand.deviation.estimated else Evidence.REFERENCE
    return blamed_on_other_calls(case, Judgement(Outcome.FAULT, reason, evidence=evidence))


def undefined_elements(case: Case) -> Judgement | None:
    """Both sides are right wherever the result is defined, and differ elsewhere, as in rows that are padding."""
    own = case.row.own_error
    is_large = case.mismatch or (case.operand and case.limit and case.operand.rms > case.limit.passing)
    is_undefined = own and _is_verified(own) and own.target.has_undefined
    if is_large and not _follows_mismatch(case) and (is_undefined or forms.differs_only_in_padding(case)):
        return Judgement(Outcome.EXCUSED, "not checked: it differs only where it is undefined, as in padding")
    return None


def angles_too_large_for_dtype(case: Case) -> Judgement | None:
    """A sine is right for its angles, but one side's narrow dtype has taken whole hundredths from these."""
    operand = case.operand
    if operand is None or operand.rms < LARGE_ANGLE_ERROR or case.carried or not case.pair.target.is_forward:
        return None
    if case.link is not Link.RESULT or family_of(case.pair.target.operator) is not Family.PERIODIC:
        return None
    angles = next((parent.operand for parent in case.parents if parent.operand and parent.is_mixed), None)
    if angles is None or operand.error < MARGIN * angles.error:
        return None
    reason = (
        f"relative error {operand.deviation.relative_l2:.1e}: its angles reach {angles.deviation.peak:.3g}, "
        "and one side computed them, or their factors, in a dtype that is too narrow for that"
    )
    return Judgement(Outcome.FAULT, reason, Kind.PRECISION)


def more_than_an_argument_explains(case: Case) -> Judgement | None:
    """An argument is nearly the same on both sides, and yet the result is wholly different."""
    if not case.operand or case.operand.error < GROSS or _is_verified(case.row.own_error):
        return None
    for cause, _ in case.carried:
        if cause.kind is Kind.ARGUMENT and cause.call is case.pair.target and cause.row.bench:
            target, bench = cause.row.target.content, cause.row.bench.content
            if type(target) is Constant and type(bench) is Constant and forms.are_nearly_equal(target, bench):
                return Judgement(Outcome.FAULT, describe_size(case))
    return None


def after_arguments_in_other_forms(case: Case) -> Judgement | None:
    """Arguments that might have meant the same, such as a mask and a flag, lead to other results."""
    if not case.doubts or _follows_mismatch(case):
        return None
    if case.mismatch:
        reason = case.mismatch.reason if case.mismatch.kind else None
    else:
        slack = AFTER_A_FAULT if _shows_a_cause(case) else 1.0
        is_beyond = (
            case.operand and case.limit and case.operand.rms > slack * min(case.limit.failing, GROSS * case.limit.scale)
        )
        reason = describe_size(case) if is_beyond else None
    outcome = (
        Outcome.FAULT if case.operand and not case.mismatch and case.operand.error < FORM_ERROR else Outcome.SUSPECT
    )
    return Judgement(outcome, f"{case.doubts[0]}; {reason}", Kind.ARGUMENT) if reason else None


def after_a_mismatch(case: Case) -> Judgement | None:
    """After other indices, another shape, a NaN or another argument, any error may follow."""
    if not _follows_mismatch(case):
        return None
    is_nonfinite = case.mismatch and case.mismatch.kind is Kind.NONFINITE
    if not is_nonfinite or any(cause.verdict is not Verdict.WARNING for cause, _ in case.carried):
        return EXPLAINED
    # A tie can move the -inf of a mask to another place, but does not make a NaN.
    if all(cause.rule == "tipped_by_rounding" for cause, _ in case.carried) and ties.holds_nan(case.row):
        return None
    had_nonfinite = any(parent.operand and parent.operand.deviation.nonfinite_mismatches for parent in case.parents)
    return EXPLAINED if had_nonfinite or ties.only_places_infinities(case) else None


def after_a_cause_by_an_unrecorded_path(case: Case) -> Judgement | None:
    """No recorded call gave this tensor, and one shortly before it differs by enough to account for it."""
    return EXPLAINED if _shows_a_cause(case) and case.link is Link.UNTRACED and not case.mismatch else None


def tipped_by_rounding(case: Case) -> Judgement | None:
    """Rounding tipped a comparison, a ranking or a kink, which changes the result by far more than rounding."""
    if ties.may_have_crossed_a_kink(case) and (case.row.own_error is None or _samples_agree(case)):
        return EXPLAINED if _shows_a_cause(case) else undecided(case)
    is_step = family_of(case.pair.target.operator) in _JUMPING and case.link is Link.RESULT
    if not ((case.mismatch and case.mismatch.kind is None) or (is_step and not case.mismatch)):
        return None
    if case.operand and case.limit and case.operand.rms <= case.limit.passing:
        return None
    own = case.row.own_error
    if own and _is_verified(own):
        # With equal inputs only a ranking has a choice, among equal scores.
        is_ranking = family_of(case.pair.target.operator) is Family.SELECTION
        if not (is_ranking or any(parent.error for parent in case.parents)):
            return None
        reason: str | None = "rounding tipped a tie: each side is right for its own inputs"
    else:
        reason = ties.describe_possible_ties(case)
    if reason is None:
        return None
    return EXPLAINED if _shows_a_cause(case) else Judgement(Outcome.EXCUSED, reason, evidence=own and own.evidence)


def infinite_at_a_pole(case: Case) -> Judgement | None:
    """Rounding has moved a divisor onto zero, or next to it. `CauseTracker` makes this an error if it spreads."""
    if case.mismatch and ties.is_at_a_pole(case):
        reason = f"{case.mismatch.reason}, where rounding decides how close to zero an input comes"
        return Judgement(Outcome.EXCUSED, reason, Kind.NONFINITE)
    return None


def size_after_unseen_ties(case: Case) -> Judgement | None:
    """Statistics miss a router's tipped choices, which then give an expert a few rows more or less."""
    if case.mismatch and case.link is Link.UNTRACED and ties.is_size_that_ties_change(case):
        reason = f"not decided: {case.mismatch.reason}, as after choices that rounding tipped; {RECORD_TENSORS}"
        return Judgement(Outcome.EXCUSED, reason)
    return None


def mismatch(case: Case) -> Judgement | None:
    """Other shapes, integers or checksums, or NaN on one side."""
    if case.mismatch is None:
        return None
    kind, reason = case.mismatch
    is_dtype_or_shape = kind in (Kind.SHAPE, Kind.DTYPE)
    if not is_dtype_or_shape and any(cause.verdict is Verdict.ERROR for cause, _ in case.carried):
        return EXPLAINED
    may_end = kind is Kind.SHAPE or (kind is Kind.NONFINITE and forms.is_narrow_overflow(case))
    return new_difference(case, Judgement(Outcome.SUSPECT if may_end else Outcome.FAULT, reason, kind))


def right_for_own_inputs(case: Case) -> Judgement | None:
    """A reference reproduces each side's result from that side's inputs, so the call adds nothing but rounding."""
    own = case.row.own_error
    return EXPLAINED._replace(evidence=own.evidence) if own and _is_verified(own) else None


def reads_another_tensor(case: Case) -> Judgement | None:
    """The edges show that the two sides read the results of different calls, and these differ by more than noise."""
    operand = case.operand
    if not (case.other_sources and operand) or case.carried:
        return None
    if operand.error <= MARGIN * max(parent.error for parent in case.parents) + operand.dtype.epsilon:
        return None
    target, bench = case.other_sources
    reason = f"relative error {operand.deviation.relative_l2:.1e}: the target reads {target}, and the bench {bench}"
    return new_difference(case, Judgement(Outcome.FAULT, reason, Kind.DATA))


def gross_error(case: Case) -> Judgement | None:
    """The error is 20% or more. No limit that is so wide gives a pass, and no margin excuses it."""
    operand, limit = case.operand, case.limit
    assert operand and limit
    if operand.deviation.relative_l2 < GROSS or _shows_a_cause(case):
        return None
    expected = limit.inherited + limit.rounding
    if operand.rms <= limit.passing and _has_cancelled(case):
        return EXPLAINED
    is_scaled = abs(operand.deviation.gain - 1) > GROSS_GAIN and expected < 0.4 * operand.scale and operand.size >= 16
    if not _samples_agree(case) and (is_scaled or operand.rms > 3 * expected) and operand.rms > limit.worst:
        return new_difference(case, Judgement(Outcome.FAULT, describe_size(case)))
    return undecided(case) if operand.rms <= limit.failing else None


def more_than_a_cause_explains(case: Case) -> Judgement | None:
    """The error is gross, and an earlier tie, fault or accepted difference is too small to account for it."""
    operand, limit, call = case.operand, case.limit, case.pair.target
    assert operand and limit
    if not (call.is_forward and _shows_a_cause(case) and case.link in (Link.RESULT, Link.OTHER_CALLS)):
        return None
    if operand.deviation.relative_l2 < GROSS or operand.rms <= limit.failing or _samples_agree(case):
        return None
    return new_difference(case, Judgement(Outcome.FAULT, describe_size(case)))


def beyond_control(case: Case) -> Judgement | None:
    """The error clearly exceeds that of a control in the same tensor, and the errors of the call's inputs did not."""
    allowed = control_limits.tighter_limit(case) if case.row.noise and not _samples_agree(case) else None
    if allowed is None or case.operand is None or case.operand.rms <= allowed:
        return None
    reason = control_limits.describe_excess_over_control(case)
    return new_difference(case, Judgement(Outcome.FAULT, reason, evidence=Evidence.CONTROL))


def within_control(case: Case) -> Judgement | None:
    """The error is beyond the derived limit, but a control has one of that size too, and in another direction."""
    operand, limit, noise = case.operand, case.limit, case.row.noise
    if not (operand and limit and noise) or operand.rms > (control_limits.wider_limit(case) or 0.0):
        return None
    spike = max(limit.spike, min(CONTROL_MARGIN * noise.deviation.spike, CONTROL_WIDEST * limit.spike))
    return EXPLAINED._replace(evidence=Evidence.CONTROL) if operand.deviation.spike <= spike else None


def within_limit(case: Case) -> Judgement | None:
    """The errors of the tensors that it comes from, and its own rounding, account for it."""
    operand, limit = case.operand, case.limit
    assert operand and limit
    slack = AFTER_A_FAULT if _shows_a_cause(case) else 1.0
    # Parts of a gradient are often zero but for rounding, as the first token's query is under a causal mask. Where
    # autograd has only rearranged or joined gradients, such parts can come to lie together and look like a fault.
    is_rearranged = not case.pair.target.is_forward and case.link is not Link.RESULT
    error = operand.rms if is_rearranged else operand.judged_rms
    explained = case.row.own_error.explained * operand.scale if case.row.own_error and _samples_agree(case) else 0.0
    spike = operand.deviation.spike
    if error <= slack * max(limit.passing, SKETCH_SPREAD * explained) and spike <= slack * limit.spike:
        return EXPLAINED
    if error <= slack * max(limit.failing, MARGIN * explained) and spike <= slack * CLEAR * limit.spike:
        return EXPLAINED if slack > 1 else undecided(case)
    return None


def beyond_limit(case: Case) -> Judgement:
    """Nothing explains it."""
    return new_difference(case, Judgement(Outcome.FAULT, describe_size(case)))


RULES: tuple[Callable[[Case], Judgement | None], ...] = (
    stored_weight,
    uninitialized_memory,
    wrong_in_samples,
    plainly_rounding,
    epsilon_at_another_scale,
    wrong_for_own_inputs,
    wrong_unmatched_call,
    other_formula,
    undefined_elements,
    angles_too_large_for_dtype,
    more_than_an_argument_explains,
    after_arguments_in_other_forms,
    after_a_mismatch,
    after_a_cause_by_an_unrecorded_path,
    tipped_by_rounding,
    infinite_at_a_pole,
    size_after_unseen_ties,
    mismatch,
    right_for_own_inputs,
    reads_another_tensor,
    gross_error,
    more_than_a_cause_explains,
    beyond_control,
    within_control,
    within_limit,
    beyond_limit,
)


def judge(case: Case) -> tuple[str, Judgement]:
    """Return the name of the first rule that answers, and its answer."""
    for rule in RULES:
        if judgement := rule(case):
            return rule.__name__, judgement
    raise AssertionError("the last rule always answers")


def _has_cancelled(case: Case) -> bool:
    """Say whether it is a sum, or a view of one, of which nothing but rounding is left on either side."""
    assert case.operand and case.limit
    operand, limit = case.operand, case.limit
    if case.link is Link.VIEW:
        sums = [parent for parent in case.parents if parent.operand and parent.error < CANCELLED * parent.operand.error]
        return len(sums) == len(case.parents) > 0
    return operand.scale < 2 * limit.passing and max(operand.scale, operand.rms) < CANCELLED * limit.scale


def _is_verified(own: OwnError | None) -> bool:
    return bool(own and own.evidence is not Evidence.SAMPLES and _both_fit(own))


def _samples_agree(case: Case) -> bool:
    own = case.row.own_error
    return bool(own and own.evidence is Evidence.SAMPLES and _both_fit(own))


def _both_fit(own: OwnError) -> bool:
    return own.bench is not None and own.target.excess <= 1 and own.bench.excess <= 1


def _follows_mismatch(case: Case) -> bool:
    return bool(case.carried) and any(parent.error == UNBOUNDED and parent.carried for parent in case.parents)


def _shows_a_cause(case: Case) -> bool:
    """Say whether a tensor that this one comes from differs by more than its noise."""
    return bool(case.carried) and any(parent.carried and parent.error > CLEAR * parent.noise for parent in case.parents)
