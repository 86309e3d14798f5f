"""Choosing the wrong weights that may only be rearranged or rounded, and having workers find out how."""

import math
from collections import defaultdict
from typing import NamedTuple

from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.measure.rows import source_of
from msprobe.comparison.results import Cause, Kind, Table, Verdict
from msprobe.core.dtypes import coarser
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.diagnosis.tolerances import GROSS
from msprobe.dump.model import Dump, Tensor, Value, dtype_of

_MAX_LOOKALIKES = 4


class Question(NamedTuple):
    """What a worker is asked about a wrong weight. The other weights are the bench's, by name."""

    may_be_reordered: bool
    may_be_rounded: bool
    lookalikes: dict[str, object]  # their statistics are those of the target's weight
    fused_parts: dict[str, object]  # the other parts of its fused weight


def explain_weights(table: Table, target: Dump, bench: Dump, pool: Pool) -> None:
    """Give a pattern to each wrong weight that is transposed, reordered, rounded, or another weight of the bench."""
    causes = [each for each in table.causes if type(each.row.target) is StoredWeight and each.verdict is Verdict.ERROR]
    if not causes:
        return
    weights = [value for call in bench.calls for value in call.values if type(value) is StoredWeight]
    by_shape: defaultdict[tuple[int, ...], list[Value]] = defaultdict(list)
    by_fused_name: defaultdict[str | None, list[Value]] = defaultdict(list)
    for value in weights:
        if type(value.content) is Tensor:
            by_shape[value.content.shape].append(value)
            by_fused_name[value.fused_name].append(value)

    asked: list[Cause] = []
    tasks = []
    for cause in causes:
        own, other = cause.row.target.content, cause.row.bench
        if type(own) is not Tensor or cause.kind not in (None, Kind.SHAPE, Kind.MISSING) or 0 in own.shape:
            continue
        error = cause.row.deviation.relative_l2 if cause.row.deviation else math.inf
        lookalikes = [each for each in by_shape[own.shape] if each is not other and _look_alike(own, each)]
        fused_name = other.fused_name if type(other) is StoredWeight and error > GROSS else None
        parts = [each for each in by_fused_name[fused_name] if each is not other] if fused_name else []
        question = Question(
            other is not None and _look_alike(own, other),
            error < GROSS,
            {each.name: source_of(bench, each) for each in lookalikes[:_MAX_LOOKALIKES]},
            {each.name: source_of(bench, each) for each in parts},
        )
        if any(question):
            asked.append(cause)
            sources = source_of(target, cause.row.target), source_of(bench, other)
            tasks.append(Task((*sources, question), 20 * math.prod(own.shape) * dtype_of(own).size))
    for index, pattern in pool.run("msprobe.diagnosis.checkpoints.rearrangements:explain_weight", tasks):
        if pattern and not isinstance(pattern, Failure):
            cause = asked[index]
            cause.row.reason += f"; {pattern.text}"
            cause.pattern, cause.kind = pattern, cause.kind if cause.kind is Kind.MISSING else pattern.kind


def _look_alike(own: Tensor, value: Value) -> bool:
    """Say whether two tensors have the statistics of the same values, in any order and up to a cast."""
    other = value.content
    if type(other) is not Tensor or math.prod(own.shape) != math.prod(other.shape):
        return False
    epsilon = max(coarser(dtype_of(own), dtype_of(other)).epsilon, 1e-9)
    pairs = (own.max, other.max), (own.min, other.min), (own.norm, other.norm)
    return all(math.isclose(first or 0, second or 0, rel_tol=epsilon, abs_tol=1e-7) for first, second in pairs)
