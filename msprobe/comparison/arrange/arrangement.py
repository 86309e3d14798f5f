"""One step of two runs that are laid out differently, from their dump files to a table of paired logical calls."""

from collections.abc import Sequence
from dataclasses import replace

from msprobe.comparison.alignment.renaming import Usage
from msprobe.comparison.arrange.assembly import Assembly, LayoutFault, LogicalValue
from msprobe.comparison.arrange.description import describe_fork, describe_leftovers, describe_side
from msprobe.comparison.arrange.logical_calls import LeftOut, LogicalCalls
from msprobe.comparison.arrange.logical_values import LogicalValues
from msprobe.comparison.arrange.module_pairs import ModulePair, SideModules, pair_modules
from msprobe.comparison.arrange.rank_runs import SideRun
from msprobe.comparison.arrange.read_sides import read_sides
from msprobe.comparison.arrange.shards.lazy_pieces import LogicalTensor
from msprobe.comparison.arrange.stages import give_global_paths, link_stages, number_experts
from msprobe.comparison.arrange.tokens.assign import Tokens, assign_tokens
from msprobe.comparison.arrange.value_pairs import Quantity
from msprobe.comparison.request import Request
from msprobe.comparison.results import CallPair, Kind, Row, Table
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.text import counted, first_few
from msprobe.dump.model import Dump, Mode, Phase, Role, Tensor
from msprobe.dump.read.find_dumps import DumpFile

_MOST_LEFT_OUT = 0.25  # of the weights, or of the results: with more, the layout was not understood


def arrange(
    table: Table, files: tuple[Sequence[DumpFile], Sequence[DumpFile]], request: Request, usage: Usage, pool: Pool
) -> tuple[Dump, Dump]:
    """Fill the table with the calls of the two logical runs, and return these runs.

    Raises `UserError` if a side's layout cannot be worked out.
    """
    target, bench = read_sides(files, request.sizes, pool)
    for side in (target, bench):
        link_stages(side)
        give_global_paths(side)
    number_experts(target, bench)
    tokens = assign_tokens(target, bench)
    sides = SideModules(target), SideModules(bench)
    modules = pair_modules(*sides, request.matching, usage)
    table.summary.unmatched += _describe_lone_modules(sides, modules)

    is_training = target.has_backward and bench.has_backward
    values = LogicalValues(target, bench, tokens)
    calls = LogicalCalls(sides, modules, values)
    calls.build()
    table.calls = calls.pairs
    has_other_data = _judge_tokens(table, tokens, is_training)
    if not has_other_data:
        _require_understood(calls.left_out)
    _describe_left_out(table, calls.left_out)
    _describe_backward(table, target, bench, values)
    if modules_with_shift := sorted(values.shifted.modules):
        table.summary.notes.append(
            f"the sides' positions differ by a constant for each sequence, so the results of "
            f"{first_few(modules_with_shift, 2)} were compared only through the attention that uses them"
        )
    if not tokens.are_known:
        table.summary.notes.append("the dumps do not have the token ids, so both sides are taken to have the same")
    table.summary.layouts = [
        describe_side(*each, len(tokens.ids)) for each in zip((target, bench), values.cuts, strict=True)
    ]
    dumps = _logical_dump(target, [pair.target for pair in calls.pairs]), _logical_dump(bench, calls.bench_calls)
    table.mode = Mode.TENSOR if all(dump.mode is Mode.TENSOR for dump in dumps) else Mode.STATISTICS
    if not is_training:
        table.token_effects[:0] = _describe_log_probabilities(table, tokens, pool)
    return dumps


def _describe_lone_modules(sides: tuple[SideModules, SideModules], modules: list[ModulePair]) -> list[str]:
    """Name the modules with parameters that only one side has. Raise `UserError` if they are most."""
    sentences = []
    for number, side in enumerate(sides):
        lone = sorted(side.with_parameters.difference(path for pair in modules for path in pair[number]))
        lone = [path for path in lone if "experts." not in path or len(lone) == len(side.with_parameters)]
        text = f"only the {side.side.name} has {counted(len(lone), 'module')} with parameters: {first_few(lone, 3)}"
        if len(lone) > len(side.with_parameters) / 2:
            raise UserError(text, remedy="if the other side has them under other names, list these with --module_names")
        sentences += [text] if lone else []
    return sentences


def _judge_tokens(table: Table, tokens: Tokens, is_training: bool) -> bool:
    """Note the tokens that only one side has. Return whether these make the runs differ."""
    table.token_effects = [describe_fork(fork, tokens) for fork in tokens.forks[:1]]
    table.summary.unmatched += [describe_fork(fork, tokens) for fork in tokens.forks]
    leftovers = list(describe_leftovers(tokens))
    if not leftovers or (len(leftovers) == 1 and not is_training and len(tokens.ids)):
        if tokens.have_parted and not tokens.forks:
            table.summary.unmatched.append(
                "each side has generated tokens that the other has not, which were not compared"
            )
        table.summary.notes += [f"{text}, which were not compared" for text in leftovers]
        return False
    # Whatever sums over the batch differs now, and would only be a second finding with the same cause.
    table.calls = [pair for pair in table.calls if pair.target.phase is Phase.FORWARD]
    for pair in table.calls:
        pair.rows = [
            row for row in pair.rows if not (type(row.target.content) is Tensor and row.target.content.shape == ())
        ]
        pair.target.values = [row.target for row in pair.rows]
    first = next((pair for pair in table.calls if any(row.target.role is Role.PARAMETER for row in pair.rows)), None)
    if first := first or next(iter(table.calls), None):
        _fail_batch(first, f"the sides get other data: {', and '.join(leftovers)}")
    return True


