"""Judging rebuilt tables step by step, and adding the verdicts that they state themselves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, starmap
from pathlib import Path

from msprobe.comparison.packing import pack_copy, unpack
from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Row, Table, Verdict
from msprobe.core.files.spool import Spool
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.exchange import gather
from msprobe.diagnosis.nonfinite.shared_nan import judge_shared_nan
from msprobe.diagnosis.one_rank import Briefing, RankRecord, diagnose_rank
from msprobe.diagnosis.ranks import RunDiagnosis, ToGather
from msprobe.dump.model import Mode, Tensor
from msprobe.gate.original.absent_tables import defer_to_absent_tables
from msprobe.gate.original.parse_cells import StatedCells
from msprobe.gate.original.row_names import locate_table
from msprobe.gate.policy_checker import RowFacts
from msprobe.gate.review import facts_of_row


def diagnose_tables(paths: Sequence[Path], rebuild: Callable[[Path, Place], Table | None]) -> Iterator[Table]:
    """Yield the tables, each judged together with those of its run's other ranks and earlier steps.

    `rebuild` is called once for each path, and returns None for a table that needs no diagnosis.
    """
    for run in _group_into_runs(paths):
        diagnosis, has_several_steps = RunDiagnosis(), len({place.step for _, place in run}) > 1
        for index, (_, group) in enumerate(groupby(run, lambda located: located[1].step)):
            step = list(group)
            tables = _RebuiltTables([place.rank for _, place in step], has_several_steps, has_earlier_step=index > 0)
            for table in filter(None, (rebuild(*located) for located in step)):
                tables.add(table)
            yield from map(tables.take, diagnosis.settle_step(tables))


class _RebuiltTables:
    """The rebuilt tables of one step. Those of several ranks wait on disk, before and after they are judged."""

    def __init__(self, given_ranks: list[int | None], has_several_steps: bool, has_earlier_step: bool) -> None:
        self.ranks: list[int | None] = []
        self._given_ranks, self._has_several_steps, self._has_earlier_step = (
            given_ranks,
            has_several_steps,
            has_earlier_step,
        )
        self._spool, self._only = Spool(), list[Table]()

    def add(self, table: Table) -> None:
        if len(self._given_ranks) == 1:
            self._only.append(table)
        else:
            self._spool[len(self.ranks), "rebuilt"] = pack_copy(table)
        self.ranks.append(table.place.rank)

    def judge(self, briefings: Iterable[Briefing]) -> None:
        for briefing in briefings:
            table = self._only[0] if self._only else unpack(self._spool[briefing.number, "rebuilt"])
            sides = Sides(table, None, self._has_several_steps)
            record, finished = diagnose_rank(sides, briefing, partial(self._finish, table))
            self._spool[briefing.number, "record"] = pack_copy(record)
            if finished and not self._only:
                self._spool[briefing.number, "judged"] = pack_copy(finished)

    def record(self, number: int) -> RankRecord:
        record: RankRecord = unpack(self._spool[number, "record"])
        return record

    def gather(self, groups: Iterable[ToGather]) -> Iterable[bytes]:
        return starmap(gather, groups)

    def take(self, number: int) -> Table:
        table: Table = self._only.pop() if self._only else unpack(self._spool[number, "judged"])
        return table

    def _finish(self, table: Table) -> Table:
        judge_shared_nan(table)
        defer_to_absent_tables(table, self._given_ranks, self._has_earlier_step)
        return table


def merge_stated_verdict(row: Row, mode: Mode, stated: StatedCells) -> RowFacts:
    """Return what a policy knows of a judged row. The worse of the diagnosis and the stated verdict counts."""
    facts = facts_of_row(row, mode)
    if facts.sizes and mode is Mode.TENSOR:
        facts = facts._replace(sizes=facts.sizes._replace(max_abs=stated.max_abs, cosine=stated.cosine))
    target, bench = row.target.content, row.bench and row.bench.content
    if facts.verdict.reaches(stated.verdict):
        return facts
    # No size makes up for another `requires_grad`, or for checksums that a spreadsheet program has rounded to one.
    has_other_flag = type(target) is Tensor and type(bench) is Tensor and target.requires_grad != bench.requires_grad
    if stated.verdict is Verdict.ERROR and (has_other_flag or mode is Mode.CHECKSUM):
        facts = facts._replace(sizes=None)
    return facts._replace(verdict=stated.verdict, reason=stated.reason)


def _group_into_runs(paths: Sequence[Path]) -> list[list[tuple[Path, Place]]]:
    """Group the tables by run, in order of steps. A second table for one step and rank belongs to another run."""
    runs: dict[tuple[str, int], list[tuple[Path, Place]]] = {}
    counts: dict[tuple[str, Place], int] = {}
    for path in paths:
        name, place = locate_table(path)
        counts[name, place] = counts.get((name, place), 0) + 1
        runs.setdefault((name, counts[name, place]), []).append((path, place))
    return [sorted(run, key=lambda located: located[1].step or 0) for run in runs.values()]
