"""Judging weights that an optimizer has moved since the step before, by how each side's moved."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe.comparison.results import Evidence, Kind, Row
from msprobe.diagnosis.case import Judgement, Outcome
from msprobe.diagnosis.dataflow.traces import Trace
from msprobe.diagnosis.noise.operands import Operand, operand_of
from msprobe.diagnosis.tolerances import GROSS, MARGIN, MIN_UPDATE_ERROR, UNSEEN_STEPS, UPDATE_GAIN, rounding
from msprobe.dump.model import Call, Phase, Tensor

OPTIMIZER_STEP = Call("Optimizer.step", "Optimizer.step", 0, Phase.FORWARD, [])
_MIN_MOVED = 8


class WeightKey(NamedTuple):
    name: str
    view: int  # a step may show a weight whole, transposed and in slices, and the next does so in the same order


class Weight(NamedTuple):
    target: Tensor
    bench: Tensor
    rms: float  # of the error
    fault: Trace | None = None  # if it was wrong


@dataclass(slots=True)
class WeightHistory:
    """Each weight as its rank last showed it, and the largest error that its gradient has had."""

    weights: dict[tuple[int | None, WeightKey], Weight] = field(default_factory=dict)  # by rank
    gradient_errors: dict[str, float] = field(default_factory=dict)
    written: dict[Hashable, Trace] = field(default_factory=dict)  # weights and buffers as recorded calls left them


class _Update(NamedTuple):
    size: float  # the largest move of a sampled element
    error: float | None  # the median of the two moves' relative difference; None if too few elements moved


def as_weight(row: Row) -> Weight | None:
    target, bench = row.target.content, row.bench and row.bench.content
    return Weight(target, bench, row.deviation.rms) if type(target) is type(bench) is Tensor and row.deviation else None


def content_key(row: Row) -> Hashable:
    """Return what recognises a row's two tensors in a later step."""
    return tuple(value.content[1:6] for value in (row.target, row.bench) if value and type(value.content) is Tensor)


def judge_updates(
    rows: dict[WeightKey, Row], rank: int | None, history: WeightHistory, noise: float
) -> dict[int, Judgement]:
    """Judge the weights that an earlier step showed too. Return the judgements by the `id` of their rows.

    `noise` is the typical error at the end of that step.
    """
    known = {
        key: (before, now, operand)
        for key, row in rows.items()
        if (before := history.weights.get((rank, key))) and (now := as_weight(row)) and (operand := operand_of(row))
        if before.bench.shape == now.bench.shape and not operand.deviation.nonfinite_mismatches
    }
    if still := _side_that_stands_still([(before, now) for before, now, _ in known.values()]):
        reason = f"the {still}'s weights are those of the step before, bit for bit, and the other side's have changed"
        return {id(rows[key]): _wrong_update(reason, Evidence.RECORDS) for key, (_, _, x) in known.items() if x.rms}
    updates = {key: _measure_update(*entry) for key, entry in known.items() if entry[2].rms}
    largest = max((update.size for update in updates.values() if update), default=0.0)
    return {
        id(rows[key]): _judge_update(
            known[key][0], known[key][2], update, largest, history.gradient_errors.get(key.name), noise
        )
        for key, update in updates.items()
    }


def _side_that_stands_still(weights: list[tuple[Weight, Weight]]) -> str | None:
    """Name the side whose weights did not change at all while most of the other's did. Rounding cannot do that."""
    target = sum(before.target[2:6] != now.target[2:6] for before, now in weights)
    bench = sum(before.bench[2:6] != now.bench[2:6] for before, now in weights)
    if min(target, bench) or max(target, bench) < max(2, len(weights) / 2):
        return None
    return "bench" if target else "target"


def _judge_update(
    before: Weight, now: Operand, update: _Update | None, largest: float, gradient_error: float | None, noise: float
) -> Judgement:
    own_rounding = MARGIN * rounding(now.dtype, UNSEEN_STEPS) * now.scale
    if update is None:
        return _judge_by_size(before, now, own_rounding, gradient_error, noise)
    allowed = GROSS if gradient_error is None else max(UPDATE_GAIN * gradient_error, MIN_UPDATE_ERROR)
    if update.error is not None and update.error > allowed and (gradient_error is not None or len(now.shape) > 1):
        reason = (
            f"its update is typically {update.error:.1e} off, where the error of its gradient explains {allowed:.1e}"
        )
        return _wrong_update(reason, Evidence.SAMPLES)
    # An element moves by no more than the largest step, even if it goes the opposite way.
    if now.rms > 2 * before.rms + own_rounding + MARGIN * largest:
        return _wrong_update(f"it is {now.rms:.1e} off, and its updates reach only {largest:.1e}", Evidence.SAMPLES)
    return _FOLLOWS_NOISE if now.error > GROSS or (update.error or 0) > GROSS else Judgement(Outcome.EXPLAINED)


def _judge_by_size(
    before: Weight, now: Operand, own_rounding: float, gradient_error: float | None, noise: float
) -> Judgement:
    """Judge an update against the weight's own size, for a dump that has no samples to show the update's."""
    error = max(gradient_error or 0.0, noise)
    passing = own_rounding + MARGIN * (before.rms + min(error, 2 * noise) * now.scale)
    if now.rms <= passing:
        return Judgement(Outcome.EXPLAINED)
    # Adam gives a whole step to each element whose gradient is all rounding. A bias may consist of such steps.
    if len(now.shape) < 2 or error > GROSS or now.rms <= passing + math.sqrt(error) / 10 * now.scale:
        return _FOLLOWS_NOISE
    reason = (
        f"relative error {now.error:.1e}, where the error of its gradient explains {passing / (now.scale or 1):.1e}"
    )
    return _wrong_update(reason, None)


_FOLLOWS_NOISE = Judgement(
    Outcome.EXCUSED, "its gradient may be nothing but rounding, which an optimizer such as Adam turns into a full step"
)


def _wrong_update(reason: str, evidence: Evidence | None) -> Judgement:
    return Judgement(Outcome.FAULT, reason, Kind.UPDATE, evidence, OPTIMIZER_STEP)


def _measure_update(before: Weight, now: Weight, operand: Operand) -> _Update | None:
    tensors = before.target, before.bench, now.target, now.bench
    if not all(tensor.sample for tensor in tensors):
        return None
    import numpy as np

    from msprobe.dump.samples import decode_sample

    samples = [values for values in map(decode_sample, tensors) if values is not None]
    if len(samples) < len(tensors) or not np.isfinite(samples).all():
        return None
    target, bench = samples[2] - samples[0], samples[3] - samples[1]
    moves, steps = np.maximum(np.abs(target), np.abs(bench)), operand.dtype.epsilon * np.abs(samples[3])
    moved = moves > MARGIN * steps
    errors = np.maximum(np.abs(target - bench) - steps, 0)[moved] / moves[moved]
    is_enough = moved.sum() >= min(_MIN_MOVED, len(moves))
    return _Update(float(moves.max()), float(np.median(errors)) if is_enough else None)