def _fail_batch(pair: CallPair, reason: str) -> None:
    assert pair.bench
    own, other = (LogicalValue(f"{call.name}.batch", "batch", Role.INPUT, None) for call in (pair.target, pair.bench))
    own.assembly = Assembly((), "", LayoutFault(reason, Kind.DATA, is_proven=True))
    pair.rows.insert(0, Row(own, other))
    pair.target.values.insert(0, own)


def _require_understood(left_out: LeftOut) -> None:
    lead = "the layout could not be worked out"
    if len(left_out.weights) > max(_MOST_LEFT_OUT * left_out.compared[Quantity.WEIGHT], 2):
        cause = f"{lead}: no split gives {counted(len(left_out.weights), 'parameter')} one shape on both sides"
        raise UserError(f"{cause}, such as {left_out.weights[0]}", remedy="check that both run a model of one size")
    compared = left_out.compared[Quantity.ACTIVATION]
    if not compared or len(left_out.results) > max(_MOST_LEFT_OUT * compared, 2):
        example = f", such as {left_out.results[0]}" if left_out.results else ""
        cause = f"{lead}: the two sides' tokens could not be lined up in the modules' results{example}"
        raise UserError(cause, remedy="record both with msprobe's own recorder, or give both the same batches")


def _describe_left_out(table: Table, left_out: LeftOut) -> None:
    summary = table.summary
    if left_out.unchecked:
        summary.unmatched.append(f"the pieces of {first_few(left_out.unchecked, 3)} could not be put together")
    if left_out.lone_parameters:
        summary.unmatched.append(f"only one side has {first_few(left_out.lone_parameters, 3)}")
    summary.notes.append(
        "the runs are laid out differently, so their modules were compared token by token, without padding and masks"
        + (f"; {counted(left_out.others, 'further value')} had no common form" if left_out.others else "")
    )


def _describe_backward(table: Table, target: SideRun, bench: SideRun, values: LogicalValues) -> None:
    if values.scale and not values.scale.is_verified:
        table.summary.unmatched.append(
            f"the gradients agree with a factor of {values.scale.factor:.4g} on the target's, and the dumps lack the "
            "reduced gradients that would show whether a side applies it"
        )
    if target.has_backward == bench.has_backward:
        is_shared = target.has_backward and len(target.dumps) + len(bench.dumps) > 2 and not table.absent
        if is_shared and not any(pair.target.is_for_optimizer for pair in table.calls):
            table.summary.unmatched.append(
                "the gradients were not compared as the optimizers get them, after the reduction"
            )
        return
    side, other = (bench, target) if target.has_backward else (target, bench)
    table.calls = [pair for pair in table.calls if pair.target.phase is Phase.FORWARD]
    results = (part for within in side.passes for call in within.forward for part in call.tensors(Role.OUTPUT))
    if not any(part.tensor.requires_grad for part in results):
        table.summary.notes.append(f"the {side.name} computes no gradients, so the {other.name}'s were not compared")
    elif side is target:
        table.absent.append("the target stops early: it has no backward pass, and the bench has")
    else:
        table.summary.unmatched.append("only the target has a backward pass")


def _describe_log_probabilities(table: Table, tokens: Tokens, pool: Pool) -> list[str]:
    """Measure them from the last result that is wide enough to hold a score for each token id."""
    rows = (row for pair in reversed(table.calls) for row in pair.rows if row.target.role is Role.OUTPUT)
    openers = ([getattr(value, "opener", None) for value in (row.target, row.bench)] for row in rows)
    logits = next(
        (both for both in openers if all(isinstance(each, LogicalTensor) and len(each.shape) == 2 for each in both)),
        None,
    )
    if table.mode is not Mode.TENSOR or logits is None or logits[0].shape[1] <= tokens.ids.max(initial=0):  # type: ignore[union-attr]
        return []
    task = Task((*logits, tokens.next_ids[logits[0].rows]), 80 * logits[0].shape[0] * logits[0].shape[1])  # type: ignore[union-attr]
    ((_, gap),) = pool.run("msprobe.comparison.arrange.log_probabilities:measure_gap", [task])
    if gap is None or isinstance(gap, Failure):
        return []  # the row of the logits reports a file that cannot be read
    count = counted(gap.tokens, "token")
    return [f"the log-probabilities of {count} differ by {gap.mean:.1e} on average, and by at most {gap.largest:.1e}"]


def _logical_dump(side: SideRun, calls: list) -> Dump:  # type: ignore[type-arg]
    first = side.dumps[0]
    mode = first.mode if all(dump.mode is first.mode for dump in side.dumps) else Mode.STATISTICS
    notes, skipped = ([text for dump in side.dumps for text in getattr(dump, key)] for key in ("notes", "skipped"))
    return replace(
        first, path=side.path, mode=mode, calls=calls, level="L0", notes=notes, skipped=skipped, has_edges=False
    )
