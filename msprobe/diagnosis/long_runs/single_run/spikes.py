"""The first step in which the loss or a gradient leaps far above its own recent values."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from msprobe.comparison.long_runs.distances import Flags, median_of_numbers
from msprobe.comparison.results import Kind, Verdict
from msprobe.core.text import counted
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.history import WINDOW, Past
from msprobe.diagnosis.long_runs.single_run import tolerances
from msprobe.diagnosis.long_runs.single_run.spike_causes import find_cause
from msprobe.diagnosis.long_runs.single_run.stretches import Stretch, past_of, pooled
from msprobe.dump.curves.model import Numbers, Quantity


class _Peaks:
    """The highest value before each step of a run, by column."""

    def __init__(self) -> None:
        self._highest: Numbers | float = 0.0

    def advance(self, values: Numbers, own: slice) -> Numbers:
        """Return it for each row of a stretch, leaving out the steps in which a spike may have been building up."""
        peaks = np.fmax(np.fmax.accumulate(_delayed(values)), self._highest)
        self._highest = peaks[own.stop - 1]
        return peaks


class _Losses(NamedTuple):
    """What the loss does in each step of a stretch."""

    levels: Numbers  # just before the step
    is_small: Flags  # it had gone to zero
    leaps: Flags
    may_be_chance: Flags  # one hard example can explain as much
    is_gross: Flags


class SpikeRule:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._peaks: defaultdict[str, _Peaks] = defaultdict(_Peaks)

    def check(self, stretch: Stretch) -> Iterator[Event]:
        """Yield the first spike, and before it the lasting rises of the loss, which pass."""
        allowance = _batch_allowance(stretch)
        losses = self._judge_losses(stretch, allowance)
        is_over, growth = self._judge_gradients(stretch, allowance, losses.is_small)
        updates = pooled(stretch.sizes(Quantity.UPDATE))
        update_growth = updates / self._peaks["updates"].advance(updates, stretch.own)
        for row in stretch.own_rows(losses.leaps | is_over.any(1)):
            cause = find_cause(stretch, update_growth, row)
            may_be_data = not cause and not losses.is_gross[row]
            if may_be_data and losses.leaps[max(row - tolerances.RISE_STEPS, 0) : row].any():
                continue  # it goes on from a rise that passed
            if losses.leaps[row]:
                column, level = stretch.columns(Quantity.LOSS)[0], losses.levels[row]
                text = f"the loss leaps from about {level:.3g} to {stretch.losses[row]:.3g}"
                if may_be_data and _is_new_level(stretch.losses[row:], level):
                    text += f" at step {stretch.step(row)} and stays higher, as after a change of data"
                    yield self._event(stretch, row, column, "new_loss_level", text)._replace(verdict=Verdict.PASS)
                    continue
                if may_be_data and losses.may_be_chance[row] and not is_over[row].any():
                    continue
            else:
                column, text = _describe_gradients(stretch, growth[row], is_over[row])
            if cause:
                when = "" if cause.row == row else f" at step {stretch.step(row)}"
                row, column, text = cause.row, cause.column, f"{cause.text}, and {text}{when}"
            yield self._event(stretch, row, column, "first_spike", text)
            return

    def _judge_losses(self, stretch: Stretch, allowance: Numbers) -> _Losses:
        losses, past = stretch.losses / allowance, past_of(stretch.losses)
        peaks = self._peaks["losses"].advance(stretch.losses, stretch.own)
        small = tolerances.SMALL_LOSS * self._peaks["mean losses"].advance(past.mean, stretch.own)
        # Noise shows in the rises from step to step, while the spread of a falling loss is mostly its fall.
        levels = _levels(stretch.losses)
        noise = past_of((stretch.losses - past.last).clip(0) / levels).highest
        rise = levels * np.maximum(tolerances.LOSS_NOISE * noise, tolerances.LOSS_RISE)
        limits = np.maximum(levels + np.maximum(rise * _widening(past), small), past.highest)
        # A loss that takes either sign, as in reinforcement learning, has no level to leap from.
        limits[past_of((losses < 0).astype(float)).highest > 0] = np.inf
        leaps = (losses > np.fmin(limits, _delayed(limits))) & (small > 0)
        is_small = _delayed(past.mean) < small
        is_uneven = (_delayed(noise) > tolerances.UNEVEN) | (_delayed(levels) < tolerances.SMALL_LOSS * small)
        may_be_chance = is_uneven & (losses < tolerances.HARD_EXAMPLE_JUMP * peaks)
        is_lone = np.append(losses[1:] < (levels + losses)[:-1] / 2, True)
        may_be_chance |= is_lone & (losses < levels * (1 + tolerances.LONE_LOSS_NOISE * noise))
        return _Losses(levels, is_small, leaps, may_be_chance, losses > tolerances.GROSS_JUMP * peaks)

    def _judge_gradients(self, stretch: Stretch, allowance: Numbers, is_small: Flags) -> tuple[Flags, Numbers]:
        """Return, by step and parameter, whether the gradient leaps, and how many times its recent norm it is."""
        norms = stretch.sizes(Quantity.GRADIENT)
        past, total = past_of(np.where(norms > 0, norms, np.nan)), pooled(norms)
        whole = past_of(total)
        highest = self._peaks["mean gradients"].advance(whole.mean, stretch.own)
        is_small = np.where(np.isnan(stretch.losses), _delayed(whole.mean) < tolerances.SMALL_LOSS * highest, is_small)
        floors = self._peaks["gradients"].advance(norms, stretch.own) * is_small[:, None] * tolerances.HARD_EXAMPLE_JUMP
        limits = tolerances.NORM_JUMP * (past.highest + stretch.description.resolution) * _widening(past)
        limits[past.count < whole.count[:, None]] = np.inf  # it comes and goes, as the gradient of a rare expert does
        all_leap = total > tolerances.NORM_JUMP * np.fmin(whole.highest, _delayed(whole.highest))
        limits = np.fmin(limits, _delayed(limits)) * np.where(all_leap, 1, tolerances.PART_JUMP)[:, None]
        limits = np.maximum(limits, floors) * allowance[:, None]
        growth = norms / np.where(_delayed(past.count) > 0, _delayed(past.mean), past.mean)
        # Clipping hides one gradient's leap by shrinking all the others.
        typical = median_of_numbers(np.where(growth > 0, growth, np.nan), 1.0)
        shrinking = np.where(total > 0.99 * whole.highest, typical.clip(max=1), 1)[:, None]
        matters = norms > tolerances.LEAST_SHARE * whole.mean[:, None]
        return matters & (norms / shrinking > limits), growth / shrinking

    def _event(self, stretch: Stretch, row: int, column: int, rule: str, reason: str) -> Event:
        return Event(stretch.step(row), self._rank, stretch.channels[column], Kind.SPIKE, rule, reason)


def _delayed(values: Numbers) -> Numbers:
    """Give each step the value of `RISE_STEPS` before it."""
    return np.concatenate([np.full_like(values[: tolerances.RISE_STEPS], np.nan), values[: -tolerances.RISE_STEPS]])


def _levels(losses: Numbers) -> Numbers:
    """Return the mean of the few steps before each step, or NaN if none has a loss."""
    padded = np.concatenate([np.full(tolerances.LEVEL_STEPS, np.nan), losses[:-1]])
    recent = sliding_window_view(padded, tolerances.LEVEL_STEPS)
    levels: Numbers = np.nansum(recent, 1) / np.count_nonzero(~np.isnan(recent), axis=1)
    return levels


def _widening(past: Past) -> Numbers:
    """Return the factor by which a short past widens a limit, or NaN where it is too short to set one."""
    return np.where(past.count >= tolerances.SHORTEST_PAST, np.sqrt(WINDOW / past.count), np.nan)


def _batch_allowance(stretch: Stretch) -> Numbers:
    """Return by what factor a batch of unusual size may raise a value: a sum grows with it, a mean gets noisier."""
    elements = stretch.block.elements[:, stretch.columns(Quantity.BATCH) or stretch.columns(Quantity.OUTPUT)[:1]]
    sizes = np.fmax(elements.sum(1), stretch.block.passes).clip(1).astype(float)
    ratios = sizes / _delayed(past_of(sizes).mean)
    allowance: Numbers = np.fmax(np.fmax(ratios, ratios**-0.5), 1)
    return np.where(np.isfinite(allowance), allowance, 1)


def _describe_gradients(stretch: Stretch, growth: Numbers, is_over: Flags) -> tuple[int, str]:
    """Name the leaping gradient that is nearest to the loss, since the backward pass hands a leap to earlier layers."""
    leaping = np.flatnonzero(is_over | (np.isfinite(growth) & (growth > np.sqrt(growth[is_over].max()))))
    column = stretch.columns(Quantity.GRADIENT)[leaping[-1]]
    others = f", along with {counted(len(leaping) - 1, 'other')}" if len(leaping) > 1 else ""
    name = stretch.channels[column].key.name
    return column, f"the gradient of {name} leaps to {growth[leaping[-1]]:,.0f} times its recent norm{others}"


def _is_new_level(losses: Numbers, level: float) -> bool:
    """Say whether a loss that leaps in the first of these steps goes on as it does on harder data.

    It then comes down slowly. After bad batches it drops back at once, and an instability goes on rising.
    """
    later = losses[:WINDOW][np.isfinite(losses[:WINDOW])]
    heights = (later - level) / (later[0] - level)
    highest_from = np.maximum.accumulate(heights[::-1])[::-1]
    drops = (heights[:-1] - highest_from[1:])[: WINDOW // 2]  # those that last
    if len(later) < 2 or (drops > tolerances.DROP_BACK).any():
        return False
    return bool(np.median(later[1 : 1 + tolerances.RISE_STEPS]) < (1 + tolerances.LOSS_RISE) * later[0])
