"""From a saved row's cells back to its two tensors, and to our own verdict where the table has one."""

import math
import re

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect
from msprobe.core.dtypes import find_dtype
from msprobe.dump.model import Tensor, dtype_of
from msprobe.formats.tables.headers import Cells
from msprobe.gate.policy_checker import IDENTICAL, ErrorSizes, RowFacts
from msprobe.gate.saved import sentences
from msprobe.report.sheets.cells import ABSENT, UNSUPPORTED, parse_number
from msprobe.report.sheets.columns import CHECKSUMS, NAME

_BOOLEANS = {"true": 1.0, "false": 0.0}


def holds_tensor(cells: Cells, side: str = "NPU") -> bool:
    return find_dtype(cells.get(f"{side} Dtype", "")) is not None


def read_our_row(cells: Cells) -> RowFacts:
    """Return what a policy knows of a row that msprobe wrote. Raises `ValueError` for an unknown verdict."""
    if cells["Verdict"].lower() not in tuple(Verdict):
        raise ValueError(f'{cells["Verdict"]!r:.40} under "Verdict" is no verdict')
    verdict, reason = Verdict(cells["Verdict"].lower()), cells.get("Reason", "")
    facts = RowFacts(cells.get(NAME, ""), verdict, reason)
    if verdict is Verdict.ERROR and cells.get("Origin") and cells.get("Bench Name") in ("", ABSENT):
        return facts._replace(defect=Defect.NONFINITE)  # nothing else is a fault without a partner
    if verdict is Verdict.ERROR and ABSENT in (cells.get("NPU Dtype"), cells.get("Bench Dtype")):
        return facts._replace(is_incomplete=True)
    is_left_out = verdict is Verdict.PASS and sentences.LEFT_OUT.search(reason)
    if is_left_out or not (holds_tensor(cells) and holds_tensor(cells, "Bench")):
        return facts
    target, bench = read_tensor(cells, "NPU"), read_tensor(cells, "Bench")
    count = math.prod(target.shape)
    if verdict is Verdict.ERROR and count and cells.get("MaxAbsErr") == UNSUPPORTED:  # a tensor file was missing
        return facts._replace(is_incomplete=True)

    sizes = None
    if CHECKSUMS[0] in cells:
        sizes = IDENTICAL if verdict is Verdict.PASS else None
    elif count and (relative_l2 := parse_number(cells.get("RelativeL2"))) is not None:
        sizes = ErrorSizes(relative_l2, parse_number(cells.get("MaxAbsErr")), read_cosine(cells))
    return facts._replace(
        is_compared=count > 0 and verdict is not Verdict.WARNING,
        sizes=None if dtype_of(target).is_exact or dtype_of(bench).is_exact else sizes,
        defect=None if verdict is Verdict.PASS else _find_defect(target, bench, facts),
    )


def _find_defect(target: Tensor, bench: Tensor, row: RowFacts) -> Defect | None:
    if target.shape != bench.shape:
        return Defect.SHAPE
    # Statistics cannot tell whether two NaN lie in the same place.
    if row.verdict is Verdict.ERROR and (sentences.NONFINITE.search(row.reason) or math.isnan(target.max or 0)):
        return Defect.NONFINITE
    deviation = estimate_deviation(target, bench)
    return Defect.NONFINITE if deviation and deviation.nonfinite_mismatches else None


def read_cosine(cells: Cells) -> float | None:
    """Read the cosine. `Nan` says that one side is all zeros, and counts as 0."""
    value = parse_number(cells.get("Cosine"))
    return 0.0 if value is not None and math.isnan(value) else value


def read_shape(cells: Cells, side: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,18}", cells.get(f"{side} Tensor Shape", ""))))


def read_tensor(cells: Cells, side: str) -> Tensor:
    texts = [cells.get(f"{side} {name}", "") for name in ("max", "min", "mean", "l2norm")]
    highest, lowest, mean, norm = (_BOOLEANS.get(text.lower(), parse_number(text)) for text in texts)
    requires_grad = _BOOLEANS.get(cells.get(f"{side} Requires_grad", "").lower())
    return Tensor(
        cells[f"{side} Dtype"],
        read_shape(cells, side),
        highest,
        lowest,
        mean,
        norm,
        None if requires_grad is None else bool(requires_grad),
    )
