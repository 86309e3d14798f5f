"""Where two `grad_probe` runs part, by the rules that judge monitored runs."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.distances import measure_blocks
from msprobe.comparison.long_runs.rank_pairs import pair_ranks
from msprobe.comparison.results import Verdict
from msprobe.diagnosis.long_runs.parting import PartingSearch
from msprobe.dump.curves.model import Block, Channel, ChannelKey, Description, Graph, Quantity, Steps
from msprobe.gradients.angles import estimate_angle, only_signs_differ
from msprobe.gradients.gradient_pairs import Divergence, GradientPair, Gradients
from msprobe.gradients.lasting_leaps import find_lasting_leap
from msprobe.gradients.routers import may_have_router

_KINK, _CHOICE = "ReluBackward", "TopkBackward"  # nodes that make the rules allow for each kind of tie
_NOISE_SHARE = 1e-5  # of the step's largest norm: below it a gradient is zero but for rounding, as a key's bias has


class FixedLimits(NamedTuple):
    """Limits that a user has given. Each replaces the rules for its measure."""

    similarity: float | None = None
    norm: float | None = None


@np.errstate(all="ignore")
def find_divergences(gradients: Gradients, rank: str, limits: FixedLimits) -> list[Divergence]:
    """Return the warnings and the first error of the rules, and whatever exceeds the user's limits."""
    description = _describe_run(gradients)
    target, bench = (_Side(description, gradients, limits, is_target) for is_target in (True, False))
    (pair,) = pair_ranks({0: target}, {0: bench}, are_whole_jobs=False)
    search = PartingSearch(pair, lambda steps: np.ones(len(steps), bool))
    for measured in measure_blocks(pair, description.steps):
        search.add(measured)
    outcome, found = search.outcome, list(_beyond_limits(gradients, rank, limits))
    for event in filter(None, [*outcome.warnings, outcome.parting]):
        name = event.channel.key.name
        reason = f"{own}; {event.reason}" if (own := gradients[event.step].get(name)) else event.reason
        found.append(Divergence(event.step, rank, name, reason, event.verdict))
    if limits.similarity is None:
        found += islice(_doubtful_signs(gradients, rank), 1)
    if limits.norm is None and (leap := find_lasting_leap(gradients, rank, _CHOICE in description.graph.nodes)):
        found = _with_leap(found, leap)
    if outcome.drifted_at is not None:
        reason = "the runs have drifted too far apart for a fault to stand out"
        found.append(Divergence(outcome.drifted_at, rank, "most parameters", reason, Verdict.WARNING))
    return found


def _describe_run(gradients: Gradients) -> Description:
    """The files do not say what the model computes. So allow for bfloat16, kinks, and a router if shapes fit one."""
    shapes: dict[str, tuple[int, ...]] = {}
    for step in gradients.values():
        shapes |= {name: own.shape for name, own in step.items() if not shapes.get(name)}
    channels = [Channel(ChannelKey(Quantity.GRADIENT, name), "bfloat16", shape=shape) for name, shape in shapes.items()]
    graph = Graph(frozenset({_CHOICE if may_have_router(shapes.values()) else _KINK}))
    return Description(Path(), np.array(list(gradients), np.int64), channels, graph=graph)


def _with_leap(found: list[Divergence], leap: Divergence) -> list[Divergence]:
    """Add a lasting leap. As an error, it replaces all that was found from its step on."""
    if any(each.verdict is Verdict.ERROR and each.step <= leap.step for each in found):
        return found
    return [leap, *(each for each in found if leap.verdict is Verdict.WARNING or each.step < leap.step)]


class _Side:
    """`Curves` whose sketches are points in a plane, which lie as far apart as the norms and the directions suggest."""

    def __init__(self, description: Description, gradients: Gradients, limits: FixedLimits, is_target: bool) -> None:
        self.description = description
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
            return own.bench.norm, 0.0
        norm = own.target.norm if self._limits.norm is None else own.bench.norm
        return norm, estimate_angle(own) if self._limits.similarity is None else 0.0


def _doubtful_signs(gradients: Gradients, rank: str) -> Iterator[Divergence]:
    for step, pairs in gradients.items():
        for name in (name for name in reversed(list(pairs)) if only_signs_differ(pairs[name])):
            reason = f"{pairs[name]}; either those elements are near zero, or they are in another order"
            yield Divergence(step, rank, name, reason, Verdict.WARNING)


def _beyond_limits(gradients: Gradients, rank: str, limits: FixedLimits) -> Iterator[Divergence]:
    for step, pairs in gradients.items():
        noise = _NOISE_SHARE * max(filter(math.isfinite, (own.bench.norm for own in pairs.values())), default=0)
        for name, own in reversed(list(pairs.items())):  # in the order of the backward pass
            # One element near zero is 25% of a small bias.
            is_turned = limits.similarity is not None and own.similarity < limits.similarity and own.flipped > 1
            gap = abs(own.target.norm - own.bench.norm)
            is_resized = limits.norm is not None and not gap <= limits.norm * own.bench.norm
            if (is_turned or is_resized) and not (own.target.norm <= noise and own.bench.norm <= noise):
                yield Divergence(step, rank, name, str(own))
