"""From two paths to tables whose calls are paired, and not yet measured."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.alignment.pair_calls import align
from msprobe.comparison.alignment.renaming import Usage, describe_unused
from msprobe.comparison.plan.checkpoint_sides import find_checkpoints
from msprobe.comparison.plan.compiled_modules import fold_eager_twins
from msprobe.comparison.plan.completeness import record_unmatched
from msprobe.comparison.plan.displaced_inputs import DisplacedInputs
from msprobe.comparison.plan.dump_pairs import DumpPair, Plan, plan_comparison
from msprobe.comparison.plan.left_out import LeftOut
from msprobe.comparison.plan.logical_steps import StepFiles, join_ranks
from msprobe.comparison.plan.loss_scales import LossScales
from msprobe.comparison.plan.recorder_differences import reconcile_recorders
from msprobe.comparison.request import Request
from msprobe.comparison.results import Summary, Table
from msprobe.comparison.setups.of_dumps import differing_settings
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.pools.pool import Pool
from msprobe.dump.model import Dump, Format, Mode
from msprobe.dump.read.dump_json import attach_parents, attach_stacks, read_dump
from msprobe.dump.read.find_dumps import DumpFile, FoundDumps, find_dumps

_LIMITS_OF_MODE = {
    Mode.STATISTICS: "statistics are a weak check: max, min, mean and norm miss reordered values and small regions",
    Mode.CHECKSUM: "checksums show any difference, and cannot tell rounding from a fault",
}


class Paired(NamedTuple):
    table: Table
    dumps: tuple[Dump, Dump] | None = None  # the target's and the bench's, if both could be read


@dataclass(slots=True)
class PairingRemarks:
    """What pairing some tables has shown of the whole run."""

    usage: Usage = field(default_factory=dict)
    unusable: list[tuple[str, str]] = field(default_factory=list)  # the cause and the remedy, for unreadable dumps

    def add(self, other: "PairingRemarks") -> None:
        self.usage.update({entry: is_used or self.usage.get(entry, False) for entry, is_used in other.usage.items()})
        self.unusable += other.unusable


class Pairing:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._checkpoints = find_checkpoints(request)
        target, bench = map(_as_one_file if self._checkpoints else find_dumps, (request.target, request.bench))
        self.plan = plan_comparison(target, bench, request.ranks, request.steps)
        self._logical_steps = join_ranks(self.plan, (target, bench), request)
        self._files = [{file.path: file for file in layout.files} for layout in (target, bench)]
        self._stack = request.stack if len(self.plan.pairs) == 1 else None
        self.remarks = PairingRemarks()

    @property
    def is_logical(self) -> bool:
        """Whether the two runs are laid out differently, so that each side's ranks are put together."""
        return bool(self._logical_steps)

    def for_pair(self, pair: DumpPair) -> "Pairing":
        """Return a copy that knows only one pair and has no remarks yet. It is small enough to send to a worker."""
        own = copy.copy(self)
        own._request = replace(self._request, scheduler=None)
        own.plan, own.remarks = Plan([pair], stale=self.plan.stale), PairingRemarks()
        own._logical_steps = {pair: self._logical_steps[pair]} if pair in self._logical_steps else {}
        paths = zip(self._files, (pair.target, pair.bench), strict=True)
        own._files = [{path: files[path]} if path in files else {} for files, path in paths]
        return own

    def pair_calls(self, pair: DumpPair, pool: Pool) -> Paired:
        """Read two dumps and pair their calls. Where one is missing or unreadable, the table's `absent` says so."""
        table = Table(pair.place, pair.target, pair.bench, Mode.TENSOR, absent=list(self.plan.stale))
        if pair.target is None or pair.bench is None:
            table.absent.append(pair.missing or "")
            return Paired(table)
        try:
            if self._checkpoints:
                from msprobe.comparison.checkpoints.table import pair_checkpoints

                checkpoints = self._checkpoints[0].read(), self._checkpoints[1].read()
                return Paired(
                    table, pair_checkpoints(table, checkpoints, self._request.matching, self.remarks.usage, pool)
                )
            if files := self._logical_steps.get(pair):
                return self._arrange(table, files, pool)
            target, bench = self._read(self._files[0][pair.target], self._files[1][pair.bench], pool)
        except UserError as error:  # one bad rank must not cost the others their comparison
            self.remarks.unusable.append((error.cause, error.remedy))
            table.absent.append(error.cause)
            return Paired(table)

        folded = fold_eager_twins(target, bench)
        loss_scales = LossScales(target, bench, self._request)
        rescaled = loss_scales.rescale_gradients()
        displaced = DisplacedInputs(target)
        left_out = LeftOut(target, bench)
        left_out.remove_calls()
        reconciled = reconcile_recorders(target, bench)
        alignment = align(target, bench, self._request.matching, self.remarks.usage)
        left_out.remove_values(alignment.pairs)
        loss_scales.rescale_readers(alignment.pairs)
        reconciled += [*left_out.describe(), *rescaled]
        table.calls = alignment.pairs
        table.mode = target.mode if target.mode is bench.mode else Mode.STATISTICS
        table.is_original_v1 = target.is_original_v1 and bench.is_original_v1
        table.across_frameworks = target.framework != bench.framework
        table.can_be_replayed = target.format is Format.RECORDS and target.framework == "pytorch"
        mode_notes = _mode_notes(target, bench, table.mode)
        table.summary.notes = [*mode_notes, *folded, *reconciled, *alignment.notes, *target.notes, *bench.notes]
        table.summary.settings = differing_settings(target, bench, table.summary.notes)
        record_unmatched(table, target, bench, alignment.mapped_bench_ids)
        displaced.add_to(table)
        table.absent += _misplaced_controls(target, bench, self._request)
        return Paired(table, (target, bench))

    def finish(self, summary: Summary) -> None:
        """Add the notes on the whole run to `summary`, or raise if no pair of dumps could be read."""
        if self.remarks.unusable and len(self.remarks.unusable) == len(self.plan.pairs):
            raise UserError(*self.remarks.unusable[0])
        summary.unmatched[:0] = self.plan.skipped
        summary.notes[:0] = describe_unused(self._request.matching, self.remarks.usage)

    def _arrange(self, table: Table, files: StepFiles, pool: Pool) -> Paired:
        from msprobe.comparison.arrange.arrangement import arrange

        try:
            target, bench = arrange(table, files, self._request, self.remarks.usage, pool)
        except (UserError, TensorFileError) as error:
            absent = [*self.plan.stale, f"{error.cause}; {error.remedy}"]
            return Paired(Table(table.place, table.target, table.bench, Mode.TENSOR, absent=absent))
        table.summary.notes += [*_mode_notes(target, bench, table.mode), *target.notes, *bench.notes]
        table.summary.unmatched += [*target.skipped, *bench.skipped]
        table.summary.settings = differing_settings(target, bench, table.summary.notes)
        table.absent += _misplaced_controls(target, bench, self._request)
        return Paired(table, (target, bench))

    def _read(self, target_file: DumpFile, bench_file: DumpFile, pool: Pool) -> tuple[Dump, Dump]:
        if target_file.format is Format.RECORDS:
            target, bench = read_dump(target_file.path), read_dump(bench_file.path)
            attach_stacks(target, self._stack)
            attach_parents(target)
            return target, bench
        from msprobe.dump.read.graph import read_graph
        from msprobe.dump.read.loose import read_loose

        read = read_graph if target_file.format is Format.GRAPH else read_loose
        return read(target_file, pool), read(bench_file, pool)  # only the files can tell what they hold


def _as_one_file(checkpoint: Path) -> FoundDumps:
    return FoundDumps(checkpoint, 0, [DumpFile(checkpoint, None, None, format=Format.LOOSE)])


def _misplaced_controls(target: Dump, bench: Dump, request: Request) -> list[str]:
    """Say so if a side was jittered. Its results are then not those of the model, so nothing is proved of that."""
    return [
        f"the {side} was recorded with a jitter of {dump.jitter.name}, which changes its results; give it as --control"
        for side, dump in (("target", target), ("bench", bench))
        if dump.jitter and not request.is_control
    ]


def _mode_notes(target: Dump, bench: Dump, mode: Mode) -> Iterator[str]:
    if target.path.samefile(bench.path):
        yield f"target and bench are the same file, {target.path}"
    if target.mode is not bench.mode:
        yield (
            f"the target is a {target.mode.value} dump and the bench a {bench.mode.value} dump, "
            "so only their statistics were compared"
        )
    if mode is Mode.STATISTICS and target.environment and bench.environment:
        yield "sketches show the size of an error, and can miss a few bad elements among rounding; tensors show more"
    elif mode in _LIMITS_OF_MODE:
        yield _LIMITS_OF_MODE[mode]
