"""Measuring and checking a group of calls from one reading of each tensor. This runs in a worker process."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from msprobe.comparison.measure.equal_files import content_key
from msprobe.comparison.measure.tensor_pairs import Source, measure_pair, open_side
from msprobe.comparison.results import OwnError
from msprobe.core.dtypes import Dtype, coarser
from msprobe.core.statistics.difference import Deviation, Difference
from msprobe.diagnosis.own_error.bound_calls import Recorded, SideCall
from msprobe.diagnosis.own_error.check import check_result
from msprobe.diagnosis.tolerances import is_one_rounding
from msprobe.dump.model import dtype_of
from msprobe.formats.lazy import LazyTensor, from_array


def check_group(
    checks: Sequence[tuple[Sequence[SideCall], Dtype]], pairs: Sequence[tuple[Source, Source]]
) -> tuple[tuple[tuple[int, OwnError | None], ...], tuple[Difference, ...]]:
    """Return what `check_result` gives for each check, with the check's place, and the difference of each pair.

    A check is left out if its result is among the pairs, and turns out to leave no doubt.
    """
    kept = _KeptTensors()
    differences = tuple(measure_pair(kept.source(target), kept.source(bench)) for target, bench in pairs)
    measured = {tuple(map(content_key, pair)): each for pair, each in zip(pairs, differences, strict=True)}
    own_errors = []
    for place, (sides, dtype) in enumerate(checks):
        result = measured.get(tuple(content_key(side.checked.file) for side in sides if side.checked.file))
        if result is None or _may_be_in_doubt(result.deviation, sides):
            own_errors.append((place, check_result([kept.call(side) for side in sides], dtype)))
    return tuple(own_errors), differences


def _may_be_in_doubt(deviation: Deviation, sides: Sequence[SideCall]) -> bool:
    epsilon = coarser(*(dtype_of(side.checked.tensor) for side in sides)).epsilon
    error = max(deviation.relative_l2, deviation.local)
    return bool(deviation.nonfinite_mismatches) or not is_one_rounding(error, deviation, epsilon)


class _KeptTensors:
    """Tensors that stay in memory once they have been read. Whoever makes the group sees to it that they fit."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, LazyTensor] = {}

    def source(self, source: Source) -> Source:
        return (*source[:4], partial(self._open, source))

    def call(self, side: SideCall) -> SideCall:
        return side._replace(
            arguments={name: self._value(value) for name, value in side.arguments.items()},
            checked=self._value(side.checked),
            gradient=self._value(side.gradient),
            result=self._value(side.result),
        )

    def _value(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._value, value))
        return value._replace(file=self.source(value.file)) if type(value) is Recorded and value.file else value

    def _open(self, source: Source) -> LazyTensor:
        key = content_key(source)
        if key not in self._tensors:
            stored = open_side("", *source).stored
            self._tensors[key] = from_array(stored.read(), stored.dtype)
        return self._tensors[key]
