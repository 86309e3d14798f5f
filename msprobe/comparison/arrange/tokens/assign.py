"""Giving each pass of both sides the logical token at each place of its batch."""

import math

import numpy as np

from msprobe.comparison.arrange.rank_runs import Part, Pass, SideRun
from msprobe.comparison.arrange.shards.piece_sums import sums_of_rows
from msprobe.comparison.arrange.tokens.batches import Batch, model_input_of, read_batch, token_ids_of
from msprobe.comparison.arrange.tokens.matching import TokenMatch, match_tokens
from msprobe.comparison.arrange.tokens.sequences import Sequence, find_sequences
from msprobe.core.errors import UserError
from msprobe.core.statistics.numpy_kernel import Array

_SAME_SAMPLE = 0.02  # of a sample's norm: a few times what a cast to bfloat16 does to its row sums


class SideBatches:
    """One side's distinct batches. Ranks that are given the same batch at the same time share one."""

    def __init__(self, side: SideRun) -> None:
        self.side = side
        self.passes: list[Pass] = []  # the first with each batch
        self.inputs: list[Part] = []
        self.sequences: list[Sequence] = []
        self.has_ids = True
        self._shapes: list[tuple[int, ...]] = []
        self._streams: dict[tuple[int, ...], None] = {}
        numbers: dict[int, int] = {}
        for stage in (stage for stage in side.stages if stage.source is None):
            history = 0
            for within in stage.passes:
                ids = token_ids_of(within)
                if (given := ids or model_input_of(within)) is None:
                    raise UserError(f"the {side.name}'s model is given no tensor", "record it with its inputs")
                within.has_token_axis = ids is not None or (not given.is_float and len(given.shape) <= 2)
                self.has_ids &= within.has_token_axis
                history = hash((history, given.content))  # equal tokens that are decoded later are other tokens
                within.batch = numbers.setdefault(history, len(numbers))
                if within.batch == len(self.passes):
                    self.passes.append(within)
                    self.inputs.append(given)
            self._streams[tuple(within.batch for within in stage.passes)] = None

    def find_sequences(self, batches: list[Batch], may_generate: bool) -> list[Sequence]:
        self._shapes = [batch.ids.shape for batch in batches]
        self.sequences = find_sequences(list(map(list, self._streams)), batches, may_generate)
        return self.sequences

    def assign(self, tokens: list[Array]) -> None:
        """Set the `tokens` of all passes, given those of each sequence."""
        grids = [np.full(shape, -1, np.int32) for shape in self._shapes]
        for sequence, own in zip(self.sequences, tokens, strict=True):
            for span in sequence.spans:
                grids[span.batch][span.row, span.columns] = own[span.start : span.start + len(span.columns)]
        for stage in self.side.stages:
            for within, first in zip(stage.passes, stage.first.passes, strict=False):
                within.batch, within.has_token_axis = first.batch, first.has_token_axis
                within.tokens = grids[first.batch]


def assign_tokens(target: SideBatches, bench: SideBatches) -> tuple[TokenMatch, bool]:
    """Match the sides' tokens, and set those of their passes. Also say whether the ids were known."""
    sides = target, bench
    if all(side.has_ids for side in sides):
        batches = [list(map(read_batch, side.passes, side.inputs)) for side in sides]
    else:
        batches = _number_samples(target, bench)
    are_known = all(batch is not None for own in batches for batch in own)
    known = [[batch for batch in own if batch] for own in batches] if are_known else list(map(_number_places, sides))
    sequences = [
        side.find_sequences(own, are_known and side.has_ids and not side.side.has_backward)
        for side, own in zip(sides, known, strict=True)
    ]
    if not all(sequences):
        raise UserError("a side's batches hold nothing but padding", remedy="record a step with real tokens")
    match = match_tokens(*sequences)
    target.assign(match.target)
    bench.assign(match.bench)
    return match, are_known


def _grid_shape(within: Pass, given: Part) -> tuple[int, int]:
    return (math.prod(given.shape[:-1]), given.shape[-1]) if within.has_token_axis else (given.shape[0], 1)


def _number_places(side: SideBatches) -> list[Batch]:
    """Make up ids that count through a side's batches, for a dump that has only the statistics of its ids."""
    batches, count = [], 0
    for shape in map(_grid_shape, side.passes, side.inputs):
        batches.append(Batch(np.arange(count, count + math.prod(shape)).reshape(shape), np.ones(shape, bool)))
        count += math.prod(shape)
    return batches


def _number_samples(target: SideBatches, bench: SideBatches) -> list[list[Batch | None]]:
    """Give samples of floats, such as pictures, an id that is the same on both sides where their row sums are."""
    known = np.empty((0, 3))
    numbered: list[list[Batch | None]] = []
    for side in (bench, target):
        tolerance = _SAME_SAMPLE if side is target else 0.0
        numbered.append([])
        for within, given in zip(side.passes, side.inputs, strict=True):
            within.has_token_axis = False
            found = sums_of_rows(given, (0,))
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
