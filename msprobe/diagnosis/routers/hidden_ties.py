"""Marking the rows that a router's ties explain, where its choice has no record: at level L0, or in compiled code.

The module must hold a router and experts, and its result must be right in all but a few whole tokens.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msprobe.comparison.alignment.renaming import module_path
from msprobe.comparison.measure.rows import reading_task
from msprobe.comparison.plan.compiled_modules import parameter_shapes
from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import coarser
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.text import counted
from msprobe.diagnosis.checks.ties import most_flips
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.limits import limit_of_inner_calls, limit_of_unseen_work
from msprobe.diagnosis.noise.operands import Operand, operand_of
from msprobe.diagnosis.routers.find import Mixture, find_mixtures
from msprobe.diagnosis.routers.rows import names_of, sampled_elements, task_for_sums
from msprobe.diagnosis.tolerances import (
    CLEAR,
    GAIN_SHARE,
    GROSS,
    MAX_FLIPPED,
    ONE_ROUNDING,
    OPAQUE_GAIN,
    RARE_TIE,
    SWAPS_PER_ERROR,
    TIPPED_TOKEN_ERROR,
)
from msprobe.dump.model import Call, Dump, Format, InnerCalls, Mode, Phase, Role
from msprobe.dump.names import without_wrappers
from msprobe.dump.read.layout_file import read_layout

_COUNT_TIPPED = "msprobe.diagnosis.routers.tokens:count_tipped_tokens"
_ESTIMATE_TIPPED = "msprobe.diagnosis.routers.token_sums:estimate_tipped_tokens"


class _RoutedCall(NamedTuple):
    """A forward call of a module with routers inside."""

    module: Call
    experts: set[int]  # how many its routers choose from
    row: Row  # its result
    result: Operand
    given: Row | None  # its input, if that has the same tokens
    scores: Row | None  # its router's, if both sides recorded them
    inner: list[CallPair]
    allowed: float  # the relative error of a token that keeps its experts
    share: float  # of the tokens, that rounding is expected to tip

    @property
    def tokens(self) -> int:
        return math.prod(self.result.shape[:-1])

    def may_tip(self, count: int) -> bool:
        return self.share * self.tokens > RARE_TIE and count <= most_flips(self.share, self.tokens)

    def has_error_of(self, count: int) -> bool:
        """Say whether the whole result's error is no more than `count` tipped tokens and the input's error make it."""
        given = operand_of(self.given) if self.given else None
        others = max(self.allowed, OPAQUE_GAIN * given.error if given else 0.0)
        explained = math.hypot(TIPPED_TOKEN_ERROR * math.sqrt(count / self.tokens), others)
        return self.result.deviation.relative_l2 <= max(explained, GROSS)


def mark_hidden_ties(sides: Sides, pool: Pool) -> None:
    """Fill `sides.hidden_ties`."""
    dumps, table = sides.dumps, sides.table
    if dumps is None or table.place.format is not Format.RECORDS or table.mode is Mode.CHECKSUM:
        return
    is_logical = dumps[0].first_rank_file is not None  # its experts' rows are paired by their tokens
    if not is_logical and (routed := list(_routed_calls(sides, dumps[0]))):
        (_mark_by_tensors if table.mode is Mode.TENSOR else _mark_by_statistics)(sides, dumps, routed, pool)


def _mark_by_tensors(sides: Sides, dumps: tuple[Dump, Dump], routed: list[_RoutedCall], pool: Pool) -> None:
    readable = [(call, task) for call in routed if (task := _counting_task(call, dumps))]
    for index, count in pool.run(_COUNT_TIPPED, [task for _, task in readable]):
        call = readable[index][0]
        if type(count) is int and call.scores:
            reason = "rounding tipped a tie: only those tokens are off whose experts the router ranks otherwise"
            _mark(sides, call, reason, has_tipped_result=count > 0)
        elif type(count) is int and call.may_tip(count) and call.has_error_of(count):
            seen = f"the error lies in {counted(count, 'whole token')}"
            _mark(sides, call, _undecided(seen, 'at level "mix", without compiling'), has_tipped_result=count > 0)


def _mark_by_statistics(sides: Sides, dumps: tuple[Dump, Dump], routed: list[_RoutedCall], pool: Pool) -> None:
    fitting, reason = list(filter(_fits_its_sample, routed)), _undecided("few tokens differ", 'with the task "tensor"')
    asked = [call for call in fitting if call.result.error > call.allowed]  # the others will not fail
    questions = [(names_of(call.row), call.given and names_of(call.given), call.allowed) for call in asked]
    tasks = [task_for_sums(dumps, questions)] if asked else []
    refuted = set()
    for _, counts in pool.run(_ESTIMATE_TIPPED, tasks):
        answers = zip(asked, [None] * len(asked) if isinstance(counts, Failure) else counts, strict=True)
        refuted = {id(call) for call, count in answers if count is None or not call.may_tip(count)}
    for call in fitting:
        if id(call) not in refuted:
            _mark(sides, call, reason)


def _undecided(seen: str, how: str) -> str:
    return f"not decided: {seen}, as if rounding had tipped a router's choice of experts; to check, record {how}"


def _mark(sides: Sides, call: _RoutedCall, reason: str, has_tipped_result: bool = True) -> None:
    """Mark the result, and the inputs of the modules inside, since the experts get other tokens."""
    rows = [row for pair in call.inner for row in pair.rows if row.target.role is Role.INPUT]
    rows += [call.row, *_router_gradients(sides, call)] if has_tipped_result else []
    sides.hidden_ties.update(dict.fromkeys(map(id, rows), reason))


def _router_gradients(sides: Sides, call: _RoutedCall) -> Iterator[Row]:
    """Yield the gradients of the routers' own weights, which a tipped token moves more than it moves the result."""
    for phase in (Phase.BACKWARD, Phase.PARAMETER_GRADIENTS):
        record = sides.target.calls.get((call.module.operator, call.module.number, phase))
        if record is None:
            continue
        for row in sides.pairs[id(record)].rows:
            if (gradient := operand_of(row)) and len(gradient.shape) == 2 and min(gradient.shape) in call.experts:
                error, gain = gradient.deviation.relative_l2, gradient.deviation.gain
                if row.target.is_output and error < CLEAR * GROSS and abs(gain - 1) < GAIN_SHARE * error:
                    yield row


