"""Calls that only copy or cast a tensor. Whether a run makes them depends on its dtypes, strides and device."""

import math
from functools import cache

from msprobe.core.text import words
from msprobe.dump.model import Call, Role, Tensor, dtype_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator

_COPIES = words("""
    bfloat16 bool byte cfloat char clone contiguous cpu cuda double flatten float half int long npu npu_dtype_cast
    npu_format_cast ravel reshape reshape_as short to type type_as view_as""")
_REORDER = words("flip fliplr flipud roll rot90 getitem")  # their statistics stay the same too


@cache
def is_copy(operator: str) -> bool:
    """Say whether the operator should give its input's elements in their order, whatever their dtype or shape."""
    return find_operator(operator).name in _COPIES


def only_copies(call: Call) -> bool:
    """Say whether a call moves or casts one tensor, and its statistics show that the values stayed the same."""
    if family_of(call.operator) is not Family.MOVE or find_operator(call.operator).name in _REORDER:
        return False
    tensors = [(value.role, value.content) for value in call.values if type(value.content) is Tensor]
    inputs = [tensor for role, tensor in tensors if role is not Role.OUTPUT]
    results = [tensor for role, tensor in tensors if role is Role.OUTPUT]
    return bool(results) and all(any(_has_same_values(given, result) for given in inputs) for result in results)


def _has_same_values(given: Tensor, result: Tensor) -> bool:
    if math.prod(given.shape) != math.prod(result.shape):
        return False
    first, second = dtype_of(given), dtype_of(result)
    relative, absolute = 2 * max(first.epsilon, second.epsilon), max(first.smallest, second.smallest)
    extremes = zip((given.max, given.min), (result.max, result.min), strict=True)
    if not all(
        a == b or (a is not None and b is not None and math.isclose(a, b, rel_tol=relative, abs_tol=absolute))
        for a, b in extremes
    ):
        return False
    return not (given.norm and result.norm) or math.isclose(given.norm, result.norm, rel_tol=relative + 1e-3)
