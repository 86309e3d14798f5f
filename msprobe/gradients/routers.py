"""Whether a model may route tokens to experts. The files of `grad_probe` show that only by the parameters' shapes."""

from collections import Counter
from collections.abc import Collection
from itertools import groupby

_MOST_EXPERTS = 0.25  # as a share of the model's width


def may_have_router(shapes: Collection[tuple[int, ...]]) -> bool:
    """Say whether a matrix ahead of the last has an axis as short as a router's, which no other matrix takes in."""
    matrices = [shape for shape in shapes if len(shape) == 2]
    sizes = Counter(size for shape in shapes for size in shape[:2])
    inner_sizes = {rows for rows, _ in matrices} & {columns for _, columns in matrices}  # such as the rank of LoRA
    # An attention's keys and values may be narrow too, but come as two equal matrices in a row.
    lone = [shape for shape, repeats in groupby(matrices[:-1]) if len(list(repeats)) == 1]
    ends = {min(shape) for shape in lone} - inner_sizes
    return any(size <= _MOST_EXPERTS * sizes.most_common(1)[0][0] for size in ends)