def _routed_calls(sides: Sides, target: Dump) -> Iterator[_RoutedCall]:
    by_path: dict[str, Mixture] = {}
    with suppress(UserError):  # twins do without the file
        shapes = {} if sides.has_api_calls else read_layout(target.path).parameter_shapes
        by_path = {each.path: each for each in find_mixtures({without_wrappers(k): v for k, v in shapes.items()})}
    for position, pair in enumerate(sides.calls):
        call, mixtures = pair.target, []
        if pair.bench and (call.is_compiled or pair.bench.is_compiled):
            folded = call.inner or pair.bench.inner
            mixtures = find_mixtures(dict(folded.parameter_shapes if folded else parameter_shapes(call)))
        elif by_path and call.is_forward:
            path = without_wrappers(module_path(call.operator) or "")
            mixtures = list(filter(None, [by_path.get("" if path == "root" else f"{path}.")]))
        if mixtures:
            yield from _results_in_doubt(pair, _calls_inside(sides, position), mixtures)


def _calls_inside(sides: Sides, position: int) -> list[CallPair]:
    """Return the calls that ran inside a module's call. They stand right before it, each after those inside itself."""
    names, start = {sides.calls[position].target.name}, position
    while start and sides.calls[start - 1].target.parent in names:
        start -= 1
        names.add(sides.calls[start].target.name)
    return sides.calls[start:position]


