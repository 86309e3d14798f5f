"""The optimizer's settings of each parameter in two monitored runs, whose groups may be cut and ordered differently."""

from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.dump.curves.model import Numbers, Quantity, Setting

# Keys in the state of PyTorch's optimizers.
MOMENTA = ("exp_avg", "momentum_buffer")
MEANS_OF_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")  # no step takes much from these
# The settings that PyTorch's optimizers compute with. Groups also hold a scheduler's notes, and choices of kernel.
_EFFECTIVE = frozenset(
    "lr betas.0 betas.1 eps eps.0 eps.1 weight_decay decoupled_weight_decay amsgrad maximize momentum dampening "  # noqa: SIM905
    "nesterov alpha centered rho lr_decay momentum_decay beta2_decay d ns_steps bias_correction".split()
)
_TOLERANCE = 1e-5  # two formulas for one schedule differ in their last digits


class _SettingPair(NamedTuple):
    name: str
    target: int  # its place among each side's settings
    bench: int
    columns: list[int]  # of the gradients or updates that have it


class SettingDifference(NamedTuple):
    name: str
    target: float
    bench: float
    columns: list[int]


class OptimizerSettings:
    def __init__(self, pair: RankPair) -> None:
        span = pair.span(Quantity.UPDATE)
        span = span if span.stop else pair.span(Quantity.GRADIENT)
        by_groups: dict[tuple[int, int], list[int]] = {}
        for place, (target, bench) in enumerate(pair.columns[span], span.start):
            if target and bench and target.group is not None and bench.group is not None:
                by_groups.setdefault((target.group, bench.group), []).append(place)
        targets, benches = (side.description.settings for side in (pair.target, pair.bench))
        self._pairs = [
            _SettingPair(name, place, benches.index(Setting(bench_group, name)), columns)
            for (target_group, bench_group), columns in by_groups.items()
            for place, (group, name) in enumerate(targets)
            if group == target_group and name in _EFFECTIVE and Setting(bench_group, name) in benches
        ]

    def rates(self, distances: Distances) -> Numbers:
        """Return the larger learning rate by step and column, or NaN where it is not known."""
        rates = np.full(distances.gaps.shape, np.nan)
        for pair in self._pairs:
            if pair.name == "lr":
                rates[:, pair.columns] = np.maximum(*self._values(distances, pair))[:, None]
        return rates

    def find_differing(self, distances: Distances, rates: Numbers) -> Flags:
        """Mark, by step and setting, those that differ and have an effect in that step."""
        differs = np.zeros((len(distances.steps), len(self._pairs)), bool)
        is_made = ~(distances.target.is_skipped & distances.bench.is_skipped)
        for place, pair in enumerate(self._pairs):
            target, bench = self._values(distances, pair)
            is_apart = abs(target - bench) > _TOLERANCE * np.maximum(abs(target), abs(bench))
            if pair.name == "lr":  # at the end of a cosine, one formula gives 0 and another 1e-20
                is_apart &= abs(target - bench) > 1e-12
            if is_apart.any():
                differs[:, place] = is_apart & is_made & self._has_effect(distances, pair, rates)
        return differs

    def describe(self, distances: Distances, row: int, place: int) -> SettingDifference:
        pair = self._pairs[place]
        target, bench = (float(values[row]) for values in self._values(distances, pair))
        return SettingDifference(pair.name, target, bench, pair.columns)

    def _has_effect(self, distances: Distances, pair: _SettingPair, rates: Numbers) -> Flags:
        if pair.name.startswith("betas"):  # they change the state even while the learning rate is 0
            return np.ones(len(rates), bool)
        has_effect: Flags = (rates[:, pair.columns[0]] != 0) & (distances.sizes[:, pair.columns] > 0).any(1)
        for other in self._pairs if pair.name == "decoupled_weight_decay" else ():
            if other.name == "weight_decay" and other.columns is pair.columns:
                has_effect &= self._values(distances, other)[0] != 0
        return has_effect

    @staticmethod
    def _values(distances: Distances, pair: _SettingPair) -> tuple[Numbers, Numbers]:
        return distances.target.settings[:, pair.target], distances.bench.settings[:, pair.bench]
