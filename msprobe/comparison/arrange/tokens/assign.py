"""Giving each pass of both sides the logical token at each place of its batch."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import Grid, SideRun, Stream
from msprobe.comparison.arrange.shards.piece_sums import sums_of_rows
from msprobe.comparison.arrange.tokens.batches import Batch, BatchInput, find_input, has_decoder, read_batch
from msprobe.comparison.arrange.tokens.matching import Fork, Leftover, match_tokens
from msprobe.comparison.arrange.tokens.sequences import Beginnings, Sequence, borrow_histories, find_sequences
from msprobe.core.errors import UserError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import NUMBERS_PER_ROW

_SAME_SAMPLE = 0.02  # of a sample's largest sum: a few times what a cast to bfloat16 does to it
_IDS_PER_CONTEXT = 1 << 32


class Tokens(NamedTuple):
    """The logical tokens, which both sides have."""

    ids: Array
    next_ids: Array  # of the token after each, or -1
    sequences: Array  # the number of each one's sequence
    forks: list[Fork]
    leftovers: list[Leftover | None]  # the target's and the bench's
    have_parted: bool  # both sides have generated tokens that the other has not
    are_known: bool  # or else the dumps lack the ids, and tokens were paired by their places


def assign_tokens(target: SideRun, bench: SideRun) -> Tokens:
    """Match the sides' tokens, and set the `grids` and the `batch` of their passes."""
    sides = target, bench
    streams = list(Stream) if all(map(has_decoder, sides)) else [Stream.MAIN]
    none = np.empty(0, np.int64)
    tokens = Tokens(none, none, none, [], [None, None], False, True)
    for stream in streams:
        tokens = _add_stream(tokens, [_SideStream(side, stream) for side in sides])
    for side in sides:
        numbers: dict[tuple[int, ...], int] = {}
        for stage in side.stages:
            for within, first in zip(stage.passes, stage.first.passes, strict=True):
                within.grids = first.grids
                within.batch = numbers.setdefault(tuple(map(id, first.grids.values())), len(numbers))
    return tokens


class _SideStream:
    """One side's distinct batches of one stream. Ranks that have been given the same batches so far share them."""

    def __init__(self, side: SideRun, stream: Stream) -> None:
        self.side, self.stream = side, stream
        self.inputs: list[BatchInput] = []
        self._first_stages = [stage for stage in side.stages if stage.source is None]
        self._batches_of: dict[int, int] = {}  # by the `id` of each pass that has one
        numbers: dict[tuple[int, int], int] = {}
        has_two_streams = has_decoder(side)
        for stage in self._first_stages:
            number = -1
            for within in stage.passes:
                if given := find_input(within, stream, has_two_streams):
                    # Equal tokens that follow other tokens, or another encoder's, are not the same.
                    before = hash((number, *map(id, within.grids.values())))
                    number = self._batches_of[id(within)] = numbers.setdefault(
                        (before, given.part.content), len(numbers)
                    )
                    self.inputs += [given] if number == len(self.inputs) else []
        if not self.inputs:
            raise UserError(f"the {side.name}'s model is given no tensor", remedy="record it with its inputs")

    @property
    def orders(self) -> list[tuple[int, ...]]:
        """The batches of each rank, in their order. A decoder begins anew with each batch of its encoder."""
        orders = (
            tuple(self._batches_of[id(within)] for within in passes if id(within) in self._batches_of)
            for stage in self._first_stages
            for _, passes in groupby(stage.passes, lambda within: id(within.grids.get(Stream.MAIN)))
        )
        return [order for order in dict.fromkeys(orders) if order]

    def assign(self, grids: list[Grid]) -> None:
        """A pass without a batch of its own goes on with the one before, as a decoder does with its encoder's."""
        for stage in self._first_stages:
            number = None
            for within in stage.passes:
                if (number := self._batches_of.get(id(within), number)) is not None:
                    within.grids[self.stream] = grids[number]


