"""Ranks and steps as a user writes them, in a `config.json` or on the command line: `3` or `2-5`."""

import json
import re

RANGE = r"^\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?$"


def parse_range(item: object, largest: int | None = None) -> range:
    """Return the numbers that one item names. Raises `ValueError` with what to write instead."""
    shown = f"{json.dumps(item, default=repr, ensure_ascii=False):.40}"
    match = re.match(RANGE, str(item)) if type(item) in (int, str) else None
    if match is None:
        raise ValueError(f'in place of {shown}, write a whole number from 0 up, or a range such as "2-5"')
    first, last = int(match[1]), int(match[2] or match[1])
    if first > last:
        raise ValueError(f'{shown} runs backwards: write "{last}-{first}"')
    if largest is not None and last > largest:
        raise ValueError(f"in place of {shown}, write a number up to {largest:,}")
    return range(first, last + 1)
