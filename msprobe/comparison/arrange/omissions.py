"""What two logical runs do not have in common, and whether that is a note, a warning, a fault or a refusal."""

from collections.abc import Collection

from msprobe.comparison.arrange.assembly import Assembly, LayoutFault, LogicalValue
from msprobe.comparison.arrange.description import describe_fork, describe_leftovers
from msprobe.comparison.arrange.gradient_scale import GradientScale
from msprobe.comparison.arrange.logical_calls import LeftOut
from msprobe.comparison.arrange.module_pairs import ModulePair, SideModules
from msprobe.comparison.arrange.rank_runs import SideRun, is_of_expert
from msprobe.comparison.arrange.tokens.assign import Tokens
from msprobe.comparison.arrange.value_pairs import Quantity
from msprobe.comparison.results import Kind, Row, Table
from msprobe.core.errors import UserError
from msprobe.core.text import counted, first_few
from msprobe.dump.model import Phase, Role

_MOST_LEFT_OUT = 0.25  # of the weights, or of the activations: with more, the layout was not understood


def note_lone_modules(table: Table, sides: tuple[SideModules, SideModules], modules: list[ModulePair]) -> None:
    """Warn of the modules with parameters that only one side has. Raise `UserError` if they are most."""
    for number, side in enumerate(sides):
        paired = {path for pair in modules for path in pair[number]}
        lone = sorted(side.with_parameters - paired)
        if any(map(is_of_expert, paired)):  # an expert that gets no token is not called
            lone = [path for path in lone if not is_of_expert(path)]
        text = f"only the {side.side.name} has {counted(len(lone), 'module')} with parameters: {first_few(lone, 3)}"
        if len(lone) > len(side.with_parameters) / 2:
            raise UserError(text, remedy="if the other side has them under other names, list these with --module_names")
        table.summary.unmatched += [text] if lone else []


def have_other_data(tokens: Tokens, is_training: bool) -> bool:
    """In inference a side may have more prompts than the other. In training every token changes the gradients."""
    if any(leftover and leftover.precede_others for leftover in tokens.leftovers):
        return True
    return any(tokens.leftovers) if is_training or not len(tokens.ids) else all(tokens.leftovers)


def fail_other_data(table: Table, tokens: Tokens) -> None:
    """Give the first module with parameters a row that fails, and keep only the weights beside it."""
    _keep_forward_calls(table)
    for pair in table.calls:
        pair.rows = [row for row in pair.rows if row.target.role is Role.PARAMETER]
        pair.target.values = [row.target for row in pair.rows]
    reason = f"the sides get other data: {', and '.join(describe_leftovers(tokens))}"
    with_parameters = (pair for pair in table.calls if pair.rows)
    first = next(with_parameters, None)
    if first is None or first.bench is None:
        raise UserError(reason, remedy="feed both sides the same data")
    own, other = (LogicalValue(f"{call.name}.batch", "batch", Role.INPUT, None) for call in (first.target, first.bench))
    own.assembly = Assembly((), "", LayoutFault(reason, Kind.DATA, is_proven=True))
    first.rows.insert(0, Row(own, other))
    first.target.values.insert(0, own)


def require_understood(left_out: LeftOut) -> None:
    """Raise `UserError` if so much could not be put together that the rest says little."""
    lead = "the layout could not be worked out"
    if len(left_out.weights) > max(_MOST_LEFT_OUT * left_out.compared[Quantity.WEIGHT], 2):
        cause = f"{lead}: no split gives {counted(len(left_out.weights), 'parameter')} one shape on both sides"
        raise UserError(f"{cause}, such as {left_out.weights[0]}", remedy="check that both run a model of one size")
    compared = left_out.compared[Quantity.ACTIVATION]
    if not compared or len(left_out.results) > max(_MOST_LEFT_OUT * compared, 2):
        example = f", such as {left_out.results[0]}" if left_out.results else ""
        cause = f"{lead}: the two sides' tokens could not be lined up in the modules' results{example}"
        raise UserError(cause, remedy="record both with msprobe's own recorder, or give both the same batches")


def note_lone_tokens(table: Table, tokens: Tokens) -> None:
    unmatched = table.summary.unmatched
    unmatched += [describe_fork(fork, tokens) for fork in tokens.forks]
    unmatched += [f"{text}, which were not compared" for text in describe_leftovers(tokens)]
    if tokens.have_parted and not tokens.forks:
        unmatched.append("each side has generated tokens that the other has not, which were not compared")
    if not tokens.are_known:
        table.summary.notes.append("the dumps do not have the token ids, so both sides are taken to have the same")


def note_backward(table: Table, target: SideRun, bench: SideRun, scale: GradientScale | None) -> None:
    """Say what is missing of the backward pass. A server has none, and a trainer that lacks it has stopped early."""
    unmatched = table.summary.unmatched
    if scale and not scale.is_verified:
        unmatched.append(
            f"the gradients agree with a factor of {scale.factor:.4g} on the target's, and the dumps lack the "
            "reduced gradients that would show whether a side applies it"
        )
    if target.has_backward == bench.has_backward:
        has_reduction = target.has_backward and len(target.dumps) + len(bench.dumps) > 2
        if has_reduction and not any(pair.target.is_for_optimizer for pair in table.calls):
            unmatched.append("the gradients were not compared as the optimizers get them, after the reduction")
        return
    side, other = (bench, target) if target.has_backward else (target, bench)
    _keep_forward_calls(table)
    results = (part for within in side.passes for call in within.forward for part in call.tensors(Role.OUTPUT))
    if not any(part.tensor.requires_grad for part in results):
        table.summary.notes.append(f"the {side.name} computes no gradients, so the {other.name}'s were not compared")
    elif side is target:
        table.absent.append("the target stops early: it has no backward pass, and the bench has")
    else:
        unmatched.append("only the target has a backward pass")


def note_left_out(table: Table, left_out: LeftOut, with_shifted_positions: Collection[str]) -> None:
    summary = table.summary
    if left_out.unchecked:
        summary.unmatched.append(f"the pieces of {first_few(left_out.unchecked, 3)} could not be put together")
    if left_out.losses:
        summary.unmatched.append(f"{left_out.losses[0]} is neither the sum nor the mean over the other side's batches")
    if left_out.lone_parameters:
        summary.unmatched.append(f"only one side has {first_few(left_out.lone_parameters, 3)}")
    others = f"; {counted(left_out.others, 'further value')} had no common form" if left_out.others else ""
    summary.notes.insert(0, f"the modules were compared token by token, without padding and masks{others}")
    if with_shifted_positions:
        summary.notes.append(
            "the sides' positions differ by a constant for each sequence, so the results of "
            f"{first_few(sorted(with_shifted_positions), 2)} were compared only through the attention that uses them"
        )


def _keep_forward_calls(table: Table) -> None:
    table.calls = [pair for pair in table.calls if pair.target.phase is Phase.FORWARD]
