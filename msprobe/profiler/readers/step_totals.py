"""The Ascend profiler's own totals for each step, from `step_trace_time.csv`."""

from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.formats.tables.headers import Columns
from msprobe.formats.tables.spelled_numbers import NumberReader
from msprobe.profiler.profile_records import Step
from msprobe.profiler.readers.task_tables import filled_cells

_TIMES = {
    "computing": "Computing",
    "communicating": "Communication",
    "only_communicating": "Communication(Not Overlapped)",
    "free": "Free",
}
_TITLES = _TIMES | {"step": "Step", "device": "Device_id"}
_COLUMNS = Columns({key: [title] for key, title in _TITLES.items()}, needed=[list(_TIMES)])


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
        rows = [cells for _, cells in filled_cells(path, _COLUMNS) if cells]
        numbers = NumberReader([cells[key] for cells in rows for key in _TIMES if key in cells], path)
    except UserError:
        return []
    totals = []
    for cells in rows:
        try:
            device, step = (int(numbers.read(cells[key])) if key in cells else None for key in ("device", "step"))
            times = [float(numbers.read(cells[key])) for key in _TIMES]
        except (ValueError, KeyError, ArithmeticError, UserError):
            continue
        totals.append(StepTotals(None if device is None else str(device), step, *times))
    # Beside numbered steps, a row without a number is a sum that somebody added.
    return [row for row in totals if row.step is not None] or totals
