"""From the cells of one row back to its two values, their deviation, and the verdict that it states."""

import math
import re
from typing import NamedTuple

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import Verdict
from msprobe.core.dtypes import find_dtype
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Constant, Content, Tensor, dtype_of
from msprobe.formats.tables.headers import Cells
from msprobe.gate.saved.saved_rows import holds_tensor, read_cosine, read_shape, read_tensor
from msprobe.report.sheets.cells import ABSENT, parse_number
from msprobe.report.sheets.columns import ACCURACY, CHECKSUMS, MESSAGE, RESULT, STATISTICS

NOTHING = ("", ABSENT, "None", "Nan")  # pandas saves all of these as empty cells
# Case matters: `Warning` is the failing word of 1.x and 8.x, and `warning` is a remark of 26.x.
_WORDS = {
    **dict.fromkeys(("No", "Unmatched", "Warning", "Different", "error"), Verdict.ERROR),
    "warning": Verdict.WARNING,
    **dict.fromkeys(("Yes", "pass", "None", ABSENT, ""), Verdict.PASS),
}
_COSINE_STEP = 5e-7  # mindstudio-probe rounds a cosine near 1 to six places
_ABSOLUTE_STEP = 5e-13  # and the largest error to twelve
_MEASURES = ("Cosine", "EucDist", "MaxAbsErr", *STATISTICS)
_DAMAGED_NUMBER = re.compile(r"#.*|[^j]*[0-9][^j]*")  # such as #NAME? or (1.5); a complex number has a j


class StatedCells(NamedTuple):
    """The verdict and the metrics that a row of mindstudio-probe's table states."""

    verdict: Verdict
    reason: str
    max_abs: float | None
    cosine: float | None


def read_stated_cells(cells: Cells) -> StatedCells:
    """Read the verdict that mindstudio-probe gave a row. Raises `ValueError`, with the cause, for an unknown word."""
    column = ACCURACY if ACCURACY in cells else RESULT
    word, message = cells[column], cells.get(MESSAGE, "")
    if word not in _WORDS:
        raise ValueError(f'{word!r:.40} under "{column}" is no verdict')
    verdict, reason = _WORDS[word], ""
    if verdict is not Verdict.PASS:
        reason = f'"{column}" is {word}' + ("" if message in ("", "[]") else f": {message}")
    if word == "error" and message.count("error: ") == 1 and "dtype" in message and _dtypes_are_of_one_kind(cells):
        verdict = Verdict.WARNING  # 26.x fails bfloat16 against float32, and Float32 against torch.float32
    return StatedCells(verdict, reason, parse_number(cells.get("MaxAbsErr")), read_cosine(cells))


def read_content(cells: Cells, side: str) -> Content:
    """Read the value of the side `NPU` or `Bench`."""
    checksum = cells.get(CHECKSUMS[side == "Bench"], "")
    if holds_tensor(cells, side):
        return read_tensor(cells, side)._replace(checksum=None if checksum in NOTHING else checksum)
    kind, text = cells.get(f"{side} Dtype", ""), cells.get(f"{side} max", checksum)
    if kind in NOTHING:
        return None
    if kind == "torch.Size":
        return Constant(kind, read_shape(cells, side))
    kind = kind.removeprefix("<class '").removesuffix("'>")
    if CHECKSUMS[0] in cells:
        return Constant(kind, text)
    if kind == "str" and (text.startswith("torch.") or find_dtype(text)):
        return Constant("torch.dtype", text)  # or a memory format: the table spells them all as strings
    if kind == "bool":
        return Constant(kind, text.lower() in ("true", "1", "1.0"))
    value = parse_number(text) if kind in ("int", "float") else None
    if value is None:
        return Constant(kind, text)
    return Constant(kind, int(value) if kind == "int" and math.isfinite(value) else value)


