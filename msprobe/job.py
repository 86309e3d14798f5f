"""One comparison from its request to its files: what the command line and the Python functions both run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msprobe.comparison.completeness import in_the_mode_of_the_run
from msprobe.comparison.measure import Progress
from msprobe.comparison.request import Request
from msprobe.comparison.results import Summary, Table
from msprobe.comparison.run import Review, Run
from msprobe.core.output import ResultFolder
from msprobe.report.publish import Output, Publisher

if TYPE_CHECKING:
    from msprobe.gate.review import PolicyReview
    from msprobe.replay.alone import RunAlone


class ResultWriter(Protocol):
    files: list[Path]

    def add_table(self, table: Table) -> None: ...

    def finish(self, summary: Summary) -> None: ...

    def lax_column(self, summary: Summary) -> str | None: ...


class Outcome(NamedTuple):
    summary: Summary
    table_count: int
    files: list[Path]
    lax_column: str | None = None  # a verdict column of the original that passes this failing run


def run_job(
    request: Request,
    output: Output | None,
    on_table: Callable[[Table], None] = lambda table: None,
    progress: Progress = lambda label, done, total: None,
    review: "PolicyReview | None" = None,
    writer: Callable[[ResultFolder, Output], ResultWriter] = Publisher,
) -> Outcome:
    with ExitStack() as stack:
        # Before the output folder is made: a wrong path should leave nothing behind.
        run = _run_for(request, review or (lambda table: None), stack)
        stack.enter_context(_without_cycle_collection())
        publisher = writer(stack.enter_context(ResultFolder(output.folder)), output) if output else None
        count = 0
        for table in in_the_mode_of_the_run(stack.enter_context(closing(run.tables(progress)))):
            count += 1
            on_table(table)
            if publisher:
                publisher.add_table(table)
        if review:
            run.summary.notes += review.referee.notes()
        if publisher is None:
            return Outcome(run.summary, count, [])
        publisher.finish(run.summary)
        return Outcome(run.summary, count, publisher.files, publisher.lax_column(run.summary))


def _run_for(request: Request, review: Review, stack: ExitStack) -> "Run | RunAlone":
    if not request.replays:
        return Run(request, review)
    from msprobe.replay.alone import RunAlone
    from msprobe.replay.outcomes import Task
    from msprobe.replay.suspects import replay_suspects
    from msprobe.replay.workers import Replayer

    if not request.has_bench:
        return RunAlone(request, review)
    replayer = stack.enter_context(Replayer(Task(), jobs=1))

    def replay_and_review(table: Table) -> None:
        replay_suspects(table, replayer)
        review(table)

    return Run(request, replay_and_review)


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
