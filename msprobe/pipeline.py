"""The road from two paths to judged tables: pair, measure, judge."""

import gc
from collections.abc import Generator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.comparison.causes import Legacy
from msprobe.comparison.measure import Progress, measure_statistics, measure_tensors
from msprobe.comparison.pairing import Paired, Pairing
from msprobe.comparison.plan import DumpPair
from msprobe.comparison.ranks import StepTracer
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.comparison.second_look import examine_causes, measure_flips, measure_ties
from msprobe.comparison.shared_nan import judge_shared_nan
from msprobe.comparison.summarize import Review, Tally
from msprobe.core.pool import Pool
from msprobe.dump.model import Mode

if TYPE_CHECKING:
    from msprobe.comparison.network.pairing import NetworkPairing


class Run:
    """One comparison. Tables come one at a time, and none is held while the next is made."""

    def __init__(self, request: Request, review: Review = lambda table: None) -> None:
        self._pairing, self._tally = pairing_for(request), Tally(review)
        self.summary = self._tally.summary  # whole once `tables` has ended

    @property
    def first_paths(self) -> list[Path]:
        """One on each side that must be there. A folder proves less: it may be a mount point with nothing mounted."""
        return next(([pair.target, pair.bench] for pair in self._pairing.plan.pairs if pair.target and pair.bench), [])

    def tables(self, pool: Pool, progress: Progress) -> Generator[Table, None, None]:
        def measured(pair: DumpPair) -> Paired:
            # Rows and their causes refer to each other. With the collector off, the young are the last table's remains.
            gc.collect(1)
            return _measure(self._pairing.pair_calls(pair, pool), pool, progress)

        def finished(paired: Paired) -> Table:
            judge_shared_nan(paired.table)
            if paired.dumps:
                examine_causes(paired.table.causes, *paired.dumps, pool)
            self._tally.add(paired.table)
            return paired.table

        past = Legacy()
        for _, step in groupby(self._pairing.plan.pairs, lambda pair: (pair.place.section, pair.place.step)):
            pairs = list(step)
            tracer = StepTracer(past, len(pairs))
            yield from map(finished, tracer.trace(map(measured, pairs)))
            past = tracer.future
        self._pairing.finish(self.summary)
        self._tally.finish()


def pairing_for(request: Request) -> "Pairing | NetworkPairing":
    if request.network is None:
        return Pairing(request)
    from msprobe.comparison.network.pairing import NetworkPairing

    return NetworkPairing(request, request.network)


def _measure(paired: Paired, pool: Pool, progress: Progress) -> Paired:
    table, dumps = paired
    if dumps and table.mode is Mode.TENSOR:
        label = "/".join(table.place.label)
        if table.network:
            from msprobe.comparison.network.measure import measure_operators

            measure_operators(table, *dumps, pool, partial(progress, label))
        else:
            measure_tensors(table.calls, *dumps, pool, partial(progress, label))
        measure_ties(table.calls, *dumps, pool)
        measure_flips(table.calls, *dumps, pool)
    measure_statistics(table.calls)
    return paired
