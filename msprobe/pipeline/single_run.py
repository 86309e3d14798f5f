"""The check of one monitored run, from its folder to judged tables."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import reduce
from pathlib import Path

import numpy as np

from msprobe.comparison.long_runs.chosen_steps import describe_steps
from msprobe.comparison.long_runs.course import CourseBuilder
from msprobe.comparison.results import Table, Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.core.text import as_ranges, counted
from msprobe.diagnosis.findings.summarize import Tally
from msprobe.diagnosis.long_runs.conclusions import record_command
from msprobe.diagnosis.long_runs.single_run.check_run import check_ranks
from msprobe.diagnosis.long_runs.single_run.run_tables import table_of_rank
from msprobe.diagnosis.long_runs.single_run.stretches import losses_of
from msprobe.diagnosis.long_runs.single_run.tolerances import LEAST_COLLAPSE_STEPS, STEADY_STEPS
from msprobe.diagnosis.long_runs.tables import place_of
from msprobe.dump.curves.find_runs import is_monitored_run, open_run
from msprobe.dump.curves.model import Block, Ranks
from msprobe.dump.read.later_runs import describe_later_run
from msprobe.pipeline.job import Outcome
from msprobe.pipeline.write_results import ResultFilesWriter
from msprobe.report.result_names import Output
from msprobe.report.tensorboard_curves import write_curves


def check_single_run(
    folder: Path, output: Output | None, on_table: Callable[[Table], None], tensorboard: Path | None = None
) -> Outcome:
    """Check a run, pass each table to `on_table`, and write the result files if there is an `output`."""
    if not is_monitored_run(folder):
        problem = "holds no monitored run" if folder.exists() else "does not exist"
        raise UserError(
            f"{folder} {problem}", remedy="name the folder that msprobe.pytorch.monitor or TrainerMon wrote"
        )
    ranks, missing = open_run(folder)
    if tensorboard:
        write_curves(tensorboard, ranks)
    absent = [f"the run has no steps of {as_ranges('rank', missing)}" if missing else None, describe_later_run(folder)]
    check = _Check(ranks, list(filter(None, absent)))
    with ResultFolder(output.folder) if output else nullcontext() as files:
        results = ResultFilesWriter(files, output) if files and output else None
        for table in check.tables():
            on_table(table)
            if results:
                results.add_table(table)
        if results:
            results.finish(check.summary)
    return Outcome(check.summary, len(ranks), files.files if files else [])


class _Check:
    """Produces a table for each rank. The summary is whole after the last."""

    def __init__(self, ranks: Ranks, absent: list[str]) -> None:
        """`absent` says what should have been checked and cannot be."""
        self._ranks, self._absent = ranks, absent
        self._descriptions = [curves.description for curves in self._ranks.values()]
        self._steps = reduce(np.union1d, (each.steps for each in self._descriptions))
        channels = [channel for each in self._descriptions for channel in each.channels]
        self._course, self._tally = CourseBuilder(self._steps, channels, "norm"), Tally(lambda table: None)
        self.summary = self._tally.summary
        self.summary.has_bench = False

    def tables(self) -> Iterator[Table]:
        events, replicas = check_ranks(self._ranks, self._draw)
        step = next((event.step for event in events if event.verdict is Verdict.ERROR), int(self._steps[-1]))
        for rank, curves in self._ranks.items():
            description, own = curves.description, [event for event in events if event.rank == rank]
            table = table_of_rank(curves, own, place_of(step, rank, len(self._ranks) > 1))
            for cause in table.causes:
                cause.repro = record_command(description, cause.place.step or 0)
            if description.failure:
                table.absent.append(f"the run ends after step {description.steps[-1]}, because {description.failure}")
            table.absent += self._absent if rank == min(self._ranks) else []
            table.summary.unmatched += description.omissions
            self._tally.add(table)
            yield table
        self.summary.course = self._course.build()
        self.summary.notes += self._describe_reach(replicas)
        self._tally.finish()

    def _draw(self, rank: int, block: Block) -> None:
        description = self._ranks[rank].description
        norms = np.where(block.elements > 0, block.norms, np.nan).astype(float)
        self._course.add_channels(block.steps, description.channels, norms, None)
        self._course.add_losses("loss", block.steps, losses_of(description, block))

    def _describe_reach(self, replicas: int) -> Iterator[str]:
        is_short = len(self._steps) < STEADY_STEPS + LEAST_COLLAPSE_STEPS
        yield (
            f"checked {describe_steps(self._steps)}" + ", which is too few to show a collapse or most spikes" * is_short
        )
        if len(self._ranks) > 1:
            yield f"checked the copies of {counted(replicas, 'parameter')} that the first steps show on several ranks"
