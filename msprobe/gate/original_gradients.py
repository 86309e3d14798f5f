"""Telling a wrong gradient from one that is all rounding, in a table that mindstudio-probe wrote.

The true gradient of a bias ahead of a normalization is zero, so its relative error is 100% in a correct run. Its
absolute error is still small beside the terms that cancelled in it. The other rows of its call say how large those are.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.core.dtypes import Dtype
from msprobe.diagnosis.tolerances import MARGIN, UNSEEN_STEPS, rounding
from msprobe.dump.model import Tensor
from msprobe.formats.tables.columns import Cells
from msprobe.gate.evidence import Evidence
from msprobe.gate.saved_rows import TensorPair, tensor_pair

# An API is `Torch.tanh.0.backward.output.0`, and a module `Module.fc.Linear.backward.0.output.0`.
_ROW_NAME = re.compile(
    r"(?P<owner>.+)\.(?:(?P<phase>forward|backward)(?:\.(?P<run>[0-9]+))?\.(?P<role>input|output|parameters)"
    r"|parameters_grad)(?:\..*)?"
)
# In multiples of `drift_ceiling`. In bfloat16 a ReLU or a max that rounding flips can move a gradient a little past it.
_GROSS = 1.6
# Assumed where the forward call is not in the table. A normalization multiplies its gradient by 1 / sigma.
_UNKNOWN_GAIN = 16.0


class _Row(NamedTuple):
    name: re.Match[str]
    cells: Cells
    evidence: Evidence


class _Measured(NamedTuple):
    pair: TensorPair
    evidence: Evidence


def fail_wrong_gradients(rows: Sequence[tuple[Cells, Evidence]], coarsest: Dtype) -> Iterator[tuple[Cells, Evidence]]:
    """The same rows, with an error for each gradient that is far off although the inputs of its call agree."""
    named = [_ROW_NAME.fullmatch(evidence.name) for _, evidence in rows]
    by_owner = defaultdict(list)
    for name, row in zip(named, rows, strict=True):
        if name:
            by_owner[name["owner"]].append(_Row(name, *row))
    for name, (cells, evidence) in zip(named, rows, strict=True):
        is_suspect = name is not None and _is_far_off(name, evidence, coarsest)
        if name and is_suspect and _exceeds_rounding(_Row(name, cells, evidence), by_owner[name["owner"]], coarsest):
            reason = f"relative error {_relative_error(evidence):.1e}, although the inputs of its call agree"
            evidence = evidence._replace(verdict=Verdict.ERROR, reason=reason)
        yield cells, evidence


def _is_far_off(name: re.Match[str], evidence: Evidence, coarsest: Dtype) -> bool:
    is_gradient = name["phase"] is None or (name["phase"], name["role"]) == ("backward", "output")
    is_gross = _relative_error(evidence) > _GROSS * drift_ceiling(coarsest)
    return is_gradient and is_gross and evidence.verdict is Verdict.WARNING


def _exceeds_rounding(gradient: _Row, others: Sequence[_Row], coarsest: Dtype) -> bool:
    # A parameter's gradient is the sum over all the runs of its module.
    arriving = _measured(
        [row for row in others if gradient.name["run"] in (None, row.name["run"])], "backward", "input"
    )
    inputs, outputs = _measured(others, "forward", "input", "parameters"), _measured(others, "forward", "output")
    pair = tensor_pair(gradient.cells)
    if not pair or not arriving or any(row.evidence.verdict is not Verdict.PASS for row in (*arriving, *inputs)):
        return False
    terms = math.hypot(*(_norm(row.pair.bench) for row in arriving)) * _gain(pair, inputs, outputs)
    error_in = max(_relative_error(row.evidence) for row in (*arriving, *inputs, *outputs))
    allowed = MARGIN * terms * (error_in + rounding(coarsest, UNSEEN_STEPS))
    norm = _norm(pair.bench)
    return (_relative_error(gradient.evidence) * norm if norm else _norm(pair.target)) > allowed


def _gain(gradient: TensorPair, inputs: Sequence[_Measured], outputs: Sequence[_Measured]) -> float:
    """How much larger than the arriving gradient the terms may be: the size of the output over that of the input."""
    if not outputs:
        return _UNKNOWN_GAIN
    sizes = [_rms(row.pair) for row in inputs if row.pair.bench.shape == gradient.bench.shape and not row.pair.is_exact]
    largest = max((_rms(row.pair) for row in outputs if not row.pair.is_exact), default=0.0)
    return max([1.0, *(largest / size for size in sizes if size)])


def _measured(rows: Sequence[_Row], phase: str, *roles: str) -> list[_Measured]:
    chosen = (row for row in rows if row.name["phase"] == phase and row.name["role"] in roles)
    return [_Measured(pair, row.evidence) for row in chosen if (pair := tensor_pair(row.cells)) and pair.size]


def _relative_error(evidence: Evidence) -> float:
    return (evidence.sizes.relative_l2 or 0.0) if evidence.sizes else 0.0


def _norm(tensor: Tensor) -> float:
    """The recorded norm, or an upper bound where it is missing, has overflowed or has underflowed."""
    peak = max(abs(tensor.max or 0), abs(tensor.min or 0))
    if tensor.norm and math.isfinite(tensor.norm):
        return max(abs(tensor.norm), peak)
    return peak * math.sqrt(math.prod(tensor.shape))


def _rms(pair: TensorPair) -> float:
    return _norm(pair.bench) / math.sqrt(pair.size)


def drift_ceiling(dtype: Dtype) -> float:
    return 0.25 if dtype.size < 4 else 0.02