def _results_in_doubt(pair: CallPair, inner: list[CallPair], mixtures: list[Mixture]) -> Iterator[_RoutedCall]:
    floats = [(row, operand) for row in pair.rows if (operand := operand_of(row)) and len(operand.shape) > 1]
    inputs = [(row, operand) for row, operand in floats if row.target.role is Role.INPUT]
    folded = pair.target.inner or (pair.bench.inner if pair.bench else None)
    experts = {each.experts for each in mixtures}
    # A module may return its router's scores too, which no tie explains.
    results = [(row, result) for row, result in floats if row.target.is_output and result.shape[-1] not in experts]
    # Once the experts' inputs are excused, all results inherit that. So there must be no other result to hide a fault.
    if inner and len(results) > 1:
        return
    for row, result in results:
        if result.rms and result.scale and not result.deviation.nonfinite_mismatches:
            given, before = next((each for each in inputs if each[1].shape[:-1] == result.shape[:-1]), (None, None))
            shape = math.prod(result.shape[:-1]), mixtures[0].experts
            scores = _find_scores([*inner, pair], shape) if len(mixtures) == 1 else None
            yield _RoutedCall(
                module=pair.target,
                experts=experts,
                row=row,
                result=result,
                given=given,
                scores=scores,
                inner=inner,
                allowed=_allowed_error(before, result, folded),
                share=_tipped_share(before, result, folded, mixtures),
            )


def _allowed_error(given: Operand | None, result: Operand, folded: InnerCalls | None) -> float:
    # Tokens that an earlier tie has moved must not widen the limit of the others.
    noisy = [given._replace(error=min(given.error, given.deviation.local or math.inf))] if given else []
    if folded:
        return min(limit_of_inner_calls(noisy, result, folded, None, None).failing / result.scale, GROSS)
    return min(limit_of_unseen_work(noisy, result).passing / result.scale, GROSS)


def _tipped_share(given: Operand | None, result: Operand, folded: InnerCalls | None, mixtures: list[Mixture]) -> float:
    """Return the share of tokens that noise tips. The more experts there are, the closer their scores lie together."""
    dtype = coarser(result.dtype, (folded and folded.coarsest) or result.dtype)
    roundings = max(math.sqrt(folded.count) / 4, 1) if folded else 1
    noise = (given.error if given else 0.0) + roundings * ONE_ROUNDING * dtype.epsilon
    return min(sum(SWAPS_PER_ERROR * noise * math.sqrt(each.experts) for each in mixtures), MAX_FLIPPED)


def _find_scores(calls: list[CallPair], shape: tuple[int, int]) -> Row | None:
    for row in (row for pair in calls for row in pair.rows if row.target.is_output):
        if (scores := operand_of(row)) and (math.prod(scores.shape[:-1]), *scores.shape[-1:]) == shape:
            return row
    return None


def _counting_task(call: _RoutedCall, dumps: tuple[Dump, Dump]) -> Task | None:
    result, given, scores = (row and reading_task(row, *dumps) for row in (call.row, call.given, call.scores))
    if not result or (call.scores and not scores):
        return None
    epsilon = each.dtype.epsilon if call.scores and (each := operand_of(call.scores)) else 0.0
    pairs = (task.arguments if task else None for task in (result, given, scores))
    return Task((*pairs, call.allowed, epsilon), 20 * result.size)  # NumPy is that much slower than the kernel


def _fits_its_sample(call: _RoutedCall) -> bool:
    """Say whether the size of the error and the sampled elements fit a few tokens that went to other experts."""
    result, sample = call.result, sampled_elements(call.row)
    if not sample or not call.may_tip(0):
        return False
    error, tipped = result.deviation.relative_l2, min(most_flips(call.share, call.tokens) / call.tokens, 1.0)
    of_one_token = TIPPED_TOKEN_ERROR / math.sqrt(call.tokens)
    if error > min(TIPPED_TOKEN_ERROR * math.sqrt(tipped) + call.allowed, max(GROSS, of_one_token)):
        return False
    wrong = sum(abs(t - b) > call.allowed * max(abs(b), result.scale) for t, b in sample)
    return wrong <= max(most_flips(call.share, len(sample)), tipped * len(sample))
