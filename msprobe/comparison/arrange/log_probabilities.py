"""How far the two sides' log-probabilities of the next token lie apart. This runs in a worker process."""

from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.shards.lazy_pieces import LogicalTensor
from msprobe.core.statistics.numpy_kernel import Array

_READ_ELEMENTS = 1 << 21


class LogProbabilityGap(NamedTuple):
    tokens: int
    mean: float
    largest: float


def measure_gap(target: LogicalTensor, bench: LogicalTensor, next_ids: Array) -> LogProbabilityGap | None:
    """Measure it from logits of tokens x vocabulary. `next_ids` has -1 for a row whose next token is unknown."""
    tensors, (rows, vocabulary) = (target(), bench()), target.shape
    step, gaps = max(_READ_ELEMENTS // vocabulary, 1), []
    for first in range(0, rows, step):
        ids, box = next_ids[first : first + step], (range(first, min(first + step, rows)), range(vocabulary))
        own, other = (_log_probabilities(tensor.read_box(box).astype(np.float64), ids) for tensor in tensors)
        with np.errstate(invalid="ignore"):
            gaps.append(np.where(own == other, 0, np.abs(own - other))[(ids >= 0) & (ids < vocabulary)])
    found = np.concatenate(gaps)
    return LogProbabilityGap(len(found), float(found.mean()), float(found.max())) if len(found) else None


def _log_probabilities(logits: Array, ids: Array) -> Array:
    with np.errstate(all="ignore"):
        logits -= logits.max(1, keepdims=True)
        chosen: Array = logits[np.arange(len(ids)), ids.clip(0, logits.shape[1] - 1)] - np.log(np.exp(logits).sum(1))
    return chosen
