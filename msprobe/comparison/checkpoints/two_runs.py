"""Telling the tensors of two runs from one set of weights that was converted."""

from msprobe.comparison.checkpoints.descriptions import Descriptions
from msprobe.comparison.checkpoints.pairs import WeightPairs

TWO_RUNS_NOTE = (
    "most tensors differ, as those of two runs do. Two right trainings drift apart too: "
    "to judge them, watch both with msprobe.pytorch.monitor"
)


def seem_to_be_of_two_runs(pairs: WeightPairs, descriptions: Descriptions) -> bool:
    """Say whether most vectors and most larger tensors have other statistics, though their dtypes are the same.

    The vectors count apart, since merging an adapter or quantizing changes most weights, but no norm or bias.
    """
    differs: dict[bool, list[bool]] = {}
    for target, bench in ((own.tensor for own in pair) for pair in pairs.paired):
        is_alike = (target.dtype, target.shape) == (bench.dtype, bench.shape)
        if not target.dtype.is_exact:
            is_vector = len(target.shape) <= 1
            differs.setdefault(is_vector, []).append(is_alike and descriptions[target] != descriptions[bench])
    return bool(differs) and all(sum(each) > len(each) / 2 for each in differs.values())
