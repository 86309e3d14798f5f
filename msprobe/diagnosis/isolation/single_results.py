"""Judging one result by itself, for a caller that holds two models in memory and can measure the noise if need be."""

import math
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import CallPair, Evidence, Kind, Row, Table, Verdict
from msprobe.core.dtypes import Dtype
from msprobe.core.statistics.difference import Deviation
from msprobe.diagnosis import tolerances
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.isolation.gain import find_gain
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.propagation import CarriedError, diagnose_table
from msprobe.diagnosis.tolerances import (
    CLEAR,
    GROSS,
    ISOLATED_GAIN,
    ISOLATED_NOISE,
    MARGIN,
    MIN_GAIN,
    NEGLIGIBLE,
    UNSEEN_STEPS,
)
from msprobe.dump.model import Call, Dump, InnerCalls, Mode, Phase, Role, Tensor, Value

_EQUAL = Deviation(rms=0.0, scale=1.0, peak=1.0, max_abs=0.0, max_relative=0.0, differing=0)


class Precision(NamedTuple):
    """How exactly a call can compute."""

    dtype: Dtype  # the coarsest of its tensors
    length: int  # of their longest axis, along which it may sum
    has_tf32: bool


class Ruling(NamedTuple):
    """What becomes of one row."""

    verdict: Verdict = Verdict.PASS
    reason: str = ""
    allowed: float | None = None
    kind: Kind | None = None
    rule: str = ""
    evidence: Evidence = Evidence.TENSORS


def judge_result(row: Row, precision: Precision, inner_calls: int | None = None) -> Ruling:
    """Judge a result from equal inputs: that of an isolated call, or else that of `inner_calls` calls in a row."""
    if row.deviation and not (row.deviation.differing or row.deviation.nonfinite_mismatches):
        return Ruling()
    given = Value("input.0", "input.0", Role.INPUT, Tensor(precision.dtype.name, (precision.length,)))
    values = [Value("output.0", "output.0", Role.OUTPUT, side.content) for side in (row.target, row.bench) if side]
    own = Row(values[0], values[1], row.difference, row.deviation)
    inner = None if inner_calls is None else InnerCalls(inner_calls, precision.dtype)
    calls = [
        Call("Module.m.forward.0", "Module.m", 0, Phase.FORWARD, [given, value], inner=inner, is_isolated=not inner)
        for value in values
    ]
    pair = CallPair(calls[0], calls[1], [Row(given, given, deviation=_EQUAL), own], [])
    table = Table(Place(None, None), None, None, Mode.TENSOR, [pair])
    dump = Dump(Path(), Mode.TENSOR, [], Path(), environment={"cuda.matmul.allow_tf32": True})
    diagnose_table(Sides(table, (dump, dump) if precision.has_tf32 else None), CarriedError(), None)
    if cause := own.cause:
        return Ruling(own.verdict, own.reason, own.allowed, cause.kind, cause.rule, cause.evidence)
    return Ruling(own.verdict, own.reason, own.allowed)


def judge_weight(row: Row, precision: Precision) -> Ruling:
    """Judge a parameter or a buffer, whose two sides should differ by a cast at most."""
    ruling, operand = judge_result(row, precision), operand_of(row)
    if operand is None or operand.deviation.nonfinite_mismatches:
        return ruling._replace(kind=Kind.WEIGHTS)
    allowed = max(operand.dtype.epsilon / 2, NEGLIGIBLE)
    if ruling.verdict is Verdict.PASS and operand.rms <= allowed * operand.scale + operand.dtype.smallest:
        return Ruling(allowed=allowed)
    reason = f"relative error {operand.deviation.relative_l2:.1e}, which no cast to {operand.dtype.name} explains"
    return Ruling(Verdict.ERROR, reason, min(allowed, ruling.allowed or allowed), Kind.WEIGHTS, "other_weights")


def judge_by_noise(row: Row, ruling: Ruling, noise: Deviation, precision: Precision, is_sum: bool) -> Ruling:
    """Judge a doubtful result again, by the error that rounding alone gave the same tensor of the bench.

    `is_sum` says that it is a gradient or a running statistic, whose terms may cancel.
    """
    deviation, operand = row.deviation, operand_of(row)
    if deviation is None or deviation.nonfinite_mismatches or noise.nonfinite_mismatches:
        return ruling
    if operand is None:
        if noise.differing and deviation.differing <= ISOLATED_NOISE * (noise.differing + 1):
            return Ruling(Verdict.WARNING, f"{ruling.reason}, as when rounding tips a tie", rule="tipped_by_rounding")
        return ruling
    # The error of a few numbers is a matter of luck, and in a sum one element that cancels may hold all of it.
    count = operand.size * (deviation.rms / deviation.max_abs) ** 2 if is_sum and deviation.max_abs else operand.size
    margin = ISOLATED_NOISE * (1 + MARGIN / math.sqrt(count))
    measured = f"rounding alone moves the bench's by {noise.relative_l2:.1e}"
    failed = ruling._replace(verdict=Verdict.ERROR, reason=f"{ruling.reason}; {measured}")
    if ruling.verdict is Verdict.WARNING:
        failed = failed._replace(reason=f"relative error {deviation.relative_l2:.1e}; {measured}", rule="beyond_limit")
    unit = tolerances.rounding(precision.dtype, UNSEEN_STEPS)
    if deviation.rms > margin * noise.rms or deviation.spike > MARGIN * margin * max(noise.spike, unit):
        return failed
    if (
        is_sum and noise.relative_l2 >= CLEAR * GROSS
    ):  # as the gradient of the keys' bias, which is zero but for rounding
        return Ruling(reason="its terms cancel, so that nothing but rounding is left on either side")
    gain = max(ISOLATED_GAIN * unit, MIN_GAIN) + CLEAR * abs(noise.gain - 1) + noise.relative_l2 / MARGIN
    if find_gain(row, operand, unit, gain + (CLEAR * 2.0**-10 if precision.has_tf32 else 0)):
        return failed
    if max(deviation.relative_l2, 0.0 if is_sum else noise.relative_l2) >= GROSS:
        return Ruling(Verdict.WARNING, f"not decided: relative error {deviation.relative_l2:.1e}, and {measured}")
    return Ruling(reason=f"within rounding: {measured}", allowed=min(margin * noise.relative_l2, GROSS))


def judge_free_output(row: Row, noise: Deviation | None, may_miss_ties: bool) -> Ruling:
    """Judge an output at which the free runs end apart, although every module passes by itself.

    `noise` is the error that rounding alone gave the bench's, in a free run.
    """
    operand = operand_of(row)
    assert operand is not None
    error = operand.deviation.relative_l2
    reason = f"relative error {error:.1e}"
    if noise is None or noise.nonfinite_mismatches:
        return Ruling(Verdict.ERROR if error >= GROSS else Verdict.WARNING, reason)
    reason += f", and rounding alone moves the bench's by {noise.relative_l2:.1e}"
    # A gross error needs less proof, as it does everywhere.
    margin = ISOLATED_NOISE * (1 if error >= GROSS else CLEAR * (1 + MARGIN / math.sqrt(operand.size)))
    if operand.deviation.rms <= margin * noise.rms:
        return Ruling(Verdict.WARNING, reason)
    if may_miss_ties and error < GROSS:
        return Ruling(Verdict.WARNING, f"{reason}, unless it tips a tie")
    return Ruling(Verdict.ERROR, reason, rule="beyond_limit")
