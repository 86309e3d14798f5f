"""The angle between two gradients, as far as the files of `grad_probe` show it."""

import math

import numpy as np

from msprobe.gradients.gradient_pairs import GradientPair

_NOISY_SIGNS = 0.2  # of a bias: the key's third of a fused one is such noise, and half of those signs differ
_MOST_HIDDEN = 20.0  # an angle over the largest error of a `Summary`. A maximum lies some five deviations from zero
_LEAST_SIMILARITY = 0.85  # that elements near zero explain. Unstable runs measure 0.94
_LEAST_DOUBT = 0.03  # the part of an angle that only the signs show. bfloat16 explains this much anyway


def estimate_angle(pair: GradientPair) -> float:
    # The extremes show an angle at which no sign flips yet. One may lie near zero, so the smaller error counts.
    of_norm, *of_extremes = pair.errors
    least = min(abs(error - of_norm) for error in of_extremes)
    return float(np.fmax(np.fmin(_angle_from_signs(pair), _largest_angle(pair)), least))


def only_signs_differ(pair: GradientPair) -> bool:
    """Say whether the signs show an angle that `estimate_angle` leaves out, since nothing else has moved."""
    return _angle_from_signs(pair) > 2 * _largest_angle(pair) + _LEAST_DOUBT


def _angle_from_signs(pair: GradientPair) -> float:
    """Two vectors at an angle of x differ in the share x / pi of their signs."""
    # In a small tensor that count is a matter of luck, so one flip and two standard deviations are taken off.
    count = max(math.prod(pair.shape), 1)
    by_chance = 1 + 2 * math.sqrt(pair.flipped * pair.similarity) + (_NOISY_SIGNS * count if len(pair.shape) < 2 else 0)
    return math.pi * max(pair.flipped - by_chance, 0) / count


def _largest_angle(pair: GradientPair) -> float:
    """Return what the norm and the extremes allow, or NaN. In a gradient of low rank, whole rows near zero may flip."""
    return _MOST_HIDDEN * float(abs(pair.errors).max()) if pair.similarity > _LEAST_SIMILARITY else math.nan
