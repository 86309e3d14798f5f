"""Judging a row that the original wrote. Its own verdict counts, and so does what that verdict is known to miss."""

import math
import re

from msprobe.comparison.estimate import estimate_deviation
from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect
from msprobe.core.dtypes import Dtype
from msprobe.core.sums import MASK_CEILING
from msprobe.dump.model import dtype_of
from msprobe.formats.tables.columns import Cells
from msprobe.gate.evidence import IDENTICAL, Evidence, Sizes
from msprobe.gate.saved_rows import TensorPair, cosine, holds_tensor, tensor_pair
from msprobe.gate.saved_tables import number
from msprobe.report.cells import ABSENT
from msprobe.report.columns import ACCURACY, CHECKSUMS, MESSAGE, NAME, RESULT, STATISTICS

# Case matters: `Warning` is the failing word of 1.x and 8.x, and `warning` is a remark of 26.x.
_WORDS = {
    **dict.fromkeys(("No", "Unmatched", "Warning", "Different", "error"), Verdict.ERROR),
    "warning": Verdict.WARNING,
    **dict.fromkeys(("Yes", "pass", "None", ABSENT, ""), Verdict.PASS),
}
_NOTHING = ("", ABSENT, "None", "Nan")
_COSINE_STEP = 5e-7  # the original rounds a cosine near 1 to six places
_NOT_DATA = (".empty", ".new_empty")
_GRADIENTS = (".backward.", ".parameters_grad.", "_grad.")
_MEASURES = ("Cosine", "EucDist", "MaxAbsErr", *STATISTICS)
_DAMAGED_NUMBER = re.compile(r"#.*|[^j]*[0-9][^j]*")  # such as #NAME? or (1.5); a complex number has a j

_Judgement = tuple[Verdict, str]


def original_evidence(cells: Cells, coarsest: Dtype) -> Evidence:
    """`coarsest` is the narrowest float in the table. Raises `ValueError`, with the cause, for an unreadable row."""
    name, stated = cells.get(NAME, ""), _stated_verdict(cells)
    if not name or cells.get("Bench Name", name) in _NOTHING:
        reason = f"not checked: the {'bench' if name else 'target'} has no such value"
        verdict, reason = stated if stated[0] is Verdict.ERROR else (Verdict.WARNING, reason)
        return Evidence(name or cells.get("Bench Name", ""), verdict, reason)
    pair = tensor_pair(cells)
    if pair is None:
        return Evidence(name, *_worse(stated, _judge_others(cells)))
    if pair.defect is Defect.SHAPE:
        reason = f"shape {list(pair.target.shape)} against {list(pair.bench.shape)}"
        return Evidence(name, Verdict.ERROR, reason, is_compared=True, defect=Defect.SHAPE)
    if not pair.size:
        return Evidence(name, *stated)
    if CHECKSUMS[0] in cells:
        return _by_checksums(name, cells, stated, pair)
    _require_numbers(cells)
    if pair.defect or cells.get("MaxAbsErr") == ABSENT:
        verdict = Verdict.WARNING if any(word in name for word in _NOT_DATA) else Verdict.ERROR
        return Evidence(name, verdict, "NaN or infinities disagree", is_compared=True, defect=Defect.NONFINITE)

    sizes = _sizes(cells, pair)
    if sizes is None:
        return Evidence(name, *_worse(stated, (Verdict.WARNING, "not checked: its values were not recorded")))
    if "MaxAbsErr" in cells and sizes.max_abs is None:
        return Evidence(name, Verdict.ERROR, "its tensor files were not compared", is_incomplete=True)
    needs_more_than_size = pair.is_exact or {pair.target.requires_grad, pair.bench.requires_grad} == {True, False}
    verdict, reason = _worse(stated, _judge_size(name, pair, sizes, coarsest))
    return Evidence(name, verdict, reason, is_compared=True, sizes=None if needs_more_than_size else sizes)


def _stated_verdict(cells: Cells) -> _Judgement:
    column = ACCURACY if ACCURACY in cells else RESULT
    word, message = cells[column], cells.get(MESSAGE, "")
    if word not in _WORDS:
        raise ValueError(f'{word!r:.40} under "{column}" is no verdict')
    if _WORDS[word] is Verdict.PASS:
        return Verdict.PASS, ""
    reason = f'"{column}" is {word}' + ("" if message in ("", "[]") else f": {message}")
    if word == "error" and message.count("error: ") == 1 and "dtype" in message and _same_kind(cells):
        return Verdict.WARNING, reason  # 26.x fails bfloat16 against float32, and Float32 against torch.float32
    return _WORDS[word], reason


