"""From a saved row's cells back to its two tensors, and to our own verdict where the table has one."""

import math
import re
from typing import NamedTuple

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect
from msprobe.core.dtypes import find_dtype
from msprobe.dump.model import Tensor, dtype_of
from msprobe.formats.tables.headers import Cells
from msprobe.gate.evidence import IDENTICAL, Evidence, Sizes
from msprobe.gate.saved.saved_tables import number
from msprobe.report.sheets.cells import ABSENT, UNSUPPORTED
from msprobe.report.sheets.columns import CHECKSUMS, NAME

_VERDICTS = tuple(Verdict)
_BOOLEANS = {"true": 1.0, "false": 0.0}


class TensorPair(NamedTuple):
    target: Tensor
    bench: Tensor

    @property
    def size(self) -> int:
        return math.prod(self.target.shape)

    @property
    def is_exact(self) -> bool:
        return dtype_of(self.target).is_exact or dtype_of(self.bench).is_exact

    @property
    def defect(self) -> Defect | None:
        """As far as shapes and statistics show."""
        if self.target.shape != self.bench.shape:
            return Defect.SHAPE
        deviation = estimate_deviation(self.target, self.bench)
        return Defect.NONFINITE if deviation and deviation.nonfinite_mismatches else None


def holds_tensor(cells: Cells, side: str = "NPU") -> bool:
    return find_dtype(cells.get(f"{side} Dtype", "")) is not None


def tensor_pair(cells: Cells) -> TensorPair | None:
    if holds_tensor(cells) and holds_tensor(cells, "Bench"):
        return TensorPair(read_tensor(cells, "NPU"), read_tensor(cells, "Bench"))
    return None


def our_evidence(cells: Cells) -> Evidence:
    """Raises `ValueError`, with the cause, for a word that is no verdict."""
    if cells["Verdict"].lower() not in _VERDICTS:
        raise ValueError(f'{cells["Verdict"]!r:.40} under "Verdict" is no verdict')
    verdict, reason = Verdict(cells["Verdict"].lower()), cells.get("Reason", "")
    evidence = Evidence(cells.get(NAME, ""), verdict, reason)
    if verdict is Verdict.ERROR and cells.get("Origin") and cells.get("Bench Name") in ("", ABSENT):
        return evidence._replace(defect=Defect.NONFINITE)  # nothing else is a fault without a partner
    lacks_record = ABSENT in (cells.get("NPU Dtype"), cells.get("Bench Dtype"))
    pair = tensor_pair(cells)
    lacks_file = pair is not None and pair.size > 0 and cells.get("MaxAbsErr") == UNSUPPORTED
    if verdict is Verdict.ERROR and (lacks_record or lacks_file):
        return evidence._replace(is_incomplete=True)
    if pair is None or evidence.is_left_out:
        return evidence

    sizes = None
    if CHECKSUMS[0] in cells:
        sizes = IDENTICAL if verdict is Verdict.PASS else None
    elif pair.size and (relative_l2 := number(cells.get("RelativeL2"))) is not None:
        sizes = Sizes(relative_l2, number(cells.get("MaxAbsErr")), cosine(cells))
    defect = pair.defect if verdict is not Verdict.PASS else None
    # Statistics cannot tell whether two NaN lie in the same place.
    if verdict is Verdict.ERROR and ("NaN or infinities disagree" in reason or math.isnan(pair.target.max or 0)):
        defect = defect or Defect.NONFINITE
    is_compared = pair.size > 0 and verdict is not Verdict.WARNING
    return evidence._replace(is_compared=is_compared, sizes=None if pair.is_exact else sizes, defect=defect)


def cosine(cells: Cells) -> float | None:
    """`Nan` says that one side is all zeros, and so nothing like the other."""
    value = number(cells.get("Cosine"))
    return 0.0 if value is not None and math.isnan(value) else value


def read_shape(cells: Cells, side: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,18}", cells.get(f"{side} Tensor Shape", ""))))


def read_tensor(cells: Cells, side: str) -> Tensor:
    texts = [cells.get(f"{side} {name}", "") for name in ("max", "min", "mean", "l2norm")]
    highest, lowest, mean, norm = (_BOOLEANS.get(text.lower(), number(text)) for text in texts)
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
