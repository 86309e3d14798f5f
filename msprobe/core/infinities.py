"""Telling the infinities that a call made from those of a mask that it was given."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

# Each infinity among their inputs gives one in the result, at the same place after broadcasting, and no others.
_KEEP_PLACES = frozenset(
    "add radd iadd sub rsub isub subtract mul rmul imul multiply div truediv itruediv divide addcmul "  # noqa: SIM905
    "addmm baddbmm to type typeas half bfloat16 float cast".split()
)


class Infinities(NamedTuple):
    """How many elements of a tensor are infinite."""

    number: int
    shape: tuple[int, ...]

    @property
    def share(self) -> Fraction:
        return Fraction(self.number, math.prod(self.shape) or 1)


def keeps_places(operator: str) -> bool:
    """Say whether `adds_infinities` can judge this operator, such as `Tensor.__mul__`."""
    return operator.rpartition(".")[2].replace("_", "").lower() in _KEEP_PLACES


def adds_infinities(inputs: Iterable[Infinities], result: Infinities) -> bool:
    """Say whether a result has more infinities than its inputs account for. Broadcasting keeps their share."""
    return result.share > sum(tensor.share for tensor in inputs)
