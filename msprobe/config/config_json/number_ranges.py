"""The ranks or steps that a config selects: `[0, "2-5"]`."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

MAX_NUMBER = 1_000_000
RANGE = r"^\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?$"


@dataclass(frozen=True, slots=True)
class NumberRanges:
    """A set of whole numbers. Without any range, it selects every number."""

    ranges: tuple[range, ...] = ()  # ascending, and apart

    @classmethod
    def parse(cls, items: Iterable[object]) -> "NumberRanges":
        """Parse and merge numbers and ranges. Raises `ValueError` with the remedy."""
        merged: list[range] = []
        for span in sorted(map(_span, items), key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return cls(tuple(merged))

    def selects(self, number: int) -> bool:
        return not self.ranges or any(number in span for span in self.ranges)

    def items(self) -> list[int | str]:
        return [span.start if len(span) == 1 else f"{span.start}-{span[-1]}" for span in self.ranges]

    def __str__(self) -> str:
        return json.dumps(self.items())


def _span(item: object) -> range:
    shown = f"{json.dumps(item, default=repr, ensure_ascii=False):.40}"
    match = re.match(RANGE, str(item)) if type(item) in (int, str) else None
    if match is None:
        raise ValueError(f'in place of {shown}, write a whole number from 0 up, or a range such as "2-5"')
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise ValueError(f'{shown} runs backwards: write "{last}-{first}"')
    if last > MAX_NUMBER:
        raise ValueError(f"in place of {shown}, write a number up to {MAX_NUMBER:,}")
    return range(first, last + 1)
