"""Which rank of a monitored run is compared with which, and which of their channels."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from msprobe.comparison.long_runs.merged_ranks import MergedCurves
from msprobe.core.dtypes import find_dtype
from msprobe.core.text import counted
from msprobe.dump.curves.model import (
    PARAMETER_QUANTITIES,
    PASS_QUANTITIES,
    QUANTITY_ORDER,
    Channel,
    ChannelKey,
    Curves,
    Quantity,
    Ranks,
)

_WEAK_CHECK = (
    "this is a weak check, since a monitor's CSV files give only norms, often to six decimal places; "
    "runs under msprobe.pytorch.monitor also show a fault that keeps the norms"
)


class Column(NamedTuple):
    """A channel of both sides. One side has None for a gradient that it never computes."""

    target: Channel | None
    bench: Channel | None

    @property
    def channel(self) -> Channel:
        channel = self.target or self.bench
        assert channel
        return channel


@dataclass(frozen=True)
class RankPair:
    rank: int | None  # None for the merged parameters of all ranks
    target: Curves
    bench: Curves
    columns: list[Column]  # in the order in which a step comes to them
    unmatched: list[str]  # a sentence for what only one side has

    @property
    def has_sketches(self) -> bool:
        return self.target.description.has_sketches and self.bench.description.has_sketches

    def span(self, quantity: Quantity) -> slice:
        """Return the columns of a quantity, which lie side by side."""
        return self._spans.get(quantity, slice(0, 0))

    @cached_property
    def _spans(self) -> dict[Quantity, slice]:
        spans: dict[Quantity, slice] = {}
        for place, column in enumerate(self.columns):
            quantity = column.channel.key.quantity
            spans[quantity] = slice(spans[quantity].start if quantity in spans else place, place + 1)
        return spans

    @cached_property
    def is_exact(self) -> NDArray[np.bool_]:
        """For each column, whether it holds integers or booleans on either side."""
        dtypes = ([find_dtype(channel.dtype) for channel in column if channel] for column in self.columns)
        return np.array([any(dtype and dtype.is_exact for dtype in own) for own in dtypes], bool)

    def places_of(self, quantity: Quantity, among: slice) -> NDArray[np.intp]:
        """Return, for each of some columns, the column that has `quantity` of the same parameter, or else -1."""
        places = {column.channel.key: place for place, column in enumerate(self.columns)}
        keys = (ChannelKey(quantity, column.channel.key.name) for column in self.columns[among])
        return np.array([places.get(key, -1) for key in keys], np.intp)


def pair_ranks(target: Ranks, bench: Ranks, are_whole_jobs: bool) -> list[RankPair]:
    """Pair the ranks by number if they hold the same parts of the model, and else merge each side's parameters."""
    if len(target) == len(bench) == 1:
        return [_pair(min(target), target[min(target)], bench[min(bench)], tuple(Quantity))]
    shared = [rank for rank in target if rank in bench]
    is_same_size = target.keys() == bench.keys() or not are_whole_jobs
    can_merge = are_whole_jobs and all(each.description.has_sketches for each in (*target.values(), *bench.values()))
    if is_same_size and (not can_merge or all(_hold_the_same_parts(target[rank], bench[rank]) for rank in shared)):
        return [_pair(rank, target[rank], bench[rank], tuple(Quantity)) for rank in shared]
    sides = MergedCurves(target), MergedCurves(bench)
    left_out = sides[0].unmerged | sides[1].unmerged
    merged = _pair(None, *sides, (*PARAMETER_QUANTITIES, Quantity.LOSS), left_out)
    if left_out:
        count = counted(len(left_out), "parameter")
        merged.unmatched.append(f"{count} such as {min(left_out)}: the ranks' parts cannot be put together")
    if not is_same_size:
        merged.unmatched.append(f"batches and outputs: the runs have {len(target)} and {len(bench)} ranks")
        return [merged]
    return [merged, *(_pair(rank, target[rank], bench[rank], PASS_QUANTITIES) for rank in shared)]


def _hold_the_same_parts(target: Curves, bench: Curves) -> bool:
    """Under ZeRO a rank updates only some parameters, and under FSDP a range of each."""
    for quantity in PARAMETER_QUANTITIES:
        targets, benches = (
            {each.key.name: each.start for each in side.description.channels if each.key.quantity is quantity}
            for side in (target, bench)
        )
        if targets and benches and targets != benches:
            return False
    return True


def _pair(
    rank: int | None, target: Curves, bench: Curves, quantities: Collection[Quantity], left_out: Collection[str] = ()
) -> RankPair:
    has_sketches = target.description.has_sketches and bench.description.has_sketches
    columns: list[Column] = []
    unmatched = [] if has_sketches else [_WEAK_CHECK]
    for quantity in quantities:
        targets, benches = (
            {each.key: each for each in side.description.channels if each.key.quantity is quantity}
            for side in (target, bench)
        )
        if quantity in PARAMETER_QUANTITIES:
            targets, benches = (
                {k: v for k, v in each.items() if k.name not in left_out} for each in (targets, benches)
            )
        lone = {
            "target": [key for key in targets if key not in benches],
            "bench": [key for key in benches if key not in targets],
        }
        # If both sides have names of their own, they build the model in other ways. Otherwise one side trains more.
        trains_more = quantity is Quantity.GRADIENT and targets and benches and not all(lone.values())
        trains_more = trains_more and has_sketches  # `TrainerMon` leaves out what its `targets` do not name
        keys = [key for key in targets | benches if trains_more or (key in targets and key in benches)]
        columns += [Column(targets.get(key), benches.get(key)) for key in keys]
        if not trains_more:
            unmatched += [_describe_lone(side, keys) for side, keys in lone.items() if keys]
    return RankPair(rank, target, bench, _in_running_order(columns, target), unmatched)


def _describe_lone(side: str, keys: list[ChannelKey]) -> str:
    more = f" and {len(keys) - 1:,} more" if keys[1:] else ""
    quantity, name, state = keys[0]
    return f"only the {side} has " + (
        "a loss" if quantity is Quantity.LOSS else f"the {state or quantity.value} of {name or 'the model'}{more}"
    )


def _in_running_order(columns: list[Column], target: Curves) -> list[Column]:
    """Sort the columns by their quantities, and the gradients in the order of the backward pass."""
    modules = [column.channel.module for column in columns if column.channel.key.quantity is Quantity.GRADIENT]
    called = [each.module for each in target.description.channels if each.key.quantity is Quantity.OUTPUT]
    calls: dict[str, int] = {}
    for place, module in enumerate(called):  # a module's own parameters, such as positions, come before those inside it
        parts = module.split(".")
        for depth in range(len(parts) + 1):
            calls.setdefault(".".join(parts[:depth]), place)
    places, latest = {}, 0
    for module in modules:  # one whose output is not watched goes with the module before it
        places[module] = latest = calls.get(module, latest)
    ordered = sorted(columns, key=lambda column: QUANTITY_ORDER[column.channel.key.quantity])
    gradients = [place for place, column in enumerate(ordered) if column.channel.key.quantity is Quantity.GRADIENT]
    if gradients:
        span = slice(gradients[0], gradients[-1] + 1)
        ordered[span] = sorted(ordered[span], key=lambda column: places[column.channel.module])[::-1]
    return ordered
