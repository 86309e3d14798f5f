"""Small text helpers: escaping control characters, plurals, short lists and natural sort order."""

import re
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Escape control characters, which could steer a terminal or forge a line in a log."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(count: int, singular: str, several: str | None = None) -> str:
    """Return the form of a word that goes with `count`: `singular`, or else `several`, which by default adds an s."""
    return singular if count == 1 else several or f"{singular}s"


def counted(count: int, singular: str, several: str | None = None) -> str:
    """Return a number with its noun, such as `1 row` or `1,200 rows`."""
    return f"{count:,} {plural(count, singular, several)}"


def first_few(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join the first texts, and count the rest: `a, b, and 3 more`."""
    return separator.join([*texts[:most], f"and {len(texts) - most:,} more"] if len(texts) > most else texts)


def as_ranges(noun: str, numbers: Iterable[int], most: int = 8) -> str:
    """Write sorted numbers as `ranks 0-16, 18-63`."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    words = [f"{first}-{last}" if last > first else str(first) for first, last in spans[:most]]
    if len(spans) > most:
        words.append(f"and {sum(last - first + 1 for first, last in spans[most:]):,} more")
    return f"{plural(spans[-1][1] - spans[0][0] + 1, noun)} {', '.join(words)}"


def natural_order(name: object) -> list[str | int]:
    """Return a sort key for a name or path that puts `x_2` before `x_10`."""
    parts = re.split("([0-9]{1,600})", str(name))  # `int` refuses a number with too many digits
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def words(text: str) -> frozenset[str]:
    """Return the set of the words in a text, for long lists of names."""
    return frozenset(text.split())
