"""Reading a table that `TrainerMon` or `TrainerMonitorV2` has written, also after a spreadsheet has saved it again."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.formats.monitor_folders import STATISTICS
from msprobe.formats.tables.headers import SUM_LABEL, Cells, Columns
from msprobe.formats.tables.read_table import read_whole_rows

_VALUES = (*STATISTICS, "entropy", "per_token_expert_entropy")  # the last two are features
_COUNTS = ("vpp_stage", "step", "micro_step")
_COLUMNS = Columns(
    {"name": ("name", "module_name")} | {title: (title,) for title in (*_COUNTS, "scope", *_VALUES, "shape", "dtype")},
    needed=[("name", "step")],
    numbers=(*_COUNTS, *_VALUES),
)


class MonitorRow(NamedTuple):
    chunk: int
    name: str
    step: int
    micro_step: int | None
    scope: str  # only `TrainerMonitorV2` has one
    values: dict[str, float]
    shape: tuple[int, ...] | None  # only `TrainerMon` has this and the dtype
    dtype: str | None


def read_monitor_rows(path: Path) -> Iterator[MonitorRow]:
    """Yield the rows that describe a tensor. `TrainerMon` also writes rows of `nan` for values that are none."""
    for line, cells in read_whole_rows(path, _COLUMNS):
        if _describes_no_tensor(cells) or _is_row_of_sums(cells):
            continue
        try:
            yield _parse(cells)
        except (ValueError, OverflowError) as error:
            cause = f"{path}, line {line} is damaged: {error!s:.100}"
            raise UserError(cause, remedy="copy the file again as it was written") from None


def _describes_no_tensor(cells: Cells) -> bool:
    return "dtype" in cells and all(cells.get(title, "").lower() in ("nan", "") for title in (*_VALUES, "dtype"))


def _is_row_of_sums(cells: Cells) -> bool:
    label = cells.get("vpp_stage") or cells["name"]  # a parameter's row has a number there
    return not label or SUM_LABEL.fullmatch(label) is not None


def _parse(cells: Cells) -> MonitorRow:
    return MonitorRow(
        max(_whole(cells.get("vpp_stage", "0")), 0),  # mindstudio-probe's V2 writes -1 for a single model
        cells["name"],
        _whole(cells["step"]),
        _whole(cells["micro_step"]) if cells.get("micro_step") else None,
        cells.get("scope", ""),
        {op: float(cells[op] or math.nan) for op in _VALUES if op in cells},  # pandas writes NaN as an empty cell
        tuple(map(int, re.findall("[0-9]+", cells["shape"]))) if cells.get("shape", "").startswith("[") else None,
        cells["dtype"].rpartition(".")[2].lower() if "dtype" in cells else None,
    )


def _whole(text: str) -> int:
    if not (number := float(text)).is_integer() or abs(number) > 2**53:
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)
