"""How much error rounding explains: the numbers behind every verdict.

A call may hand out `MARGIN x (the error it was handed + the epsilon of its coarsest dtype)`.
"""

import math
from typing import NamedTuple

from msprobe.core.dtypes import FLOAT32, Dtype

MARGIN = 4.0
# A long sum of products averages the errors of its terms, so its own is far more predictable.
CONTRACTION_MARGIN = 2.5
# Four epsilons of float8 are 50% or more, at which an output of zeros would pass.
MAX_ROUNDING = 0.06
# Roundings allowed for work that the dump does not show: inside a module, or in calls that were not recorded.
UNSEEN_STEPS = 16.0
UNSEEN_GAIN = 2.0
# A table of sines, for positions or time steps, has the absolute error of angles that reach into the thousands.
SINE_STEPS = 512.0
# The error that follows a fault is not noise, and calls amplify it in ways that noise is not amplified.
AFTER_A_FAULT = 4.0
# The worst of many noisy elements, against the peak of its neighbours, as a multiple of the relative L2 error.
SPIKE_HEIGHT = 2.0


class Allowance(NamedTuple):
    """The error that one tensor may have. All but `scale` are relative to `scale`."""

    scale: float  # the tensor's RMS, or that of the terms that cancelled in it
    handed: float
    rounding: float
    margin: float = MARGIN
    outlier: float = 0.0  # what a single element may be off by, where the largest error meets the steepest slope

    @property
    def limit(self) -> float:
        return self.margin * (self.handed + self.rounding)


def accumulator_epsilon(dtype: Dtype) -> float:
    """Kernels for narrow dtypes compute in float32."""
    return min(dtype.epsilon, FLOAT32.epsilon)


def rounding(dtype: Dtype, scale: float, steps: float = 1.0) -> float:
    """The relative error of storing a result in `dtype`, after `steps` roundings in the accumulator."""
    # Below its normal range a dtype keeps a fixed absolute step, so small float16 gradients lose most of their bits.
    underflow = dtype.smallest / scale / 2 if scale else 0.0
    return min(dtype.epsilon + steps * accumulator_epsilon(dtype), MAX_ROUNDING) + underflow


def summation_steps(terms: float) -> float:
    """Errors in a sum add up like a random walk. Two orders of a float32 dot product differ by 0.15 x sqrt(terms)."""
    return 1 + 0.25 * math.sqrt(terms)


def drift_ceiling(dtype: Dtype) -> float:
    """Error that grew this large, a little at each call, hides any fault: such rows are not passed."""
    return 0.25 if dtype.epsilon > FLOAT32.epsilon else 0.02
