"""Having the tables of one step made: by the workers, by this process, or by an earlier run that was stopped."""

import gc
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.measure.rows import Progress
from msprobe.comparison.packing import KnownCauses, pack, unpack
from msprobe.comparison.plan.dump_pairs import DumpPair
from msprobe.core.files.spool import Spool
from msprobe.core.pools.pool import BATCH_BYTES, Failure, Pool, Task
from msprobe.diagnosis.exchange import gather
from msprobe.diagnosis.one_rank import Briefing, RankRecord
from msprobe.diagnosis.ranks import ToGather
from msprobe.pipeline.dump_stamps import DumpStamp, has_tensor_files, size_of, stamp_dumps
from msprobe.pipeline.saved_tables import SavedTables
from msprobe.pipeline.table_job import PackedResult, TableJob, TableReport, TableResult, make_table

_MAKE_TABLE = "msprobe.pipeline.table_job:make_table_in_worker"
_GATHER = "msprobe.diagnosis.exchange:gather"
_STAMP_DUMPS = "msprobe.pipeline.dump_stamps:stamp_dumps"
_JSON_WORTH_A_PROCESS = 1 << 20  # bytes that take about as long to compare as a process takes to start
_TABLES_FOR_A_WORKER = 4  # with fewer, too many workers would wait while the last tables are read
_MAX_BRIEFING_BYTES = 32 << 20  # of the tables that are handed to the pool at once, if each worker has enough
_JSON_COST = 20  # a byte of JSON takes as long as so many of a tensor


class Workplace(NamedTuple):
    """What all steps of a run share."""

    pool: Pool
    progress: Progress
    causes: KnownCauses
    folder: Path | None  # for temporary files
    saved: SavedTables | None
    may_send_tables: bool  # a job holds nothing that only this process can use
    is_cluster: bool


