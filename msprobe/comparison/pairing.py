"""From two paths to tables whose calls are paired, and not yet measured."""

from collections.abc import Iterator
from typing import NamedTuple

from msprobe.comparison.alignment.calls import align
from msprobe.comparison.completeness import record_gaps
from msprobe.comparison.plan import DumpPair, plan_comparison
from msprobe.comparison.request import Request
from msprobe.comparison.results import Summary, Table
from msprobe.core.errors import UserError
from msprobe.dump.layout import find_dumps
from msprobe.dump.model import Dump, Mode
from msprobe.dump.reader import attach_parents, attach_stacks, read_dump

_WEAKNESS = {
    Mode.STATISTICS: "statistics are a weak check: max, min, mean and norm miss reordered values and small regions",
    Mode.CHECKSUM: "checksums show any difference, and cannot tell rounding from a fault",
}


class Paired(NamedTuple):
    table: Table
    dumps: tuple[Dump, Dump] | None = None  # the target's and the bench's, if both could be read


class Pairing:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.plan = plan_comparison(find_dumps(request.target), find_dumps(request.bench), request.ranks, request.steps)
        self._unusable: list[UserError] = []

    def pair_calls(self, pair: DumpPair) -> Paired:
        table = Table(pair.place, pair.target, pair.bench, Mode.TENSOR)
        if pair.target is None or pair.bench is None:
            table.absent.append(pair.missing or "")
            return Paired(table)
        try:
            target, bench = read_dump(pair.target), read_dump(pair.bench)
        except UserError as error:  # one bad rank must not cost the others their comparison
            self._unusable.append(error)
            table.absent.append(error.cause)
            return Paired(table)
        attach_stacks(target, self._request.stack if len(self.plan.pairs) == 1 else None)
        attach_parents(target)

        alignment = align(target, bench)
        table.calls = alignment.pairs
        table.mode = target.mode if target.mode is bench.mode else Mode.STATISTICS
        table.first_generation = target.first_generation and bench.first_generation
        table.across_frameworks = target.framework != bench.framework
        table.summary.notes = [*_mode_notes(target, bench, table.mode), *alignment.notes, *target.notes, *bench.notes]
        record_gaps(table, target, bench)
        return Paired(table, (target, bench))

    def finish(self, summary: Summary) -> None:
        """What can be said only once every pair has been read."""
        if self._unusable and len(self._unusable) == len(self.plan.pairs):
            raise self._unusable[0]
        summary.unmatched[:0] = self.plan.skipped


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
