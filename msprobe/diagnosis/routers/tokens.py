"""Which tokens of a module's result are off, and whether a router's scores say why. This runs in a worker process."""

from collections.abc import Iterator, Sequence

import numpy as np

from msprobe.comparison.measure.tensor_pairs import Source, open_pair
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.diagnosis.routers.kept_tokens import describe_wrong_tokens, relative_errors
from msprobe.diagnosis.tolerances import MARGIN, OPAQUE_GAIN

Pair = tuple[Source, Source]
_MOST_CHOSEN = 16  # experts for one token
_SIZE_FACTOR = 8.0  # between two experts' results. A token that is far smaller has been lost


def count_tipped_tokens(
    result: Pair, given: Pair | None, scores: Pair | None, allowed: float, epsilon: float
) -> int | None:
    """Return how many tokens are off by more than `allowed` and their own input explain, or None if no tie did that.

    A tipped token is off in all its features. Where there are `scores`, they must also rank its experts otherwise.
    Where there are none, it must have kept about its size.
    """
    errors, typical_errors, sizes = _measure_tokens(result)
    is_off = errors > allowed + (MARGIN * OPAQUE_GAIN * _measure_tokens(given)[0] if given else 0)
    if (typical_errors[is_off] < allowed / MARGIN).any():
        return None
    if scores:
        target, bench = (side.stored.read().reshape(len(errors), -1)[is_off] for side in open_pair(*scores))
        is_tipped = _is_one_cut_tipped(target.astype(np.float64), bench.astype(np.float64), epsilon)
    else:
        is_tipped = has_kept_its_size(sizes[is_off])
    return int(is_off.sum()) if is_tipped else None


def check_kept_tokens(result: Pair, given: Pair, choices: Sequence[Pair], epsilon: float) -> str | None:
    """Do as `describe_wrong_tokens` for tensors in files."""
    indices = [(target.stored.read(), bench.stored.read()) for target, bench in (open_pair(*each) for each in choices)]
    return describe_wrong_tokens(_token_errors(result), _token_errors(given), indices, epsilon)


def has_kept_its_size(ratios: Array) -> bool:
    """Say whether each token's two norms are as near to each other as two experts' results are."""
    return bool(((ratios > 1 / _SIZE_FACTOR) & (ratios < _SIZE_FACTOR)).all())


def _token_blocks(pair: Pair) -> Iterator[tuple[Array, Array]]:
    """Yield the target's and the bench's tokens, some at a time."""
    width = pair[1][3][-1]
    for blocks in zip(*(side.blocks(max(BLOCK // width, 1) * width) for side in open_pair(*pair)), strict=True):
        target, bench = (block.astype(np.float64).reshape(-1, width) for block in blocks)
        yield target, bench


def _token_errors(pair: Pair) -> Array:
    with np.errstate(all="ignore"):
        norms = [np.linalg.norm([target - bench, bench], axis=2) for target, bench in _token_blocks(pair)]
    return relative_errors(*np.concatenate(norms, axis=1))


def _measure_tokens(pair: Pair) -> tuple[Array, Array, Array]:
    """Return each token's relative error, that of its median feature, and the ratio of its two norms."""
    whole, typical, sizes = [], [], []
    for target, bench in _token_blocks(pair):
        with np.errstate(all="ignore"):
            gaps, norms = np.abs(target - bench), np.linalg.norm(bench, axis=1)
            whole.append(np.nan_to_num(np.linalg.norm(gaps, axis=1) / norms))
            sizes.append(np.linalg.norm(target, axis=1) / norms)
            typical.append(np.nan_to_num(np.median(gaps, axis=1) / np.median(np.abs(bench), axis=1)))
    return np.concatenate(whole), np.concatenate(typical), np.concatenate(sizes)


def _is_one_cut_tipped(target: Array, bench: Array, epsilon: float) -> bool:
    """Say whether, for some k, each token has other k best experts on the two sides, or a tie for the last place."""
    places = [np.argsort(np.argsort(-side, axis=1), axis=1) for side in (target, bench)]
    ordered = [-np.sort(-side, axis=1) for side in (target, bench)]
    for k in range(1, min(bench.shape[1] - 1, _MOST_CHOSEN) + 1):
        is_tipped = ((places[0] < k) != (places[1] < k)).any(1)
        for side in ordered:  # a softmax in a narrow dtype makes such scores equal
            is_tipped |= side[:, k - 1] - side[:, k] <= epsilon * np.maximum(np.abs(side[:, k]), 1)
        if is_tipped.all():
            return True
    return False
