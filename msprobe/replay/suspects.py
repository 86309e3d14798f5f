"""`compare --replay`: each suspect is computed again from each side's own inputs, free of upstream error."""

from pathlib import Path

from msprobe.comparison.results import Table, Verdict
from msprobe.core.errors import UserError
from msprobe.dump.model import Call, Format, Mode
from msprobe.replay.calls import RecordedCall, read_calls
from msprobe.replay.outcomes import PhaseCheck, Status
from msprobe.replay.workers import Replayer

_REPLAYED = 20  # of each table's causes


def replay_suspects(table: Table, replayer: Replayer) -> None:
    """Set `replay` on each cause of the table that is an error, and `wrong_side` where the replay shows it."""
    errors = [cause for cause in table.causes if cause.verdict is Verdict.ERROR]
    causes = errors[:_REPLAYED]
    if not (causes and table.target and table.bench):
        return
    for cause in errors[_REPLAYED:]:
        cause.replay = f"not replayed: only the first {_REPLAYED} suspects of a table are"
    partners = {pair.target.name: pair.bench for pair in table.calls}
    suspects = [cause.call for cause in causes]
    ours = _checks(table, table.target, list(suspects), replayer)
    theirs = _checks(table, table.bench, [partners.get(call.name) for call in suspects], replayer)
    for cause, own, other in zip(causes, ours, theirs, strict=True):
        cause.wrong_side, cause.replay = _conclusion(own, other)


def _checks(table: Table, path: Path, suspects: list[Call | None], replayer: Replayer) -> list[PhaseCheck]:
    def skipped(reason: str) -> PhaseCheck:
        return PhaseCheck(remark=(Status.SKIP, reason))

    if table.place.format is not Format.RECORDS or table.mode is not Mode.TENSOR:
        return [skipped('it needs dumps of the task "tensor"') for _ in suspects]
    try:
        recorded: dict[tuple[str, int], RecordedCall] = {(c.operator, c.number): c for c in read_calls(path)[1]}
    except UserError as error:
        return [skipped(error.cause) for _ in suspects]
    found = [recorded.get((call.operator, call.number)) if call else None for call in suspects]
    checks = replayer.check(list(filter(None, found)))
    absent = skipped("only API calls can be replayed; record at level mix")
    return [
        next(checks).get(call.phase, absent) if call and own else absent
        for call, own in zip(suspects, found, strict=True)
    ]


def _conclusion(target: PhaseCheck, bench: PhaseCheck) -> tuple[str | None, str]:
    is_wrong = [check.status is Status.ERROR and bool(check.outputs) for check in (target, bench)]
    is_right = [check.status in (Status.PASS, Status.WARNING) for check in (target, bench)]
    if all(is_wrong):
        return "both", f"both sides are wrong for their own inputs; the target's {target.reason}"
    if is_wrong[0]:
        return (
            "target",
            f"the target is wrong for its own inputs{', and the bench right' * is_right[1]}: {target.reason}",
        )
    if is_wrong[1]:
        return "bench", f"the bench is wrong for its own inputs{', and the target right' * is_right[0]}: {bench.reason}"
    if target.status is Status.WARNING:
        return "neither", f"no kernel is at fault: the target's {target.reason}"
    if all(is_right):
        return "neither", "no kernel is at fault: each side is right for its own inputs"
    if is_right[0]:
        return None, f"the target is right for its own inputs; the bench was not replayed: {bench.reason}"
    return None, f"not replayed: {target.reason}"
