"""Differences that may have come from a rank or a step whose table the gate was not given."""

import re
from collections.abc import Collection

from msprobe.comparison.results import Cause, Kind, Table, Verdict
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.tolerances import GROSS
from msprobe.dump.model import Constant, Role
from msprobe.operators.arguments import is_weight
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

# A bias starts at zero, and Adam gives it whole steps even where its gradient is all rounding. Ten steps at 1e-3.
_BIAS_DRIFT = 0.01
_OTHER_RANKS = "another rank may have sent it, so gate the tables of all ranks together"
_EARLIER_STEP = "an update may have caused it, so gate the table of the step before too, in folders such as step0"


def defer_to_absent_tables(table: Table, ranks: Collection[int | None], has_earlier_step: bool) -> None:
    """Turn into a warning each fault that a missing rank or step may explain, unless its error is very large.

    `ranks` are those whose tables were given.
    """
    lacks_ranks = len(ranks) < 2 or not _ranks_in_groups(table) <= set(ranks)
    lacks_step = not has_earlier_step and _follows_an_update(table)
    for cause in table.causes:
        if cause.verdict is not Verdict.ERROR:
            continue
        if lacks_ranks and _may_come_from_a_peer(cause):
            _leave_undecided(cause, _OTHER_RANKS)
        elif lacks_step and _may_come_from_an_update(cause):
            _leave_undecided(cause, _EARLIER_STEP)
    for row in table.rows():
        if row.cause and not row.unreadable:
            row.verdict = row.cause.verdict


def _leave_undecided(cause: Cause, remedy: str) -> None:
    cause.verdict = Verdict.WARNING
    cause.row.reason = cause.reason = f"not decided: {cause.reason}; {remedy}"


def _may_come_from_a_peer(cause: Cause) -> bool:
    """Say whether it may have been received: by a collective, or as the first input of a later pipeline stage."""
    begins_a_stage = bool(cause.place.rank) and cause.position == 0 and cause.row.target.role is Role.INPUT
    is_received = family_of(cause.call.operator) is Family.COLLECTIVE or (begins_a_stage and cause.call.is_module)
    operand = operand_of(cause.row)
    return is_received and operand is not None and not operand.deviation.nonfinite_mismatches and operand.error < GROSS


def _may_come_from_an_update(cause: Cause) -> bool:
    operand = operand_of(cause.row)
    if cause.kind is not Kind.WEIGHTS or operand is None or operand.deviation.nonfinite_mismatches:
        return False
    return operand.error < GROSS or (len(operand.shape) < 2 and operand.max_abs < _BIAS_DRIFT)


def _follows_an_update(table: Table) -> bool:
    """Say whether an update came before. Without a step number the weights tell: after one, most of them differ."""
    if table.place.step is not None:
        return table.place.step > 0
    rows = (row for pair in table.calls for row in pair.rows if is_weight(pair.target, row.target))
    errors = [operand.rms for operand in map(operand_of, rows) if operand]
    return sum(map(bool, errors)) > max(len(errors) / 2, 1)


def _ranks_in_groups(table: Table) -> set[int]:
    contents = {row.target.content for row in table.rows() if type(row.target.content) is Constant}
    groups = (str(each.value) for each in contents if type(each) is Constant and each.type.endswith("ProcessGroup"))
    return {int(rank) for group in groups for rank in re.findall("[0-9]{1,9}", group)}
