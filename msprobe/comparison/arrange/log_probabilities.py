"""How far the two sides' log-probabilities of the next token lie apart."""

import math
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.shards.lazy_pieces import LogicalTensor
from msprobe.comparison.arrange.tokens.assign import Tokens
from msprobe.comparison.results import Row, Table
from msprobe.core.pools.pool import Pool, Task
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.text import counted
from msprobe.dump.model import BareValue, Role

_READ_ELEMENTS = 1 << 21
_BYTES_PER_ELEMENT = 80  # for the time limit: NumPy takes as long as the kernel does for so many


class LogProbabilityGap(NamedTuple):
    tokens: int
    mean: float
    largest: float


def describe_log_probabilities(table: Table, tokens: Tokens, pool: Pool) -> list[str]:
    """Return a sentence on them, if the last result is wide enough to hold a score for each token id."""
    results = (row for pair in reversed(table.calls) for row in pair.rows if row.target.role is Role.OUTPUT)
    target, bench = next((both for both in map(_token_matrices, results) if both), (None, None))
    if target is None or target.shape[1] <= tokens.ids.max(initial=0):
        return []
    task = Task((target, bench, tokens.next_ids[target.rows]), _BYTES_PER_ELEMENT * math.prod(target.shape))
    ((_, gap),) = pool.run("msprobe.comparison.arrange.log_probabilities:measure_gap", [task])
    if not isinstance(gap, LogProbabilityGap):
        return []  # the row of the logits reports a file that cannot be read
    count = counted(gap.tokens, "token")
    return [f"the log-probabilities of {count} differ by {gap.mean:.1e} on average, and by at most {gap.largest:.1e}"]


def measure_gap(target: LogicalTensor, bench: LogicalTensor, next_ids: Array) -> LogProbabilityGap | None:
    """In a worker, measure it from logits of tokens x vocabulary. `next_ids` has -1 where none is known."""
    tensors, (rows, vocabulary) = (target(), bench()), target.shape
    step, gaps = max(_READ_ELEMENTS // vocabulary, 1), []
    for first in range(0, rows, step):
        ids, box = next_ids[first : first + step], (range(first, min(first + step, rows)), range(vocabulary))
        own, other = (_log_probabilities(tensor.read_box(box).astype(np.float64), ids) for tensor in tensors)
        with np.errstate(invalid="ignore"):
            gaps.append(np.where(own == other, 0, np.abs(own - other))[(ids >= 0) & (ids < vocabulary)])
    found = np.concatenate(gaps)
    return LogProbabilityGap(len(found), float(found.mean()), float(found.max())) if len(found) else None


def _token_matrices(row: Row) -> tuple[LogicalTensor, LogicalTensor] | None:
    target, bench = (value.opener if isinstance(value, BareValue) else None for value in (row.target, row.bench))
    if isinstance(target, LogicalTensor) and isinstance(bench, LogicalTensor) and len(target.shape) == 2:
        return target, bench
    return None


def _log_probabilities(logits: Array, ids: Array) -> Array:
    with np.errstate(all="ignore"):
        logits -= logits.max(1, keepdims=True)
        chosen: Array = logits[np.arange(len(ids)), ids.clip(0, logits.shape[1] - 1)] - np.log(np.exp(logits).sum(1))
    return chosen
