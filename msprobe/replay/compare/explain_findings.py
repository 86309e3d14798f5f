"""`compare --replay`, after judging: replaying the call of each finding, to say which side is wrong."""

from msprobe.comparison.results import Cause, Evidence, Kind, Table, Verdict
from msprobe.replay.compare.pair_replayer import PairReplayer
from msprobe.replay.outcomes import PhaseCheck, Status

_MAX_CAUSES = 20  # causes of each table, not counting those that a replay found


def replay_suspects(table: Table, replayer: PairReplayer) -> None:
    """Set `replay` on each cause of the table that is an error, and `wrong_side` where the replay shows it."""
    causes = []
    for number, cause in enumerate(cause for cause in table.causes if cause.verdict is Verdict.ERROR):
        if cause.kind is Kind.UPDATE:
            cause.replay = "not replayed: the optimizer's step is no recorded call"
        elif number < _MAX_CAUSES or cause.evidence is Evidence.REPLAY:
            causes.append(cause)
        else:
            cause.replay = f"not replayed: only the first {_MAX_CAUSES} suspects of a table are"
    partners = {pair.target.name: pair.bench for pair in table.calls} if causes else {}
    checks = replayer.check(table, [(cause.call, partners.get(cause.call.name)) for cause in causes])
    for cause, (target, bench) in zip(causes, checks, strict=True):
        cause.wrong_side, cause.replay = _find_wrong_side(target[cause.call.phase], bench[cause.call.phase])
        if cause.wrong_side == "neither" and (side := _wrong_side_by_numpy_reference(cause)):
            cause.wrong_side = side
            cause.replay = f"the {side} is within a replay's limit, which is wider than that of the NumPy reference"
    replayer.forget(table)


def _wrong_side_by_numpy_reference(cause: Cause) -> str | None:
    own = cause.row.own_error
    if own is None or own.bench is None or (own.target.excess > 1) == (own.bench.excess > 1):
        return None
    return "target" if own.target.excess > 1 else "bench"


def _find_wrong_side(target: PhaseCheck, bench: PhaseCheck) -> tuple[str | None, str]:
    """Return the side that is wrong (None if that is unknown), and a sentence that explains it."""
    is_wrong = [check.status is Status.ERROR and bool(check.outputs) for check in (target, bench)]
    is_right = [check.status in (Status.PASS, Status.WARNING) for check in (target, bench)]
    if all(is_wrong):
        return "both", f"both sides are wrong for their own inputs; the target's {target.reason}"
    if is_wrong[0]:
        other = ", and the bench right" if is_right[1] else ""
        return "target", f"the target is wrong for its own inputs{other}: {target.reason}"
    if is_wrong[1]:
        other = ", and the target right" if is_right[0] else ""
        return "bench", f"the bench is wrong for its own inputs{other}: {bench.reason}"
    if target.status is Status.WARNING:
        return "neither", f"no kernel is at fault: the target's {target.reason}"
    if all(is_right):
        return "neither", "no kernel is at fault: each side is right for its own inputs"
    if is_right[0]:
        return None, f"the target is right for its own inputs; the bench was not replayed: {bench.reason}"
    return None, f"not replayed: {target.reason}"
