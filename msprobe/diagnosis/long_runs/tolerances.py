"""Every threshold for two monitored runs, with its origin. Distances are relative L2 errors.

"Measured" refers to the clean pairs of `tests/benchmarks/long_runs`, which run on a CPU.
"""

# Limits from a tensor's own past

JUMP = 4.0  # on its highest distance in the window. Measured: up to 2.8, apart from ties
JUMP_OF_NORMS = 8.0  # the same where only norms were kept: their difference is one number, and varies more
SHORTEST_PAST = 3  # steps. With fewer, the limits for a first step apply too
CLEAR = 1.5  # on a parameter's limit: between the two, its distance is a warning
FEW_ELEMENTS = 4.0  # over the root of a parameter's elements, a factor on its limit. A scalar measures 1.1 without it
NEGLIGIBLE = 1e-4  # no limit is lower. Correct runs in float32 stay near 1e-6
EXACT = 1e-30  # the limit of integers
LEAST_OUTPUT = 2.0  # epsilons, since runs that agreed to the bit may begin to round differently at any step
LEAST_GRADIENT = 4.0
LEAP = 1.5  # a distance that grows by this factor in one step has no past to go by
GROWTH_STEPS = 4  # whose growth is multiplied, and widens the limits. Unstable runs measure 2 to 30 in each step
MOST_GROWTH = 100.0
WEIGHTS_GAIN = 30.0  # what a model may make of a new difference in its weights
SMALL_OUTPUT = 10.0  # times that, for an output after the weights first differ. Measured: up to 5
DRIFTED = 0.08  # the typical gradient's mean distance at which its limit comes to 0.5, and gives no pass
UNRELATED = 0.2  # that at which correct runs may leap apart at any step, so that distances are not judged

# Single gradients that break their records

RECORD_STEPS = 256
LEAST_RECORD = 1.7  # of a gradient's distance over its usual one. The error of the sketches alone reaches this
BEYOND_RECORD = 1.45  # in distance and in norm. Measured: up to 1.2 in the lesser of the two
LEAST_OUTLIER = 0.01  # a smaller distance is left to the usual limits
STEADY_ELEMENTS = 1024  # smaller gradients measure 1.8 in their distance

# Limits for a first step

FIRST_GAIN = 5.0  # on the highest distance among the tensors that the step computed earlier
FIRST_OUTPUT = 4.0  # epsilons
FIRST_LOSS = 2.0
FIRST_GRADIENT = 8.0  # on the outputs' distance, or on one epsilon
LEAST_FIRST_OUTPUT = 2e-4  # in float32, a norm or a softmax may amplify rounding. A cast to bfloat16 gives 2e-3
LEAST_FIRST_GRADIENT = 2e-3
MOSTLY_CANCELLED = 10.0  # a gradient this much smaller than the typical one says nothing about those after it

# Limits of an update

STATE_GAIN = 4.0  # on the gradient's distance. A square doubles it, and the two sketches each vary by 20%
FIRST_UPDATE = 5.0  # on the root of that distance, since Adam's first update is the gradient's sign
FLIPPED = 8.0  # the root of the squares that a few elements add by moving the other way, in steps of one element
SKETCH_ERROR = 1e-6  # of the weights' norm: an update is the difference of two sketches, each off by 2e-7 on a device
PARALLEL = 0.97  # a cosine that two unrelated sketches reach once in 100 million
GAIN_NOISE = 2.0  # on the typical gradient's distance, for a factor that all gradients share
LARGEST_LOGIT_ERROR = 3.0  # times their typical one, in the few samples that count. Measured: up to 2.3
UNSEEN_LOGITS = 4.0  # their usual size, by which a softmax multiplies a distance where no output is watched
GAIN_SPREAD = 2.0  # on the error of such a factor, as the sketches of the updates estimate it

# Where a difference begins, and what it looks like

ONSET = 0.6  # of its limit: a tensor this far apart is taken as the beginning, if a later one is beyond its own
ONSET_SHARE = 0.25  # unless that later one is so much farther that this share of it is not reached
SCALE_SHARE = 0.6  # of a tensor's distance, that a factor must account for
MANY_ELEMENTS = 256  # for that to mean anything
LEAST_EFFECT = 0.05  # of an output's distance, that the typical gradient shows if the output reaches the loss
ALONE = 4.0  # times the typical gradient's distance
SAME_NORM = 0.02  # norms this close, with sketches far apart, are those of the same values in another order
REORDERED = 0.2
UNEXPLAINED = 0.3  # of a difference, the most that may be left if the last gradients are to explain it
NOISY_SHARE = 0.1  # of the gradients, the most that are mere noise
OTHER_LOSS = 8.0  # on the loss's limit, for a warning where the gradients agree

# Ties

TIPPED_ELEMENTS = 4.0  # over the root of a sample's elements: once the loss is low, one sample may make the gradient
TIPPED_ROWS = 4.0  # over the root of the rows: four tokens, each of which may end up twice its length away
TIPPED_GRADIENT = 2.0  # times that, since a router learns most from the tokens that are close to a tie
OUTPUTS_AFTER_A_CHOICE = 3  # in which it may first pass a limit: those of the experts, of a shared one, and a norm
LEAST_TURN = 0.25  # of a gradient's distance, the least that a tipped kink leaves once the norms are made equal
LARGEST_TIE = 0.5
AFTER_A_TIE = 2  # steps that it may affect before the tensors' past shows it
TIPPED_OVERFLOW = 3e-3  # the gradients' distance from which one overflow in a hundred happens on one side only
SCALES_APART = 8.0  # loss scales that lie this far apart are no matter of luck

# Changes that one side makes by itself

CHANGED_WEIGHTS = 1e-5  # the sketches of equal weights differ by 1e-7
ONLY_HERE = 16.0  # times the other side's change
LEAST_SHRINKING = 1e-3  # of the typical matrix, over all steps so far
STRAY_MOMENTUM = 1e-4  # of its norm. Rounding gives 1e-7 in float32, 3e-4 in float16, and 2e-3 in bfloat16
UNDERFLOWING = 1e-20  # below this norm, one device may flush elements to zero that another keeps
LOST_STATE = 3.0  # a mean of squares falls by no more than its beta in one step
