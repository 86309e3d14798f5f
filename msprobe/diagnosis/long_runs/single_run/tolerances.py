"""The thresholds for one run alone. `tests/benchmarks/long_runs/single_runs.py` measures what they find."""

# A scaler halves its scale with each skipped step. Megatron's starts at 2**32, so it has reached 1 by then.
MOST_SKIPS_IN_A_ROW = 32
MOST_LAST_SKIPS = 8  # at the end of a run. A scale that has worked before needs one or two
# The scale of a correct run stays within a few halvings of the first at which an update was made.
SCALE_FALL = 1024.0

SHORTEST_PAST = 3  # steps; the limits of a spike widen with the square root of how much the past falls short
RISE_STEPS = 4  # a spike may take so long to build up, without its own start counting as the past
NORM_JUMP = 10.0  # times the highest of the recent steps
PART_JUMP = 2.0  # a further factor unless all gradients together leap as far: in a healthy Llama one reached 11
LEAST_SHARE = 0.5  # of the usual norm of all gradients. Below it, one parameter's spike hardly changes the update
LEVEL_STEPS = 8  # whose mean is the level from which a loss leaps
LOSS_NOISE = 3.0  # times the largest recent rise from one step to the next, which makes 9 sigma of Gaussian noise
LONE_LOSS_NOISE = 10.0  # the same for a leap of one step: outliers among the targets of a regression reached 5
LOSS_RISE = 0.5  # of the level; batches of real text differ by tens of percents
SMALL_LOSS = 0.1  # of its highest mean. A smaller loss has gone to zero, and a smaller rise is no spike
# Where a few hard examples make up the loss, single steps rise by this many times its level, and the next one may be
# far higher. It must then pass the highest loss so far by the second factor, and so must a gradient.
UNEVEN = 1.0
HARD_EXAMPLE_JUMP = 3.0
DROP_BACK = 0.5  # of a leap. A model does not learn that much of harder data in one step
GROSS_JUMP = 10.0  # times the highest so far: more than a change of data explains
CAUSE_JUMP = 3.0  # an output or an update that grows by this much is taken for the cause of a spike
REPLACED = 0.01  # of its norm: how far one bucket of a weight must lie from what the last update left

COLLAPSE = 1e-3  # of the recent mean
COLLAPSE_STEPS = 16  # for which it must last, unless the run ends sooner
LEAST_COLLAPSE_STEPS = 4
STEADY_STEPS = 8  # before a collapse. An expert that the router gives up fades, or comes and goes
STEADY_SHARE = 0.2  # of the recent mean
RATE_FALL = 0.5  # a learning rate that falls further may let the updates of 16-bit weights round to nothing

LEAST_DRIFT = 1e-6  # of the norm; sketches are stored in float32
DRIFT_JUMP = 4.0  # times the largest earlier gap, which kernels that do not repeat their bits widen slowly
GROSS_DRIFT = 1e-3  # of the norm
