"""One step of two runs that are laid out differently, from their dump files to a table of paired logical calls."""

from collections.abc import Sequence
from dataclasses import replace

from msprobe.comparison.alignment.renaming import Usage
from msprobe.comparison.arrange import omissions
from msprobe.comparison.arrange.description import describe_fork, describe_side
from msprobe.comparison.arrange.log_probabilities import describe_log_probabilities
from msprobe.comparison.arrange.logical_calls import LogicalCalls
from msprobe.comparison.arrange.logical_values import LogicalValues
from msprobe.comparison.arrange.module_pairs import SideModules, pair_modules
from msprobe.comparison.arrange.rank_runs import SideRun
from msprobe.comparison.arrange.read_sides import read_sides
from msprobe.comparison.arrange.stages import give_global_paths, link_stages, number_experts
from msprobe.comparison.arrange.tokens.assign import assign_tokens
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table
from msprobe.core.pools.pool import Pool
from msprobe.dump.model import Call, Dump, Mode
from msprobe.dump.read.find_dumps import DumpFile


def arrange(
    table: Table, files: Sequence[Sequence[DumpFile]], request: Request, usage: Usage, pool: Pool
) -> tuple[Dump, Dump]:
    """Fill the table with the calls of the two logical runs, and return these runs.

    `files` has the target's and the bench's. Raises `UserError` if a side's layout cannot be worked out.
    """
    target, bench = read_sides(files, request.sizes, pool)
    for side in (target, bench):
        link_stages(side)
        give_global_paths(side)
    number_experts(target, bench)
    tokens = assign_tokens(target, bench)
    sides = SideModules(target), SideModules(bench)
    modules = pair_modules(*sides, request.matching, usage)
    omissions.note_lone_modules(table, sides, modules)

    values = LogicalValues(target, bench, tokens)
    calls = LogicalCalls(sides, modules, values)
    calls.build()
    table.calls = calls.pairs

    is_training = target.has_backward and bench.has_backward
    if omissions.have_other_data(tokens, is_training):
        omissions.fail_other_data(table, tokens)
    else:
        omissions.require_understood(calls.left_out)
        omissions.note_lone_tokens(table, tokens)
        omissions.note_backward(table, target, bench, values.scale)
    omissions.note_left_out(table, calls.left_out, values.shifted.modules)

    dumps = _logical_dump(target, [pair.target for pair in table.calls]), _logical_dump(bench, calls.bench_calls)
    table.mode = Mode.TENSOR if all(dump.mode is Mode.TENSOR for dump in dumps) else Mode.STATISTICS
    table.summary.layouts = [
        describe_side(side, cuts, tokens) for side, cuts in zip((target, bench), values.cuts, strict=True)
    ]
    table.token_effects = [describe_fork(fork, tokens) for fork in tokens.forks[:1]]
    if table.mode is Mode.TENSOR and not is_training:
        table.token_effects[:0] = describe_log_probabilities(table, tokens, pool)
    return dumps


def _logical_dump(side: SideRun, calls: list[Call]) -> Dump:
    first = side.dumps[0]
    return replace(
        first,
        path=side.path,
        first_rank_file=first.path,
        mode=first.mode if all(dump.mode is first.mode for dump in side.dumps) else Mode.STATISTICS,
        calls=calls,
        level="L0",
        notes=[text for dump in side.dumps for text in dump.notes],
        skipped=[text for dump in side.dumps for text in dump.skipped],
        has_edges=False,
    )
