"""The error to expect of one tensor, given the calls before it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprobe.comparison.lineage import Lineage, Trace
from msprobe.comparison.sensitivity.allowances import allowance, opaque_allowance, unseen_steps
from msprobe.comparison.sensitivity.backward import flip_error
from msprobe.comparison.sensitivity.operands import Application, Operand
from msprobe.comparison.tolerance import MARGIN, SPIKE_HEIGHT, UNSEEN_GAIN, UNSEEN_STEPS, Allowance, rounding
from msprobe.dump.model import Call, Phase
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

_SPIKY_GRADIENTS = (Family.KINK, Family.SELECTION, Family.OPAQUE)


class Handed(NamedTuple):
    """The traces of what a call took. A backward call also depends on its forward's tensors."""

    inputs: Sequence[Trace] = ()
    gradients: Sequence[Trace] = ()
    results: Sequence[Trace] = ()

    def traces(self) -> list[Trace]:
        return [*self.inputs, *self.gradients, *self.results]


class Expectation(NamedTuple):
    allowance: Allowance
    spike: float  # the limit for one element, against the values around it
    sees_all: bool  # false where work that the dump does not show lies between the inputs and this tensor
    discount: float = 1.0  # below 1 where an input is nothing but noise, and its relative error means little


def expect_output(call: Call, handed: Handed, output: Operand, lineage: Lineage) -> Expectation:
    noise = lineage.ambient if output.deviation.is_partial else 0.0
    inputs, gradients, results = ([t.operand.at_least(noise) for t in part if t.operand] for part in handed)
    application = Application(call, inputs, gradients, results)
    is_backward = call.phase is not Phase.FORWARD
    known = allowance(application, output, is_backward)
    limit = known or opaque_allowance(application, output, lineage.ambient)

    traces = [trace for trace in handed.traces() if trace.operand]
    raw = max((trace.operand.error for trace in traces if trace.operand), default=0.0)
    level = max((trace.level for trace in traces), default=0.0)
    discount = min(1.0, max(level, lineage.ambient) / raw) if raw else 1.0

    if is_backward and family_of(call.operator) in _SPIKY_GRADIENTS:
        return Expectation(limit, math.inf, known is not None, discount)
    spikes = [x.deviation.spike for x in (*inputs, *gradients, *results)]
    handed_spike = max([*spikes, 0.0 if known else lineage.ambient_spike])
    gain = max(1.0, limit.handed / raw) if raw else 1.0
    spike = max(SPIKE_HEIGHT * limit.limit + limit.margin * gain * handed_spike, limit.outlier)
    return Expectation(limit, spike, known is not None, discount)


def expect_stranger(tensor: Operand, lineage: Lineage, sign_flips: int = 0) -> Expectation:
    """For a tensor that no recorded call gave. `sign_flips`: of the forward tensor, if this is a gradient."""
    handed = UNSEEN_GAIN * lineage.ambient + flip_error(tensor, sign_flips) / (tensor.scale or math.inf)
    limit = Allowance(tensor.scale, handed, rounding(tensor.dtype, tensor.scale, unseen_steps(tensor)))
    spike = SPIKE_HEIGHT * limit.limit + MARGIN * UNSEEN_GAIN * lineage.ambient_spike
    return Expectation(limit, math.inf if sign_flips else spike, sees_all=False)


def expect_weight(tensor: Operand, drift: float) -> Expectation:
    """Weights are loaded, at most after some conversion. `drift`: what optimizer steps may have added since."""
    limit = Allowance(tensor.scale, UNSEEN_GAIN * drift, rounding(tensor.dtype, tensor.scale, UNSEEN_STEPS))
    return Expectation(limit, math.inf if drift else SPIKE_HEIGHT * limit.limit, sees_all=True)


def explain(operand: Operand, expected: Expectation, is_spike: bool) -> str:
    deviation, limit = operand.deviation, expected.allowance
    if is_spike:
        return (
            f"an element is off by {deviation.spike:.1e} of the values around it, "
            f"where rounding explains {expected.spike:.1e}"
        )
    if not operand.scale:
        return f"the bench is all zeros, and the target reaches {deviation.max_abs:.1e}"
    source = "sketches" if deviation.sketched else "statistics"
    size = f"{source} show a relative error of" if deviation.estimated else "relative error"
    allowed = limit.limit * limit.scale / operand.scale
    return f"{size} {deviation.relative_l2:.1e}, where rounding in {operand.dtype.name} explains {allowed:.1e}"
