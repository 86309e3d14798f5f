"""What only one side does: calls of its own, and a narrow dtype in a few places."""

import math
from collections import defaultdict
from collections.abc import Iterable

from msprobe.comparison.judge import dtype_of
from msprobe.comparison.results import CallPair, Row
from msprobe.dump.model import Call, Content, Phase, Role, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of


class Detours:
    """The tensors that one side's unmatched calls gave, each with the first such call on its way."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._starts: dict[str, Call] = {}
        for call in calls:
            self._add(call)

    def _add(self, call: Call) -> None:
        inputs = [value.content for value in call.values if value.role is Role.INPUT]
        start = next(filter(None, map(self.start_of, inputs)), call)
        unchanged = set(map(_key, inputs))  # a view or a copy is no step on the way
        for value in call.values:
            if value.role is Role.OUTPUT and (key := _key(value.content)) and key not in unchanged:
                self._starts.setdefault(key, start)

    def start_of(self, content: Content) -> Call | None:
        key = _key(content)
        return self._starts.get(key) if key else None


def _key(content: Content) -> str | None:
    """Recognises a tensor after a reshape or a transpose, which can change the norm's last digits."""
    if type(content) is not Tensor or content.max is None:
        return None
    return f"{content.max} {content.min} {content.norm or 0:.4g}"


def makes_nan(call: Call) -> bool:
    """From finite inputs."""
    tensors = [(value.role, value.content) for value in call.values if type(value.content) is Tensor]
    sums = [(role is Role.OUTPUT, (tensor.max or 0) - (tensor.min or 0), tensor.max) for role, tensor in tensors]
    return (
        family_of(call.operator) is not Family.UNINITIALIZED
        and any(is_output and highest != highest for is_output, _, highest in sums)
        and all(is_output or math.isfinite(spread) for is_output, spread, _ in sums)
    )


def find_stray_dtypes(calls: list[CallPair]) -> set[int]:
    """The ids of rows where a product is narrower on one side, although most of its kind have one dtype on both.

    Where most differ, the runs were meant to: autocast against float32.
    """
    outputs: defaultdict[tuple[bool, str], list[Row]] = defaultdict(list)
    for pair in calls:
        call = pair.target
        if call.phase is Phase.FORWARD and family_of(call.operator) is Family.CONTRACTION:
            rows = [row for row in pair.rows if row.target.role is Role.OUTPUT]
            outputs[call.is_module, common_name(call.operator)] += rows[:1]
    strays = ((rows, list(filter(_has_two_dtypes, rows))) for rows in outputs.values())
    return {id(row) for rows, odd in strays if 2 * len(odd) < len(rows) for row in odd}


def _has_two_dtypes(row: Row) -> bool:
    target, bench = row.target.content, row.bench and row.bench.content
    return type(target) is Tensor and type(bench) is Tensor and dtype_of(target) != dtype_of(bench)
