"""The first step in which the copies of a parameter on two ranks stop being equal."""

from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np

from msprobe.comparison.results import Kind
from msprobe.core.text import as_ranges, counted
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.single_run.replicas import find_replicas
from msprobe.diagnosis.long_runs.single_run.stretches import step_blocks
from msprobe.diagnosis.long_runs.single_run.tolerances import DRIFT_JUMP, GROSS_DRIFT, LEAST_DRIFT
from msprobe.dump.curves.checksums import are_known_equal
from msprobe.dump.curves.model import QUANTITY_ORDER, Block, Channel, ChannelKey, Numbers, Quantity, Ranks, Steps

_FIRST_STEPS = 48  # to find the replicas in. A scaler may skip most of them
_NEVER = np.iinfo(np.int64).max
_REASONS = {
    Quantity.GRADIENT: "its gradient differs between {ranks}, which hold copies of it",
    Quantity.UPDATE: "its update differs between {ranks}, which hold copies of it",
    Quantity.WEIGHT: "it differs between {ranks}, which hold copies of it, and no update explains that",
}


class _Drift(NamedTuple):
    step: int
    channel: Channel
    leader: int
    rank: int


class DriftCheck(NamedTuple):
    event: Event | None
    replicas: int  # the parameters that several ranks were found to hold


@np.errstate(all="ignore")
def check_replicas(ranks: Ranks, judged: Steps | None = None) -> DriftCheck:
    """Follow the copies of each parameter through the steps that all ranks have, up to the last that is `judged`.

    Call this after all else: ranks whose copies were equal in all that was read are not read again.
    """
    steps = reduce(np.intersect1d, (curves.description.steps for curves in ranks.values()))
    if len(ranks) < 2 or not len(steps):
        return DriftCheck(None, 0)
    names: dict[tuple[int, int], list[str]] = defaultdict(list)
    firsts = ((rank, ranks[rank].description, ranks[rank].read(steps[:_FIRST_STEPS])) for rank in sorted(ranks))
    for name, leader, rank in find_replicas(firsts):
        names[leader, rank].append(name)
    judged = steps if judged is None else judged
    steps = steps[: np.searchsorted(steps, judged[-1], "right") + 1]  # the next step's weights show the last update
    pairs = [
        _Copies(ranks, leader, rank, own)
        for (leader, rank), own in names.items()
        if not are_known_equal(ranks[leader], ranks[rank], set(own), judged)
    ]
    count, leaders = len({name for own in names.values() for name in own}), {pair.leader for pair in pairs}
    for some in step_blocks(steps, sum(len(ranks[leader].description.channels) for leader in leaders)) if pairs else ():
        blocks = {leader: ranks[leader].read(some) for leader in leaders}
        drifts = [
            drift
            for pair in pairs
            for drift in pair.advance(
                blocks[pair.leader], blocks.get(pair.rank) or ranks[pair.rank].read(some), steps[-1]
            )
        ]
        if drifts := [drift for drift in drifts if drift.step <= judged[-1]]:
            return DriftCheck(_describe_first(drifts, names), count)
    return DriftCheck(None, count)