class StepTables:
    """The tables of one step. Their latest judgements wait on disk until it is known which are final."""

    def __init__(self, pairs: list[DumpPair], job_for: Callable[[DumpPair], TableJob], workplace: Workplace) -> None:
        self.ranks = [pair.place.rank for pair in pairs]
        self.reused: set[int] = set()  # the tables whose latest judgement is that of an earlier run
        self._pairs, self._job_for, self._place = pairs, job_for, workplace
        self._spool = Spool(workplace.folder)
        self._only: TableResult | None = None  # a step's only table need not be packed
        self._unrepeatable: set[int] = set()
        dumps = [[path for path in (pair.target, pair.bench) if path] for pair in pairs]
        self._json_bytes = [sum(map(size_of, paths)) for paths in dumps] if workplace.may_send_tables else []
        has_tensors = workplace.may_send_tables and any(all(map(has_tensor_files, paths)) for paths in dumps if paths)
        self._uses_workers = workplace.may_send_tables and self._is_worth_sending(has_tensors)
        self._stamps: list[DumpStamp] = []
        if self._uses_workers and has_tensors:
            tasks = [Task(([path.absolute() for path in paths],), BATCH_BYTES) for paths in dumps]
            found = dict(workplace.pool.run(_STAMP_DUMPS, tasks))
            self._stamps = [stamp_dumps(p) if isinstance(found[n], Failure) else found[n] for n, p in enumerate(dumps)]
        elif self._uses_workers or workplace.saved:
            self._stamps = list(map(stamp_dumps, dumps))

    def judge(self, briefings: Iterable[Briefing]) -> None:
        saved, paths = self._place.saved, dict[int, Path]()

        def unsaved() -> Iterator[Briefing]:
            for briefing in briefings:
                number = briefing.number
                if saved:
                    paths[number] = saved.path_for(self._job(number), briefing, self._stamps[number])
                if saved and (result := saved.load(paths[number])):
                    self.reused.add(number)
                    self._keep(number, result)
                else:
                    self.reused.discard(number)
                    yield briefing

        for number, result in self._make_in_workers(unsaved()) if self._uses_workers else self._make_here(unsaved()):
            self._keep(number, result)
            if saved and result.is_repeatable:
                saved.save(paths[number], result)
        if saved:
            saved.add_to_history(list(paths.values()), are_repeatable=not self._unrepeatable)

    def record(self, number: int) -> RankRecord:
        record: RankRecord = self._only.record if self._only else unpack(self._spool[number, "record"])
        return record

    def gather(self, groups: Iterable[ToGather]) -> Iterator[bytes]:
        pool, groups = self._place.pool, iter(groups)
        while some := list(islice(groups, pool.worker_count)):
            found = dict(pool.run(_GATHER, [Task(group, BATCH_BYTES) for group in some])) if self._uses_workers else {}
            for index, group in enumerate(some):
                yield gathered if isinstance(gathered := found.get(index), bytes) else gather(*group)

    def take_report(self, number: int) -> TableReport:
        """Return the report of a table whose latest judgement is final."""
        if self._only and (report := self._only.report):
            self._only = None
            return report
        gc.collect(1)  # frees the last report
        packed: TableReport = self._place.causes.unpack(self._spool[number, "report"], remembers=False)
        return packed._replace(finished=packed.finished._replace(table=unpack(self._spool[number, "table"])))

    def _is_worth_sending(self, has_tensors: bool) -> bool:
        """Say whether workers get whole tables. Otherwise this process makes them, and workers read their tensors."""
        count, json_bytes, workers = len(self._pairs), sum(self._json_bytes), self._place.pool.worker_count
        if count < 2 or (workers < 2 and not self._place.is_cluster):
            return False
        if has_tensors:  # each table starts a process for them
            return count >= _TABLES_FOR_A_WORKER * workers and json_bytes >= count * _JSON_WORTH_A_PROCESS
        return self._place.is_cluster or json_bytes >= 2 * _JSON_WORTH_A_PROCESS

    def _job(self, number: int) -> TableJob:
        return self._job_for(self._pairs[number])

    def _keep(self, number: int, result: PackedResult) -> None:
        spool = self._spool
        spool[number, "record"], spool[number, "measurements"] = pack(result.record), result.measurements
        spool[number, "report"], spool[number, "table"] = result.report, result.table
        if not result.is_repeatable:
            self._unrepeatable.add(number)

    def _make_here(self, briefings: Iterable[Briefing]) -> Iterator[tuple[int, PackedResult]]:
        for briefing in briefings:
            if packed := self._make_one(briefing):
                yield briefing.number, packed

    def _make_one(self, briefing: Briefing) -> PackedResult | None:
        number, place = briefing.number, self._place
        job = self._job(number)
        result = make_table(job, briefing, self._spool[number, "measurements"], place.pool, place.progress)
        if len(self._pairs) > 1 or (place.saved and not job.wanted.table):
            return result.packed()
        assert result.report
        self._only = result
        place.causes.by_number |= {cause.number: cause for cause in result.report.finished.outline.causes}
        if not result.is_repeatable:
            self._unrepeatable.add(number)
        return None

    def _make_in_workers(self, briefings: Iterable[Briefing]) -> Iterator[tuple[int, PackedResult]]:
        """Hand the tables to the pool. One that its worker could not finish is made here, which also shows why."""
        for group in self._in_groups(briefings):
            tasks, failed = list(map(self._task, group)), []
            sizes = [self._json_bytes[each.number] + self._stamps[each.number].tensor_bytes for each in group]
            done, total = 0, sum(sizes)
            for index, result in self._place.pool.run(_MAKE_TABLE, tasks):
                label = self._pairs[group[index].number].place.label
                done += sizes[index]
                self._place.progress("/".join(label[:-1]), done, total)
                if isinstance(result, Failure):
                    warning = "a worker could not finish %s, so this process compares it: %s"
                    logging.getLogger("msprobe").warning(warning, "/".join(label), result.reason)
                    failed.append(index)
                else:
                    yield group[index].number, result
            yield from self._make_here(group[index] for index in sorted(failed))

    def _in_groups(self, briefings: Iterable[Briefing]) -> Iterator[list[Briefing]]:
        """Cut the briefings into groups that fit into memory, and keep all workers busy."""
        group: list[Briefing] = []
        size = 0
        for briefing in briefings:
            group.append(briefing)
            size += sum(map(len, (briefing.shared, briefing.weights, *briefing.written)))
            size += self._spool.size((briefing.number, "measurements"))
            if size > _MAX_BRIEFING_BYTES and len(group) >= 2 * _TABLES_FOR_A_WORKER * self._place.pool.worker_count:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _task(self, briefing: Briefing) -> Task:
        number, job = briefing.number, self._job(briefing.number)
        folder = None if job.request.target.is_absolute() and job.request.bench.is_absolute() else os.getcwd()
        tensor_bytes = self._stamps[number].tensor_bytes
        arguments = job, briefing, self._spool[number, "measurements"], folder, tensor_bytes > 0
        # With the size of a whole batch, a table goes to its worker alone.
        return Task(arguments, BATCH_BYTES + _JSON_COST * self._json_bytes[number] + tensor_bytes)