def read_deviation(cells: Cells, target: Tensor, bench: Tensor) -> Deviation | None:
    """Return what the cells show of the error between two tensors of one shape, or None if they show nothing.

    Raises `ValueError`, with the cause, for a number that was lost, since that would switch off the rules that need it.
    """
    for column in _MEASURES:
        text = cells.get(column, "")
        if parse_number(text) is None and _DAMAGED_NUMBER.fullmatch(text[:80]):
            raise ValueError(f'{text!r:.40} under "{column}" is not a number')
    estimate, max_abs = estimate_deviation(target, bench), parse_number(cells.get("MaxAbsErr"))
    if estimate is None or not math.prod(bench.shape):
        return estimate
    if cells.get("MaxAbsErr") == ABSENT:  # mindstudio-probe's word for NaN or infinities in other places
        return estimate._replace(nonfinite_mismatches=1, estimated=True)
    if max_abs is None or estimate.nonfinite_mismatches or not _measures_ordinary_values(target, bench, max_abs):
        return estimate
    return _with_metrics(estimate, cells, bench, max_abs)


def _with_metrics(estimate: Deviation, cells: Cells, bench: Tensor, max_abs: float) -> Deviation:
    """Refine the estimate by `Cosine`, `EucDist` and `MaxAbsErr`, the only metrics that were computed in float64."""
    count = math.prod(bench.shape)
    distance, similarity = parse_number(cells.get("EucDist")), parse_number(cells.get("Cosine"))
    if count == 1:
        distance = max(max_abs, estimate.max_abs)
    elif distance is None and not (max_abs or estimate.rms) and estimate.peak * 1e-6 > _ABSOLUTE_STEP:
        distance = 0.0
    if distance is not None and math.isfinite(distance):
        rms, is_estimate = distance / math.sqrt(count), False
    else:  # 1.x has no `EucDist`, and the rest prove only a part of the error
        closest = 1.0 if similarity is None or math.isnan(similarity) else min(max(similarity + _COSINE_STEP, 0), 1)
        sine = math.sqrt(1 - closest**2) if max_abs else 0.0
        rms = max(estimate.rms, sine * estimate.scale, (max_abs - _ABSOLUTE_STEP) / math.sqrt(count))
        is_estimate = True
    max_abs = max(max_abs, rms)
    relative, within = parse_number(cells.get("MaxRelativeErr")), parse_number(cells.get("One Thousandth Err Ratio"))
    if relative is None or math.isnan(relative):
        relative = math.inf if rms else 0.0
    differing = max(round(count * (rms / max_abs) ** 2), 1) if rms else 0  # at least
    if rms and dtype_of(bench).is_exact and within is not None and 0 <= within <= 1:
        differing = max(differing, round(count * (1 - within)))
    return estimate._replace(
        rms=rms,
        max_abs=max_abs,
        max_relative=relative,
        differing=differing,
        spike=max_abs / estimate.peak if estimate.peak and not is_estimate else 0.0,  # no neighbour exceeds the peak
        gain=estimate.gain * similarity if similarity is not None and math.isfinite(similarity) else estimate.gain,
        estimated=is_estimate,
    )


def _measures_ordinary_values(target: Tensor, bench: Tensor, max_abs: float) -> bool:
    """Say whether the metrics measure an error, and not how two dtypes spell a mask constant."""
    if not math.isfinite(max_abs + (bench.max or 0)):
        return False
    lowest = min(target.min or 0, bench.min or 0)
    if lowest > MASK_CEILING or dtype_of(bench).is_exact or (bench.max or 0) > -MASK_CEILING / 2:
        return True
    return not max_abs or (target.min == bench.min and max_abs > -lowest / 2)  # the masks lie in other places


def _dtypes_are_of_one_kind(cells: Cells) -> bool:
    target, bench = (find_dtype(cells.get(f"{side} Dtype", "")) for side in ("NPU", "Bench"))
    return target is not None and bench is not None and target.kind == bench.kind
