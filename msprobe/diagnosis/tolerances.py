"""Every threshold of the diagnosis, with its origin. Errors are relative L2 errors unless stated otherwise.

"Measured" refers to the clean pairs of `tests/benchmarks/verdicts`, which run on a CPU.
"""

import math

from msprobe.core.dtypes import FLOAT32, Dtype
from msprobe.core.statistics.difference import Deviation

# Rounding

# Four epsilons of float8 are 50% or more, at which an output of zeros would pass.
MAX_ROUNDING = 0.06
# Roundings in the accumulator for work whose steps are not known. Devices' transcendental functions are off by a few.
UNSEEN_STEPS = 16.0
# A table of sines, for positions or time steps, has the absolute error of angles that reach into the thousands.
SINE_STEPS = 512.0
# TF32 and HF32 keep 10 or 11 bits of an operand's fraction.
TF32_EPSILON = 2.0**-10

# A call's own error against a reference, in epsilons of its coarsest dtype. One rounding leaves 0.2 of one.

OWN_PRODUCT = 0.8  # correct products measure 0.15 to 0.5, and one that accumulates in bfloat16 measures 1 and more
OWN_FORWARD = 1.5  # a kernel may round several times on its way
OWN_BACKWARD = 3.0  # it also starts from rounded values that its forward saved
OWN_ROW = 2.0  # times these, for the worst row or column
OWN_ELEMENT = 6.0  # and for the worst element
# Below this, inherited noise cannot hide a fault that matters, and a call within its limit is not computed again.
NEGLIGIBLE = 1e-4

# Limits from the error of a call's inputs, where no reference decides.

MARGIN = 4.0  # on the typical error: a row within it passes
CLEAR = 2.0  # on that limit's inherited part: a row beyond it is an error, and one between the two a warning
OPAQUE_GAIN = 1.5  # what a module or an unknown operator typically makes of its inputs' error
SKETCH_SPREAD = 1.75  # two sketches of one error, in other orders of its elements, each vary by 13%
AFTER_A_FAULT = 4.0  # the error that follows a fault is no noise, and calls amplify it in other ways
SPIKE_HEIGHT = 2.0  # the worst of many noisy elements against its neighbours' peak, as a multiple of the L2 limit
GROSS = 0.2  # from here on no limit gives a pass, and a margin excuses nothing
CANCELLED = 0.02  # a sum that comes to less than this share of its terms may be nothing but their rounding
GROSS_GAIN = 0.25  # noise is at right angles to a tensor, so it does not scale the tensor by this much
LARGE_ANGLE_ERROR = 0.01  # radians: more than bfloat16 takes from any angle up to pi

# What the samples of a product prove.

ZERO_GAP = 4.0  # on the error that its inputs explain. A sum that cancels to exactly zero is near zero on both sides
ZERO_SPREAD = 8.0  # the same on the samples' median error, which outlier channels do not move
BIAS_FACTOR = 0.25  # of the bias, by which the results must differ. Rounding it gives an epsilon
BIAS_SHARE = 0.7  # of the samples that must fit that factor. Noise fits a third at most
MIN_BIAS_PLACES = 32  # so that noise reaches that share less than once in 10,000 products

# A module that was given the bench's inputs. "Measured" refers to `tests/benchmarks/smallest_faults.py`.

ISOLATED_ERROR = 2.0  # epsilons, for a module without others inside. Correct ones measure 0.6, and a batch norm 1.2
ISOLATED_GAIN = 0.6  # epsilons, for a factor on the whole result. Correct ones measure 0.3, and a rounded constant 0.5
BETWEEN_GAIN = 1.0  # the same for the code between such modules, which may apply two rounded constants
ISOLATED_NOISE = 3.0  # on the error of a control in memory, which rounds in other places than the target does
MIN_GAIN = 1e-5  # the approximations in a device's float32 kernels may all err to one side
GAIN_SHARE = 0.6  # of a tensor's error, that a factor must account for
GAIN_SIGNIFICANCE = 5.0  # standard errors, for a factor that a sample shows

