"""The sequences that one side's batches hold, however they are padded, packed or spread over steps of decoding."""

from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.tokens.batches import Batch
from msprobe.core.statistics.numpy_kernel import Array


class Span(NamedTuple):
    """Some tokens of a sequence, from its token `start` on, in one row of one batch."""

    batch: int
    row: int
    columns: Array
    start: int


@dataclass(slots=True, eq=False)
class Sequence:
    ids: Array
    spans: list[Span] = field(default_factory=list)
    first_position: int = 0
    next_position: int | None = None
    prompt_length: int = 0  # the tokens that came with its first pass; the others were generated
    uncertain: set[int] = field(default_factory=set)  # the places at which another sequence got the same token


def find_sequences(
    orders: list[tuple[int, ...]], batches: list[Batch], may_generate: bool, expected: "Beginnings | None" = None
) -> list[Sequence]:
    """Return a side's distinct sequences. Each order lists the batches of one rank, by their indices.

    Where a decoded token could belong to several sequences, it goes to one that it makes an `expected` beginning.
    """
    distinct: dict[Hashable, Sequence] = {}
    for order in orders:
        rank = _RankSequences(may_generate, expected or Beginnings())
        for number in order:
            rank.add(number, batches[number])
        for sequence in rank.sequences:
            # Tokens whose past was not recorded may be equal by chance, and only their place tells them apart.
            lacks_past = sequence.first_position > 0 or (sequence.prompt_length == 1 and batches[order[0]].has_past)
            place = (sequence.first_position, sequence.spans[0].row) if lacks_past else None
            first = distinct.setdefault((sequence.ids.tobytes(), place), sequence)
            if first is not sequence:
                first.spans += sequence.spans
    return list(distinct.values())


def borrow_histories(own: list[Batch], other: list[Batch]) -> list[Batch]:
    """Give the steps of decoding with a cache the sequences that the other side shows whole, while both agree.

    Beam search moves sequences from row to row, so a row of one step need not go on from that row of the step before.
    """
    batches = list(own)
    for number, (step, whole) in enumerate(zip(own, other, strict=False)):
        if not np.array_equal(step.ids[:, -1], whole.ids[:, -1]):
            break
        if number and step.ids.shape[1] == 1 < whole.ids.shape[1] and step.is_real.all() and whole.is_real[:, -1].all():
            batches[number] = step._replace(histories=[ids[real] for ids, real in zip(*whole[:2], strict=True)])
    return batches


class Beginnings:
    """All beginnings of some sequences."""

    def __init__(self, sequences: Iterable[Sequence] = ()) -> None:
        self._hashes = {each for sequence in sequences for each in _hashes(sequence.ids).tolist()}

    def __bool__(self) -> bool:
        return bool(self._hashes)

    def __contains__(self, ids: Array) -> bool:
        return int(_hashes(ids)[-1]) in self._hashes


class _RankSequences:
    """Follows the sequences of one rank from batch to batch."""

    def __init__(self, may_generate: bool, expected: Beginnings) -> None:
        self.sequences: list[Sequence] = []
        self._may_generate, self._expected = may_generate, expected
        self._latest: list[Sequence] = []  # those of the batch before, in its order

    def add(self, number: int, batch: Batch) -> None:
        current: dict[Sequence, None] = {}
        runs = list(_runs(batch))
        rows_with_text = {row for row, columns in runs if len(columns) > 1}
        for place, (row, columns) in enumerate(runs):
            ids = batch.ids[row, columns]
            position = None if batch.positions is None else int(batch.positions[row, columns[0]])
            beside = self._latest[place] if len(self._latest) == len(runs) else None
            sequence, start = None, 0
            if batch.histories:
                sequence, start = self._branch(batch.histories[row][:-1], self._latest[row % len(self._latest)])
            elif self._may_generate:
                sequence, start = self._continued(batch, ids, position, None if beside in current else beside, current)
            if sequence is None and len(ids) == 1 and row in rows_with_text:
                continue  # padding that no mask has marked, whose positions stand still
            if sequence is None:
                self.sequences.append(sequence := Sequence(ids, [], position or 0, None, len(ids)))
            sequence.ids = np.concatenate([sequence.ids[:start], ids])
            sequence.spans += [] if start in sequence.uncertain else [Span(number, row, columns, start)]
            sequence.next_position = None if position is None else position + len(ids)
            current[sequence] = None
        self._latest = list(current)

    def _continued(
        self, batch: Batch, ids: Array, position: int | None, beside: Sequence | None, taken: Container[Sequence]
    ) -> tuple[Sequence | None, int]:
        """Return the sequence that a run belongs to, and where. `beside` had its place in the batch before."""
        if beside and _repeats(beside, ids, position):
            return beside, 0  # generation without a cache
        is_decoded = batch.has_past or batch.ids.shape[1] == 1
        if position is None:
            return (beside, len(beside.ids)) if beside and is_decoded else (None, 0)
        known = (*filter(None, [beside]), *self._latest, *self.sequences) if position else ()
        if self._expected:  # one that is waiting for this position comes before one that would have to go back
            known = tuple(sorted(known, key=lambda other: other.next_position != position))
        fitting = (
            other for other in dict.fromkeys(known) if other not in taken and self._is_expected(other, ids, position)
        )
        if (first := next(fitting, None)) is not None:
            kept = position - first.first_position  # less than all, where a cache drops a draft's rejected tokens
            rivals = (
                [] if first is beside and len(self._latest) > 1 else [o for o in fitting if o.next_position == position]
            )
            for other in [first, *rivals] if rivals else ():
                other.uncertain.add(kept)
            return (first, kept) if kept == len(first.ids) else self._branch(first.ids[:kept], first)
        found = next((other for other in known if other.next_position == position and other not in taken), None)
        if found is None and beside and (is_decoded or position > beside.first_position):
            found = beside  # a wrong position must not hide which sequence it belongs to
        return found, len(found.ids) if found else 0

    def _is_expected(self, sequence: Sequence, ids: Array, position: int) -> bool:
        kept = position - sequence.first_position
        is_possible = bool(self._expected) and 0 < kept <= len(sequence.ids)
        return is_possible and np.append(sequence.ids[:kept], ids[0]) in self._expected

    def _branch(self, past: Array, like: Sequence) -> tuple[Sequence, int]:
        self.sequences.append(Sequence(past, [], like.first_position, None, min(len(past), like.prompt_length)))
        return self.sequences[-1], len(past)


def _runs(batch: Batch) -> Iterator[tuple[int, Array]]:
    """Yield the row and the columns of each run of real tokens whose positions count up."""
    for row, is_real in enumerate(batch.is_real):
        columns = np.flatnonzero(is_real if batch.positions is None else is_real & (batch.positions[row] >= 0))
        positions = np.arange(len(columns)) if batch.positions is None else batch.positions[row, columns]
        breaks = np.flatnonzero(np.diff(positions) != 1) + 1
        yield from ((row, run) for run in np.split(columns, breaks) if len(run))


def _repeats(earlier: Sequence, ids: Array, position: int | None) -> bool:
    is_longer = len(ids) == len(earlier.ids) + 1 and position in (None, earlier.first_position)
    return is_longer and np.array_equal(ids[:-1], earlier.ids)


def _hashes(ids: Array) -> Array:
    """Return a number for each beginning of a sequence. The products wrap around."""
    powers = np.cumprod(np.full(len(ids), 0x9E3779B97F4A7C15, np.uint64))
    return np.cumsum((ids.astype(np.uint64) + np.uint64(1)) * powers)
