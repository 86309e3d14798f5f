"""A recorded tensor times a factor: its statistics, its sketches, its sample and its file."""

import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msprobe.comparison.measure.rows import source_of
from msprobe.comparison.measure.sampled import sample_of
from msprobe.core.dtypes import FLOAT32, FLOAT64
from msprobe.core.statistics import sample, sketch
from msprobe.dump.model import BareValue, Constant, Dump, Sketch, Tensor, Value, dtype_of

if TYPE_CHECKING:
    from msprobe.comparison.measure.tensor_pairs import Source
    from msprobe.formats.lazy import Readable


class Rescaler:
    """Gives the values of one dump times `factor`. They must hold no mask, as their low values count as data."""

    def __init__(self, dump: Dump, factor: float) -> None:
        self._dump, self._factor = dump, factor
        self._known: dict[Tensor, Tensor] = {}  # so that equal descriptions stay one object

    def __call__(self, value: Value) -> Value:
        if type(value.content) is Constant and isinstance(value.content.value, int | float):
            return Value(value.name, value.slot, value.role, Constant("float", value.content.value * self._factor))
        tensor = value.content
        if type(tensor) is not Tensor or dtype_of(tensor).kind != "float":
            return value
        if tensor not in self._known:
            self._known[tensor] = _scaled_description(tensor, self._factor)
        fields = value.name, value.slot, value.role, self._known[tensor], value.file, value.source, value.kept_source
        if self._factor == 1 or (source := source_of(self._dump, value)) is None:
            return Value(*fields)
        return BareValue(*fields, opener=ScaledFile(source, self._factor))


@dataclass(frozen=True, slots=True)
class ScaledFile:
    """Opens a tensor file, and multiplies whatever is read from it."""

    source: "Source"
    factor: float

    @property
    def files(self) -> list[str]:
        return [os.path.join(self.source[0] or "", self.source[1])]

    def __call__(self) -> "Readable":
        from msprobe.comparison.measure.tensor_pairs import open_side
        from msprobe.formats.lazy import LazyTensor

        stored = open_side("dump", *self.source).stored
        wide = FLOAT64 if stored.dtype.size == 8 else FLOAT32
        # A product in a narrow dtype could overflow, and the wider copy takes as much room as two elements.
        return LazyTensor(
            wide, stored.shape, lambda box: stored.read_box(box).astype(wide.name) * self.factor, spread=2
        )


def _scaled_description(tensor: Tensor, factor: float) -> Tensor:
    statistics = tensor.max, tensor.min, tensor.mean, tensor.norm
    high, low, mean, norm = (None if each is None else each * factor for each in statistics)
    count, dtype = math.prod(tensor.shape), dtype_of(tensor)
    values = sample_of(tensor)
    return tensor._replace(
        max=high,
        min=low,
        mean=mean,
        norm=norm,
        sketch=tensor.sketch and _scaled_sketch(tensor.sketch, count, factor),
        sample=sample.sample_text([value * factor for value in values], dtype) if values else None,
    )


def _scaled_sketch(own: Sketch, count: int, factor: float) -> Sketch | None:
    """Put the low values back among the others, since which of them are low depends on the scale."""
    try:
        parts = [sketch.decode(text, count) for text in (own.text, own.low_values, own.half_lowest) if text]
        weighted = sketch.decode(own.weighted, sketch.WEIGHTED_SUMS) if own.weighted and not own.masked else None
    except ValueError:  # a damaged sketch
        return None
    return Sketch(
        sketch.encode([factor * sum(bucket) for bucket in zip(*parts, strict=True)], wide=True),
        own.nan,
        own.positive_inf,
        own.negative_inf,
        masked=0,
        weighted=sketch.encode([factor * each for each in weighted], wide=True) if weighted else None,
    )
