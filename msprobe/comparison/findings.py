"""From causes to what a person reads: each with a kind and a message, the likeliest first."""

import math
from collections.abc import Iterable

from msprobe.comparison.operators import Family, family_of
from msprobe.comparison.results import Cause, Finding, Kind, Table, Verdict
from msprobe.dump.frames import user_frame
from msprobe.dump.model import Call, Phase, Role

MAX_FINDINGS = 100


def describe_causes(table: Table) -> None:
    """Give each cause its kind and its enclosing modules, and a backward call the stack of its forward."""
    if not table.causes:
        return
    calls = {pair.target.name: pair.target for pair in table.calls}
    forwards = {(call.operator, call.number): call for call in calls.values() if call.phase is Phase.FORWARD}
    for cause in table.causes:
        cause.kind = cause.kind or _kind(cause)
        forward = forwards.get((cause.call.operator, cause.call.number), cause.call)
        cause.stack = cause.call.stack or forward.stack
        cause.modules = _enclosing(forward, calls)


def rank_findings(causes: Iterable[Cause]) -> list[Finding]:
    """The first step first; within it the earliest call, but differences without any effect last."""
    faults = sorted(
        (cause for cause in causes if cause.verdict is Verdict.ERROR),
        key=lambda c: (c.place.step or 0, c.kind is Kind.ARGUMENT and _is_idle(c), c.position, c.place.rank or 0),
    )
    first_of_call = {(cause.place, cause.call.name): cause for cause in reversed(faults)}
    return [_finding(cause) for cause in faults if first_of_call[cause.place, cause.call.name] is cause][:MAX_FINDINGS]


def _is_idle(cause: Cause) -> bool:
    return not cause.inherited_rows and cause.row.target.role is not Role.OUTPUT


def _finding(cause: Cause) -> Finding:
    row, frame = cause.row, user_frame(cause.stack)
    error = row.deviation.relative_l2 if row.deviation and row.allowed is not None else math.inf
    return Finding(
        call=cause.call.name,
        row=row.target.name,
        rank=cause.place.rank or 0,
        step=cause.place.step or 0,
        kind=cause.kind or Kind.UNEXPLAINED,
        message=f"{row.target.slot}: {cause.reason}" if row.target.slot else cause.reason,
        source=str(frame) if frame else None,
        stack=cause.stack,
        modules=cause.modules,
        error_in=cause.handed,
        error_out=error if math.isfinite(error) else None,
        allowed=row.allowed,
        inherited_rows=cause.inherited_rows,
    )


def _kind(cause: Cause) -> Kind:
    if cause.call.phase in (Phase.BACKWARD, Phase.PARAMETER_GRADIENTS):
        return Kind.GRADIENT
    if cause.row.target.role is not Role.OUTPUT:
        return Kind.DATA
    return Kind.RANDOM_STATE if family_of(cause.call.operator) is Family.RANDOM else Kind.UNEXPLAINED


def _enclosing(call: Call, calls: dict[str, Call]) -> tuple[str, ...]:
    chain: list[str] = []
    parent = call.parent
    while parent is not None and parent not in chain:
        chain.append(parent)
        parent = calls[parent].parent if parent in calls else None
    return tuple(reversed(chain))
