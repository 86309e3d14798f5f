"""The error allowed to one output: what its rule hands on, and its own rounding."""

import math

from msprobe.comparison.sensitivity.backward import BACKWARD_RULES, LINEAR
from msprobe.comparison.sensitivity.forward import (
    FORWARD_RULES,
)
from msprobe.comparison.sensitivity.operands import (
    Application,
    Operand,
    worst_error,
)
from msprobe.comparison.tolerance import (
    SINE_STEPS,
    UNSEEN_GAIN,
    UNSEEN_STEPS,
    Allowance,
    rounding,
    summation_steps,
)
from msprobe.core.dtypes import Dtype
from msprobe.dump.model import Phase
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


def allowance(application: Application, output: Operand, backward: bool) -> Allowance | None:
    """None where the operator is unknown, or the tensors that its rule needs were not recorded."""
    family = family_of(application.call.operator)
    if application.call.phase is Phase.PARAMETER_GRADIENTS:
        return None
    rule = (BACKWARD_RULES if backward else FORWARD_RULES).get(family)
    has_inputs = application.inputs or (backward and family in LINEAR)
    if rule is None or not has_inputs or (backward and not application.gradients):
        return None
    response = rule(application, output)
    scale = max(output.scale, response.terms)
    dtype = coarsest(application, output)
    handed = max(response.relative, response.absolute / scale if scale else 0.0)
    outlier = response.outlier / scale if scale and not output.deviation.estimated else 0.0
    own = rounding(dtype, scale, summation_steps(response.length)) * response.gain
    return Allowance(scale, max(handed, outlier / math.sqrt(output.size) / 2), own, response.margin, outlier)


def unseen_steps(tensor: Operand) -> float:
    may_be_sines = 0.99 < tensor.deviation.peak <= 1 and tensor.scale > 0.5
    return SINE_STEPS if may_be_sines else UNSEEN_STEPS


def opaque_allowance(application: Application, output: Operand, ambient: float) -> Allowance:
    """For work that the dump does not show, whose error may be as large as any seen so far."""
    operands = [*application.inputs, *application.gradients]
    longest = max((max(operand.shape, default=1) for operand in operands), default=1)
    steps = unseen_steps(output) + summation_steps(longest)
    handed = UNSEEN_GAIN * max(worst_error(operands), ambient)
    scale = output.scale
    if application.call.phase is Phase.PARAMETER_GRADIENTS and application.gradients:
        rows, terms = _parameter_gradient_terms(application, output)
        scale, steps = max(scale, terms), steps + summation_steps(rows)
    return Allowance(scale, handed, rounding(coarsest(application, output), scale, steps))


def _parameter_gradient_terms(a: Application, out: Operand) -> tuple[float, float]:
    """A sum over the batch. It can cancel to nothing, as for a bias ahead of a softmax or a batch norm."""
    g = a.gradients[0]
    if len(out.shape) < 2:
        rows = max(g.size / out.size, 1)
        return rows, math.sqrt(rows) * g.scale
    rows = max(g.size / max(out.shape[0] if len(out.shape) > 2 else g.shape[-1] if g.shape else 1, 1), 1)
    is_product = family_of(a.call.operator) is Family.CONTRACTION and a.inputs
    return rows, math.sqrt(rows) * g.scale * a.inputs[0].scale if is_product else 0.0


def coarsest(application: Application, output: Operand) -> Dtype:
    operands = (output, *application.inputs, *application.gradients, *application.results)
    return max((operand.dtype for operand in operands), key=lambda dtype: dtype.epsilon)
