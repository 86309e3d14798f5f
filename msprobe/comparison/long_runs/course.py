"""Reducing the steps of monitored runs to the few hundred columns that a report draws."""

import re
from collections.abc import Sequence

import numpy as np

from msprobe.comparison.results import Course
from msprobe.dump.curves.model import Channel, Numbers, Quantity, Steps

MAX_COLUMNS = 400
MAX_LAYERS = 100
_CURVES = {
    "outputs": Quantity.OUTPUT,
    "gradients": Quantity.GRADIENT,
    "updates": Quantity.UPDATE,
    "weights": Quantity.WEIGHT,
}
_NUMBERED_LAYER = re.compile(r"(.*?\.)?[0-9]+(?=\.|$)")


class CourseBuilder:
    """Takes blocks of steps in any order, and of any ranks."""

    def __init__(self, steps: Steps, channels: Sequence[Channel], measure: str = "distance") -> None:
        """`channels` are those of all ranks, and only say which layers there are."""
        self._firsts, self._end = steps[:: -(-len(steps) // MAX_COLUMNS)], int(steps[-1]) + 1
        self._measure, self._layer_of = measure, _choose_layers(channels)
        self._layers = {layer: self._no_values() for layer in self._layer_of.values()}
        self._curves = {name: self._no_values() for name in _CURVES}
        self._losses: dict[str, Numbers] = {}  # the sums and the counts

    def add_losses(self, side: str, steps: Steps, losses: Numbers) -> None:
        """Add a side's loss in each step, which is NaN where there is none."""
        sums, counts = self._losses.setdefault(side, np.zeros((2, len(self._firsts))))
        is_known = np.isfinite(losses)
        np.add.at(sums, self._columns(steps[is_known]), losses[is_known])
        np.add.at(counts, self._columns(steps[is_known]), 1)

    def add_channels(self, steps: Steps, channels: Sequence[Channel], amounts: Numbers, sizes: Numbers | None) -> None:
        """Add L2 norms by step and channel, such as distances. They are pooled, and divided by the pooled `sizes`."""
        is_known = np.isfinite(amounts)
        squares = np.where(is_known, amounts, 0) ** 2
        totals = is_known if sizes is None else np.where(is_known, sizes, 0) ** 2
        groups: dict[int, tuple[Numbers, list[int]]] = {}
        for place, channel in enumerate(channels):
            for line in self._lines_of(channel):
                groups.setdefault(id(line), (line, []))[1].append(place)
        for line, places in groups.values():
            total = totals[:, places].sum(1)
            pooled = squares[:, places].sum(1) / np.where(total > 0, 1 if sizes is None else total, np.nan)
            np.fmax.at(line, self._columns(steps), np.sqrt(pooled))

    def build(self) -> Course:
        def listed(lines: dict[str, Numbers]) -> dict[str, list[float]]:
            return {name: line.tolist() for name, line in lines.items() if not np.isnan(line).all()}

        losses = {side: sums / np.where(counts > 0, counts, np.nan) for side, (sums, counts) in self._losses.items()}
        steps = [*self._firsts.tolist(), self._end]
        return Course(steps, listed(losses), listed(self._curves), listed(self._layers), self._measure)

    def _lines_of(self, channel: Channel) -> list[Numbers]:
        lines = [self._curves[name] for name, quantity in _CURVES.items() if channel.key.quantity is quantity]
        if channel.key.quantity is Quantity.GRADIENT and channel.module in self._layer_of:
            lines.append(self._layers[self._layer_of[channel.module]])
        return lines

    def _columns(self, steps: Steps) -> Steps:
        return np.searchsorted(self._firsts, steps, "right") - 1

    def _no_values(self) -> Numbers:
        return np.full(len(self._firsts), np.nan)


def _choose_layers(channels: Sequence[Channel]) -> dict[str, str]:
    """Give each module with parameters a line of its own, or in a large model that of its numbered layer."""
    modules = list(dict.fromkeys(each.module for each in channels if each.key.quantity is Quantity.GRADIENT))
    if len(modules) <= MAX_LAYERS:
        return {module: module or "(model)" for module in modules}
    layers = {
        module: match[0] if (match := _NUMBERED_LAYER.match(module)) else module or "(model)" for module in modules
    }
    names = list(dict.fromkeys(layers.values()))
    count = -(-len(names) // MAX_LAYERS)
    groups = (names[first : first + count] for first in range(0, len(names), count))
    labels = {name: " to ".join(dict.fromkeys([group[0], group[-1]])) for group in groups for name in group}
    return {module: labels[layer] for module, layer in layers.items()}
