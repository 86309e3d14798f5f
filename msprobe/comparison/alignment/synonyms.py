"""One name for each operator, whichever namespace, framework or generation spells it."""

from functools import cache

from msprobe.comparison.operators import bare_name

# Bare names: lower case, without underscores. Each line means the same, with the same tensors in the same order.
_SYNONYMS = (
    "add iadd radd",
    "sub isub subtract",
    "mul imul rmul multiply",
    "div truediv itruediv truedivide divide realdiv",
    "pow ipow",
    "neg negative",
    "matmul bmm mm batchmatmul",
    "linear dense",
    "cat concat concatenate",
    "reshape view",
)
_COMMON = {name: line.split()[0] for line in _SYNONYMS for name in line.split()}


@cache
def common_name(operator: str) -> str:
    name = bare_name(operator)
    return _COMMON.get(name, name)


def torch_name(operator: str) -> str:
    return operator
