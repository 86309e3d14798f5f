"""Which tensors of two monitored runs can be held against each other, element by element."""

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances
from msprobe.dump.curves.model import PASS_QUANTITIES, Quantity


def find_comparable(pair: RankPair, measured: Distances) -> Flags:
    """Mark, by step and column, the tensors that have the same meaning and order of elements on both sides."""
    target, bench = measured.sides
    is_comparable, is_split_alike = np.ones(measured.gaps.shape, bool), _is_split_alike(measured)[:, None]
    for span in map(pair.span, PASS_QUANTITIES):
        # Micro-batches follow each other in a sketch as the rows of one batch do, unless another axis comes first.
        norm_gaps, is_exact = abs(target.norms[:, span] - bench.norms[:, span]), pair.is_exact[span]
        is_far = measured.gaps[:, span] > np.where(is_exact, 0, tolerances.REORDERED * measured.sizes[:, span])
        is_reordered = is_far & (norm_gaps <= np.where(is_exact, 0, tolerances.SAME_NORM * measured.sizes[:, span]))
        is_comparable[:, span] = (target.elements[:, span] == bench.elements[:, span]) & (
            is_split_alike | ~is_reordered
        )
    # Scripts divide by the number of micro-batches and of ranks in different places.
    is_comparable[:, pair.span(Quantity.LOSS)] &= is_split_alike & (pair.rank is not None)
    is_comparable[target.is_skipped | bench.is_skipped, pair.span(Quantity.GRADIENT)] = False
    return is_comparable


def find_routed(pair: RankPair, measured: Distances) -> Flags:
    """Mark the columns of the modules whose share of the tokens varies, as that of an expert does."""
    if (span := pair.span(Quantity.OUTPUT)).stop:
        target, bench = (side.elements[:, span] for side in measured.sides)
        shares, is_split_alike = target / target[:, :1], _is_split_alike(measured)
        varies = (abs(shares - shares[:1]) > 1e-3 * shares).any(0) | (target != bench)[is_split_alike].any(0)
    else:  # then it shows only where a module gets no token in one step, and some in the next
        span = pair.span(Quantity.GRADIENT)
        norms = np.stack([side.norms[:, span] for side in measured.sides])
        varies = ((norms[:, :-1] == 0) & (norms[:, 1:] > 0)).any((0, 1))
    modules = {column.channel.module for column, own in zip(pair.columns[span], varies, strict=True) if own} - {""}
    is_routed = np.array([column.channel.module in modules for column in pair.columns], bool)
    is_routed[pair.span(Quantity.WEIGHT)] = False
    return is_routed


def _is_split_alike(measured: Distances) -> Flags:
    target, bench = measured.target.passes, measured.bench.passes
    is_alike: Flags = (target == bench) | (target * bench == 0)
    return is_alike
