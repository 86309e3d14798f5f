"""The differences between two trainings that no drift explains, found however far the runs lie apart."""

from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags, length
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.diagnosis.long_runs.arithmetic import epsilon_of
from msprobe.diagnosis.long_runs.momentum import MomentumChecker
from msprobe.diagnosis.long_runs.optimizer_settings import MEANS_OF_SQUARES
from msprobe.dump.curves.model import Block, Numbers, Quantity


class ExactChecks(NamedTuple):
    """By step and column, unless stated otherwise. A tuple has the target's and the bench's."""

    step_before: tuple[Block, Block]
    other_sizes: Flags
    repeats_other_batch: tuple[Flags, Flags]  # its batch is the other side's of the step before
    changed_weights: tuple[Numbers, Numbers]  # since its last update, and on this side only: the relative change, or 0
    gradient_on_one_side: Flags
    lost_state: tuple[Flags, Flags]
    stray_momentum: tuple[Numbers, Numbers]  # on this side only: the share that the gradient does not explain, or 0
    nonfinite_on_one_side: Flags
    nonfinite_on_both_sides: Flags
    skipped_on_one_side: Flags  # by step
    other_settings: Flags  # by step and setting

    def find_steps(self) -> Flags:
        """Mark the steps in which any check has found something."""
        marks = [
            self.other_sizes,
            *self.changed_weights,
            self.gradient_on_one_side,
            *self.lost_state,
            *self.stray_momentum,
            self.nonfinite_on_one_side,
            self.nonfinite_on_both_sides,
            self.other_settings,
        ]
        found: Flags = np.any([self.skipped_on_one_side, *(each.any(1) for each in marks)], axis=0)
        return found


