"""The parameters of all ranks of a run as those of one model, for comparing runs that are sharded differently."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from msprobe.dump.curves.model import PARAMETER_QUANTITIES, Block, Channel, ChannelKey, Graph, Quantity, Ranks, Steps


class MergedCurves:
    """`Curves` in which the ranges of each parameter are added up. Of replicas, the lowest rank's counts."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, first = ranks, ranks[min(ranks)].description
        steps = first.steps
        for curves in ranks.values():
            steps = np.intersect1d(steps, curves.description.steps, assume_unique=True)
        self.unmerged = _find_unmergeable(ranks, steps[:1])
        channels: dict[ChannelKey, Channel] = {}
        # For each rank: its columns that count, and the merged columns to which they are added.
        self._columns: dict[int, list[tuple[int, ChannelKey]]] = defaultdict(list)
        taken: set[tuple[ChannelKey, int | None]] = set()
        for rank, curves in ranks.items():
            for column, channel in enumerate(curves.description.channels):
                key = channel.key
                is_wanted = key.quantity in PARAMETER_QUANTITIES and key.name not in self.unmerged
                if key.quantity is Quantity.LOSS or (is_wanted and (key, channel.start) not in taken):
                    channels.setdefault(key, channel._replace(start=0))
                    self._columns[rank].append((column, key))
                    taken.add((key, channel.start))
        self._places = {key: place for place, key in enumerate(channels)}
        descriptions = [curves.description for curves in ranks.values()]
        self.description = replace(
            first,
            path=first.path.parent if len(ranks) > 1 else first.path,
            steps=steps,
            channels=list(channels.values()),
            graph=Graph.join(each.graph for each in descriptions),
            changes=[change for each in descriptions for change in each.changes],
            failure=next(filter(None, (each.failure for each in descriptions)), None),
        )

    def read(self, steps: Steps) -> Block:
        first = self._ranks[min(self._ranks)].read(steps)
        shape = len(steps), len(self._places)
        elements, squares, sketches = np.zeros(shape), np.zeros(shape), np.zeros((*shape, first.sketches.shape[-1]))
        with np.errstate(all="ignore"):
            for rank, columns in self._columns.items():
                block = first if rank == min(self._ranks) else self._ranks[rank].read(steps)
                own, places = [column for column, _ in columns], [self._places[key] for _, key in columns]
                elements[:, places] += block.elements[:, own]
                squares[:, places] += np.square(block.norms[:, own], dtype=float)
                sketches[:, places] += block.sketches[:, own]
            norms = np.sqrt(squares)
            for key, place in self._places.items():
                if key.quantity is Quantity.LOSS:  # the mean over the ranks
                    sketches[:, place] /= elements[:, place, None].clip(1)
                    norms[:, place], elements[:, place] = abs(sketches[:, place, 0]), elements[:, place] > 0
        return first._replace(elements=elements, norms=norms, sketches=sketches)


def _find_unmergeable(ranks: Ranks, first_step: Steps) -> set[str]:
    """Name the parameters whose parts are no ranges of one whole, as under tensor or expert parallelism."""
    parts: dict[ChannelKey, dict[int | None, tuple[float, float]]] = defaultdict(dict)
    sizes: dict[ChannelKey, int] = {}
    names = set()
    for curves in ranks.values() if len(first_step) and len(ranks) > 1 else ():
        block = curves.read(first_step)
        for channel, count, norm in zip(curves.description.channels, block.elements[0], block.norms[0], strict=True):
            if channel.key.quantity in (Quantity.WEIGHT, Quantity.GRADIENT) and count:
                _, other_norm = parts[channel.key].setdefault(channel.start, (count, norm))
                sizes[channel.key] = math.prod(channel.shape)
                if channel.start is None or not np.isclose(norm, other_norm, 1e-4, 0, equal_nan=True):
                    names.add(channel.key.name)
    for key, own in parts.items():
        if not math.isclose(sum(count for count, _ in own.values()), sizes[key], rel_tol=1e-6):
            names.add(key.name)
    return names
