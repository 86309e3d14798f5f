"""Whether two sides' different calls compute the same function. This runs in a worker process.

Both are computed in float64 from the same inputs, so no rounding is left in their difference.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.diagnosis.own_error.bound_calls import EarlierResult, FormulaStep
from msprobe.diagnosis.own_error.check import CANNOT_COMPUTE
from msprobe.diagnosis.own_error.parts import read_arguments
from msprobe.operators import references


def formula_gap(target: Sequence[FormulaStep], bench: Sequence[FormulaStep], is_sampled: bool) -> float | None:
    """Return the relative L2 distance between the results of the two, or None if a reference does not cover a call."""
    try:
        with np.errstate(all="ignore"):
            target_result, bench_result = (_compute(steps, is_sampled) for steps in (target, bench))
            gap = float(np.linalg.norm(target_result - bench_result) / np.linalg.norm(bench_result))
    except CANNOT_COMPUTE:
        return None
    return gap if target_result.shape == bench_result.shape and np.isfinite(gap) else None


def _compute(steps: Sequence[FormulaStep], is_sampled: bool) -> Array:
    results: list[Array] = []

    def filled(value: Any) -> Any:
        if type(value) is list:
            return [filled(item) for item in value]
        return results[value.step] if type(value) is EarlierResult else value

    for operator, arguments, index in steps:
        given = read_arguments(arguments, {}, None if is_sampled else {})
        result = references.load(operator).forward(**{name: filled(value) for name, value in given.items()})
        results.append(np.asarray((result if isinstance(result, tuple) else (result,))[index]))
    return results[-1].astype(np.float64)
