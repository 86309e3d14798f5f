"""The steps that two monitored runs share, and what is to be said of the others."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.core.errors import UserError
from msprobe.dump.curves.model import Description, Steps


class ChosenSteps(NamedTuple):
    chosen: Steps
    read: Steps  # these, and those that give them their past
    absent: list[str]  # what should have been compared and cannot be
    unmatched: list[str]


def choose_steps(pairs: Sequence[RankPair], wanted: Collection[int], past: int) -> ChosenSteps:
    """Choose the `wanted` steps, or else all that every rank of both sides has."""
    sides = {"target": [pair.target.description for pair in pairs], "bench": [pair.bench.description for pair in pairs]}
    whole = {side: reduce(np.intersect1d, (rank.steps for rank in ranks)) for side, ranks in sides.items()}
    shared = np.intersect1d(whole["target"], whole["bench"])
    chosen = np.intersect1d(shared, list(wanted)) if wanted else shared
    if not chosen.size:
        has = " and ".join(f"the {side} has {describe_steps(steps)}" for side, steps in whole.items())
        raise UserError(
            f"no {'chosen ' * bool(wanted)}step is on both sides: {has}",
            remedy="choose steps that both have" if wanted else "give both monitors the same first_step",
        )
    if wanted:
        missing = np.setdiff1d(list(wanted), chosen)
        first, last = np.searchsorted(shared, chosen[[0, -1]]).tolist()
        absent = [f"not both sides have {describe_steps(missing)}"] if missing.size else []
        return ChosenSteps(chosen, shared[max(first - past, 0) : last + 1], absent, [])
    steps = ChosenSteps(chosen, chosen, [], [])
    for side, other in (("target", "bench"), ("bench", "target")):
        if (alone := np.setdiff1d(reduce(np.union1d, (rank.steps for rank in sides[side])), shared)).size:
            only = f"the {side} has" if np.isin(alone, whole[side]).all() else f"some ranks of the {side} have"
            steps.unmatched.append(f"only {only} {describe_steps(alone)}")
            if (failure := _failure_of(sides[other])) and alone[-1] > shared[-1]:
                steps.absent.append(f"the {other} ends after step {shared[-1]}, because {failure}")
    return steps


def describe_steps(steps: Steps) -> str:
    if len(steps) < 2:
        return f"step {steps[0]}" if len(steps) else "no step"
    is_range = steps[-1] - steps[0] + 1 == len(steps)
    return f"{'' if is_range else f'{len(steps):,} of the '}steps {steps[0]} to {steps[-1]}"


def _failure_of(ranks: list[Description]) -> str | None:
    return next(filter(None, (rank.failure for rank in ranks)), None)
