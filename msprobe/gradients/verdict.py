"""Where two `grad_probe` runs part, by the rules that judge monitored runs."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import measure_blocks
from msprobe.comparison.long_runs.rank_pairs import pair_ranks
from msprobe.comparison.results import Verdict
from msprobe.diagnosis.long_runs.parting import PartingSearch
from msprobe.dump.curves.model import Block, Channel, ChannelKey, Description, Quantity, Steps

_NOISE_SHARE = 1e-5  # of the step's largest norm: below it a gradient is zero but for rounding, as a key's bias has
_NOISY_SIGNS = 0.2  # of a bias: the key's third of a fused one is such noise, and half of those signs differ


class GradientPair(NamedTuple):
    """One parameter's gradient in one step. A side that has none has the norm 0."""

    target_norm: float
    bench_norm: float
    flipped: int = 0  # the elements whose directions differ
    shape: tuple[int, ...] = ()

    @property
    def is_flat(self) -> bool:
        return len(self.shape) < 2

    @property
    def similarity(self) -> float:
        count = math.prod(self.shape)
        return (count - self.flipped) / count if count else 1.0


class Limits(NamedTuple):
    """Fixed limits that a user has given. Each replaces the rules for its measure."""

    similarity: float | None = None
    norm: float | None = None


class Divergence(NamedTuple):
    step: int
    rank: str
    parameter: str
    reason: str
    verdict: Verdict = Verdict.ERROR  # a warning for what correct runs may do as well

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"step {self.step}", self.rank, f"{self.parameter}: {self.reason}"]))


Gradients = Mapping[int, Mapping[str, GradientPair]]  # by step, and then by parameter in the model's order


def find_divergences(gradients: Gradients, rank: str, limits: Limits) -> list[Divergence]:
    """Return the warnings and the first error of the rules, and whatever exceeds the user's limits."""
    target, bench = _Side(gradients, limits, is_target=True), _Side(gradients, limits, is_target=False)
    (pair,) = pair_ranks({0: target}, {0: bench}, are_whole_jobs=False)
    search = PartingSearch(pair, lambda steps: np.ones(len(steps), bool))
    with np.errstate(all="ignore"):
        for measured in measure_blocks(pair, pair.target.description.steps):
            search.add(measured)
    outcome, found = search.outcome, list(_beyond_limits(gradients, rank, limits))
    for event in filter(None, [*outcome.warnings, outcome.parting]):
        name = event.channel.key.name
        reason = f"{_describe(own)}; {event.reason}" if (own := gradients[event.step].get(name)) else event.reason
        found.append(Divergence(event.step, rank, name, reason, event.verdict))
    if outcome.drifted_at is not None:
        reason = "the runs have drifted too far apart for a fault to stand out"
        found.append(Divergence(outcome.drifted_at, rank, "most parameters", reason, Verdict.WARNING))
    return found


class _Side:
    """`Curves` whose sketches are points in a plane, which lie as far apart as the norms and the directions suggest."""

    def __init__(self, gradients: Gradients, limits: Limits, is_target: bool) -> None:
        shapes = {name: own.shape for step in gradients.values() for name, own in step.items() if own.shape}
        names = dict.fromkeys(name for step in gradients.values() for name in step)
        channels = [Channel(ChannelKey(Quantity.GRADIENT, name), shape=shapes.get(name, ())) for name in names]
        self.description = Description(Path(), np.array(list(gradients), np.int64), channels)
        self._gradients, self._limits, self._is_target = gradients, limits, is_target

    def read(self, steps: Steps) -> Block:
        channels, count = self.description.channels, len(steps)
        elements, norms, angles = np.zeros((3, count, len(channels)))
        for row, step in enumerate(steps.tolist()):
            for column, channel in enumerate(channels):
                if own := self._gradients[step].get(channel.key.name):
                    elements[row, column] = math.prod(channel.shape)
                    norms[row, column], angles[row, column] = self._norm_and_angle(own)
        sketches = np.stack([norms * np.cos(angles), norms * np.sin(angles)], axis=-1)
        no_settings, no_passes, is_skipped = np.zeros((count, 0)), np.zeros(count), np.zeros(count, bool)
        return Block(steps, elements, norms, sketches, no_settings, no_passes, np.ones(count), is_skipped)

    def _norm_and_angle(self, own: GradientPair) -> tuple[float, float]:
        if not self._is_target:
            return own.bench_norm, 0.0
        norm = own.target_norm if self._limits.norm is None else own.bench_norm
        if self._limits.similarity is not None:
            return norm, 0.0
        # Two vectors at an angle of x differ in the share x / pi of their signs. In a small tensor that count is a
        # matter of luck, so one flip and two standard deviations are taken off.
        count = max(math.prod(own.shape), 1)
        by_chance = 1 + 2 * math.sqrt(own.flipped * own.similarity) + (_NOISY_SIGNS * count if own.is_flat else 0)
        return norm, math.pi * max(own.flipped - by_chance, 0) / count


def _beyond_limits(gradients: Gradients, rank: str, limits: Limits) -> Iterator[Divergence]:
    for step, pairs in gradients.items():
        noise = _NOISE_SHARE * max(filter(math.isfinite, (own.bench_norm for own in pairs.values())), default=0)
        for name, own in reversed(list(pairs.items())):  # in the order of the backward pass
            # One element near zero is 25% of a small bias.
            is_turned = limits.similarity is not None and own.similarity < limits.similarity and own.flipped > 1
            gap = abs(own.target_norm - own.bench_norm)
            is_resized = limits.norm is not None and not gap <= limits.norm * own.bench_norm
            if (is_turned or is_resized) and not (own.target_norm <= noise and own.bench_norm <= noise):
                yield Divergence(step, rank, name, _describe(own))


def _describe(own: GradientPair) -> str:
    norms = f"its norm is {own.target_norm:.4g}, against {own.bench_norm:.4g}"
    return f"{1 - own.similarity:.1%} of its directions differ, and {norms}" if own.flipped else norms
