"""The road from two paths to judged tables: pair, measure, judge."""

from collections.abc import Callable, Generator
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from msprobe.comparison.causes import Legacy
from msprobe.comparison.findings import describe_causes, rank_findings
from msprobe.comparison.measure import Progress, measure_statistics, measure_tensors
from msprobe.comparison.pairing import Paired, Pairing
from msprobe.comparison.ranks import StepTracer
from msprobe.comparison.request import Request
from msprobe.comparison.results import Cause, Summary, Table
from msprobe.comparison.second_look import examine_causes, measure_flips, measure_ties
from msprobe.comparison.summarize import add_table, summarize_table
from msprobe.core.pool import WorkerPool
from msprobe.dump.model import Mode

if TYPE_CHECKING:
    from msprobe.comparison.network.pairing import NetworkPairing

Review = Callable[[Table], None]  # may change the verdicts of a table's rows and causes before they are counted


class Run:
    """One comparison. Tables come one at a time, so that a caller need not hold all ranks in memory."""

    def __init__(self, request: Request, review: Review = lambda table: None) -> None:
        self._request, self._review = request, review
        self._pairing = pairing_for(request)
        self.summary = Summary()  # whole once `tables` has ended

    def tables(self, progress: Progress) -> Generator[Table, None, None]:
        causes: list[Cause] = []
        past = Legacy()
        with WorkerPool(self._request.jobs, self._request.timeout) as pool:
            for _, step in groupby(self._pairing.plan.pairs, lambda pair: (pair.place.section, pair.place.step)):
                pairs = list(step)
                tracer = StepTracer(past, len(pairs))
                for table, dumps in tracer.trace(_measure(self._pairing.pair_calls(p), pool, progress) for p in pairs):
                    if dumps:
                        examine_causes(table.causes, *dumps, pool)
                    describe_causes(table)
                    self._review(table)
                    summarize_table(table)
                    add_table(self.summary, table)
                    causes += table.causes
                    yield table
                past = tracer.future
        self._pairing.finish(self.summary)
        self.summary.findings = rank_findings(causes)


def pairing_for(request: Request) -> "Pairing | NetworkPairing":
    if request.network is None:
        return Pairing(request)
    from msprobe.comparison.network.pairing import NetworkPairing

    return NetworkPairing(request, request.network)


def _measure(paired: Paired, pool: WorkerPool, progress: Progress) -> Paired:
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
