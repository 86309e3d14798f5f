"""What only one side does: calls of its own, and a narrow dtype in a few places."""

from collections import defaultdict

from msprobe.comparison.judge import dtype_of
from msprobe.comparison.operators import Family, common_name, family_of
from msprobe.comparison.results import CallPair, Row
from msprobe.dump.model import Call, Content, Phase, Role, Tensor


class Detours:
    """The tensors that the target's unmatched calls gave, each with the first such call on its way."""

    def __init__(self) -> None:
        self._starts: dict[tuple[object, object], Call] = {}

    def add(self, call: Call) -> None:
        inputs = [value.content for value in call.values if value.role is Role.INPUT]
        start = next(filter(None, map(self.start_of, inputs)), call)
        unchanged = set(map(_key, inputs))  # a view or a copy is no step on the way
        for value in call.values:
            if value.role is Role.OUTPUT and (key := _key(value.content)) and key not in unchanged:
                self._starts.setdefault(key, start)

    def start_of(self, content: Content) -> Call | None:
        key = _key(content)
        return self._starts.get(key) if key else None


def _key(content: Content) -> tuple[object, object] | None:
    """Extremes recognise a tensor after a reshape. Those of masks and constants are too common for that."""
    if type(content) is not Tensor or {content.max, content.min} <= {None, 0, 1, -1}:
        return None
    return content.max, content.min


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
