"""What a rule is given, and what it answers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msprobe.comparison.tolerance import (
    MARGIN,
)
from msprobe.core.difference import Deviation
from msprobe.core.dtypes import Dtype
from msprobe.dump.model import Call, Constant, Role
from msprobe.operators.table import bare_name


class Operand(NamedTuple):
    """A floating-point tensor that a call took or gave."""

    deviation: Deviation
    dtype: Dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return max(math.prod(self.shape), 1)

    @property
    def scale(self) -> float:
        return self.deviation.scale

    @property
    def error(self) -> float:
        return min(max(self.deviation.relative_l2, self.spread_error), 1e3)

    @property
    def spread_error(self) -> float:
        """A few huge values shrink the L2 figure for all others, which a later call may bring forward."""
        # Stretches that hold nothing but noise count as 100% each, hence the cap.
        return min(self.deviation.local, 16 * self.deviation.relative_l2)

    def at_least(self, error: float) -> "Operand":
        """With its error raised to a level that statistics may have missed."""
        old = self.deviation
        if not error or not old.is_partial:
            return self
        rms = max(old.rms, error * old.scale)
        new = old._replace(
            rms=rms,
            max_abs=max(old.max_abs, 3 * rms),
            max_relative=rms / old.nearest_zero if old.nearest_zero else error * self.size,
        )
        return Operand(new, self.dtype, self.shape)


class Application(NamedTuple):
    """One call's tensors. For a backward call `inputs` and `results` are its forward's."""

    call: Call
    inputs: Sequence[Operand]
    gradients: Sequence[Operand] = ()
    results: Sequence[Operand] = ()


class Response(NamedTuple):
    """What a rule expects of one output."""

    relative: float  # the error handed on, relative to the output or its terms
    absolute: float = 0.0  # a second estimate of the same; the larger counts
    terms: float = 0.0  # the RMS that the output would have if nothing cancelled
    length: float = 1.0  # terms in each sum
    gain: float = 1.0  # on the call's own rounding
    margin: float = MARGIN
    outlier: float = 0.0  # a bound on one element's absolute error; trained models have values far above their RMS


Rule = Callable[[Application, Operand], Response]


def worst_error(operands: Sequence[Operand]) -> float:
    return max((operand.error for operand in operands), default=0.0)


def number_argument(call: Call, *slots: str) -> float | None:
    for value in call.values:
        if value.role is Role.INPUT and value.slot in slots and isinstance(value.content, Constant):
            number = value.content.value
            if isinstance(number, int | float) and abs(number) < 1e30:
                return float(number)
    return None


def factors_of(a: Application) -> tuple[list[Operand], list[Operand]]:
    """A contraction's two factors in their order, and what is added to their product."""
    order = -1 if bare_name(a.call.operator).startswith(("add", "badd")) else 1  # addmm takes its addend first
    ranked = sorted(range(len(a.inputs)), key=lambda index: (len(a.inputs[index].shape) < 2, order * index))
    return [a.inputs[index] for index in sorted(ranked[:2])], [a.inputs[index] for index in ranked[2:]]


def contraction_length(a: Application, factors: list[Operand], result_size: int) -> float:
    first, second = factors[0], factors[-1]
    name = bare_name(a.call.operator)
    if "conv" in name and len(second.shape) > 2:
        return second.size / max(second.shape[0], 1)
    if name in ("einsum", "tensordot"):
        return max(1.0, min(math.sqrt(first.size * second.size / result_size), max(first.shape, default=1) ** 2))
    return first.shape[-1] if first.shape else 1
