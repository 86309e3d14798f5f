"""Completing a rule's answer: which call it blames, and the reason that it gives."""

from msprobe.comparison.results import Kind, Residual
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.checks import forms
from msprobe.diagnosis.noise.limits import describe_excess
from msprobe.operators.arguments import draws_random_numbers

RECORD_TENSORS = 'record with the task "tensor"'


def undecided(case: Case) -> Judgement:
    assert case.operand
    if case.operand.deviation.estimated:
        remedy = RECORD_TENSORS
    else:
        is_unseen = case.link is Link.UNTRACED or (case.link is Link.RESULT and case.pair.target.is_module)
        remedy = 'record at level "mix"' if is_unseen else "add --replay"
    return Judgement(Outcome.UNDECIDED, f"not decided: {describe_size(case)}; to tell a fault from rounding, {remedy}")


def new_difference(case: Case, judgement: Judgement) -> Judgement:
    """Say which call a difference is laid on, and whether it may be one of form."""
    if case.link is Link.WEIGHT:
        return judgement._replace(kind=judgement.kind if judgement.kind is Kind.SHAPE else Kind.WEIGHTS)
    if case.link is Link.RESULT and case.row.target.is_output and draws_random_numbers(case.pair.target):
        return judgement
    if judgement.outcome is Outcome.FAULT and forms.may_be_another_form(case):
        judgement = judgement._replace(outcome=Outcome.SUSPECT)
    if case.maker:
        return judgement._replace(reason=f"{judgement.reason}; this call's own code made it", culprit=case.maker)
    return blamed_on_other_calls(case, judgement)


def blamed_on_other_calls(case: Case, judgement: Judgement) -> Judgement:
    kind = judgement.kind or Kind.CALLS
    if first := forms.first_computing([pair.target for pair in case.target_calls]):
        reason = f"{judgement.reason}; it comes from calls that only the target makes, of which this is the first"
        return judgement._replace(reason=reason, kind=kind, culprit=first)
    if first := forms.first_computing(case.bench_calls):
        reason = f"{judgement.reason}; the bench's went through {first.name}, a call that the target does not make"
        return judgement._replace(reason=reason, kind=kind)
    return judgement


def describe_own_error(case: Case, side: str, residual: Residual) -> str:
    if not residual.allowed:
        return f"{residual.error:.1%} of the {side}'s values are not what its own inputs give"
    if residual.error <= residual.allowed:
        return f"a part of the {side} is further off what its own inputs give than rounding explains"
    dtype = f" in {case.operand.dtype.name}" if case.operand else ""
    return (
        f"the {side} is {residual.error:.1e} off what its own inputs give, "
        f"where rounding{dtype} explains {residual.allowed:.1e}"
    )


def describe_size(case: Case) -> str:
    assert case.operand and case.limit
    return describe_excess(case.operand, case.limit)
