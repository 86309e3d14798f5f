"""Whether the tokens that kept their experts have kept their results. This runs in a worker process."""

from collections.abc import Sequence

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.diagnosis.tolerances import GROSS, MARGIN, OPAQUE_GAIN

_SMALLEST_ERROR = 0.05  # of a token. Below it, steep scores and narrow experts leave too much to chance
_FEWEST_OF_AN_EXPERT = 4  # tokens that are off, before their common expert is suspected


def describe_wrong_tokens(
    errors: Array, given_errors: Array, choices: Sequence[tuple[Array, Array]], epsilon: float, spread: float = 1.0
) -> str | None:
    """Say which tokens are off although both sides chose alike for them, or return None if ties explain all.

    The errors are each token's. `spread` is the factor by which an estimate of them may be too large.
    """
    own, other = (side.reshape(len(errors), -1) for side in choices[-1])
    is_kept = np.all([(target == bench).reshape(len(errors), -1).all(1) for target, bench in choices], axis=0)
    if not is_kept.any():
        return None
    inherited = MARGIN * OPAQUE_GAIN * (np.maximum(given_errors, np.median(given_errors)) + epsilon)
    usual = np.clip(MARGIN * np.median(errors[is_kept]), _SMALLEST_ERROR, GROSS)
    is_off = is_kept & (errors > spread * np.maximum(inherited, usual))

    # Where experts have a capacity, a tipped token pushes one token out of its new expert and lets one into its old.
    for expert in np.unique(other[is_off]):
        has_it = (other == expert).any(1)
        off, kept = (is_off & has_it).sum(), (is_kept & has_it).sum()
        moved = ((own == expert) != (other == expert)).any(1).sum()
        if off >= moved + _FEWEST_OF_AN_EXPERT and 2 * off > kept and 2 * off > is_off.sum():
            return f"{off:,} of the {kept:,} tokens that both sides sent to expert {expert:.0f} are off"
    if is_off.sum() > 2 * (~is_kept).sum():
        return f"{is_off.sum():,} of the {is_kept.sum():,} tokens that both sides sent to the same experts are off"
    return None


def relative_errors(gaps: Array, norms: Array) -> Array:
    """Return each token's error against its norm, or against the usual norm where its experts' results cancel."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(gaps / np.maximum(norms, np.median(norms))))
