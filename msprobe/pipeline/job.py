"""One comparison from its request to its files: what the command line and the Python functions both run."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.comparison.measure.resume import ResumablePool, ResumeFolder
from msprobe.comparison.measure.rows import MEASURE_PAIR, Progress
from msprobe.comparison.request import Request
from msprobe.comparison.results import Summary, Table
from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.core.pools.pool import Pool, WorkerPool
from msprobe.core.text import counted
from msprobe.diagnosis.findings.summarize import Review
from msprobe.dump.curves.find_runs import is_monitored_run
from msprobe.gate.suites import Suite
from msprobe.pipeline.call_trees import CallTreeRequest, CallTreeRun
from msprobe.pipeline.dump_stamps import tensor_folder_of
from msprobe.pipeline.finished_tables import FinishedTable, Wanted, give_empty_tables_a_mode, make_wanted
from msprobe.pipeline.stages import Run
from msprobe.pipeline.table_job import Replay, collector_off
from msprobe.pipeline.write_results import ResultFilesWriter
from msprobe.report.result_names import Output
from msprobe.report.summary_text import Line, screen

if TYPE_CHECKING:
    from msprobe.gate.review import PolicyReview


class OtherRun(Protocol):
    """Produces tables and a summary as `Run` does, but without workers."""

    summary: Summary

    def tables(self) -> Generator[Table, None, None]: ...


class ResultWriter(Protocol):
    def add_table(self, table: Table) -> None: ...

    def finish(self, summary: Summary) -> None: ...


class Outcome(NamedTuple):
    summary: Summary
    table_count: int
    files: list[Path]

    def lines(self, described: int = 1) -> Iterator[Line]:
        """Yield what a terminal shows of it."""
        return screen(self.summary, self.files, self.table_count > 1, described)


def run_job(
    request: Request,
    output: Output | None,
    on_table: Callable[[Table], None] | None = None,
    progress: Progress = lambda label, done, total: None,
    review: "PolicyReview | None" = None,
    writer: Callable[[ResultFolder, Output], ResultWriter] = ResultFilesWriter,
    on_suite: Callable[[Suite], None] | None = None,
) -> Outcome:
    """Run a comparison, and write the result files if there is an `output`.

    Each table is passed to `on_table`, and its JUnit suite to `on_suite`. Many ranks are faster without `on_table` and
    with the default `writer`, since their tables can then stay in the workers.
    """
    if request.resumes and output is None:
        raise UserError("there is nothing to resume from", remedy="give the output folder of the run that was stopped")
    with ExitStack() as stack:
        # Before the output folder is made: a wrong path or address should leave nothing behind.
        run = _make_run(request, review, stack)
        paths = run.first_paths if isinstance(run, Run) else []
        pool = stack.enter_context(_make_pool(request, paths))
        if isinstance(pool, WorkerPool) and paths and os.path.exists(tensor_folder_of(paths[0])):
            pool.start_early(MEASURE_PAIR)
        stack.enter_context(collector_off())
        resume = resumable = results = None
        if output:
            # Entered before the result folder, so that what was saved goes only once the results are in place.
            resume = stack.enter_context(ResumeFolder(output.folder, request.target, request.bench, request.resumes))
            pool = resumable = ResumablePool(pool, resume)
            folder = stack.enter_context(ResultFolder(output.folder, cleans_up=request.resumes))
            results = writer(folder, output)
        wanted = Wanted(suite=on_suite is not None)
        if isinstance(run, Run):
            if isinstance(results, ResultFilesWriter) and len(run.plan.pairs) > 1:
                wanted = wanted._replace(table=on_table is not None, files=output)
            tables: Iterator[FinishedTable] = stack.enter_context(
                closing(run.finish_tables(pool, progress, wanted, resume))
            )
        else:
            tables = map(partial(make_wanted, wanted=wanted), stack.enter_context(closing(run.tables())))
        count = 0
        for finished in give_empty_tables_a_mode(tables):
            count += 1
            _hand_on(finished, on_table, on_suite, results)
            del finished  # before the next is made
        if review:
            run.summary.notes += review.checker.notes()
        if results is None or resume is None or resumable is None:
            return Outcome(run.summary, count, [])
        resume.is_incomplete = bool(run.summary.incomplete)
        if request.resumes:
            reused = f"{counted(run.reused_tables if isinstance(run, Run) else 0, 'table')} and {resumable.reused:,}"
            run.summary.notes.append(f"{reused} measurements were taken over from an earlier run")
        results.finish(run.summary)
        return Outcome(run.summary, count, folder.files)


def _hand_on(
    finished: FinishedTable,
    on_table: Callable[[Table], None] | None,
    on_suite: Callable[[Suite], None] | None,
    results: ResultWriter | None,
) -> None:
    if on_suite and finished.suite:
        on_suite(finished.suite)
    if on_table and finished.table:
        on_table(finished.table)
    if isinstance(results, ResultFilesWriter) and finished.rendered:
        results.add_rendered(finished.rendered)
    elif results:
        assert finished.table
        results.add_table(finished.table)


def _make_pool(request: Request, paths: list[Path]) -> AbstractContextManager[Pool]:
    if request.scheduler is None:
        return WorkerPool(request.jobs, request.timeout)
    from msprobe.core.pools.cluster import ClusterPool

    return ClusterPool(request.scheduler, request.timeout, paths)


def _make_run(request: Request, policy: "PolicyReview | None", stack: ExitStack) -> Run | OtherRun:
    review: Review = policy or (lambda table: None)
    if isinstance(request, CallTreeRequest):
        return CallTreeRun(request, review)
    if is_monitored_run(request.target) or is_monitored_run(request.bench):
        from msprobe.pipeline.long_runs import LongRunComparison

        return LongRunComparison(request, review)
    if isinstance(request, OperatorRequest) and request.scheduler is not None:  # these paths reach the workers
        request = replace(request, target=request.target.absolute(), bench=request.bench.absolute())
    if not request.replays:
        return Run(request, policy)
    from msprobe.replay.compare.doubtful_calls import replay_doubtful_calls
    from msprobe.replay.compare.explain_findings import replay_suspects
    from msprobe.replay.compare.pair_replayer import PairReplayer
    from msprobe.replay.compare.single_dump import SingleDumpRun
    from msprobe.replay.outcomes import ReplayOptions
    from msprobe.replay.workers import Replayer

    if not request.has_bench:
        return SingleDumpRun(request, review)
    replayer = PairReplayer(stack.enter_context(Replayer(ReplayOptions(), jobs=1)))

    def explain_suspects(table: Table) -> None:
        if table.summary.layouts:
            table.summary.notes.append("--replay needs twin runs: give it one rank's dump alone to check that rank")
        else:
            replay_suspects(table, replayer)

    return Run(request, policy, Replay(lambda sides: replay_doubtful_calls(sides, replayer), explain_suspects))
