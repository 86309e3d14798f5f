"""Making the findings of a logical run speak of its layout: the fault that the pieces show, the rank and the group."""

from msprobe.comparison.arrange.assembly import Assembly, LogicalValue
from msprobe.comparison.results import Cause, Table, Verdict
from msprobe.core.text import as_ranges
from msprobe.diagnosis.checks.one_sided import fail_together
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.tolerances import COLLAPSE


def judge_proven_faults(sides: Sides) -> None:
    """Fail what is wrong although the two sides' tensors agree up to rounding: other batches, and drifted replicas."""
    if not sides.table.summary.layouts or any(cause.verdict is Verdict.ERROR for cause in sides.table.causes):
        return
    for position, pair in enumerate(sides.calls):
        for row in pair.rows:
            fault = row.target.assembly.fault if type(row.target) is LogicalValue and row.target.assembly else None
            if fault and fault.is_proven and row.verdict is not Verdict.ERROR:
                fail_together(sides, [(position, pair, row)], fault.kind, fault.reason, "judge_proven_faults")
                return


def explain_by_layout(table: Table) -> None:
    """Add to each cause what its pieces show, once the pattern of its error is known."""
    calls = {id(row): pair.target for pair in table.calls for row in pair.rows} if table.summary.layouts else {}
    for cause in table.causes if calls else ():
        value = cause.row.target
        if cause.call.operator.startswith("Module.root.") and cause.call.is_module:
            cause.call = calls[id(cause.row)]  # the call that reads it says more than the whole model does
        if type(value) is not LogicalValue or value.assembly is None or cause.verdict is not Verdict.ERROR:
            continue
        assembly = value.assembly
        if (fault := assembly.fault) and fault.reason not in cause.reason:
            cause.kind, cause.call, cause.pattern = fault.kind, fault.culprit or cause.call, None
            cause.reason = f"{fault.reason}; {cause.reason}"
        if ranks := _wrong_ranks(cause, assembly):
            cause.place, cause.ranks = cause.place._replace(rank=ranks[0]), ranks
        if ranks and assembly.group:
            where = as_ranges("rank", ranks)
            cause.reason += f" (on {where})" if where == assembly.group else f" (on {where}, in {assembly.group})"
        cause.row.reason = cause.reason


def _wrong_ranks(cause: Cause, assembly: Assembly) -> tuple[int, ...]:
    """Row sums cannot tell which of the ranks that share the features is wrong. The map of a measured error can."""
    found, deviation = cause.error_map, cause.row.deviation
    if not (found and deviation and assembly.column_ranks) or len(found.shape) != 2 or min(found.shape) == 1:
        return assembly.wrong_ranks
    errors = [max(column) for column in zip(*found.cells, strict=True)]
    wrong = [number * found.column_step for number, error in enumerate(errors) if error > max(errors) / COLLAPSE]
    ranks = {
        rank
        for columns, rank in assembly.column_ranks
        if any(start < columns.stop and columns.start < start + found.column_step for start in wrong)
    }
    return tuple(sorted(ranks)) or assembly.wrong_ranks
