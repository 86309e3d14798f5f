"""The sequences that one side's batches hold, however they are padded, packed or spread over steps of decoding."""

from collections.abc import Hashable, Iterator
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


def find_sequences(orders: list[tuple[int, ...]], batches: list[Batch], may_generate: bool) -> list[Sequence]:
    """Return a side's distinct sequences. Each order lists the batches of one rank, by their indices."""
    distinct: dict[Hashable, Sequence] = {}
    for order in orders:
        for sequence in _follow_rank(order, batches, may_generate):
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


def _follow_rank(order: tuple[int, ...], batches: list[Batch], may_generate: bool) -> list[Sequence]:
    sequences: list[Sequence] = []
    latest: list[Sequence] = []  # those of the batch before, in its order
    for number in order:
        batch, current = batches[number], list[Sequence]()
        runs = list(_runs(batch))
        rows_with_text = {row for row, columns in runs if len(columns) > 1}
        for place, (row, columns) in enumerate(runs):
            ids = batch.ids[row, columns]
            position = None if batch.positions is None else int(batch.positions[row, columns[0]])
            beside = latest[place] if len(latest) == len(runs) and latest[place] not in current else None
            sequence, start = None, 0
            if batch.histories:
                past = batch.histories[row][:-1]
                sequences.append(
                    sequence := Sequence(past, [], 0, None, min(len(past), latest[row % len(latest)].prompt_length))
                )
                start = len(past)
            elif may_generate and beside and _repeats(beside, ids, position):
                sequence = beside  # generation without a cache
            elif may_generate:
                waiting = (other for other in (*latest, *sequences) if other not in current)
                sequence = _continued(batch, position, beside, waiting)
                start = len(sequence.ids) if sequence else 0
            if sequence is None and len(ids) == 1 and row in rows_with_text:
                continue  # padding that no mask has marked, whose positions stand still
            if sequence is None:
                sequences.append(sequence := Sequence(ids, [], position or 0, None, len(ids)))
            sequence.ids = np.concatenate([sequence.ids[:start], ids])
            sequence.spans.append(Span(number, row, columns, start))
            sequence.next_position = None if position is None else position + len(ids)
            current.append(sequence)
        latest = current
    return sequences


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


def _continued(
    batch: Batch, position: int | None, beside: Sequence | None, waiting: Iterator[Sequence]
) -> Sequence | None:
    """Return the sequence whose cache a run goes on from. `beside` had the same place in the batch before."""
    if position is None:
        return beside if batch.has_past or batch.ids.shape[1] == 1 else None
    if beside and beside.next_position == position:
        return beside
    exact = next((other for other in waiting if other.next_position == position), None) if position else None
    # A wrong position must not hide which sequence it belongs to.
    is_decoded = batch.has_past or batch.ids.shape[1] == 1
    return exact or (beside if beside and (is_decoded or position > beside.first_position) else None)
