"""What one side has and the other lacks, and whether that leaves the comparison incomplete."""

from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from msprobe.comparison.plan.early_stop import describe_calls, find_early_stop
from msprobe.comparison.results import Table
from msprobe.core.errors import UserError
from msprobe.dump.model import Content, Dump, Format, Malformed, Mode, Tensor
from msprobe.dump.read.dump_json import read_dump
from msprobe.operators.copies import only_copies


def record_unmatched(table: Table, target: Dump, bench: Dump, mapped_bench_ids: set[int]) -> None:
    """Note what only one side has, in the table's `absent`, `bench_only_*` and `summary.unmatched`."""
    paired_ids = {id(pair.bench) for pair in table.calls}
    paired_ids.update(id(pair.target) for pair in table.calls if pair.bench)
    table.bench_calls = bench.calls
    alone = table.bench_only_calls = [call for call in bench.calls if id(call) not in paired_ids]
    unmapped = [sum(id(value) not in mapped_bench_ids for value in call.values) for call in alone]
    table.bench_only_rows = sum(unmapped) + sum(len(pair.bench_only) for pair in table.calls)
    paired_ids.update(id(call) for call, count in zip(alone, unmapped, strict=True) if call.values and not count)

    paired_names = {pair.bench.name for pair in table.calls if pair.bench} if alone else set()
    # A copy is compared where it is used, and a recomputation of the bench has been compared as its first run.
    harmless = {id(call) for call in alone if call.first_run in paired_names or only_copies(call)}
    harmless.update(id(pair.target) for pair in table.calls if not pair.bench and only_copies(pair.target))
    if harmless:
        target, bench = (
            replace(dump, calls=[c for c in dump.calls if id(c) not in harmless]) for dump in (target, bench)
        )

    is_loose = target.format is Format.LOOSE  # these have no order, so no side can stop early
    unmatched = [*target.skipped, *bench.skipped]
    unmatched += [
        f"only the {side} has {describe_calls(list(run), 'values' if is_loose else 'calls')}"
        for side, dump in (("target", target), ("bench", bench))
        for has_partner, run in groupby(dump.calls, lambda call: id(call) in paired_ids)
        if not has_partner
    ]
    unmatched += [
        f"only the bench has {value.name}" for pair in table.calls for value in pair.bench_only if value.content
    ]
    table.summary.unmatched += unmatched

    table.absent += [dump.damage for dump in (target, bench) if dump.damage]
    # A malformed record that has a partner gets its own message, which names the real cause.
    has_partner = any(row.bench and _holds_data(row.target.content) for row in table.rows())
    if not has_partner and _needs_tensors(table, bench):
        counts = (
            f"the target has {len(target.calls):,} {'values' if is_loose else 'calls'}, the bench {len(bench.calls):,}"
        )
        table.absent.append(f"nothing was compared: no tensor of the target has both values and a partner ({counts})")
    elif not (target.damage or is_loose) and (stop := find_early_stop(table, target, bench, paired_ids)):
        table.absent.append(stop)


def find_recorded_mode(tables: list[Table]) -> Mode | None:
    """Return the mode of the dumps of tables in which nothing could be paired."""
    mode = None
    for path in (path for table in tables for path in (table.target, table.bench) if path):
        with suppress(UserError):
            dump = read_dump(path)
            mode = dump.mode
            if dump.calls:  # only its tensors tell a checksum dump from a statistics dump
                break
    return mode


def _holds_data(content: Content) -> bool:
    return type(content) is Malformed or (type(content) is Tensor and 0 not in content.shape)


def _needs_tensors(table: Table, bench: Dump) -> bool:
    """Say whether a table without paired tensors compared nothing. Values saved by hand may be plain numbers."""
    values = [value for call in (*bench.calls, *(pair.target for pair in table.calls)) for value in call.values]
    return any(type(value.content) is Tensor for value in values) or not any(row.bench for row in table.rows())
