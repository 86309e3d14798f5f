"""Says why a row passes although its relative error is large. No verdict changes here."""

from msprobe.comparison.results import Table, Verdict
from msprobe.core.statistics.difference import Deviation

_LARGE_ERROR = 0.01  # relative L2


def explain_large_passes(table: Table) -> None:
    """Give a reason to each passing row that is off by 1% or more, and has none yet."""
    large = [
        (row, row.deviation)
        for row in table.rows()
        if row.deviation and row.deviation.relative_l2 >= _LARGE_ERROR
        if row.verdict is Verdict.PASS and not row.reason
    ]
    # A tensor is judged where it first appears. The other rows that hold it have its deviation, and no limit.
    limits = {_tensor_key(deviation): row.allowed for row, deviation in large if row.allowed is not None}
    for row, deviation in large:
        allowed = limits.get(_tensor_key(deviation)) if row.allowed is None else row.allowed
        row.reason = f"within rounding: {_describe_pass(deviation, allowed)}"


def _tensor_key(deviation: Deviation) -> str:
    """Return a key that recognises a tensor even after a transpose, which can change the last digits of a sum."""
    return f"{deviation.rms:.4e} {deviation.scale:.4e}"


def _describe_pass(deviation: Deviation, allowed: float | None) -> str:
    if not deviation.scale:
        return f"the bench is all zeros, and the target reaches only {deviation.max_abs:.1e}"
    if allowed is None:
        return "the same tensor passed in an earlier call, or on another rank"
    if deviation.relative_l2 <= allowed < 1:
        return f"this call and those before it explain a relative error of {allowed:.1e}"
    return (
        f"the values are near zero (RMS {deviation.scale:.1e}), and their difference of {deviation.rms:.1e} "
        "is small for what they were computed from"
    )
