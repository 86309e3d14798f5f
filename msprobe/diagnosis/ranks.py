"""Tracing the ranks of one step, so that an error is blamed on the rank where it began.

Ranks are traced one at a time. From the first whose error may have come from a rank not yet read, they wait on disk,
and are traced again once all have been heard.
"""

import gc
import pickle
import tempfile
from collections.abc import Iterable, Iterator

from msprobe.comparison.causes import Legacy, trace_errors
from msprobe.comparison.exchange import Exchange
from msprobe.comparison.lineage import Lineage
from msprobe.comparison.pairing import Paired
from msprobe.comparison.results import Cause, Kind, Origin, Table, Verdict
from msprobe.dump.model import Role
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


class StepTracer:
    def __init__(self, past: Legacy, rank_count: int) -> None:
        self._past, self.future = past, past
        self._exchange = Exchange() if rank_count > 1 else None

    def trace(self, ranks: Iterable[Paired]) -> Iterator[Paired]:
        waiting: list[tuple[tuple[int, int, int], int]] = []  # the order in which to trace again; the file offset
        scouted: list[Cause] = []
        with tempfile.TemporaryFile() as spill:
            for paired in ranks:
                table = paired.table
                traced = trace_errors(table, self._past, self._exchange)
                if self._exchange and (waiting or any(map(_may_be_imported, table.causes))):
                    waiting.append((_urgency(table), spill.tell()))
                    scouted += table.causes
                    _forget_verdicts(table)
                    pickle.dump(paired, spill, pickle.HIGHEST_PROTOCOL)
                else:
                    self._finish(*traced)
                    yield paired
                del paired, table, traced  # or two ranks would be in memory at once
            if self._exchange:
                self._exchange.withdraw(scouted)
            for _, offset in sorted(waiting):
                spill.seek(offset)
                paired = pickle.load(spill)  # our own nameless file, never a user's
                self._finish(*trace_errors(paired.table, self._past, self._exchange))
                yield paired
                del paired
                gc.collect(1)

    def _finish(self, legacy: Legacy, lineage: Lineage) -> None:
        self.future = self.future.joined(legacy)
        if self._exchange:
            self._exchange.finish_rank(lineage)


def _may_be_imported(cause: Cause) -> bool:
    """A collective's result, or a tensor that no recorded call of this rank gave."""
    is_stranger = cause.row.target.role is not Role.OUTPUT and cause.kind is not Kind.ARGUMENT
    return is_stranger or family_of(cause.call.operator) is Family.COLLECTIVE


def _urgency(table: Table) -> tuple[int, int, int]:
    """Ranks that surely began an error go first. Gradients flow from the last stage of a pipeline to the first."""
    rank = table.place.rank or 0
    if not table.causes:
        return 2, 0, rank
    return _may_be_imported(table.causes[0]), table.causes[0].position, -rank


def _forget_verdicts(table: Table) -> None:
    for row in table.rows():
        if row.cause and row.origin is Origin.INHERITED:
            row.cause.inherited_rows -= 1
        row.verdict, row.reason, row.cause, row.allowed = Verdict.PASS, "", None, None
    table.causes = []
