"""Weights that several ranks saved: telling shards from replicas, and measuring how far replicas lie apart."""

import math
from contextlib import suppress

from msprobe.comparison.checkpoints.pairs import Named, WeightPairs
from msprobe.comparison.checkpoints.stored_weight import Drift
from msprobe.comparison.measure.rows import MEASURE_PAIR
from msprobe.comparison.measure.tensor_pairs import Source
from msprobe.core.errors import TensorFileError
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.formats.checkpoints.contents import Replica, Weight
from msprobe.formats.checkpoints.pieces import JoinedTensor, concatenated

Drifts = dict[tuple[Replica, ...], Drift]


def join_possible_shards(pairs: WeightPairs) -> None:
    """Join the ranks' tensors of a weight whose split is not known, along the axis that gives its partner's shape.

    If both sides have as many ranks, that compares rank with rank, which is right for shards and for replicas.
    """
    for pair in pairs.paired:
        if not any(each.weight.possible_shards for each in pair) or any(each.fused_name for each in pair):
            continue
        for axis in range(len(pair[0].tensor.shape)):
            with suppress(TensorFileError):
                joined = [concatenated(each.weight.possible_shards or [each.tensor], axis) for each in pair]
                if joined[0].shape == joined[1].shape:
                    pair[:] = map(_as_joined, pair, joined)
                    break


def measure_drifts(weights: list[Weight], side: str, pool: Pool, unreadable: list[str]) -> Drifts:
    """Compare each replica with the first one. Why any could not be compared is added to `unreadable`."""
    compared: list[tuple[tuple[Replica, ...], Replica]] = []
    tasks, drifts = [], Drifts()
    for replicas in dict.fromkeys(weight.replicas for weight in weights if weight.tensor.size):
        for other in replicas[1:]:
            first = replicas[0]
            if other.tensor.shape != first.tensor.shape:
                drifts[replicas] = Drift(math.inf, (other.owner, first.owner))
                continue
            compared.append((replicas, other))
            files = (*other.tensor.files, *first.tensor.files)
            tasks.append(Task((_source(other.tensor), _source(first.tensor)), 2 * first.tensor.size, files))
    for index, result in sorted(pool.run(MEASURE_PAIR, tasks), key=lambda each: each[0]):
        replicas, other = compared[index]
        if isinstance(result, Failure):
            unreadable.append(f"the {side}'s replica in {other.owner} was not compared: {result.reason}")
            continue
        error = math.inf if result.nonfinite_mismatches else result.deviation.relative_l2
        if error > (drifts[replicas].error if replicas in drifts else 0):
            drifts[replicas] = Drift(error, (other.owner, replicas[0].owner))
    return drifts


def _as_joined(named: Named, tensor: JoinedTensor) -> Named:
    return named._replace(weight=Weight(tensor)) if named.weight.possible_shards else named


def _source(tensor: JoinedTensor) -> Source:
    return None, tensor.files[0], tensor.dtype.name, tensor.shape, tensor
