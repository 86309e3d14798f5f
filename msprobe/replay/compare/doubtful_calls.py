"""`compare --replay`, before judging: PyTorch measures the own error of the calls that no NumPy reference decided."""

import math

from msprobe.comparison.results import CallPair, Evidence, OwnError, Residual, Row
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.limits import limit_of_result
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.noise.slopes import call_tensors
from msprobe.diagnosis.own_error.doubtful_rows import is_in_doubt
from msprobe.dump.model import Mode, Phase, Role
from msprobe.operators.arguments import draws_random_numbers
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of, is_view
from msprobe.replay.compare.pair_replayer import PairReplayer
from msprobe.replay.outcomes import CallCheck, Status

MAX_CALLS = 200  # of each table: one takes up to seven runs in float64 on each side
_NEVER_REPEATED = (Family.COLLECTIVE, Family.UNINITIALIZED)


def replay_doubtful_calls(sides: Sides, replayer: PairReplayer) -> None:
    """Set `own_error` in the doubtful results that can be replayed on both sides, the most doubtful first."""
    table = sides.table
    if not table.can_be_replayed or table.mode is not Mode.TENSOR:
        return
    doubtful = [
        (pair, rows) for pair in sides.calls if _can_replay_decide(pair) and (rows := _undecided_rows(sides, pair))
    ]
    if len(doubtful) > MAX_CALLS:
        doubtful.sort(key=lambda entry: -max(_share_of_limit(sides, entry[0], row) for row in entry[1]))
        table.summary.notes.append(
            f"--replay checked only the {MAX_CALLS:,} most doubtful calls of a table, and limits judged the others; "
            'to replay those, record fewer calls with "scope" or "list"'
        )
        del doubtful[MAX_CALLS:]
    checks = replayer.check(table, [(pair.target, pair.bench) for pair, _ in doubtful])
    for (pair, rows), (target_check, bench_check) in zip(doubtful, checks, strict=True):
        for row in rows:
            assert row.bench
            target = _find_residual(target_check, pair.target.phase, row.target.slot)
            bench = _find_residual(bench_check, pair.target.phase, row.bench.slot)
            if target and bench:
                row.own_error = OwnError(Evidence.REPLAY, target, bench)


def _can_replay_decide(pair: CallPair) -> bool:
    """Say whether both sides compute the same fixed function of their inputs. Only then can a replay clear them."""
    target, bench = pair.target, pair.bench
    if bench is None or target.is_module or target.phase not in (Phase.FORWARD, Phase.BACKWARD):
        return False
    if target.may_depend_on_scale:  # each side would be right for its own scale
        return False
    if is_view(target.operator) or family_of(target.operator) in _NEVER_REPEATED:
        return False
    is_random = target.phase is Phase.FORWARD and draws_random_numbers(target)
    return not is_random and common_name(target.operator) == common_name(bench.operator)


def _undecided_rows(sides: Sides, pair: CallPair) -> list[Row]:
    results = (row for row in pair.rows if row.target.role is Role.OUTPUT and not _is_decided(row.own_error))
    return [row for row in results if is_in_doubt(sides, pair, row)]


def _is_decided(own: OwnError | None) -> bool:
    """Say whether a NumPy reference has judged the call: it fits a side, or exactly one if it used only samples."""
    if own is None or own.bench is None:
        return False
    fitting = sum(side.excess <= 1 for side in (own.target, own.bench))
    return fitting == 1 if own.evidence is Evidence.SAMPLES else fitting > 0


def _share_of_limit(sides: Sides, pair: CallPair, row: Row) -> float:
    """Return a result's error as a multiple of the most that would pass."""
    operand = operand_of(row)
    if operand is None or operand.deviation.nonfinite_mismatches:
        return math.inf
    tensors = call_tensors(pair, sides.forward_of(pair), operand_of, sides.reduced_precision(pair.target))
    passing = limit_of_result(tensors, operand).passing
    return operand.rms / passing if passing else math.inf


def _find_residual(check: CallCheck, phase: Phase, slot: str) -> Residual | None:
    if phase is Phase.BACKWARD and check[Phase.FORWARD].status is Status.ERROR:
        return None  # a right backward that starts from the wrong results of its forward would look wrong too
    return next((output.residual for output in check[phase].outputs if output.slot == slot), None)
