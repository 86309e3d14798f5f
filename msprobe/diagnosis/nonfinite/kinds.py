"""Which of NaN, inf and -inf a value holds."""

import math
from collections.abc import Iterable
from enum import Flag

from msprobe.dump.model import Constant, Tensor, Value


class NonFiniteKinds(Flag):
    NONE = 0
    NAN = 1
    INF = 2
    MINUS_INF = 4
    # Only the recorder tells these two apart from the rest.
    MASK_CONSTANT = 8  # a number at the low end of its dtype, which any sum or cast may turn into -inf
    SCALAR_INF = 16  # +inf as a single number, such as a value to fill in

    def __str__(self) -> str:
        words = {NAN: "NaN", INF: "inf", MINUS_INF: "-inf"}
        return " and ".join(word for kind, word in words.items() if kind in self)


NONE, NAN, INF, MINUS_INF = NonFiniteKinds.NONE, NonFiniteKinds.NAN, NonFiniteKinds.INF, NonFiniteKinds.MINUS_INF


def kinds_of_numbers(numbers: Iterable[object]) -> NonFiniteKinds:
    found = NONE
    for number in numbers:
        if isinstance(number, float) and not math.isfinite(number):
            found |= NAN if math.isnan(number) else INF if number > 0 else MINUS_INF
    return found


def kinds_of_values(values: Iterable[Value]) -> NonFiniteKinds:
    """Return what the values hold, by max and min alone: a mean or a norm can overflow where no element does."""
    numbers: list[object] = []
    for value in values:
        content = value.content
        if type(content) is Tensor:
            numbers += content.max, content.min
        elif type(content) is Constant:
            numbers.append(content.value)
    return kinds_of_numbers(numbers)
