"""Judging the ranks of one step, so that an error is laid on the rank where it began.

Ranks are judged one at a time. From the first whose error may have come from a rank not yet read, they wait on disk,
and are judged again once all have been heard.
"""

import gc
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace

from msprobe.comparison.results import Cause, Kind, Origin, Table, Verdict
from msprobe.diagnosis.cross_rank import CrossRankErrors
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.propagation import CarriedError, diagnose_table
from msprobe.dump.model import Role
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


class StepDiagnosis:
    def __init__(self, earlier_steps: CarriedError, rank_count: int) -> None:
        self._earlier_steps = earlier_steps
        self.for_later_steps = replace(earlier_steps, history=replace(earlier_steps.history, written={}))
        self._other_ranks = CrossRankErrors(rank_count) if rank_count > 1 else None

    def judge(self, ranks: Iterable[Sides]) -> Iterator[Sides]:
        """Judge the ranks' tables, and give each as soon as its verdicts are final."""
        waiting: list[tuple[tuple[int, int, int], int]] = []  # the order in which to judge again; the file offset
        withdrawn: list[Cause] = []
        with tempfile.TemporaryFile() as spill:
            for sides in ranks:
                table = sides.table
                left = diagnose_table(sides, self._earlier_steps, self._other_ranks)
                peers = self._other_ranks
                if peers and (waiting or peers.has_open_question or any(map(_may_be_imported, table.causes))):
                    waiting.append((_rejudging_order(table), spill.tell()))
                    withdrawn += table.causes
                    _forget_verdicts(table)
                    pickle.dump((table, sides.dumps, sides.has_neighbouring_steps), spill, pickle.HIGHEST_PROTOCOL)
                else:
                    self._finish(left)
                    yield sides
                del sides, table, left  # or two ranks would be in memory at once
            if self._other_ranks:
                self._other_ranks.withdraw(withdrawn)
            for _, offset in sorted(waiting):
                spill.seek(offset)
                sides = Sides(*pickle.load(spill))  # our own nameless file, never a user's
                self._finish(diagnose_table(sides, self._earlier_steps, self._other_ranks))
                yield sides
                del sides
                gc.collect(1)

    def _finish(self, left: CarriedError) -> None:
        self.for_later_steps = self.for_later_steps.joined(left)
        if self._other_ranks:
            self._other_ranks.finish_rank(left.recent)


def _may_be_imported(cause: Cause) -> bool:
    """Say whether it is a collective's result, a reduced gradient, or a tensor that no call of this rank gave."""
    is_untraced = cause.row.target.role is not Role.OUTPUT and cause.kind is not Kind.ARGUMENT
    return is_untraced or cause.call.is_for_optimizer or family_of(cause.call.operator) is Family.COLLECTIVE


def _rejudging_order(table: Table) -> tuple[int, int, int]:
    """Return the sort key for judging again: ranks that surely began an error first, then a pipeline's last stage."""
    rank = table.place.rank or 0
    if not table.causes:
        return 2, 0, rank
    return _may_be_imported(table.causes[0]), table.causes[0].position, -rank


def _forget_verdicts(table: Table) -> None:
    for row in table.rows():
        if row.cause and row.origin is Origin.INHERITED:
            row.cause.inherited_rows -= 1
        row.verdict, row.reason, row.cause, row.allowed = Verdict.PASS, "", None, None
        row.is_left_out = row.is_undecided = False
    table.causes = []