# Limits from the error of a control. An excess is the target's error over the control's, in the same tensor.
# "Measured" refers here to pretrained language and vision models, in bfloat16, float16 and under autocast.

ONE_ROUNDING = 0.25  # in epsilons, the least noise that is assumed. Rounding to nearest leaves 0.21
MIN_NOISE_ELEMENTS = 256  # the error of a few numbers is a matter of luck: a correct loss measures an excess of 13
CONTROL_EXCESS = 3.0  # on one result, over its inputs' excess. Correct results measure up to 1.7
CONTROL_INPUT_EXCESS = 2.0  # from here on, an input's error is no longer like the control's
LASTING_EXCESS = 1.6  # on the median of many results. Correct runs measure up to 1.2, and 1.41 is possible
LASTING_RESULTS = 48  # several layers, since neighbouring results share most of their error
LASTING_ROWS = 8  # in each of those results. Those of a single token measure a median of up to 1.4
CONTROL_MARGIN = 2.0  # on the control's error, where that is beyond the derived limit
CONTROL_WIDEST = 8.0  # the most by which a control widens a derived limit. It never does so beyond `GROSS`
INDEPENDENT_ERRORS = 0.5  # two correct runs lie 1.4 times their error apart, or 1.0 if they round their weights alike

# Ties

FLIPS_PER_ERROR = 16.0  # the share of values within reach of a threshold, as a multiple of their relative error
SWAPS_PER_ERROR = 3.0  # the same for the best of normal scores, whose lead is a third of their deviation
TIPPED_TOKEN_ERROR = 2.0  # of a token that went to another expert: two unrelated vectors of one length lie 1.4 apart
RARE_TIE = 1e-3  # where fewer tipped tokens than this are expected, a tie must be seen to be believed
MAX_FLIPPED = 0.75  # of all elements

# Differences of form

FORM_ERROR = 0.1  # another way to compute the same thing gives wholly other values in between, not nearly the same
ADDED_EPSILON = 1e-4  # the most that an epsilon may change a sum whose other term carries the loss scale
COLLAPSE = 8.0  # where two such ways meet again the error falls by this factor at once; a fault only fades

# Sums of gradients over micro-batches and ranks, against the sum of their recorded shares

WIDEST_WIRE_ERROR = 2.0**-6  # two epsilons of bfloat16: rounding on the wire leaves less
OTHER_SHARES = 0.05  # no rounding leaves this much, so the sum has shares that were not recorded

# Weights

ONE_CAST = 0.6  # epsilons, for a checkpoint's weight. Rounding to nearest leaves 0.21, and cutting bits off 0.42
TIPPED_SHARE = 2e-3  # of a narrow weight's values, which float32's rounding before the cast may tip the other way
MIN_DRIFT = 1e-5  # between two replicas. Kernels that add in any order may leave less, over many steps
UPDATE_GAIN = 8.0  # the typical element of an update, against the error of its gradient
MIN_UPDATE_ERROR = 2e-4  # a fused Adam computes 1 - 0.999 in float32, which is off by 5e-5


def rounding(dtype: Dtype, steps: float = 1.0) -> float:
    """Return the error of a result in `dtype` after `steps` roundings in the accumulator, which is float32 at least."""
    return min(dtype.epsilon + steps * min(dtype.epsilon, FLOAT32.epsilon), MAX_ROUNDING)


def summation_steps(terms: float) -> float:
    """Errors in a sum add up like a random walk. Two orders of a float32 dot product differ by 0.15 x sqrt(terms)."""
    return 1 + 0.25 * math.sqrt(terms)


def is_one_rounding(error: float, deviation: Deviation, epsilon: float) -> bool:
    """Say whether a relative error and its worst element are no more than storing a result in its dtype explains.

    Each element counts against its own size, since an outlier channel beside it would hide even a column of zeros.
    """
    return error <= epsilon / 2 and (deviation.estimated or deviation.max_relative <= 2 * epsilon)
