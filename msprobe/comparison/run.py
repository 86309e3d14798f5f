"""The road from two paths to judged tables: read, align, measure, judge."""

from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral
from pathlib import Path

from msprobe.comparison.alignment.calls import align
from msprobe.comparison.causes import Legacy, trace_errors
from msprobe.comparison.completeness import record_gaps
from msprobe.comparison.findings import describe_causes, rank_findings
from msprobe.comparison.measure import Progress, measure_statistics, measure_tensors
from msprobe.comparison.plan import DumpPair, plan_comparison
from msprobe.comparison.results import Cause, Summary, Table
from msprobe.comparison.summarize import add_table, summarize_table
from msprobe.core.errors import UserError
from msprobe.core.pool import DEFAULT_TIMEOUT, WorkerPool
from msprobe.dump.layout import find_dumps
from msprobe.dump.model import Dump, Mode
from msprobe.dump.reader import attach_parents, attach_stacks, read_dump

_MAX_JOBS = 1024
_WEAKNESS = {
    Mode.STATISTICS: "statistics are a weak check: max, min, mean and norm miss reordered values and small regions",
    Mode.CHECKSUM: "checksums show any difference, and cannot tell rounding from a fault",
}


@dataclass(frozen=True, slots=True)
class Request:
    """What to compare, and with how many workers."""

    target: Path
    bench: Path
    ranks: Collection[int] = ()  # empty for all
    steps: Collection[int] = ()
    stack: Path | None = None  # stands in for the stack.json beside the target's dump
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if self.jobs is not None and not (isinstance(self.jobs, int) and 0 < self.jobs <= _MAX_JOBS):
            raise UserError(f"jobs is {self.jobs!r}", remedy=f"make it a whole number from 1 to {_MAX_JOBS}")
        if not self.timeout > 0:
            raise UserError(f"timeout is {self.timeout!r}", remedy="make it a number of seconds above 0")
        for name, numbers in (("ranks", self.ranks), ("steps", self.steps)):
            if not isinstance(numbers, Collection) or not all(isinstance(number, Integral) for number in numbers):
                raise UserError(f"{name} is {numbers!r}", remedy="make it a list of whole numbers, such as [0, 1]")


class Run:
    """One comparison. Tables come one at a time, so that a caller need not hold all ranks in memory."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._plan = plan_comparison(
            find_dumps(request.target), find_dumps(request.bench), request.ranks, request.steps
        )
        self._unusable: list[UserError] = []
        self.summary = Summary(unmatched=list(self._plan.skipped))  # whole once `tables` has ended

    def tables(self, progress: Progress) -> Generator[Table, None, None]:
        causes: list[Cause] = []
        past = Legacy()
        with WorkerPool(self._request.jobs, self._request.timeout) as pool:
            for _, step in groupby(self._plan.pairs, lambda pair: (pair.place.section, pair.place.step)):
                future = past
                for pair in step:
                    table = self._measure(pair, pool, progress)
                    future = future.joined(trace_errors(table, past))
                    describe_causes(table)
                    summarize_table(table)
                    add_table(self.summary, table)
                    causes += table.causes
                    yield table
                past = future
        if self._unusable and len(self._unusable) == len(self._plan.pairs):
            raise self._unusable[0]
        self.summary.findings = rank_findings(causes)

    def _measure(self, pair: DumpPair, pool: WorkerPool, progress: Progress) -> Table:
        table = Table(pair.place, pair.target, pair.bench, Mode.TENSOR)
        if pair.target is None or pair.bench is None:
            table.absent.append(pair.missing or "")
            return table
        try:
            target, bench = read_dump(pair.target), read_dump(pair.bench)
        except UserError as error:  # one bad rank must not cost the others their comparison
            self._unusable.append(error)
            table.absent.append(error.cause)
            return table
        attach_stacks(target, self._request.stack if len(self._plan.pairs) == 1 else None)
        attach_parents(target)

        alignment = align(target, bench)
        table.calls = alignment.pairs
        table.mode = target.mode if target.mode is bench.mode else Mode.STATISTICS
        table.first_generation = target.first_generation and bench.first_generation
        table.across_frameworks = target.framework != bench.framework
        table.summary.notes = [*_mode_notes(target, bench, table.mode), *alignment.notes, *target.notes, *bench.notes]
        record_gaps(table, target, bench)
        if table.mode is Mode.TENSOR:
            label = "/".join(pair.place.label)
            measure_tensors(table.calls, target, bench, pool, lambda done, total: progress(label, done, total))
        measure_statistics(table.calls)
        return table


def _mode_notes(target: Dump, bench: Dump, mode: Mode) -> Iterator[str]:
    if target.path.samefile(bench.path):
        yield f"target and bench are the same file, {target.path}"
    if target.mode is not bench.mode:
        yield (
            f"the target is a {target.mode.value} dump and the bench a {bench.mode.value} dump, "
            "so only their statistics were compared"
        )
    if mode in _WEAKNESS:
        yield _WEAKNESS[mode]
