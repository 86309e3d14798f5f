"""Judging one optimizer step's gradients by the shares that they are sums of, on this rank and on the others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from msgspec.structs import astuple

from msprobe.comparison.plan.loss_scales import loss_scale_of
from msprobe.comparison.results import CallPair, Kind, Row, Verdict
from msprobe.core.dtypes import FLOAT64, Dtype, coarser
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.cross_rank import CrossRankErrors
from msprobe.diagnosis.dataflow.origins import Origins
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, Trace
from msprobe.diagnosis.noise.limits import Limit, describe_excess, limit_of_untraced
from msprobe.diagnosis.noise.operands import Mismatch, Operand, find_mismatch, operand_of
from msprobe.diagnosis.reductions.explain import explain_reduction, misfit, split_gain, wire_dtype
from msprobe.diagnosis.reductions.replicas import identity
from msprobe.diagnosis.reductions.shares import (
    OwnShares,
    Shares,
    absolute_error,
    parameter_name,
    shape_of,
    sketch_of,
    sketches_of,
)
from msprobe.diagnosis.reductions.sum_limits import limit_of_reduction, typical_factor
from msprobe.diagnosis.tolerances import (
    AFTER_A_FAULT,
    CANCELLED,
    CLEAR,
    MARGIN,
    OTHER_SHARES,
    UNSEEN_STEPS,
    WIDEST_WIRE_ERROR,
    rounding,
    summation_steps,
)
from msprobe.dump.model import Mode, Phase, Role, Tensor

RULE = "wrong_reduction"
_EXPLAINED = Judgement(Outcome.EXPLAINED)
_EXAMINED = 16  # gradients of a step for which each rank's sketch is kept
_SAME_DIRECTION = 0.02  # two sketches of one gradient, before and after it was scaled and rounded to bfloat16


@dataclass(slots=True)
class _Gradient:
    pair: CallPair
    row: Row
    operand: Operand | None
    mismatch: Mismatch | None
    # The shares of this rank; of all ranks; and of those ranks whose bench holds this very gradient.
    shares: list[Shares | None]
    limit: Limit | None = None
    lacks_shares: bool = False  # it has some that were not recorded

    @property
    def error(self) -> float:
        return self.operand.deviation.relative_l2 if self.operand and not self.mismatch else UNBOUNDED


class Ruling(NamedTuple):
    case: Case
    judgement: Judgement


class OptimizerGradients:
    """Judges the `Optimizer` records of one table. Tell it of each other call once that has been judged."""

    def __init__(self, sides: Sides, origins: Origins, other_ranks: CrossRankErrors | None) -> None:
        self._sides, self._origins, self._peers = sides, origins, other_ranks
        self._own = OwnShares(sides, origins.traces)
        self._positions = [index for index, pair in enumerate(sides.calls) if pair.target.is_for_optimizer]
        self._late_fault: Trace | None = None  # the worst result of a call that may have written gradients

    def note_call(self, pair: CallPair, results: Sequence[Trace]) -> None:
        if not self._positions:
            return
        self._own.note_call(pair)
        if pair.target.phase is Phase.FORWARD and self._origins.has_begun_backward and not pair.target.is_module:
            faults = filter(_has_fault, (self._late_fault, *results))
            self._late_fault = max(filter(None, faults), key=lambda trace: trace.error, default=None)
            if self._peers and self._late_fault:
                self._peers.offer_late_fault(self._late_fault)

    def records_after(self, position: int) -> range:
        """Return the positions of the next optimizer step's records, from this position on."""
        start = end = next((index for index in self._positions if index >= position), len(self._sides.calls))
        while end < len(self._sides.calls) and self._sides.calls[end].target.is_for_optimizer:
            end += 1
        return range(start, end)

    def later_row(self, row: Row, position: int) -> tuple[CallPair, Row] | None:
        """Return the optimizer's record and row of the gradient that this input is, before clipping or unscaling."""
        if not (self._positions and row.target.role is Role.INPUT and (own := sketch_of(row.bench))):
            return None
        calls, records = self._sides.calls, self.records_after(position)
        if not records or any(calls[index].target.phase is not Phase.FORWARD for index in range(position, records[0])):
            return None  # the backward pass goes on
        for pair, other in ((calls[index], other) for index in records for other in calls[index].rows):
            is_alike = shape_of(other.bench) == shape_of(row.bench) and len(own) > 2
            if is_alike and (later := sketch_of(other.bench)) and misfit(own, later) < _SAME_DIRECTION:
                return pair, other
        return None

    def judge(self, positions: range) -> dict[int, Ruling]:
        """Judge the tensors of one optimizer step, by the `id` of their rows. The one to name in a finding is first."""
        gradients = self._gradients([self._sides.calls[index] for index in positions])
        wires = (
            wire_dtype(each.row.target.content for each in gradients),
            wire_dtype(each.row.bench.content for each in gradients if each.row.bench),
        )
        self._set_limits(gradients, min(wires, key=lambda dtype: dtype.epsilon))
        clipping = _Clipping(gradients)
        rulings = {id(each.row): self._judge_gradient(each, clipping) for each in gradients}
        doubtful = [each for each in gradients if rulings[id(each.row)].judgement is not _EXPLAINED]
        doubtful.sort(key=lambda each: -float(f"{each.error:.1e}"))  # of those that are about equal, the first
        if self._peers and doubtful:
            self._peers.has_open_question = True
            for each in doubtful[:_EXAMINED]:
                own, _, replicas = each.shares
                if own and own.target and replicas and replicas.target:
                    replicas.by_rank[self._sides.table.place.rank or 0] = own.target
        faults = [each for each in doubtful if rulings[id(each.row)].judgement.outcome is Outcome.FAULT]
        if not faults:
            return rulings
        loss_scales = [loss_scale_of(dump) for dump in self._sides.dumps or ()]
        explanations = {
            id(each): explain_reduction(each.row, each.operand, each.shares[-1], wires, loss_scales)
            for each in faults[:_EXAMINED]
            if each.operand and not each.mismatch
        }
        first = next((each for each in faults if explanations.get(id(each))), faults[0])
        first = first if first.error > faults[0].error / MARGIN else faults[0]
        case, judgement = rulings.pop(id(first.row))
        reason = _describe_fault(first, judgement.reason, explanations.get(id(first)), len(faults), len(gradients))
        return {id(first.row): Ruling(case, judgement._replace(reason=reason)), **rulings}

    def _gradients(self, pairs: list[CallPair]) -> list[_Gradient]:
        gradients, by_checksum = [], self._sides.table.mode is Mode.CHECKSUM
        rows = [(pair, row, parameter_name(pair.target, row.target)) for pair in pairs for row in pair.rows]
        taken = [self._own.take(name) for _, _, name in rows]
        # An owner of a tied weight that never ran has no shares of its own.
        tied = {id(row.target.content): own for (_, row, _), own in zip(rows, taken, strict=True) if own}
        for (pair, row, name), own in zip(rows, taken, strict=True):
            target, bench = row.target.content, row.bench and row.bench.content
            if type(target) is Tensor and type(bench) is Tensor:
                shares = [own or tied.get(id(target)), None, None]
                if self._peers:
                    key = name, pair.target.number
                    shares[1] = self._peers.join_shares(key, shares[0])
                    if shares[0] is None or shares[0].shape == bench.shape:
                        shares[2] = self._peers.join_shares((*key, identity(bench)), shares[0])
                mismatch = find_mismatch(row, target, bench, by_checksum)
                gradients.append(_Gradient(pair, row, operand_of(row), mismatch, shares))
        return gradients

    def _set_limits(self, gradients: list[_Gradient], wire: Dtype) -> None:
        """Give each float gradient its limit. `wire` is a dtype that both sides have rounded them to."""
        factors = [typical_factor((each.operand, each.shares[level]) for each in gradients) for level in range(3)]
        largest = max((each.operand.scale for each in gradients if each.operand), default=0.0)
        for each in gradients:
            if (operand := each.operand) is None:
                continue
            known = [(shares, factor) for shares, factor in zip(each.shares, factors, strict=True) if shares]
            limits = [limit_of_reduction(operand, shares, factor, wire) for shares, factor in known]
            misfits = _misfits(each)
            if misfits and misfits[1] < WIDEST_WIRE_ERROR and limits:  # both sides may round on the wire
                limits.append(limits[0]._replace(rounding=min(misfits) * operand.scale))
            if misfits:
                each.lacks_shares = misfits[1] > OTHER_SHARES
            else:
                each.lacks_shares = not (known and all(shares.are_whole for shares, _ in known)) or self._lacks_ranks()
            if each.lacks_shares:
                limits.append(self._limit_without_shares(operand, [shares for shares, _ in known], largest))
            each.limit = Limit(*map(max, zip(*map(astuple, limits), strict=True)))._replace(spike=math.inf)

    def _limit_without_shares(self, gradient: Operand, known: list[Shares], largest: float) -> Limit:
        """Return the limit that follows from the rank's latest errors. `largest` is the step's largest gradient."""
        recent = self._origins.recent
        typical, noisiest = recent.noise()
        traces = [shares.noisiest for shares in known] or recent.traces
        saved = [trace.operand for trace in traces if trace and trace.operand and not trace.carried]
        limit = limit_of_untraced(gradient, typical, noisiest, [each for each in saved if each.error < CANCELLED])
        if known:
            return limit
        # Some gradients are zero but for rounding, as that of the keys' bias is. Their terms are like the others.
        floor = max(typical, rounding(gradient.dtype, UNSEEN_STEPS)) * largest
        if gradient.scale < floor and gradient.scale < CANCELLED * largest:
            return limit._replace(inherited=max(limit.inherited, min(floor, gradient.scale)), scale=largest)
        return limit._replace(worst=max(limit.worst, min(floor, gradient.scale / MARGIN)))

    def _lacks_ranks(self) -> bool:
        """Say whether some ranks of the job are not compared. A dump that was put together from all has no edges."""
        dump = self._sides.dumps[0] if self._sides.dumps else None
        size = (dump.environment or {}).get("world_size") if dump and dump.has_edges else None
        return type(size) is int and size > (self._peers.rank_count if self._peers else 1)

    def _judge_gradient(self, gradient: _Gradient, clipping: "_Clipping") -> Ruling:
        operand, limit = gradient.operand, gradient.limit
        traces = (trace for shares in gradient.shares if shares for trace in (shares.worst, shares.noisiest))
        parents = list(map(self._confirmed, dict.fromkeys(filter(None, traces))))
        case = Case(gradient.pair, gradient.row, operand, gradient.mismatch, Link.UNTRACED, parents, limit)
        causes = [parent for parent in parents if parent.carried]
        if gradient.mismatch or not (operand and limit):
            if gradient.mismatch is None:
                return Ruling(case, _EXPLAINED)
            case.parents = [*parents, *self._faults_so_far(), *clipping.causes(self._confirmed)]
            if any(_has_fault(parent) or (parent.carried and parent.error == UNBOUNDED) for parent in case.parents):
                return Ruling(case, _EXPLAINED)
            kind = gradient.mismatch.kind or Kind.REDUCTION
            return Ruling(case, Judgement(Outcome.FAULT, gradient.mismatch.reason, kind))

        passing = limit.passing
        if any(parent.error > CLEAR * parent.noise for parent in causes):
            passing = max(AFTER_A_FAULT * passing, limit.failing)
        if operand.rms <= passing or any(parent.error == UNBOUNDED for parent in causes):
            return Ruling(case, _EXPLAINED)
        gain, rest = split_gain(gradient.row, operand)
        is_scaled = rest <= max(passing, operand.rms / 100)
        if is_scaled and abs(gain - 1) <= MARGIN * clipping.error:
            case.parents = [*parents, *clipping.causes(self._confirmed)]
            return Ruling(case, _EXPLAINED)
        # Through clipping, a fault anywhere scales all gradients. Any other error needs a way to this one.
        faults = self._faults_so_far() if is_scaled or gradient.lacks_shares else []
        needed = min(operand.error, 1.0) / (AFTER_A_FAULT * MARGIN * CLEAR)
        late = self._late_fault, self._peers.late_fault if self._peers else None
        unseen = [*late, *faults, *(self._origins.recent.traces if gradient.lacks_shares else ())]
        if unseen := [trace for trace in unseen if trace and trace.carried and trace.error >= needed]:
            case.parents = [*parents, *filter(None, unseen)]
            return Ruling(case, _EXPLAINED)
        size = describe_excess(operand, limit)
        if operand.rms <= limit.failing:
            remedy = 'record all ranks and micro-batches at level "L0" or "mix", with the task "tensor"'
            return Ruling(case, Judgement(Outcome.UNDECIDED, f"not decided: {size}; to decide it, {remedy}"))
        return Ruling(case, Judgement(Outcome.FAULT, size, Kind.REDUCTION if any(gradient.shares) else Kind.GRADIENT))

    def _faults_so_far(self) -> list[Trace]:
        faults = self._origins.recent.worst_fault, self._peers.finished().worst_fault if self._peers else None
        return list(filter(None, faults))

    def _confirmed(self, trace: Trace) -> Trace:
        return self._peers.without_withdrawn(trace) if self._peers and trace.carried else trace