class ExactChecker:
    """Takes the blocks of one pair of ranks, in the order of their steps."""

    def __init__(self, pair: RankPair) -> None:
        self._pair = pair
        self._update_of = pair.places_of(Quantity.UPDATE, self._pair.span(Quantity.WEIGHT))
        self._only_grows = np.array([each.channel.key.state in MEANS_OF_SQUARES for each in pair.columns], bool)
        self._is_on_both_sides = np.array([all(column) for column in pair.columns], bool)
        self._momentum = MomentumChecker(pair)
        # A model that is trained in bfloat16 has its momentum in bfloat16 too.
        gradients = pair.places_of(Quantity.GRADIENT, slice(None))
        self._least_stray = np.array([max(epsilon_of(pair.columns[at]), tolerances.STRAY_MOMENTUM) for at in gradients])
        self._last: tuple[Block, Block] | None = None

    def check(self, measured: Distances, other_settings: Flags, is_routed: Flags) -> ExactChecks:
        sides = target, bench = measured.target, measured.bench
        last_target, last_bench = self._last or (None, None)
        earlier = _shifted(target, last_target), _shifted(bench, last_bench)
        self._last = sides
        follows = (earlier[0].steps == measured.steps - 1)[:, None]
        changes = [np.where(follows, self._change_of_weights(*each), 0) for each in zip(sides, earlier, strict=True)]
        rests = [np.where(follows, self._momentum.measure_rest(*each), 0) for each in zip(sides, earlier, strict=True)]
        falls = [
            np.where(follows & self._only_grows, old.norms / new.norms, np.nan)
            for new, old in zip(sides, earlier, strict=True)
        ]
        is_nonfinite = [self._find_nonfinite(side) for side in sides]
        is_skipped = (target.is_skipped & bench.is_skipped)[:, None]
        one_sided = is_nonfinite[0] & np.isfinite(bench.norms) | is_nonfinite[1] & np.isfinite(target.norms)
        return ExactChecks(
            earlier,
            self._find_other_sizes(target, bench),
            (self._has_same_batch(target, earlier[1]), self._has_same_batch(bench, earlier[0])),
            _on_one_side_only(changes, tolerances.CHANGED_WEIGHTS),
            self._find_lone_gradients(target, bench, is_routed),
            (_falls_only_here(falls[0], falls[1]), _falls_only_here(falls[1], falls[0])),
            _on_one_side_only(rests, self._least_stray),
            one_sided & ~is_skipped,
            is_nonfinite[0] & is_nonfinite[1] & ~(target.is_skipped | bench.is_skipped)[:, None],
            (target.is_skipped != bench.is_skipped) & bool(self._pair.span(Quantity.GRADIENT).stop),
            other_settings,
        )

    def _find_other_sizes(self, target: Block, bench: Block) -> Flags:
        differs: Flags = (target.elements != bench.elements) & (target.elements > 0) & (bench.elements > 0)
        for quantity in (Quantity.OUTPUT, Quantity.LOSS):
            differs[:, self._pair.span(quantity)] = False
        # Micro-batches are padded each by itself, and a mask may be the same for all.
        differs[target.passes != bench.passes, self._pair.span(Quantity.BATCH)] = False
        return differs

    def _find_lone_gradients(self, target: Block, bench: Block, is_routed: Flags) -> Flags:
        """An expert has no gradient in a step in which it gets no token, and a gradient of zeros counts as none."""
        span, is_lone = self._pair.span(Quantity.GRADIENT), np.zeros(target.norms.shape, bool)
        for one, other in ((target, bench), (bench, target)):
            is_lone[:, span] |= (one.norms[:, span] > 0) & (other.elements[:, span] == 0)
        is_lone &= ~(is_routed & self._is_on_both_sides)
        return is_lone

    def _has_same_batch(self, one: Block, other: Block) -> Flags:
        span = self._pair.span(Quantity.BATCH)  # the first columns
        is_same: Flags = (one.sketches[:, span] == other.sketches[:, span]).all(2) & (one.elements[:, span] > 0)
        if not self._pair.has_sketches:  # then there are no buckets to differ
            is_same &= one.norms[:, span] == other.norms[:, span]
        return is_same

    def _change_of_weights(self, side: Block, earlier: Block) -> Numbers:
        span, changes = self._pair.span(Quantity.WEIGHT), np.zeros(side.norms.shape)
        updated = earlier.sketches[:, span] + earlier.sketches[:, self._update_of]
        is_known = (self._update_of >= 0) & (earlier.elements[:, span] > 0) & (side.elements[:, span] > 0)
        sizes = np.maximum(side.norms[:, span], earlier.norms[:, span])
        changes[:, span] = np.where(is_known, np.nan_to_num(length(side.sketches[:, span] - updated) / sizes), 0)
        return changes

    def _find_nonfinite(self, side: Block) -> Flags:
        """Mark NaN and infinities. Those in a batch or an output count only if they reach further, as no mask's do."""
        is_nonfinite: Flags = ~np.isfinite(side.norms)
        passes = [self._pair.span(Quantity.BATCH), self._pair.span(Quantity.OUTPUT)]
        further = is_nonfinite.sum(1) - sum(is_nonfinite[:, span].sum(1) for span in passes)
        is_watched_further = self._pair.span(Quantity.GRADIENT).stop > 0
        for span in passes:
            is_nonfinite[:, span] &= (further > 0)[:, None] | (not is_watched_further)
        return is_nonfinite


def _shifted(block: Block, last: Block | None) -> Block:
    """Return the step before each step. Before the first there are zeros, under a number that no step follows."""
    if last is None:
        last = Block(*(np.zeros_like(field[:1]) for field in block))._replace(steps=block.steps[:1])  # type: ignore[arg-type]
    return Block(*(np.concatenate([old[-1:], new[:-1]]) for old, new in zip(last, block, strict=True)))


def _on_one_side_only(changes: list[Numbers], least: Numbers | float) -> tuple[Numbers, Numbers]:
    """Keep each side's changes that are far larger than the other side's, and set the rest to 0."""
    target, bench = changes
    return (
        np.where(target > np.maximum(least, tolerances.ONLY_HERE * bench), target, 0),
        np.where(bench > np.maximum(least, tolerances.ONLY_HERE * target), bench, 0),
    )


def _falls_only_here(fall: Numbers, other_fall: Numbers) -> Flags:
    return (fall > tolerances.LOST_STATE) & (fall > tolerances.LOST_STATE * other_fall)
