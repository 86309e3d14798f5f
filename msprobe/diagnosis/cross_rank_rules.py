"""Judging a rank's rows by what the other ranks of its step have shown."""

from msprobe.comparison.results import Cause, Evidence, Kind, Row
from msprobe.diagnosis import rules
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.checks.one_sided import fail_together
from msprobe.diagnosis.cross_rank import CrossRankErrors
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, carried_from
from msprobe.dump.model import Call, Role
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, mixes_ranks

_DRIFTED_REPLICA = "drifted_replica"


def may_be_sent(call: Call, row: Row) -> bool:
    """Say whether another rank may receive this tensor: a send's input, or an outermost module's result."""
    if call.is_module:
        return call.parent is None and row.target.role is Role.OUTPUT
    is_send = family_of(call.operator) is Family.COLLECTIVE and not mixes_ranks(call.operator)
    return is_send and row.target.role is Role.INPUT


def may_mix_ranks(case: Case, sides: Sides) -> bool:
    """Say whether a collective that has no record may have had a part in the tensor."""
    if case.link is Link.WEIGHT:
        return False
    is_unseen = case.pair.target.is_module or case.link is not Link.RESULT
    return is_unseen or any(dump.has_dtensors for dump in sides.dumps or ())


def judge_by_other_ranks(case: Case, judgement: Judgement, peers: CrossRankErrors) -> Judgement:
    """Explain a doubtful row by the same row of another part of the model, or else return `judgement`."""
    if judgement.kind is Kind.UPDATE or judgement.evidence in (Evidence.REFERENCE, Evidence.REPLAY):
        return judgement  # it is wrong for its own inputs
    peers.has_open_question |= judgement.outcome is not Outcome.UNDECIDED
    error = case.operand.error if case.operand and not case.mismatch else UNBOUNDED
    if shown := peers.find_shown(case.row, error):
        case.parents = [*case.parents, shown]
        case.carried = carried_from(case.parents)
        return rules.EXPLAINED
    return judgement


def judge_hidden_drift(sides: Sides, peers: CrossRankErrors, earlier_cause: Cause | None) -> None:
    """Fail the weights whose replicas lie apart although each has passed. One finding stands for all ranks."""
    table = sides.table
    if not (drifted := list(peers.replicas.find_hidden_drift(table))):
        return
    positions = {id(pair): position for position, pair in enumerate(sides.calls)}
    rows = [(positions[id(shared.pair)], shared.pair, shared.row) for shared, _ in drifted]
    if cause := earlier_cause or peers.shared_cause(_DRIFTED_REPLICA):
        for _, _, row in rows:
            cause.inherit(row, table.place)
        return
    first, distance = drifted[0]
    reason = f"its replicas lie {distance:.1e} apart; {peers.replicas.describe_drift(first.row)}"
    fail_together(sides, rows, Kind.WEIGHTS, reason, _DRIFTED_REPLICA)
    peers.share_cause(table.causes[-1])
