"""What the differences come to: the error of the last result and the gradients, and the first token that differs."""

import math
from collections.abc import Iterator

from msprobe.comparison.results import CallPair, Row, Table
from msprobe.diagnosis.checks.forms import first_computing
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.dump.model import Format, Phase, Tensor, dtype_of
from msprobe.operators.arguments import is_ignored
from msprobe.operators.table import common_name

_PICKS_TOKENS = ("argmax", "multinomial")
_MIN_VOCABULARY = 256


def describe_effects(table: Table) -> list[str]:
    if table.place.format is not Format.RECORDS:
        return []
    if any(pair.target.is_displaced for pair in table.calls):  # the last results were made from the bench's tensors
        return []
    forward = []
    goes_on = False  # the target computes further after the last call that has a partner
    for pair in table.calls:
        if pair.target.phase is Phase.BACKWARD:
            break
        if pair.bench and pair.target.is_forward:
            forward.append(pair)
            goes_on = False
        elif not pair.bench and first_computing([pair.target]):
            goes_on = True
    has_backward = any(pair.target.phase is Phase.BACKWARD for pair in table.calls)
    picks = [pair for pair in forward if _picks_a_token(pair)]
    if not picks:
        return [*_describe_last_result(forward, has_backward, goes_on), *_describe_gradients(table)]
    # The scores after a token that differs belong to another text.
    other = next((number for number, pair in enumerate(picks) if _differs(pair.rows[-1])), None)
    return [
        _describe_tokens(picks, other),
        *_describe_result(
            "the scores for it" if other is not None else "the last scores",
            picks[-1 if other is None else other].rows[0],
        ),
    ]


def _describe_last_result(forward: list[CallPair], has_backward: bool, goes_on: bool) -> Iterator[str]:
    for pair in reversed(forward):
        reads_a_tensor = any(
            _is_float(row) and not is_ignored(pair.target, row.target) for row in pair.rows if not row.target.is_output
        )
        row = next((row for row in pair.rows if row.target.is_output and _is_float(row)), None)
        if row and (reads_a_tensor or pair.target.is_module):
            is_loss = has_backward and type(row.target.content) is Tensor and math.prod(row.target.content.shape) == 1
            what = "the last result that both sides compute" if goes_on else "the last result"
            yield from _describe_result("the loss" if is_loss else what, row)
            return


def _describe_gradients(table: Table) -> Iterator[str]:
    """Give the error of all parameters' gradients as one vector, since a fault in backward leaves the loss alone."""
    records = [pair for pair in table.calls if pair.target.phase is Phase.PARAMETER_GRADIENTS and pair.bench]
    rows = (row for pair in [pair for pair in records if pair.target.is_for_optimizer] or records for row in pair.rows)
    gradients = list(filter(None, map(operand_of, rows)))
    what = "the parameters' gradients"
    if any(each.deviation.nonfinite_mismatches for each in gradients):
        yield f"{what}: NaN or infinities disagree"
    elif norm := math.hypot(*(each.scale * math.sqrt(each.size) for each in gradients)):
        error = math.hypot(*(each.rms * math.sqrt(each.size) for each in gradients)) / norm
        at_least = "at least " if any(each.deviation.is_partial for each in gradients) else ""
        yield f"{what}: relative error {at_least}{error:.1e}"


def _describe_result(what: str, row: Row) -> Iterator[str]:
    deviation, target, bench = row.deviation, row.target.content, row.bench and row.bench.content
    if deviation is None or type(target) is not Tensor or type(bench) is not Tensor:
        return
    if deviation.nonfinite_mismatches:
        size = "NaN or infinities disagree"
    elif math.prod(bench.shape) == 1 and target.max is not None and bench.max is not None:
        size = f"{target.max:.7g} against {bench.max:.7g}"
    else:
        size = f"relative error {'at least ' if deviation.is_partial else ''}{deviation.relative_l2:.1e}"
    yield f"{what} ({row.target.name}): {size}"


def _describe_tokens(picks: list[CallPair], other: int | None) -> str:
    if other is None:
        return f"all {len(picks):,} generated tokens agree" if len(picks) > 1 else "the chosen index agrees"
    row = picks[other].rows[-1]
    target, bench = row.target.content, row.bench and row.bench.content
    text = f"generated token {other + 1:,} of {len(picks):,} is the first that differs ({picks[other].target.name})"
    if type(target) is Tensor and type(bench) is Tensor and math.prod(bench.shape) == 1:
        return f"{text}: {target.max} against {bench.max}"
    return text


def _picks_a_token(pair: CallPair) -> bool:
    """Say whether the call picks among many scores outside of any module, as a loop of generation does."""
    if pair.target.parent is not None or common_name(pair.target.operator) not in _PICKS_TOKENS or not pair.rows:
        return False
    scores = pair.rows[0].target.content
    return type(scores) is Tensor and len(scores.shape) in (1, 2) and scores.shape[-1] >= _MIN_VOCABULARY


def _differs(row: Row) -> bool:
    return row.deviation is None or row.deviation.differing > 0


def _is_float(row: Row) -> bool:
    return type(row.target.content) is Tensor and not dtype_of(row.target.content).is_exact and row.bench is not None