def _require_numbers(cells: Cells) -> None:
    """A number that was lost would switch off the rules that need it."""
    for column in _MEASURES:
        text = cells.get(column, "")
        if number(text) is None and _DAMAGED_NUMBER.fullmatch(text[:80]):
            raise ValueError(f'{text!r:.40} under "{column}" is not a number')


def _same_kind(cells: Cells) -> bool:
    pair = tensor_pair(cells)
    return pair is not None and dtype_of(pair.target).kind == dtype_of(pair.bench).kind


def _judge_others(cells: Cells) -> _Judgement:
    if holds_tensor(cells) or holds_tensor(cells, "Bench"):
        return Verdict.WARNING, "not checked: only one side has a tensor here"
    for columns in (("NPU max", "Bench max"), ("NPU Tensor Shape", "Bench Tensor Shape"), CHECKSUMS):
        target, bench = (cells.get(column, "") for column in columns)
        if target != bench and (number(target) is None or number(target) != number(bench)):
            return Verdict.WARNING, f"{target:.80} against {bench:.80}"
    return Verdict.PASS, ""


def _by_checksums(name: str, cells: Cells, stated: _Judgement, pair: TensorPair) -> Evidence:
    target, bench = (cells.get(column, "") for column in CHECKSUMS)
    if target in _NOTHING or bench in _NOTHING:
        return Evidence(name, *_worse(stated, (Verdict.WARNING, "not checked: a checksum is missing")))
    if target != bench:  # 26.x passes `to`, `__setitem__` and `empty` unseen
        return Evidence(name, *_worse(stated, (Verdict.WARNING, "the checksums differ")), is_compared=True)
    # A spreadsheet program may take two checksums for numbers and round them to one, so `stated` has the last word.
    is_identical = stated[0] is Verdict.PASS and not pair.is_exact
    return Evidence(name, *stated, is_compared=True, sizes=IDENTICAL if is_identical else None)


def _sizes(cells: Cells, pair: TensorPair) -> Sizes | None:
    """The relative L2 error is exact where the table has `EucDist`, and otherwise the most that its cells prove."""
    estimate = estimate_deviation(pair.target, pair.bench)
    distance, max_abs, similarity = number(cells.get("EucDist")), number(cells.get("MaxAbsErr")), cosine(cells)
    if max_abs == 0:
        return Sizes(0.0, 0.0, similarity)
    if estimate is None:
        return None if max_abs is None else Sizes(None, max_abs, similarity)
    if pair.size == 1 and "MaxAbsErr" in cells and not pair.target.shape:
        max_abs = estimate.max_abs  # graph mode gives a single value no metrics, and its statistics are that value
    is_masked = min(pair.target.min or 0, pair.bench.min or 0) <= MASK_CEILING
    if is_masked:
        return Sizes(estimate.relative_l2, max_abs, similarity)
    if distance is not None and 0 < (norm := abs(pair.bench.norm or 0)) < math.inf:
        return Sizes(distance / norm, max_abs, similarity)
    sine = 0.0 if similarity is None else math.sqrt(1 - min(max(similarity + _COSINE_STEP, 0.0), 1.0) ** 2)
    return Sizes(max(estimate.relative_l2, sine), max_abs, similarity)


def _judge_size(name: str, pair: TensorPair, sizes: Sizes, coarsest: Dtype) -> _Judgement:
    if pair.is_exact:
        return (Verdict.WARNING, "these exact values differ") if sizes.relative_l2 else (Verdict.PASS, "")
    if sizes.relative_l2 is None or sizes.relative_l2 <= drift_ceiling(coarsest):
        return Verdict.PASS, ""
    # A gradient whose terms cancel is nothing but rounding, so `fail_wrong_gradients` decides, from its call.
    may_be_noise = any(word in name for word in (*_GRADIENTS, *_NOT_DATA))
    reason = f"relative error {sizes.relative_l2:.1e}, far beyond rounding in {coarsest.name}"
    return Verdict.WARNING if may_be_noise else Verdict.ERROR, reason


def _worse(stated: _Judgement, seen: _Judgement) -> _Judgement:
    return stated if stated[0].reaches(seen[0]) else seen


def drift_ceiling(dtype: Dtype) -> float:
    return 0.25 if dtype.size < 4 else 0.02
