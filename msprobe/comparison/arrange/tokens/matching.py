"""Finding each token of the target among the bench's. A logical token is numbered by its place on the bench."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.tokens.sequences import Sequence
from msprobe.core.statistics.numpy_kernel import Array


class Fork(NamedTuple):
    """The first token at which a generated sequence differs between the sides."""

    sequence: int  # among the target's
    generated: int  # from 1
    ids: tuple[int, ...]  # the target's and the bench's


class Leftover(NamedTuple):
    """The tokens that only one side has, apart from padding and from what was generated."""

    tokens: int
    sequences: int
    precede_others: bool = False  # they come before tokens that both sides have, which then have another context


class TokenMatch(NamedTuple):
    target: list[Array]  # for each sequence, the logical token of each of its tokens, or -1
    bench: list[Array]
    ids: Array  # of each logical token
    next_ids: Array  # of the token after each, or -1
    forks: list[Fork]
    leftovers: tuple[Leftover | None, Leftover | None]
    have_parted: bool  # each side has tokens that the other has not, be they generated or given


class _Run(NamedTuple):
    """Tokens of a target's sequence from `start` on, which the bench has from its place `place` on."""

    start: int
    place: int
    length: int


def match_tokens(target: list[Sequence], bench: list[Sequence]) -> TokenMatch:
    """Match whole sequences where that is possible, and else their beginnings or their parts."""
    matcher = _Matcher(bench)
    places = [np.full(len(sequence.ids), -1) for sequence in target]
    waiting = sorted(range(len(target)), key=lambda number: -len(target[number].ids))
    for find in (matcher.same_sequence, matcher.same_beginning, matcher.same_parts, matcher.common_beginning):
        unmatched = []
        for number in waiting:
            runs = find(target[number])
            for start, place, length in runs:
                places[number][start : start + length] = np.arange(place, place + length)
                matcher.is_taken[place : place + length] = True
            unmatched += [] if runs else [number]
        waiting = unmatched
    numbers = np.append(np.where(matcher.is_taken, np.cumsum(matcher.is_taken) - 1, -1), -1)  # the last is for -1
    own, others = [numbers[each] for each in places], np.split(numbers[:-1], matcher.starts[1:-1])
    forks = [fork for number, each in enumerate(places) if (fork := matcher.fork(number, target[number], each))]
    next_ids = np.full(int(matcher.is_taken.sum()) + 1, -1)
    for sequence, tokens in zip((*target, *bench), (*own, *others), strict=True):
        next_ids[tokens[:-1]] = sequence.ids[1:]
    sides = (target, own), (bench, others)
    leftovers = _leftover(*sides[0], matcher.forked), _leftover(*sides[1], matcher.forked)
    have_parted = all(any(map(_count_unmatched, *side)) for side in sides)
    return TokenMatch(own, others, matcher.ids[matcher.is_taken], next_ids[:-1], forks, leftovers, have_parted)