class _Clipping:
    """What the errors of all gradients make of their joint norm, by which clipping divides each."""

    def __init__(self, gradients: list[_Gradient]) -> None:
        known = [(each.operand, each.limit) for each in gradients if each.operand and each.limit]
        norm = math.hypot(*(operand.scale * math.sqrt(operand.size) for operand, _ in known))
        error = math.hypot(*(limit.inherited * math.sqrt(operand.size) for operand, limit in known))
        dtype = reduce(coarser, (operand.dtype for operand, _ in known), FLOAT64)
        steps = summation_steps(sum(operand.size for operand, _ in known))
        self.error = (error / norm if norm else 0.0) + rounding(dtype, steps)
        worst = (shares.worst for each in gradients for shares in each.shares if shares)
        self._worst = max(filter(None, worst), key=absolute_error, default=None)
        if self._worst and self._worst.error == UNBOUNDED:
            self.error = UNBOUNDED

    def causes(self, confirmed: Callable[[Trace], Trace]) -> list[Trace]:
        return [confirmed(self._worst)] if self._worst else []


def blame_before_clipping(case: Case, judgement: Judgement, record: CallPair) -> Judgement:
    """Lay an input's error on the reduction that gave it, where clipping has then scaled most of the error away."""
    explanation = case.operand and explain_reduction(case.row, case.operand, None, (FLOAT64, FLOAT64), ())
    reason = f"the reduction gives another gradient, which clipping hides: {explanation or judgement.reason}"
    return Judgement(Outcome.FAULT, reason, Kind.REDUCTION, culprit=record.target)


