"""The first step from which outputs, gradients or updates are next to nothing, and stay so."""

from collections.abc import Iterator

import numpy as np

from msprobe.comparison.long_runs.distances import Flags
from msprobe.comparison.results import Kind
from msprobe.core.text import counted
from msprobe.diagnosis.long_runs.arithmetic import epsilon_of_dtype
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.single_run import tolerances
from msprobe.diagnosis.long_runs.single_run.stretches import Stretch, past_of, pooled
from msprobe.dump.curves.model import Numbers, Quantity


class CollapseRule:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._highest_loss = 0.0

    def check(self, stretch: Stretch) -> Iterator[Event]:
        self._highest_loss = max(self._highest_loss, past_of(stretch.losses).mean.max())
        # Where the loss has gone to zero, so may all else.
        is_solved = abs(stretch.losses) <= tolerances.SMALL_LOSS**2 * self._highest_loss
        resolution = stretch.description.resolution
        outputs, gradients = stretch.sizes(Quantity.OUTPUT), stretch.sizes(Quantity.GRADIENT)
        in_outputs = _find_falls(outputs, resolution)
        in_gradients = _find_falls(gradients, resolution) & _is_called(stretch)
        if gradients.size:  # a layer that dies slowly shows when no gradient gets through it any more
            is_cut = _lasts(gradients[:, :1] == 0, gradients[:, :1], least=tolerances.COLLAPSE_STEPS)[:, 0]
            is_cut &= (past_of(gradients[:, 0]).last > 0) & np.isfinite(stretch.losses) & _is_called(stretch)[:, 0]
            in_outputs[is_cut] |= _lasts(outputs == 0, outputs)[is_cut] & (past_of(outputs).highest > 0)[is_cut]
            in_gradients[is_cut] |= gradients[is_cut] == 0
        falls = {Quantity.OUTPUT: in_outputs, Quantity.GRADIENT: in_gradients}
        falls[Quantity.UPDATE] = _find_lost_updates(stretch, gradients)
        for row in stretch.own_rows(np.column_stack([*falls.values()]).any(1) & ~is_solved):
            quantity, places = next((key, np.flatnonzero(each[row])) for key, each in falls.items() if each[row].any())
            place = places[-1 if quantity is Quantity.GRADIENT else 0]  # the first that its pass comes to
            sizes = stretch.sizes(quantity)[:, place]
            fall = f"from about {past_of(sizes).mean[row]:.3g} to {sizes[row]:.3g}"
            reason = f"this {quantity.value} falls {fall} and stays there"
            reason += f", along with {counted(len(places) - 1, 'other')}" if len(places) > 1 else ""
            reason += ", although the learning rate does not" if quantity is Quantity.UPDATE else ""
            channel = stretch.channels[stretch.columns(quantity)[place]]
            yield Event(stretch.step(row), self._rank, channel, Kind.COLLAPSE, "first_collapse", reason)
            return


def _find_falls(sizes: Numbers, resolution: float = 0.0) -> Flags:
    """Mark, by step and column, where a size that was steady falls to nothing and stays there."""
    past = past_of(sizes)
    floors = tolerances.COLLAPSE * past.mean
    falls: Flags = (sizes < floors) & (floors > resolution) & (past.count >= tolerances.STEADY_STEPS)
    falls &= ~(past.last < tolerances.STEADY_SHARE * past.mean)
    if falls.any():
        steps_with_any = past_of(pooled(sizes)).count[:, None]
        falls &= past_of(np.where(sizes > floors, sizes, np.nan)).count == steps_with_any
    for row in np.flatnonzero(falls.any(1)):
        later = sizes[row : row + tolerances.COLLAPSE_STEPS]
        falls[row] &= _lasts(later < floors[row], later)[0]
    return falls


def _lasts(is_low: Flags, sizes: Numbers, least: int = tolerances.LEAST_COLLAPSE_STEPS) -> Flags:
    """Mark the steps from which a column is low in all of the next steps that have it, and in at least `least`."""

    def count_ahead(flags: Flags) -> Numbers:
        remaining = np.cumsum(flags[::-1], 0, dtype=np.float32)[::-1]
        remaining[: -tolerances.COLLAPSE_STEPS] -= remaining[tolerances.COLLAPSE_STEPS :]
        return remaining

    lows = count_ahead(is_low)
    lasts: Flags = is_low & (lows >= least) & (lows == count_ahead(np.isfinite(sizes)))
    return lasts


def _is_called(stretch: Stretch) -> Flags:
    """Mark, by step and gradient, those whose module got any input. An expert without tokens has no gradient."""
    outputs = {stretch.channels[column].module: column for column in stretch.columns(Quantity.OUTPUT)}
    columns = [outputs.get(stretch.channels[column].module, column) for column in stretch.columns(Quantity.GRADIENT)]
    return stretch.block.elements[:, columns] > 0


def _find_lost_updates(stretch: Stretch, gradients: Numbers) -> Flags:
    """Mark the updates that fall to nothing, unless their learning rate, their gradient or rounding explains it."""
    updates, rates = stretch.sizes(Quantity.UPDATE), stretch.rates(Quantity.UPDATE)
    falls, all_fall = _find_falls(updates), _find_falls(pooled(updates)[:, None])
    if not (falls.any() or all_fall.any()):
        return falls
    channels = [stretch.channels[column] for column in stretch.columns(Quantity.UPDATE)]

    def of_same_parameters(quantity: Quantity, sizes: Numbers) -> Numbers:
        places = {stretch.channels[column].key.name: place for place, column in enumerate(stretch.columns(quantity))}
        with_unknown = np.column_stack([sizes, np.full(len(sizes), np.inf)])
        return with_unknown[:, [places.get(channel.key.name, -1) for channel in channels]]

    weights = of_same_parameters(Quantity.WEIGHT, stretch.sizes(Quantity.WEIGHT))
    rounding = weights * [epsilon_of_dtype(channel.dtype) for channel in channels]
    falls &= (past_of(updates).mean > rounding) | all_fall
    falls &= of_same_parameters(Quantity.GRADIENT, gradients) > 0
    return falls & (rates > tolerances.RATE_FALL * past_of(rates).last)
