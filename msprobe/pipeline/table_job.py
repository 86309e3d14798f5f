"""One table from its two dumps to its sheet: pair, measure, compute again, judge, write. Any process can do it."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.comparison.measure.rows import Progress, measure_statistics, measure_tensors
from msprobe.comparison.packing import pack, pack_copy, unpack
from msprobe.comparison.plan.dump_pairs import DumpPair
from msprobe.comparison.plan.pairing import Pairing, PairingRemarks
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.core.pools.in_process import InProcessPool
from msprobe.core.pools.pool import Pool, WorkerPool
from msprobe.core.pools.remembering import RememberingPool
from msprobe.diagnosis.checkpoints.explain import explain_weights
from msprobe.diagnosis.checks.layouts import locate_on_ranks
from msprobe.diagnosis.dataflow.makers import link_makers
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.findings.next_steps import describe_next_steps
from msprobe.diagnosis.findings.summarize import complete_table
from msprobe.diagnosis.nonfinite.shared_nan import judge_shared_nan
from msprobe.diagnosis.one_rank import Briefing, RankRecord, diagnose_rank
from msprobe.diagnosis.own_error.doubtful_rows import check_likely_doubts, measure_own_errors
from msprobe.diagnosis.own_error.groups import Answers
from msprobe.diagnosis.patterns.examine import examine_causes
from msprobe.diagnosis.repeatability import find_unrepeated
from msprobe.diagnosis.routers.hidden_ties import mark_hidden_ties
from msprobe.diagnosis.routers.recorded_ties import mark_wrong_mixtures
from msprobe.dump.model import Mode
from msprobe.pipeline.finished_tables import FinishedTable, Wanted, make_wanted

if TYPE_CHECKING:
    from msprobe.ascend.compare.network_pairing import NetworkPairing
    from msprobe.gate.policy_checker import PolicyCounts
    from msprobe.gate.review import PolicyReview

_ONE_TABLE_AT_A_TIME = threading.Lock()  # the working folder and the collector belong to all threads of a process


class Replay(NamedTuple):
    """The two stages at which `--replay` runs calls again."""

    check_doubtful: Callable[[Sides], None]  # gives rows an `own_error`
    explain_suspects: Callable[[Table], None]


class TableJob(NamedTuple):
    """How one table is to be made."""

    request: Request
    pairing: "Pairing | NetworkPairing"
    pair: DumpPair
    wanted: Wanted
    review: "PolicyReview | None"
    has_neighbouring_steps: bool
    seeks_unrepeated: bool
    needs_next_steps: bool
    give_noise: Callable[[Sides], None] | None
    replay: Replay | None


class TableReport(NamedTuple):
    """What the run takes from a table whose verdicts are final."""

    finished: FinishedTable
    remarks: PairingRemarks | None
    policy_counts: "PolicyCounts | None"


class PackedResult(NamedTuple):
    """One judgement of a table, as it is sent, and as it waits on disk."""

    record: RankRecord
    report: bytes  # without the whole table
    table: bytes
    measurements: bytes  # so that judging it again reads no tensor
    is_repeatable: bool  # no file failed to be read, which may succeed next time


class TableResult(NamedTuple):
    record: RankRecord
    report: TableReport | None  # None if the table is sure to be judged again
    measurements: RememberingPool
    is_repeatable: bool

    def packed(self) -> PackedResult:
        report, known = self.report, self.measurements.results
        return PackedResult(
            self.record,
            pack(report and report._replace(finished=report.finished._replace(table=None))),
            pack_copy(report and report.finished.table),
            pack(known) if known else b"",
            self.is_repeatable,
        )


def make_table(job: TableJob, briefing: Briefing, measurements: bytes, pool: Pool, progress: Progress) -> TableResult:
    """Take a table through all stages. `measurements` are those of its last judgement, and `pool` reads tensors."""
    # Free the last table, whose rows and causes refer to each other. The collector is off, so they are young.
    gc.collect(1)
    pool = RememberingPool(pool, unpack(measurements) if measurements else {}, is_needed=briefing.rank_count > 1)
    sides = Sides(*job.pairing.pair_calls(job.pair, pool), job.has_neighbouring_steps)
    answers = _measure(sides, pool, progress)
    if job.give_noise:
        job.give_noise(sides)
    measure_own_errors(sides, pool, answers)
    mark_hidden_ties(sides, pool)
    mark_wrong_mixtures(sides, pool)
    if job.replay:
        job.replay.check_doubtful(sides)
    record, report = diagnose_rank(sides, briefing, partial(_finish, job, sides, pool))
    return TableResult(record, report, pool, bool(sides.dumps or job.pair.missing) and not pool.has_failed)


def make_table_in_worker(
    job: TableJob, briefing: Briefing, measurements: bytes, folder: str | None, has_tensors: bool
) -> PackedResult:
    """Make a table in a worker. `folder` is where the job's paths begin, if they are relative.

    Tensors are read by a process of its own, so that a file which hangs or kills its reader costs only its row.
    """
    with _ONE_TABLE_AT_A_TIME, _working_in(folder), collector_off(), WorkerPool(1, job.request.timeout) as reader:
        pool = reader if has_tensors else InProcessPool()
        packed = make_table(job, briefing, measurements, pool, lambda label, done, total: None).packed()
        gc.collect(1)
        return packed


@contextmanager
def collector_off() -> Iterator[None]:
    """Switch off the garbage collector, which would walk a dump's millions of live objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _working_in(folder: str | None) -> Iterator[None]:
    if folder is None:
        yield
        return
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _measure(sides: Sides, pool: Pool, progress: Progress) -> Answers:
    """Measure all rows, and return the checks that were made while their tensors were in memory."""
    table, dumps, answers = sides.table, sides.dumps, Answers()
    if dumps and table.mode is Mode.TENSOR:
        label = "/".join(table.place.label)
        if isinstance(table, OperatorTable):
            from msprobe.ascend.compare.operator_table import measure_operators

            measure_operators(table, *dumps, pool, partial(progress, label))
        else:
            answers = check_likely_doubts(sides, pool, partial(progress, label))
            measure_tensors(table.calls, *dumps, pool, partial(progress, label), answers.differences)
    measure_statistics(table.calls)
    return answers


def _finish(job: TableJob, sides: Sides, pool: Pool) -> TableReport:
    """Explain the judged table's causes, apply the policy, and make what is wanted of it."""
    table = sides.table
    judge_shared_nan(table)
    table.forget_settled_calls()
    link_makers(sides)
    if job.seeks_unrepeated:
        find_unrepeated(sides, job.request.is_repetition)
    if job.needs_next_steps:
        table.summary.next_steps = describe_next_steps(table, sides.dumps, job.request)
    if sides.dumps:
        explain_weights(table, *sides.dumps, pool)
        examine_causes(table.causes, *sides.dumps, pool)
    locate_on_ranks(table)
    complete_table(table, job.replay.explain_suspects if job.replay else None, job.review)
    remarks = job.pairing.remarks if isinstance(job.pairing, Pairing) else None
    return TableReport(make_wanted(table, job.wanted), remarks, job.review.checker.counts if job.review else None)
