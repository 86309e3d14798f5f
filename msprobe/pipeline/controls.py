"""Comparing each control with the bench, and deciding whether its errors may stand for rounding."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.comparison.control_noise import KeptNoises, give_noises, noise_of
from msprobe.comparison.measure.rows import Progress
from msprobe.comparison.plan.dump_pairs import Place, Plan
from msprobe.comparison.request import Request
from msprobe.comparison.results import Row, Table
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import Pool
from msprobe.diagnosis.control_limits import mark_lasting_excess
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.dump.read.find_dumps import find_dumps

if TYPE_CHECKING:
    from msprobe.pipeline.stages import Run


class Controls:
    """The controls of one comparison. `new_run` makes the comparison of one of them with the bench."""

    def __init__(self, request: Request, plan: Plan, new_run: Callable[[Request], "Run"]) -> None:
        for path in request.controls:
            find_dumps(path)  # a wrong path is refused before any work is done
        self._request, self._plan, self._new_run = request, plan, new_run
        self._kept: list[KeptNoises] = []
        self._remarks: list[str] = []
        # For each table: its rows of floats that differ, and those of them that have a noise.
        self._counts: dict[Place, tuple[int, int]] = {}

    @property
    def has_noise(self) -> bool:
        return bool(self._kept)

    def measure(self, pool: Pool, progress: Progress) -> None:
        """Compare each control with the bench, and keep the noise of those that can be trusted."""
        for path in dict.fromkeys(self._request.controls):
            try:
                refusal = self._measure(path, pool, progress)
            except UserError as error:
                refusal = error.cause
            if refusal:
                self._remarks.append(f"the control {path} was not used: {refusal}")

    def leave_unused(self, reason: str) -> None:
        self._remarks += [f"the control {path} was not used: {reason}" for path in self._request.controls]

    def give_to(self, sides: Sides) -> None:
        """Give the rows of a measured table their noise."""
        table = sides.table
        give_noises(table, [kept.get(table.bench) for kept in self._kept])
        mark_lasting_excess(sides.calls)
        differing = [row for row in table.rows() if row.deviation and row.deviation.rms]
        self._counts[table.place] = len(differing), sum(row.noise is not None for row in differing)

    def describe(self) -> list[str]:
        """Say which controls were not used and why, and how much the others measured."""
        if not self._kept:
            return self._remarks
        differing, measured = (sum(counts[column] for counts in self._counts.values()) for column in (0, 1))
        counts = f"{measured:,} of the {differing:,} rows that differ"
        return [*self._remarks, f"a control measured the noise of {counts}"]

    def _measure(self, path: Path, pool: Pool, progress: Progress) -> str | None:
        """Keep one control's noise, or return why it cannot be used."""
        given = self._request
        request = Request(path, given.bench, given.ranks, given.steps, jobs=given.jobs, timeout=given.timeout)
        run = self._new_run(replace(request, is_control=True))
        wanted = {pair.bench: pair for pair in self._plan.pairs if pair.target and pair.bench}
        if refusal := _narrow_plan(run, self._plan):
            return refusal
        kept, gaps = KeptNoises(), []
        has_noise = False
        for table in run.tables(pool, lambda label, done, total: progress(f"control {label}".strip(), done, total)):
            assert table.bench
            place = "/".join(wanted.pop(table.bench).place.label)
            if any(pair.target.is_isolated for pair in table.calls):
                return "its modules were isolated, so it lacks the noise that they hand on"
            if table.summary.incomplete:
                gaps.append(f"it is incomplete{place and f' in {place}'}: {table.summary.incomplete[0]}")
            else:
                noises = {row.bench.name: row.noise for row in _rounded_rows(table) if row.bench and row.noise}
                has_noise |= bool(noises)
                kept.add(table.bench, noises)
        if run.summary.findings:
            first = run.summary.findings[0]
            return f"it differs from the bench by more than rounding explains, in {first.call}: {first.message}"
        gaps += [f"it has no {'/'.join(pair.place.label) or pair.bench}" for pair in wanted.values()]
        if not has_noise:
            return gaps[0] if gaps else _NO_NOISE
        if gaps:
            more = f", and {len(gaps) - 1:,} more" if gaps[1:] else ""
            self._remarks.append(f"the control {path} was used in part: {gaps[0]}{more}")
        self._kept.append(kept)
        return None


_NO_NOISE = (
    "it shows no noise, as it equals the bench bit for bit or has neither tensors nor sketches; "
    "record it in the target's dtype, or with --jitter"
)


def give_own_noise(sides: Sides) -> None:
    """Give each row of a control its own error as its noise. What fails even then is a fault of the control."""
    if sides.dumps:
        for row in sides.table.rows():
            row.noise = noise_of(row, sides.dumps[0])


def _narrow_plan(run: "Run", plan: Plan) -> str | None:
    """Leave in a control's run only the dumps that the target is compared on. Return why it is no control, if so."""
    if run.is_logical:
        return "it is laid out differently from the bench"
    targets = {pair.bench: pair.target for pair in plan.pairs}
    run.plan.pairs = [pair for pair in run.plan.pairs if pair.target and pair.bench and targets.get(pair.bench)]
    for pair in run.plan.pairs:
        for side, path in (("target", targets[pair.bench]), ("bench", pair.bench)):
            if pair.target and path and pair.target.samefile(path):
                return f"it is the {side} itself"
    return None if run.plan.pairs else "it has none of the steps and ranks that are compared"


def _rounded_rows(table: Table) -> Iterator[Row]:
    """Yield the rows whose error is rounding alone. After a tipped tie, a run differs by far more."""
    return (row for row in table.rows() if row.cause is None)
