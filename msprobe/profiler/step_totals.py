"""The Ascend profiler's own totals for each step, from `step_trace_time.csv`."""

from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.profiler.model import Step
from msprobe.profiler.sheets import Numbers, read_sheet, simplified

_TIMES = {
    "computing": "Computing",
    "communicating": "Communication",
    "only_communicating": "Communication(Not Overlapped)",
    "free": "Free",
}
_COLUMNS = {simplified(title): key for key, title in (_TIMES | {"step": "Step", "device": "Device_id"}).items()}


class StepTotals(NamedTuple):
    device: str | None
    step: Step
    computing: float
    communicating: float
    only_communicating: float
    free: float


def read_step_totals(path: Path) -> list[StepTotals]:
    """Return the rows that can be read. The file only serves to check others, so its own damage is no error."""
    try:
        rows = [cells for _, cells in read_sheet(path, _COLUMNS, [set(_TIMES)]) if cells]
        numbers = Numbers([cells[key] for cells in rows for key in _TIMES if key in cells], path)
    except UserError:
        return []
    totals = []
    for cells in rows:
        try:
            device, step = (int(numbers.read(cells[key])) if key in cells else None for key in ("device", "step"))
            times = [float(numbers.read(cells[key])) for key in _TIMES]
        except (ValueError, KeyError, ArithmeticError):
            continue
        totals.append(StepTotals(None if device is None else str(device), step, *times))
    # Beside numbered steps, a row without a number is a sum that somebody added.
    return [row for row in totals if row.step is not None] or totals
