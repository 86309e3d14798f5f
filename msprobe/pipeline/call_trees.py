"""Tables whose values are not compared: those of a single dump, and of two dumps of which one holds no values."""

import gc
from collections.abc import Generator
from dataclasses import dataclass, replace

from msprobe.comparison.alignment.pair_calls import align
from msprobe.comparison.alignment.pair_values import pair_values
from msprobe.comparison.alignment.renaming import Usage, describe_unused
from msprobe.comparison.plan.completeness import record_unmatched
from msprobe.comparison.plan.dump_pairs import DumpPair, plan_comparison
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.core.errors import UserError
from msprobe.diagnosis.dataflow.makers import link_makers
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.findings.summarize import Review, Tally
from msprobe.diagnosis.nonfinite.mark_rows import mark_nonfinite_rows
from msprobe.diagnosis.nonfinite.search_dump import OverflowReport
from msprobe.dump.model import Dump, Format, Mode, Phase
from msprobe.dump.read.find_dumps import find_dumps
from msprobe.dump.read.structure import read_call_tree


@dataclass(frozen=True, slots=True)
class CallTreeRequest(Request):
    """Asks for the calls of one dump, or for the paired calls of two, and for no comparison of their values."""

    overflow: OverflowReport | None = None  # where NaN and infinities begin in a single dump


class CallTreeRun:
    """Produces tables and a summary as `Run` does."""

    def __init__(self, request: CallTreeRequest, review: Review) -> None:
        target = find_dumps(request.target)
        if (found := target.files[0].format) is not Format.RECORDS:
            raise UserError(f"{request.target} holds {found.value}", "name a dump.json, or a folder above one")
        bench = find_dumps(request.bench) if request.has_bench else target
        self._plan = plan_comparison(target, bench, request.ranks, request.steps)
        self._request, self._tally = request, Tally(review)
        self._usage: Usage = {}
        self._unusable: list[UserError] = []
        self.summary = self._tally.summary

    def tables(self) -> Generator[Table, None, None]:
        for pair in self._plan.pairs:
            gc.collect(1)  # frees the last table, since the collector is off
            self._tally.add(table := self._read(pair))
            yield table
            del table
        if self._unusable and len(self._unusable) == len(self._plan.pairs):
            raise self._unusable[0]
        self.summary.unmatched[:0] = self._plan.skipped
        if self._request.has_bench:
            self.summary.notes[:0] = describe_unused(self._request.matching, self._usage)
        if self._request.sizes:
            self.summary.notes.append("each rank has its own tree: ranks are put together only to compare their values")
        if overflow := self._request.overflow:
            known = self.summary.incomplete
            known += [text for text in overflow.incomplete if not any(text in other for other in known)]
        self._tally.finish()

    def _read(self, pair: DumpPair) -> Table:
        has_bench = self._request.has_bench
        table = Table(pair.place, pair.target, pair.bench if has_bench else None, Mode.STATISTICS)
        table.absent += self._plan.stale
        if pair.target is None or pair.bench is None:
            table.absent.append(pair.missing or "")
            return table
        try:
            dumps = [read_call_tree(path) for path in (table.target, table.bench) if path]
        except UserError as error:  # one bad rank must not cost the others their trees
            self._unusable.append(error)
            table.absent.append(error.cause)
            return table
        if has_bench:
            self._pair_calls(table, *dumps)
        else:
            self._list_calls(table, *dumps)
        for dump in dumps:
            table.summary.notes += dump.notes
            if dump.damage or not dump.calls:
                table.absent.append(dump.damage or f"{dump.path} has no calls")
        return table

    def _list_calls(self, table: Table, dump: Dump) -> None:
        table.calls, table.mode = [pair_values(call, None) for call in dump.calls], dump.mode
        table.summary.unmatched += dump.skipped
        link_makers(Sides(table, (dump, dump)))
        if overflow := self._request.overflow:
            mark_nonfinite_rows(table, overflow.anomalies)

    def _pair_calls(self, table: Table, target: Dump, bench: Dump) -> None:
        # A structure dump lists neither values nor parameters' gradients, so the other side's would have no partners.
        for dump in (target, bench):
            dump.calls = [
                replace(call, values=[]) for call in dump.calls if call.phase is not Phase.PARAMETER_GRADIENTS
            ]
        alignment = align(target, bench, self._request.matching, self._usage)
        table.calls = alignment.pairs
        table.summary.notes += alignment.notes
        absent = list(table.absent)
        record_unmatched(table, target, bench, alignment.mapped_bench_ids)
        table.absent = absent  # it would add that no tensor was compared
