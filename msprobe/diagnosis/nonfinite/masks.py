"""Telling the infinities that a call made from those of a mask that it was given."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple


class Infinities(NamedTuple):
    """How many elements of a tensor are infinite."""

    number: int
    shape: tuple[int, ...]

    @property
    def share(self) -> Fraction:
        return Fraction(self.number, math.prod(self.shape) or 1)


def adds_infinities(inputs: Iterable[Infinities], result: Infinities) -> bool:
    """Say whether a result has more infinities than its inputs account for. Broadcasting keeps their share.

    This holds only for an operator whose entry has `keeps_infinities`.
    """
    return result.share > sum(tensor.share for tensor in inputs)
