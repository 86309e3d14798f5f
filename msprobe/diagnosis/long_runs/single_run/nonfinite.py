"""The first NaN or infinity that harms a training, and a scaler that finds no scale which works."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from msprobe.comparison.long_runs.distances import Flags
from msprobe.comparison.results import Kind, Verdict
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.single_run.stretches import AHEAD, BEHIND, Stretch
from msprobe.diagnosis.long_runs.single_run.tolerances import MOST_LAST_SKIPS, MOST_SKIPS_IN_A_ROW, SCALE_FALL
from msprobe.dump.curves.model import Channel, Quantity

_FORWARD = (Quantity.BATCH, Quantity.WEIGHT, Quantity.OUTPUT)


class NonfiniteRule:
    """NaN in a batch or an output counts only if it reaches the loss or a gradient, since masks hold such values."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._masks: set[str] | None = None  # parameters that hold infinities from the start
        self._has_warned = False

    def check(self, stretch: Stretch) -> Iterator[Event]:
        block, is_bad = stretch.block, _find_bad(stretch)
        if self._masks is None:
            weights = stretch.columns(Quantity.WEIGHT)
            self._masks = {stretch.channels[each].key.name for each in weights if np.isinf(block.norms[0, each])}
        stored = stretch.columns(Quantity.WEIGHT, Quantity.STATE, Quantity.UPDATE)
        is_kept = _in_any(is_bad, [each for each in stored if stretch.channels[each].key.name not in self._masks])
        in_loss = _in_any(is_bad, stretch.columns(Quantity.LOSS))
        results = stretch.columns(Quantity.LOSS, Quantity.GRADIENT) or stretch.columns(Quantity.OUTPUT)[-1:]
        in_results = _in_any(is_bad, results)
        for row in stretch.own_rows(is_kept | in_loss | (in_results & ~block.is_skipped)):
            # A loop may leave an update out by itself, and mindstudio-probe's folders do not say what a scaler did.
            ahead = in_results[row : row + AHEAD]
            lasts = ahead.all() and (len(ahead) >= MOST_LAST_SKIPS or not self._has_warned)
            if is_kept[row] or (not block.is_skipped[row] and (in_loss[row] or lasts)):
                channel, reason = _find_origin(stretch, is_bad, row)
                yield Event(stretch.step(row), self._rank, channel, Kind.NONFINITE, "first_nonfinite", reason)
                return
            if not self._has_warned:
                channel, reason = _find_origin(stretch, is_bad, row)
                reason, self._has_warned = f"{reason}; it did not reach the weights", True
                rule = "passing_nonfinite"
                yield Event(stretch.step(row), self._rank, channel, Kind.NONFINITE, rule, reason, Verdict.WARNING)


class ScalerRule:
    """A scaler skips steps while it looks for its scale. That is a fault only if the search does not end."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._working_scale: float | None = None  # at the first update that was made
        self._first: Event | None = None  # of the latest skips that follow closely on each other

    def check(self, stretch: Stretch) -> Iterator[Event]:
        block, steps = stretch.block, stretch.description.steps
        is_bad, made = _find_bad(stretch), stretch.own_rows(~block.is_skipped)
        if self._working_scale is None and made:
            self._working_scale = float(block.loss_scales[made[0]])
        for row in stretch.own_rows(block.is_skipped) if stretch.channels else ():
            event = self._describe_skip(stretch, is_bad, row)
            if self._first is None or not block.is_skipped[max(row - BEHIND, 0) : row].any():
                self._first = event
            ahead = block.is_skipped[row : row + MOST_SKIPS_IN_A_ROW]
            # A run that ends while it skips must have skipped all its steps, or more than a growing scale explains.
            has_updated = self._working_scale is not None and event.step != steps[0]
            is_endless = len(ahead) >= (MOST_LAST_SKIPS if has_updated else 1) and event.step + len(ahead) > steps[-1]
            if ahead.all() and (len(ahead) == MOST_SKIPS_IN_A_ROW or is_endless):
                # The first of them may be the scaler's usual search. The last, at the least scale, shows the fault.
                skips = [self._describe_skip(stretch, is_bad, row + offset) for offset in range(len(ahead))]
                event = next(each for each in skips if each.channel == skips[-1].channel)
                yield event._replace(reason=f"{event.reason}, and the scaler skips {len(ahead)} steps in a row")
                return
            if (scale := block.loss_scales[row]) * SCALE_FALL <= (self._working_scale or 0):
                fall = f"the loss scale falls from {self._working_scale:g} to {scale:g} by step {event.step}"
                yield self._first._replace(rule="falling_scale", reason=f"{self._first.reason}, and {fall}")
                return

    def _describe_skip(self, stretch: Stretch, is_bad: Flags, row: int) -> Event:
        channel, reason = _find_origin(stretch, is_bad, row)
        return Event(stretch.step(row), self._rank, channel, Kind.NONFINITE, "endless_skips", reason)


def _find_bad(stretch: Stretch) -> Flags:
    is_bad: Flags = (stretch.block.elements > 0) & ~np.isfinite(stretch.block.norms)
    return is_bad


def _in_any(is_bad: Flags, columns: list[int]) -> Flags:
    return np.asarray(is_bad[:, columns].any(1))


def _find_origin(stretch: Stretch, is_bad: Flags, row: int) -> tuple[Channel, str]:
    """Return the tensor in which a step's NaN or infinity begins, and a sentence about it."""
    norms, is_present = stretch.block.norms, stretch.block.elements[row] > 0
    is_nan = np.isnan(norms[row])
    was_alike = is_bad[row - 1] & (np.isnan(norms[row - 1]) == is_nan) & (row > 0)
    outputs = [each for each in stretch.columns(Quantity.OUTPUT, Quantity.LOSS) if is_present[each]]
    absorbed = {each for each, after in pairwise(outputs) if not is_bad[row, after]}
    forward = [each for each in stretch.columns(*_FORWARD) if is_bad[row, each]]
    gradients = [each for each in stretch.columns(Quantity.GRADIENT) if is_present[each]]
    candidates = [
        *(each for each in forward if not was_alike[each] and (is_nan[each] or each not in absorbed)),
        *stretch.columns(Quantity.LOSS),
        *reversed(gradients),  # the backward pass comes to the last layer first
        *stretch.columns(Quantity.STATE, Quantity.UPDATE),
        *forward,
    ]
    column = next((each for each in candidates if is_bad[row, each]), None)
    if column is None:  # the scaler saw it on another rank, or gradients are not watched
        return stretch.channels[gradients[-1] if gradients else -1], "a gradient that is not watched here overflows"
    channel, what = stretch.channels[column], "NaN" if is_nan[column] else "an infinity"
    quantity, _, state = channel.key
    if quantity is Quantity.GRADIENT and len(gradients) > 1 and is_bad[row, gradients].all():
        return channel, f"every gradient holds {what}: it begins in the loss's backward, or clipping has spread it"
    return channel, f"{what} first appears in this {quantity.value}{f' ({state})' if state else ''}"