def _add_stream(earlier: Tokens, sides: list[_SideStream]) -> Tokens:
    has_ids = all(given.has_ids for side in sides for given in side.inputs)
    found = [list(map(read_batch, side.inputs)) for side in sides] if has_ids else _number_samples(*sides)
    are_known = all(batch is not None for own in found for batch in own)
    batches = [
        [_within_context(batch, given) for batch, given in zip(own, side.inputs, strict=True) if batch]
        if are_known
        else _number_places(side, has_ids)
        for side, own in zip(sides, found, strict=True)
    ]
    if len(sides[0].orders) == len(sides[1].orders) == 1:
        batches = [borrow_histories(own, other) for own, other in zip(batches, batches[::-1], strict=True)]

    def sequences_of(number: int, expected: Beginnings | None = None) -> list[Sequence]:
        may_generate = are_known and has_ids and not sides[number].side.has_backward
        return find_sequences(sides[number].orders, batches[number], may_generate, expected)

    sequences = [sequences_of(0), sequences_of(1)]
    if not all(sequences):
        raise UserError("a side's batches hold nothing but padding", remedy="record a step with real tokens")
    match, offset = match_tokens(*sequences), len(earlier.ids)
    if match.have_parted:  # or else a server has served its requests in another order than was guessed
        sequences = [sequences_of(0, Beginnings(sequences[1])), sequences_of(1, Beginnings(sequences[0]))]
        match = match_tokens(*sequences)
    for side, own, own_sequences, places in zip(sides, batches, sequences, (match.target, match.bench), strict=True):
        grids = [np.full(batch.ids.shape, -1, np.int32) for batch in own]
        for sequence, tokens in zip(own_sequences, places, strict=True):
            for batch, row, columns, start in sequence.spans:
                grids[batch][row, columns] = np.where(tokens < 0, -1, tokens + offset)[start : start + len(columns)]
        side.assign([Grid(grid, has_ids) for grid in grids])
    numbers = np.concatenate([np.full((tokens >= 0).sum(), offset + n) for n, tokens in enumerate(match.bench)])
    return Tokens(
        np.concatenate([earlier.ids, match.ids % _IDS_PER_CONTEXT]),
        np.concatenate([earlier.next_ids, np.where(match.next_ids < 0, -1, match.next_ids % _IDS_PER_CONTEXT)]),
        np.concatenate([earlier.sequences, numbers]),
        earlier.forks
        + [fork._replace(ids=tuple(each % _IDS_PER_CONTEXT for each in fork.ids)) for fork in match.forks],
        [own or other for own, other in zip(earlier.leftovers, match.leftovers, strict=True)],
        earlier.have_parted or match.have_parted,
        earlier.are_known and are_known,
    )


def _within_context(batch: Batch, given: BatchInput) -> Batch:
    """Make the ids of a decoder's sequences differ where their encoder's sequences do. Beams share one."""
    context = given.call.within.grids.get(Stream.MAIN)
    if context is None or len(batch.ids) % len(context.tokens):
        return batch
    keys = np.repeat(context.tokens.max(1), len(batch.ids) // len(context.tokens)).astype(np.int64)
    return batch._replace(ids=batch.ids + (keys[:, None] + 1) * _IDS_PER_CONTEXT)


def _number_places(side: _SideStream, has_ids: bool) -> list[Batch]:
    """Make up ids that count through a side's batches, for a dump that has only the statistics of its inputs."""
    batches, count = [], 0
    for own in (given.part.shape for given in side.inputs):
        shape = (math.prod(own[:-1]), own[-1]) if has_ids else (own[0], 1)
        batches.append(Batch(np.arange(count, count + math.prod(shape)).reshape(shape), np.ones(shape, bool)))
        count += math.prod(shape)
    return batches


def _number_samples(target: _SideStream, bench: _SideStream) -> list[list[Batch | None]]:
    """Give samples of floats, such as pictures, an id that is the same on both sides where their row sums are."""
    known = np.empty((0, NUMBERS_PER_ROW))
    numbered: list[list[Batch | None]] = []
    for side in (bench, target):
        tolerance = _SAME_SAMPLE if side is target else 0.0
        numbered.append([])
        for given in side.inputs:
            found = sums_of_rows(given.part, (0,))
            if found is None or found.is_coarse:
                numbered[-1].append(None)
                continue
            ids = []
            for sums in np.nan_to_num(found.rows):
                gaps = np.abs(known - sums).max(1)
                if not (len(gaps) and gaps.min() <= tolerance * np.abs(sums).max()):
                    known, gaps = np.vstack([known, sums]), np.append(gaps, -1)
                ids.append(int(gaps.argmin()))
            numbered[-1].append(Batch(np.array(ids)[:, None], np.ones((len(ids), 1), bool)))
    return numbered[::-1]
