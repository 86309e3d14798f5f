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


class AnchorKey(NamedTuple):
    """A property by which items can be anchored. Where a key is as frequent on both sides, its k-th uses pair."""

    key: Callable[..., Hashable]  # None for an item that it says nothing about
    min_share: float = 0.0  # for keys that can agree by chance: fewer anchors than this share are not trusted


def line_up(
    left: Sequence[Item],
    right: Sequence[Item],
    form: Callable[[Item], Hashable],
    anchor_keys: Sequence[AnchorKey],
    score: Callable[[Item, Item], float],
) -> list[Match]:
    """Return the indices of the items that pair, in order. No two pairs cross.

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
        elif depth < _MAX_DEPTH and (found := _find_anchors(lefts, rights, anchor_keys)):
            stretches += [
                (i + own.start, i + own.stop, j + others.start, j + others.stop, depth + 1)
                for own, others in unmatched_ranges(found, len(lefts), len(rights))
                if own and others
            ]
        else:
            found = list(_pair_by_windows(lefts, rights, left_forms[i:i_end], right_forms[j:j_end], score))
        matches += [(i + a, j + b) for a, b in found]
    return sorted(matches)


def pair_by_key(
    left: Sequence[Item], right: Sequence[Item], key: Callable[[Item], Hashable], paired: Sequence[Match] = ()
) -> list[Match]:
    """Pair the k-th item with the k-th, for each key that both sides use equally often. These pairs may cross.

    Items that are `paired` already are left out.
    """
    places: dict[Hashable, tuple[list[int], list[int]]] = {}
    for side, items in enumerate((left, right)):
        taken = {match[side] for match in paired}
        for index, item in enumerate(items):
            if index not in taken and (value := key(item)) is not None:
                places.setdefault(value, ([], []))[side].append(index)
    return sorted(pair for a, b in places.values() if len(a) == len(b) for pair in zip(a, b, strict=True))


def unmatched_ranges(matches: list[Match], left_size: int, right_size: int) -> Iterator[tuple[range, range]]:
    """Yield the stretches of both sides before, between and after some pairs that do not cross."""
    for (a, b), (c, d) in zip([(-1, -1), *matches], [*matches, (left_size, right_size)], strict=True):
        yield range(a + 1, c), range(b + 1, d)


def _find_anchors(left: Sequence[Item], right: Sequence[Item], anchor_keys: Sequence[AnchorKey]) -> list[Match]:
    for anchor in anchor_keys:
        chain = longest_chain(pair_by_key(left, right, anchor.key))
        if len(chain) > anchor.min_share * min(len(left), len(right)):
            return chain
    return []


def longest_chain(pairs: list[Match]) -> list[Match]:
    """Return the most pairs that do not cross: a longest increasing subsequence, found by patience sorting."""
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


def _pair_by_windows(
    left: Sequence[Item],
    right: Sequence[Item],
    left_forms: Sequence[Hashable],
    right_forms: Sequence[Hashable],
    score: Callable[[Item, Item], float],
) -> Iterator[Match]:
    """Pair without anchors, a window at a time. The later half of a window is done again, as its edge may mislead."""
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
    """Return the pairs with the highest total score; among equals, the earliest."""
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
