"""Recognising a gradient that a pooling by the maximum has sent to other elements, because a cast made two equal."""

import math

from msprobe.comparison.results import CallPair, Row
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.tolerances import GROSS, MARGIN
from msprobe.dump.model import Role, Tensor, dtype_of


def has_only_moved(forward: CallPair, gradient: Row) -> bool:
    """Say whether a module picks the largest of its rounded inputs, and its gradient has kept its sum and its size."""
    operand, target, bench = operand_of(gradient), gradient.target.content, gradient.bench and gradient.bench.content
    if not (operand and type(target) is Tensor and type(bench) is Tensor and _picks_largest(forward)):
        return False
    if target.mean is None or bench.mean is None or not (target.norm and bench.norm):
        return False
    rounding = operand.dtype.epsilon * (abs(bench.mean) / MARGIN + operand.scale / math.sqrt(operand.size))
    return abs(target.mean - bench.mean) <= MARGIN * rounding and abs(target.norm / bench.norm - 1) < GROSS


def _picks_largest(forward: CallPair) -> bool:
    rows = [row for row in forward.rows if operand_of(row)]
    if [row.target.role for row in rows] != [Role.INPUT, Role.OUTPUT] or not rows[0].bench:
        return False
    given, result, benchs = rows[0].target.content, rows[1].target.content, rows[0].bench.content
    assert type(given) is Tensor and type(result) is Tensor and type(benchs) is Tensor
    is_rounded = dtype_of(given).epsilon > dtype_of(benchs).epsilon
    return is_rounded and result.max == given.max and math.prod(result.shape) < math.prod(given.shape)
