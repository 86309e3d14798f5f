"""One comparison from its request to its files: what the command line and the Python functions both run."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.comparison.measure.resume import RememberingPool, notes_folder
from msprobe.comparison.measure.rows import MEASURE_PAIR, Progress
from msprobe.comparison.plan.completeness import in_the_mode_of_the_run
from msprobe.comparison.request import Request
from msprobe.comparison.results import Summary, Table
from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.core.pools.pool import Pool, WorkerPool
from msprobe.diagnosis.findings.summarize import Review
from msprobe.pipeline.publisher import Publisher
from msprobe.pipeline.stages import Run
from msprobe.report.result_names import Output

if TYPE_CHECKING:
    from msprobe.gate.review import PolicyReview
    from msprobe.replay.compare.single_dump import SingleDumpRun


class ResultWriter(Protocol):
    files: list[Path]

    def add_table(self, table: Table) -> None: ...

    def finish(self, summary: Summary) -> None: ...


class Outcome(NamedTuple):
    summary: Summary
    table_count: int
    files: list[Path]


def run_job(
    request: Request,
    output: Output | None,
    on_table: Callable[[Table], None] = lambda table: None,
    progress: Progress = lambda label, done, total: None,
    review: "PolicyReview | None" = None,
    writer: Callable[[ResultFolder, Output], ResultWriter] = Publisher,
) -> Outcome:
    if request.resumes and output is None:
        raise UserError("there is nothing to resume from", remedy="give the output folder of the run that was stopped")
    with ExitStack() as stack:
        # Before the output folder is made: a wrong path or address should leave nothing behind.
        run = _run_for(request, review or (lambda table: None), stack)
        paths = run.first_paths if isinstance(run, Run) else []
        pool = stack.enter_context(_pool_for(request, paths))
        if isinstance(pool, WorkerPool) and paths and os.path.exists(paths[0].parent / "dump_tensor_data"):
            pool.start_early(MEASURE_PAIR)
        stack.enter_context(_without_cycle_collection())
        notes = output and notes_folder(output.folder, request.target, request.bench)
        # Around the result folder, so that the notes go only once the results are in place.
        memory = stack.enter_context(RememberingPool(pool, notes, request.resumes)) if notes else None
        folder = stack.enter_context(ResultFolder(output.folder, cleans_up=request.resumes)) if output else None
        publisher = writer(folder, output) if folder and output else None
        tables = run.tables(memory or pool, progress) if isinstance(run, Run) else run.tables()
        count = 0
        for table in in_the_mode_of_the_run(stack.enter_context(closing(tables))):
            count += 1
            on_table(table)
            if publisher:
                publisher.add_table(table)
            del table  # before the next is made
        if review:
            run.summary.notes += review.checker.notes()
        if publisher is None or memory is None:
            return Outcome(run.summary, count, [])
        memory.has_gaps = bool(run.summary.incomplete)
        if request.resumes:
            run.summary.notes.append(f"{memory.reused:,} measurements were taken over from an earlier run")
        publisher.finish(run.summary)
        return Outcome(run.summary, count, publisher.files)


def _pool_for(request: Request, paths: list[Path]) -> AbstractContextManager[Pool]:
    if request.scheduler is None:
        return WorkerPool(request.jobs, request.timeout)
    from msprobe.core.pools.cluster import ClusterPool

    return ClusterPool(request.scheduler, request.timeout, paths)


def _run_for(request: Request, review: Review, stack: ExitStack) -> "Run | SingleDumpRun":
    if (
        isinstance(request, OperatorRequest) and request.scheduler is not None
    ):  # their paths go into the plans that the workers get
        request = replace(request, target=request.target.absolute(), bench=request.bench.absolute())
    if not request.replays:
        return Run(request, review)
    from msprobe.replay.compare.doubtful_calls import replay_doubtful_calls
    from msprobe.replay.compare.explain_findings import replay_suspects
    from msprobe.replay.compare.pair_replayer import PairReplayer
    from msprobe.replay.compare.single_dump import SingleDumpRun
    from msprobe.replay.outcomes import ReplayOptions
    from msprobe.replay.workers import Replayer

    if not request.has_bench:
        return SingleDumpRun(request, review)
    replayer = PairReplayer(stack.enter_context(Replayer(ReplayOptions(), jobs=1)))

    def replay_and_review(table: Table) -> None:
        replay_suspects(table, replayer)
        review(table)

    return Run(request, replay_and_review, lambda sides: replay_doubtful_calls(sides, replayer))


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """A dump is millions of small objects that all stay alive, and the collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