class _Copies:
    """The parameters that a rank shares with a lower one.

    They are judged by the weights where those are watched, since an optimizer may reduce the gradients inside its step.
    """

    def __init__(self, ranks: Ranks, leader: int, rank: int, names: list[str]) -> None:
        self.leader, self.rank, self._names = leader, rank, names
        self._channels = ranks[rank].description.channels
        self._resolution = ranks[rank].description.resolution
        places = [{each.key: at for at, each in enumerate(ranks[side].description.channels)} for side in (leader, rank)]
        # By quantity, side and parameter. -1 for one that is not watched.
        self._columns = {
            quantity: np.array([[own.get(ChannelKey(quantity, name), -1) for name in names] for own in places])
            for quantity in _REASONS
        }
        self._has_weights = self._columns[Quantity.WEIGHT].min(0) >= 0
        self._highest = np.zeros(len(names))
        # For gradients and updates: the step since which they have differed without a break.
        self._since = {quantity: np.full(len(names), _NEVER) for quantity in (Quantity.GRADIENT, Quantity.UPDATE)}

    def advance(self, first: Block, second: Block, last_step: int) -> list[_Drift]:
        """Return the parameters that drift in these steps."""
        gaps = {quantity: self._gaps(first, second, quantity) for quantity in _REASONS}
        weights = np.nan_to_num(gaps[Quantity.WEIGHT])
        highest = np.maximum.accumulate(np.vstack([self._highest, weights]))
        is_apart = (weights > GROSS_DRIFT) | (weights > np.maximum(LEAST_DRIFT, DRIFT_JUMP * highest[:-1]))
        is_apart |= ~self._has_weights & (gaps[Quantity.GRADIENT] > GROSS_DRIFT)
        gaps[Quantity.GRADIENT][gaps[Quantity.UPDATE] == 0] = 0  # they were reduced inside the step
        since = {quantity: self._differing_since(quantity, gaps[quantity], first) for quantity in self._since}
        # No later weights show what the last update did.
        is_last_apart = (since[Quantity.UPDATE][-1] == last_step) & (highest[-1] == 0) & (len(weights) > 1)
        self._highest, drifts = highest[-1], []
        for place in np.flatnonzero(is_apart.any(0) | is_last_apart).tolist():
            row = int(is_apart[:, place].argmax()) if is_apart[:, place].any() else len(weights)
            # Row 0 of `since` is the step before the block, so `row` is the step that made these weights.
            made_at = row if self._has_weights[place] else row + 1
            starts = {quantity: steps[made_at][place] for quantity, steps in since.items()}
            quantity = min(starts, key=starts.__getitem__)
            quantity, step = (
                (quantity, starts[quantity]) if starts[quantity] < _NEVER else (Quantity.WEIGHT, first.steps[row])
            )
            channel = self._channels[self._columns[quantity][1, place]]
            drifts.append(_Drift(int(step), channel, self.leader, self.rank))
        return drifts

    def _gaps(self, first: Block, second: Block, quantity: Quantity) -> Numbers:
        """Return the relative distance by step and parameter, or NaN where it is not known."""
        ours, theirs = self._columns[quantity]
        norms = first.norms[:, ours].astype(float), second.norms[:, theirs].astype(float)
        apart = np.linalg.norm(first.sketches[:, ours].astype(float) - second.sketches[:, theirs], axis=-1)
        apart = np.maximum(apart, abs(norms[0] - norms[1]) - 2 * self._resolution)
        is_known = (ours >= 0) & (theirs >= 0) & np.isfinite(apart) & (np.maximum(*norms) > 0)
        if quantity is Quantity.WEIGHT:  # an optimizer that had no turn in a step gave no weights
            is_known &= (first.elements[:, ours] > 0) & (second.elements[:, theirs] > 0)
        else:
            is_known &= ~(first.is_skipped & second.is_skipped)[:, None]
        return np.where(is_known, apart / np.maximum(*norms), np.nan)

    def _differing_since(self, quantity: Quantity, gaps: Numbers, block: Block) -> Steps:
        """Return, for the step before the block and for each of its own, since when a parameter's have differed."""
        since = np.full((len(gaps) + 1, len(self._names)), _NEVER)
        since[0] = self._since[quantity]
        differs = gaps > GROSS_DRIFT
        for row, step in enumerate(block.steps if differs.any() or (since[0] < _NEVER).any() else ()):
            kept = np.where(np.isnan(gaps[row]), since[row], _NEVER)
            since[row + 1] = np.where(differs[row], np.minimum(since[row], step), kept)
        self._since[quantity] = since[-1]
        return since


def _describe_first(drifts: list[_Drift], names: dict[tuple[int, int], list[str]]) -> Event:
    step, channel, leader, _ = min(drifts, key=lambda each: (each.step, QUANTITY_ORDER[each.channel.key.quantity]))
    at_once = [each for each in drifts if each.step == step and each.leader == leader]
    odd = sorted({each.rank for each in at_once if each.channel.key == channel.key})
    followers = [other for (first, other), own in names.items() if first == leader and channel.key.name in own]
    reason = _REASONS[channel.key.quantity].format(ranks=f"rank {leader} and {as_ranges('rank', odd)}")
    if others := len({each.channel.key.name for each in at_once}) - 1:
        reason += f"; the same goes for {counted(others, 'other parameter')}"
    rank = leader if 1 < len(odd) == len(followers) else odd[0]
    return Event(step, rank, channel, Kind.REPLICA, "drifted_replica", reason)
