"""Making the findings of a logical run speak of its layout: the fault that the pieces show, the rank and the group."""

from msprobe.comparison.arrange.assembly import Assembly, assembly_of
from msprobe.comparison.results import Cause, Kind, Row, Table, Verdict
from msprobe.core.text import as_ranges
from msprobe.diagnosis.case import Judgement, Outcome
from msprobe.diagnosis.checks.one_sided import fail_together
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.tolerances import COLLAPSE
from msprobe.dump.model import Phase


def judge_proven_faults(sides: Sides) -> None:
    """Fail what is wrong although the two sides' tensors agree up to rounding: other batches, and drifted replicas."""
    if not sides.table.summary.layouts or any(cause.verdict is Verdict.ERROR for cause in sides.table.causes):
        return
    for position, pair in enumerate(sides.calls):
        for row in pair.rows:
            fault = assembly.fault if (assembly := assembly_of(row.target)) else None
            if fault and fault.is_proven and row.verdict is not Verdict.ERROR:
                fail_together(sides, [(position, pair, row)], fault.kind, fault.reason, "judge_proven_faults")
                return


def with_layout_fault(row: Row, judgement: Judgement) -> Judgement:
    """Lead a fault in a logical tensor with what its pieces show, and lay it on the call that they point to."""
    assembly = assembly_of(row.target)
    if assembly is None or judgement.outcome is Outcome.EXCUSED:
        return judgement
    if judgement.culprit and judgement.culprit.operator.startswith("Module.root."):
        judgement = judgement._replace(culprit=None)  # the call that reads the tensor says more than the whole model
    elif judgement.culprit and judgement.culprit.phase is Phase.FORWARD:
        judgement = judgement._replace(kind=judgement.kind or Kind.CALLS)  # a module's own code, between two modules
    fault = assembly.fault
    if fault is None or (fault.kind is judgement.kind is Kind.REDUCTION and not fault.culprit):  # it is explained
        return judgement
    kind = judgement.kind if judgement.kind is Kind.UPDATE else fault.kind
    reason = f"{fault.reason}; {judgement.reason}"
    return judgement._replace(reason=reason, kind=kind, culprit=fault.culprit or judgement.culprit)


def locate_on_ranks(table: Table) -> None:
    """Say on which ranks each fault lies, once the map of its error is known."""
    for cause in table.causes:
        assembly = assembly_of(cause.row.target)
        if assembly and cause.verdict is Verdict.ERROR and (ranks := _wrong_ranks(cause, assembly)):
            cause.ranks, where = ranks, as_ranges("rank", ranks)
            if assembly.group:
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