class _Matcher:
    """Searches the bench's sequences, which lie end to end in `ids`."""

    def __init__(self, bench: list[Sequence]) -> None:
        self._bench = bench
        self.ids = np.concatenate([sequence.ids for sequence in bench])
        self.starts = np.cumsum([0, *(len(sequence.ids) for sequence in bench)])
        self.is_taken = np.zeros(len(self.ids), bool)
        self.forked: set[Sequence] = set()
        self._by_ids: defaultdict[bytes, list[int]] = defaultdict(list)
        self._by_first_id: defaultdict[int, list[int]] = defaultdict(list)
        for number, sequence in enumerate(bench):
            self._by_ids[sequence.ids.tobytes()].append(number)
            self._by_first_id[int(sequence.ids[0])].append(number)

    def same_sequence(self, sequence: Sequence) -> list[_Run]:
        equals = self._by_ids.get(sequence.ids.tobytes(), [])
        if not equals or (_is_padding(sequence.ids) and sequence.first_position):
            return []
        number = min(equals, key=lambda number: self._preference(sequence, number))
        return [_Run(0, int(self.starts[number]), len(sequence.ids))]

    def same_beginning(self, sequence: Sequence) -> list[_Run]:
        """Match a sequence that the bench goes on with, or that goes on with nothing but padding."""
        number, length = self._longest_beginning(sequence)
        rest = sequence.ids[length:]
        is_fork = length and len(rest) and self._is_fork(sequence, number, length)
        if not length or (len(rest) and not (is_fork or _is_padding(rest, shortest=1))) or _is_padding(sequence.ids):
            return []
        is_cut_short = len(rest) == 1 and not is_fork and not _is_padding(self._bench[number].ids[length:], shortest=0)
        if is_cut_short or (sequence.first_position > self._bench[number].first_position and self.same_parts(sequence)):
            return []
        return [_Run(0, int(self.starts[number]), length)]

    def same_parts(self, sequence: Sequence) -> list[_Run]:
        """Match a sequence piece by piece, as context parallelism and packing need. All of it must be found."""
        runs: list[_Run] = []
        is_taken, start, ids = self.is_taken.copy(), 0, sequence.ids
        while start < len(ids) and not _is_padding(ids[start:], shortest=1 if runs else 2):
            found = [
                (self._common_length(ids[start:], place, is_taken), self._is_in_place(sequence, start, place), -place)
                for place in self._places.get(int(ids[start]), ())
                if not is_taken[place]
            ]
            length, is_in_place, place = max(found, default=(0, False, 0))
            repeats = _common_length(ids[start:], np.full(len(ids), ids[start]))
            if (length < 2 and not is_in_place) or 1 < length <= repeats:
                if repeats < 2 and start:
                    return []
                start += repeats  # padding, before the first part or between two
                continue
            runs.append(_Run(start, -place, length))
            is_taken[-place : length - place], start = True, start + length
        return runs

    def common_beginning(self, sequence: Sequence) -> list[_Run]:
        """Match the beginning of a sequence that is longer than the bench's."""
        number, length = self._longest_beginning(sequence)
        is_whole = length and _is_padding(self._bench[number].ids[length:], shortest=0)
        return [_Run(0, int(self.starts[number]), length)] if is_whole and not _is_padding(sequence.ids) else []

    def fork(self, index: int, sequence: Sequence, places: Array) -> Fork | None:
        length = int((places >= 0).sum())
        if not 0 < length < len(places) or places[length] >= 0 or places[0] not in self.starts:
            return None
        number = int(np.searchsorted(self.starts, places[0]))
        other = self._bench[number]
        if length >= len(other.ids) or not self._is_fork(sequence, number, length):
            return None
        self.forked |= {sequence, other}
        generated = length - min(sequence.prompt_length, other.prompt_length) + 1
        return Fork(index, generated, (int(sequence.ids[length]), int(other.ids[length])))

    def _is_fork(self, sequence: Sequence, number: int, length: int) -> bool:
        """Say whether the first token that differs was generated on either side."""
        return any(each.prompt_length <= length < len(each.ids) for each in (sequence, self._bench[number]))

    def _longest_beginning(self, sequence: Sequence) -> tuple[int, int]:
        """Return the bench's sequence that begins most like this one, and how many tokens they share."""
        numbers = sorted(self._by_first_id.get(int(sequence.ids[0]), ()), key=lambda n: self._preference(sequence, n))
        found = ((number, _common_length(sequence.ids, self._bench[number].ids)) for number in numbers)
        return max(found, key=lambda each: each[1], default=(0, 0))

    def _preference(self, sequence: Sequence, number: int) -> tuple[bool, bool]:
        return bool(self.is_taken[self.starts[number]]), sequence.first_position != self._bench[number].first_position

    def _sequence_at(self, place: int) -> int:
        return int(np.searchsorted(self.starts, place, side="right")) - 1

    def _common_length(self, ids: Array, place: int, is_taken: Array) -> int:
        end = min(int(self.starts[self._sequence_at(place) + 1]), place + len(ids))
        return _common_length(ids, np.where(is_taken[place:end], -1, self.ids[place:end]))

    def _is_in_place(self, sequence: Sequence, start: int, place: int) -> bool:
        """Say whether a token has the same recorded position on both sides."""
        number = self._sequence_at(place)
        other = self._bench[number]
        position = other.first_position + place - int(self.starts[number])
        return sequence.next_position is not None and sequence.first_position + start == position

    @cached_property
    def _places(self) -> dict[int, list[int]]:
        places = defaultdict(list)
        for place, token_id in enumerate(self.ids.tolist()):
            places[token_id].append(place)
        return places


def _common_length(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _is_padding(ids: Array, shortest: int = 2) -> bool:
    """Say whether these tokens may be padding that no mask has marked: all have one id."""
    return len(ids) >= shortest and bool((ids == ids[:1]).all())


def _leftover(sequences: list[Sequence], tokens: list[Array], forked: set[Sequence]) -> Leftover | None:
    prompts = (
        _count_unmatched(each, own[: each.prompt_length])
        for each, own in zip(sequences, tokens, strict=True)
        if each not in forked
    )
    counts = list(filter(None, prompts))
    # Padding to the longest sequence leaves at least that one whole, so this is a token such as BOS.
    if not counts and all(len(own) > 1 and own[0] < 0 <= own[1] for own in tokens):
        return Leftover(len(tokens), len(tokens), precede_others=True)
    return Leftover(sum(counts), len(counts)) if counts else None


def _count_unmatched(sequence: Sequence, tokens: Array) -> int:
    """Count the tokens that have no partner and are no padding."""
    places = np.flatnonzero(tokens < 0)
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    shortest = 1 if (tokens >= 0).any() or sequence.first_position else 2
    return sum(len(run) for run in runs if not _is_padding(sequence.ids[run], shortest))
