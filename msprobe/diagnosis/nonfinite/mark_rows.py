"""Giving verdicts to the rows of one dump, from what the search for NaN and infinities found in it."""

from collections.abc import Sequence

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import Cause, Evidence, Kind, Table, Verdict
from msprobe.diagnosis.nonfinite.kinds import INF, NAN, NONE, NonFiniteKinds, kinds_of_values
from msprobe.diagnosis.nonfinite.search_dump import Anomaly
from msprobe.dump.model import Call, Malformed, Role, Tensor, Value
from msprobe.operators.arguments import is_ignored
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


def mark_nonfinite_rows(table: Table, anomalies: Sequence[Anomaly]) -> None:
    """Make a cause of each anomaly of this table, and from the step of the first on, fail each row with NaN or inf."""
    steps = [anomaly.file.step or 0 for anomaly in anomalies if not anomaly.is_minus_inf]
    has_begun = bool(steps) and min(steps) <= (table.place.step or 0)
    own = {anomaly.origin.call.name: anomaly for anomaly in anomalies if anomaly.file.path == table.target}
    for position, pair in enumerate(causal_order(table.calls)):
        call = pair.target
        for row in pair.rows:
            if type(tensor := row.target.content) is Malformed or (type(tensor) is Tensor and _lacks_extremes(tensor)):
                row.verdict, row.reason = Verdict.WARNING, "not checked: it has no max and min"
            elif has_begun and type(tensor) is Tensor and (kinds := _kinds_that_count(call, row.target)):
                row.verdict, row.reason = Verdict.ERROR, f"it holds {kinds}"
        if anomaly := own.get(call.name):
            row = next(row for row in pair.rows if row.target.slot == anomaly.origin.value.slot)
            row.verdict = Verdict.WARNING if anomaly.is_minus_inf else Verdict.ERROR
            row.reason = f"it {anomaly.origin.describe()}"
            row.cause = Cause(table.place, position, call, row, Kind.NONFINITE, row.reason, row.verdict)
            row.cause.evidence = Evidence.STATISTICS
            table.causes.append(row.cause)


def _lacks_extremes(tensor: Tensor) -> bool:
    return (tensor.max is None or tensor.min is None) and 0 not in tensor.shape


def _kinds_that_count(call: Call, value: Value) -> NonFiniteKinds:
    """Leave out -inf, which is mostly a mask, and memory that nothing has written or that the call does not read."""
    kinds = kinds_of_values([value]) & (NAN | INF)
    if not kinds or family_of(call.operator) is Family.UNINITIALIZED:
        return NONE
    return kinds if value.role is Role.OUTPUT or not is_ignored(call, value) else NONE
