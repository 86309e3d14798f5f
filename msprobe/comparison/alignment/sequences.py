"""Lining up two sequences as a diff does, in near-linear time.

Anchors split the problem, as in a patience diff; the small stretches between them are solved exactly.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Match = tuple[int, int]

_EXACT_CELLS = 2_500  # stretches up to this many pairs of items are solved exactly
_WINDOW = 64
_MAX_DEPTH = 16  # one anchor at a time would take quadratic time


class Clue(NamedTuple):
    """A property by which items can be anchored. Where a key is as frequent on both sides, its k-th uses pair."""

    key: Callable[..., Hashable]  # None for an item that it says nothing about
    min_share: float = 0.0  # for keys that can agree by chance: fewer anchors than this share are not trusted


def line_up(
    left: Sequence[Item],
    right: Sequence[Item],
    form: Callable[[Item], Hashable],
    clues: Sequence[Clue],
    score: Callable[[Item, Item], float],
) -> list[Match]:
    """Index pairs that never cross, in order.

    Stretches whose items have the same `form` pair as they stand. `score` is 0 for items that must not pair.
    """
    left_forms, right_forms = list(map(form, left)), list(map(form, right))
    matches: list[Match] = []
    stretches = [(0, len(left), 0, len(right), 0)]
    while stretches:
        i, i_end, j, j_end, depth = stretches.pop()
        if i == i_end or j == j_end:
            continue
        if left_forms[i:i_end] == right_forms[j:j_end]:
            matches += zip(range(i, i_end), range(j, j_end), strict=True)
            continue
        lefts, rights = left[i:i_end], right[j:j_end]
        if len(lefts) * len(rights) <= _EXACT_CELLS:
            found = _best_pairs(lefts, rights, score)
        elif depth < _MAX_DEPTH and (found := _anchors(lefts, rights, clues)):
            edges = [(-1, -1), *found, (len(lefts), len(rights))]
            stretches += [
                (i + a + 1, i + c, j + b + 1, j + d, depth + 1)
                for (a, b), (c, d) in zip(edges, edges[1:], strict=False)  # noqa: RUF007
                if c - a > 1 and d - b > 1
            ]
        else:
            found = list(_walk(lefts, rights, left_forms[i:i_end], right_forms[j:j_end], score))
        matches += [(i + a, j + b) for a, b in found]
    return sorted(matches)


def equally_frequent(left: Sequence[Item], right: Sequence[Item], key: Callable[[Item], Hashable]) -> list[Match]:
    """The k-th with the k-th, for each key that both sides use equally often. These pairs may cross."""
    places: dict[Hashable, tuple[list[int], list[int]]] = {}
    for side, items in enumerate((left, right)):
        for index, item in enumerate(items):
            if (value := key(item)) is not None:
                places.setdefault(value, ([], []))[side].append(index)
    return sorted(pair for a, b in places.values() if len(a) == len(b) for pair in zip(a, b, strict=True))


def gaps(matches: list[Match], left_size: int, right_size: int) -> Iterator[tuple[range, range]]:
    """Give the stretches of both sides before, between and after some pairs that do not cross."""
    for (a, b), (c, d) in zip([(-1, -1), *matches], [*matches, (left_size, right_size)], strict=True):
        yield range(a + 1, c), range(b + 1, d)


def _anchors(left: Sequence[Item], right: Sequence[Item], clues: Sequence[Clue]) -> list[Match]:
    for clue in clues:
        chain = longest_chain(equally_frequent(left, right, clue.key))
        if len(chain) > clue.min_share * min(len(left), len(right)):
            return chain
    return []


def longest_chain(pairs: list[Match]) -> list[Match]:
    """The most pairs that do not cross: a longest increasing subsequence, by patience sorting."""
    tails: list[int] = []
    lengths = []
    for _, j in pairs:
        length = bisect_left(tails, j)
        tails[length : length + 1] = [j]
        lengths.append(length)
    chain: list[Match] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(tails) - len(chain) - 1:
            chain.append(pair)
    return chain[::-1]


def _walk(
    left: Sequence[Item],
    right: Sequence[Item],
    left_forms: Sequence[Hashable],
    right_forms: Sequence[Hashable],
    score: Callable[[Item, Item], float],
) -> Iterator[Match]:
    """Without anchors: from the front, a window at a time, keeping the half that the window's edge did not sway."""
    i = j = 0
    while i < len(left) and j < len(right):
        if left_forms[i : i + _WINDOW] == right_forms[j : j + _WINDOW]:
            found = [(k, k) for k in range(min(_WINDOW, len(left) - i))]
        else:
            found = _best_pairs(left[i : i + _WINDOW], right[j : j + _WINDOW], score)
        if not found:  # skip ahead on the side that has more to spare
            i, j = (i + _WINDOW // 2, j) if len(left) - i > len(right) - j else (i, j + _WINDOW // 2)
            continue
        kept = found[: len(found) // 2 + 1]
        yield from ((i + a, j + b) for a, b in kept)
        i, j = i + kept[-1][0] + 1, j + kept[-1][1] + 1


def _best_pairs(left: Sequence[Item], right: Sequence[Item], score: Callable[[Item, Item], float]) -> list[Match]:
    """The pairs with the highest total score; among equals, the earliest."""
    best = [[0.0] * (len(right) + 1) for _ in range(len(left) + 1)]
    taken: set[Match] = set()
    for i in reversed(range(len(left))):
        row, below = best[i], best[i + 1]
        for j in reversed(range(len(right))):
            row[j] = max(below[j], row[j + 1])
            if (gain := score(left[i], right[j])) and gain + below[j + 1] >= row[j]:
                row[j] = gain + below[j + 1]
                taken.add((i, j))
    pairs, i, j = [], 0, 0
    while i < len(left) and j < len(right):
        if (i, j) in taken:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif best[i + 1][j] >= best[i][j + 1]:
            i += 1
        else:
            j += 1
    return pairs