def _misfits(gradient: _Gradient) -> tuple[float, float] | None:
    """Return how far the target's and the bench's gradient each lie from a multiple of the sum of its shares."""
    own, both = gradient.shares[0], sketches_of(gradient.row)
    sums = [each for each in gradient.shares if each and each.target and each.shape == shape_of(gradient.row.target)]
    if not (own and both and sums):
        return None
    found = [(misfit(both[0], each.target or ()), misfit(both[1], each.bench or ())) for each in sums]
    return min(found, key=lambda misfits: misfits[1])


def _describe_fault(first: _Gradient, size: str, explanation: str | None, faults: int, total: int) -> str:
    if not any(first.shares):
        lead = "the optimizer gets another gradient, and no record shows it before the reduction"
    elif first.lacks_shares:
        lead = "the reduction gives another gradient, unless a rank or a micro-batch that was not recorded does"
    else:
        lead = "the reduction gives another gradient, although each backward pass gave the right one"
    count = f"; {faults:,} of {total:,} parameters are affected" if total > 1 else ""
    return f"{lead}: {explanation}{count}; {size}" if explanation else f"{lead}: {size}{count}"


def _has_fault(trace: Trace | None) -> bool:
    return bool(trace and trace.carried and trace.carried[0].cause.verdict is Verdict.ERROR)
