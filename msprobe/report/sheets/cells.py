"""Values and metrics as mindstudio-probe spells them in the cells of its tables."""

import math
import zlib
from functools import lru_cache
from typing import TypeGuard

from msprobe.comparison.results import Row
from msprobe.core.records import Record
from msprobe.dump.model import Constant, Content, Malformed, Tensor
from msprobe.formats.tables.cell_types import Cell, Flag

ABSENT = "N/A"
UNSUPPORTED = "unsupported"
_REQUIRES_GRAD = {True: "True", False: "False", None: ABSENT}
_PYTHON_SCALARS = ("int", "float", "bool", "str")


class Spelling(Record, frozen=True):
    """The cells that describe the value of one side."""

    dtype: str
    shape: str
    requires_grad: str
    statistics: tuple[Cell, ...]


UNMATCHED = Spelling(ABSENT, ABSENT, ABSENT, (ABSENT,) * 4)
_NONE = Spelling("None", "None", ABSENT, ("None",) * 4)


def spell_number(value: float) -> Cell:
    if type(value) is int and abs(value) > 2**53:
        return str(value)  # a number cell is a double, and would show two different integers as one
    return value if math.isfinite(value) else "Nan" if math.isnan(value) else str(value)


def parse_number(cell: str | None) -> float | None:
    """Read a cell as a number, or return None for a word. NaN and infinities are numbers, and 5% is 0.05."""
    if not cell:
        return None
    try:
        return float(cell[:-1]) / 100 if cell[-1] == "%" else float(cell)
    except ValueError:
        return None


def spell_value(content: Content) -> Spelling:
    if type(content) is Tensor:
        statistics = highest, lowest, mean, norm = content[2:6]
        if not (type(highest) is type(lowest) is type(mean) is type(norm) is float):
            statistics = tuple(map(_spell_statistic, statistics))  # type: ignore[assignment]
        elif not math.isfinite(highest + lowest + mean + norm):
            statistics = tuple(map(spell_number, statistics))  # type: ignore[assignment, arg-type]
        return Spelling(content.dtype, _spell_shape(content.shape), _REQUIRES_GRAD[content.requires_grad], statistics)  # type: ignore[arg-type]
    if isinstance(content, Constant):
        return _spell_constant(content)
    return UNMATCHED if isinstance(content, Malformed) else _NONE


def is_scalar(content: Content) -> bool:
    return isinstance(content, Constant) and _spell_constant(content).dtype.startswith("<class")


def spell_checksum(content: Content) -> str:
    if isinstance(content, Tensor):
        return ABSENT if content.checksum is None else str(content.checksum)
    if not isinstance(content, Constant):
        return ABSENT
    text = _as_text(content.value)
    return text if "ProcessGroup" in content.type else f"{zlib.crc32(text.encode(errors='backslashreplace')):08x}"


def spell_metrics(row: Row) -> tuple[Cell, ...]:
    """Return the six metrics of a row in a table of tensors."""
    difference, tensor = row.difference, row.target.content
    if difference is None or not isinstance(tensor, Tensor):
        bench = row.bench and row.bench.content
        shapes_differ = type(tensor) is Tensor and type(bench) is Tensor and tensor.shape != bench.shape
        return ("shape unmatched" if shapes_differ else UNSUPPORTED,) * 6
    cosine: Cell = "Nan" if difference.cosine is None else difference.cosine
    errors = spell_number(difference.max_abs), spell_number(difference.max_relative)
    if not tensor.shape:
        return UNSUPPORTED, UNSUPPORTED, *errors, UNSUPPORTED, UNSUPPORTED
    if math.prod(tensor.shape) == 1:
        cosine = UNSUPPORTED
    return (
        cosine,
        spell_number(difference.distance),
        *errors,
        difference.within_thousandth,
        difference.within_five_thousandths,
    )


def four_statistics(content: Content) -> tuple[object, ...]:
    """Return max, min, mean and norm. A constant stands for all four."""
    if isinstance(content, Tensor):
        return content[2:6]
    return (content.value if isinstance(content, Constant) else None,) * 4


def spell_diffs(target: Content, bench: Content, is_v26: bool) -> tuple[Cell, ...]:
    """Return the four differences of a row in a table of statistics, and then the four relative errors."""
    cells: list[Cell] = [ABSENT] * 8
    bench_statistics = four_statistics(bench)
    for index, t in enumerate(four_statistics(target)):
        b = bench_statistics[index]
        if type(t) is float and type(b) is float and b and -1e300 < (gap := t - b) < 1e300 and (gap or not is_v26):
            cells[index], cells[index + 4] = gap, f"{abs(gap / b * 100)!r}%" if gap else "0.0%"
        else:
            cells[index], cells[index + 4] = _spell_unusual_diff(t, b, is_v26)
    return tuple(cells)


def _spell_unusual_diff(target: object, bench: object, is_v26: bool) -> tuple[Cell, Cell]:
    if is_v26 and (target == bench or (target != target and bench != bench)):
        return 0, 0
    if not (_is_number(target) and _is_number(bench)):
        return ("Diff", "Diff") if is_v26 else (ABSENT, ABSENT)
    gap = target - bench
    if math.isnan(gap):
        return "Nan", "Nan"
    if math.isinf(gap):
        return str(gap), str(gap) if is_v26 else "inf%"
    if not bench:
        return spell_number(gap), "inf" if is_v26 else ABSENT
    return spell_number(gap), f"{abs(gap / bench * 100)}%"


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) is float or (type(value) is int and abs(value) < 2**1000)


@lru_cache(maxsize=4096)
def _spell_shape(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def _spell_statistic(value: object) -> Cell:
    return spell_number(value) if type(value) in (int, float) else str(value)  # type: ignore[arg-type]


def _spell_constant(constant: Constant) -> Spelling:
    kind, value = constant
    if kind == "torch.Size":
        return _NONE._replace(dtype=kind, shape=_as_text(value))
    if kind == "slice":
        return _NONE._replace(dtype=kind, shape="(3,)")
    keeps_its_name = kind == "ellipsis" or "ProcessGroup" in kind or type(value).__name__ not in _PYTHON_SCALARS
    cell = Flag(value) if isinstance(value, bool) else _spell_statistic(value) if _is_number(value) else _as_text(value)
    return Spelling(kind if keeps_its_name else str(type(value)), "[]", ABSENT, (cell,) * 4)


def _as_text(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)
