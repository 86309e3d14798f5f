"""One comparison from two paths to judged tables and their summary, step by step."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.comparison.measure.resume import ResumeFolder
from msprobe.comparison.measure.rows import Progress
from msprobe.comparison.plan.dump_pairs import DumpPair, Plan
from msprobe.comparison.plan.pairing import Pairing
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.core.files.user_state import signing_key
from msprobe.core.pools.pool import Pool
from msprobe.diagnosis.findings.summarize import Tally
from msprobe.diagnosis.ranks import RunDiagnosis
from msprobe.dump.model import Format
from msprobe.pipeline.controls import Controls, give_own_noise
from msprobe.pipeline.finished_tables import FinishedTable, Wanted
from msprobe.pipeline.saved_tables import SavedTables
from msprobe.pipeline.step_tables import StepTables, Workplace
from msprobe.pipeline.table_job import Replay, TableJob, TableReport

if TYPE_CHECKING:
    from msprobe.ascend.compare.network_pairing import NetworkPairing
    from msprobe.gate.review import PolicyReview


class Run:
    """One comparison. Tables come one at a time, and this process holds none while it makes the next."""

    def __init__(self, request: Request, review: "PolicyReview | None" = None, replay: Replay | None = None) -> None:
        self._request, self._review, self._replay = request, review, replay
        self._pairing, self._tally = pairing_for(request), Tally()
        self.summary = self._tally.summary  # complete once the last table has come
        self.reused_tables = 0  # of an earlier run
        self._controls = Controls(request, self.plan, Run)

    @property
    def plan(self) -> Plan:
        return self._pairing.plan

    @property
    def is_logical(self) -> bool:
        return isinstance(self._pairing, Pairing) and self._pairing.is_logical

    @property
    def first_paths(self) -> list[Path]:
        """Return a dump file of each side, for a cluster's workers to look for. A folder may be an empty mount."""
        return next(([pair.target, pair.bench] for pair in self._pairing.plan.pairs if pair.target and pair.bench), [])

    def tables(self, pool: Pool, progress: Progress) -> Iterator[Table]:
        """Yield each table whole, once it is measured and judged."""
        return map(attrgetter("table"), self.finish_tables(pool, progress, Wanted()))

    def finish_tables(
        self, pool: Pool, progress: Progress, wanted: Wanted, resume: ResumeFolder | None = None
    ) -> Generator[FinishedTable, None, None]:
        """Yield what is wanted of each table once its verdicts are final, step by step."""
        self._measure_controls(pool, progress)
        steps = [list(step) for _, step in groupby(self.plan.pairs, lambda pair: (pair.place.section, pair.place.step))]
        folder = resume.output if resume else None
        diagnosis, is_plain = RunDiagnosis(folder), self._has_plain_tables()
        saved = SavedTables(resume, key) if resume and is_plain and (key := signing_key()) else None
        is_cluster = self._request.scheduler is not None
        workplace = Workplace(pool, progress, diagnosis.causes, folder, saved, is_plain, is_cluster)
        for pairs in steps:
            tables = StepTables(pairs, self._jobs_of_step(pairs[0], wanted, len(steps) > 1), workplace)
            for number in diagnosis.settle_step(tables):
                yield self._count(tables.take_report(number))
            self.reused_tables += len(tables.reused)
        self._pairing.finish(self.summary)
        self._tally.finish()
        self.summary.controls = self._controls.describe()

    def _measure_controls(self, pool: Pool, progress: Progress) -> None:
        if self.is_logical:
            self._controls.leave_unused("the target and the bench are laid out differently")
        elif not isinstance(self._pairing, Pairing):
            self._controls.leave_unused("operator dumps cannot be compared with a control")
        else:
            self._controls.measure(pool, progress)

    def _has_plain_tables(self) -> bool:
        """Say whether there are several tables, each of which needs only two `dump.json` and the files beside them."""
        pairs = self.plan.pairs
        is_twin_records = not self.is_logical and all(pair.place.format is Format.RECORDS for pair in pairs)
        return len(pairs) > 1 and is_twin_records and not (self._replay or self._controls.has_noise)

    def _jobs_of_step(self, first: DumpPair, wanted: Wanted, has_several: bool) -> Callable[[DumpPair], TableJob]:
        """Return what makes the job of each table of a step, from what the earlier steps have shown."""
        request, pairing, controls = replace(self._request, scheduler=None), self._pairing, self._controls
        seeks_unrepeated, needs_next_steps = (
            not self._tally.has_seen_unrepeated(first.place),
            not self.summary.next_steps,
        )
        give_noise = give_own_noise if request.is_control else controls.give_to if controls.has_noise else None
        review = self._review and self._review.for_table()
        return lambda pair: TableJob(
            request,
            pairing.for_pair(pair) if isinstance(pairing, Pairing) else pairing,
            pair,
            wanted,
            review and review.for_table(),
            has_several,
            seeks_unrepeated,
            needs_next_steps,
            give_noise,
            self._replay,
        )

    def _count(self, report: TableReport) -> FinishedTable:
        if report.remarks and isinstance(self._pairing, Pairing):
            self._pairing.remarks.add(report.remarks)
        if report.policy_counts and self._review:
            self._review.checker.counts.add(report.policy_counts)
        self._tally.count(report.finished.outline)
        return report.finished


def pairing_for(request: Request) -> "Pairing | NetworkPairing":
    """Choose the reader for the request's kind of dump."""
    if not isinstance(request, OperatorRequest):
        return Pairing(request)
    from msprobe.ascend.compare.network_pairing import NetworkPairing

    return NetworkPairing(request)
