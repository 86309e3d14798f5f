"""Whether a sudden distance between two trainings has the size and the shape of a tie that rounding has tipped."""

import math

import numpy as np

from msprobe.comparison.long_runs.distances import Distances
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.diagnosis.long_runs import tolerances as limit
from msprobe.diagnosis.long_runs.arithmetic import Arithmetic
from msprobe.dump.curves.model import Numbers, Quantity


def may_be_tipped_choice(
    pair: RankPair, arithmetic: Arithmetic, measured: Distances, distances: Numbers, row: int, column: int
) -> bool:
    """A token that goes to another expert changes its own row in every later output, and leaves the others alone."""
    later = distances[column : pair.span(Quantity.OUTPUT).stop]
    return arithmetic.has_choices and float(np.nanmedian(later)) <= _share_of_tipped_rows(pair, measured, row)


def has_few_rows(pair: RankPair, measured: Distances, row: int, column: int) -> bool:
    return _rows_of(pair, measured, row, column) < limit.FEW_ROWS


def may_be_tipped_kink(
    pair: RankPair, arithmetic: Arithmetic, measured: Distances, distances: Numbers, excess: Numbers, row: int
) -> bool:
    """One element's gradient passes a kink on one side only. It reaches every parameter before that kink."""
    span = pair.span(Quantity.GRADIENT)
    beyond = np.flatnonzero(excess[span] > 1) + span.start
    is_first_module = pair.columns[beyond[0]].channel.module == pair.columns[span.stop - 1].channel.module
    if not arithmetic.has_kinks or (stands_alone(pair, distances, excess) and not is_first_module):
        return False
    counts = measured.target.elements[row, pair.span(Quantity.OUTPUT)][:-1]  # no kink lies in the last
    size = limit.TIPPED_ELEMENTS / math.sqrt(counts[counts > 1].min()) if (counts > 1).any() else limit.GROSS
    if arithmetic.has_choices:
        size = max(size, _share_of_tipped_rows(pair, measured, row))
    return bool(np.median(distances[beyond]) <= min(size, limit.LARGEST_TIE))


def stands_alone(pair: RankPair, distances: Numbers, excess: Numbers) -> bool:
    """Say whether one gradient lies far apart, while all others are as close as before."""
    span = pair.span(Quantity.GRADIENT)
    worst = int(excess[span].argmax())
    others = np.delete(excess[span], worst)
    is_far = (
        distances[span][worst] > limit.ALONE * np.nanmedian(np.delete(distances[span], worst)) if len(others) else False
    )
    return bool(is_far and others.max() < max(limit.ONSET, excess[span][worst] / limit.ALONE**2))


def _share_of_tipped_rows(pair: RankPair, measured: Distances, row: int) -> float:
    span = pair.span(Quantity.OUTPUT)
    rows = _rows_of(pair, measured, row, span.start) if span.stop else 1
    return min(limit.TIPPED_ROWS / math.sqrt(max(rows, 1)), limit.LARGEST_TIE)


def _rows_of(pair: RankPair, measured: Distances, row: int, column: int) -> float:
    shape = pair.columns[column].channel.shape
    return float(measured.target.elements[row, column]) / max(shape[-1] if shape else 1, 1)
