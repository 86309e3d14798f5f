"""The JSON for a call's arguments and results, in mindstudio-probe's format, as far as frameworks agree on them."""

import dataclasses
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from msprobe.capture.step import PendingRecord
from msprobe.config.config_json.schema import Slice
from msprobe.core.statistics import sketch
from msprobe.core.statistics.sample import SIZE
from msprobe.dump.write.journal import with_text

_MAX_DEPTH = 32
_SEQUENCES = (list, tuple)
_PLAIN = frozenset({int, float, bool, str})


class ValueTree(ABC):
    tensor_type: ClassVar[type]

    @abstractmethod
    def tensor(self, tensor: Any, row: str, record: PendingRecord) -> Any: ...

    @abstractmethod
    def _describe_other(self, value: Any, row: str, record: PendingRecord) -> dict[str, Any] | None:
        """Describe a value that is no tensor, no plain Python value and no container."""

    def _describe_with_source(self, tensor: Any, row: str, record: PendingRecord) -> Any:
        """Describe a tensor, with its source where the record has sources."""
        leaf = self.tensor(tensor, row, record)
        if record.trace is None:
            return leaf
        # A source is spelled as readers name the row: after its file, or else with `input` for a keyword.
        if type(leaf) is dict and "data_name" in leaf:
            row = leaf["data_name"].rpartition(".")[0]
        elif row.startswith(".kwargs.", len(record.name)):
            row = f"{record.name}.input{row[len(record.name) + len('.kwargs') :]}"
        source, kept_source = record.trace(tensor, row)
        leaf = with_text(leaf, "source", source)
        return with_text(leaf, "kept_source", kept_source) if kept_source else leaf

    def describe(self, value: Any, row: str, record: PendingRecord, enclosing: tuple[int, ...] = ()) -> Any:
        if isinstance(value, self.tensor_type):
            return self._describe_with_source(value, row, record)
        if value is None:
            return None
        if type(value) in _PLAIN:
            return {"type": type(value).__name__, "value": value}
        members = members_of(value)
        if members is None:
            return self._describe_other(value, row, record)
        if len(enclosing) >= _MAX_DEPTH or id(value) in enclosing:
            return None
        enclosing += (id(value),)
        if isinstance(members, _SEQUENCES):
            return [self.describe(item, f"{row}.{index}", record, enclosing) for index, item in enumerate(members)]
        return {str(key): self.describe(item, f"{row}.{key}", record, enclosing) for key, item in members.items()}


def members_of(value: Any) -> Mapping[Any, Any] | list[Any] | tuple[Any, ...] | None:
    """Return a container's items, by name where they have names, or None for anything else."""
    if type(value) in _SEQUENCES:
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):  # a model's output is also a mapping, without its Nones
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, list | tuple | Mapping) and type(value).__name__ != "Size" else None


def instances_in(kind: type, value: Any, depth: int = 0) -> list[Any]:
    """Return the values of one type that nested containers hold."""
    if isinstance(value, kind):
        return [value]
    members = None if value is None or type(value) in _PLAIN or depth >= 8 else members_of(value)
    items = () if members is None else members if isinstance(members, _SEQUENCES) else members.values()
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif item is not None and type(item) not in _PLAIN:
            found += instances_in(kind, item, depth + 1)
    return found


def python_constant(value: Any) -> dict[str, Any] | None:
    match value:
        case slice():
            return {"type": "slice", "value": [_slice_bound(end) for end in (value.start, value.stop, value.step)]}
        case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {"type": type(value).__name__, "value": value.item()}
        case complex():
            return {"type": "complex", "value": [value.real, value.imag]}
    return {"type": "ellipsis", "value": "..."} if value is Ellipsis else None


def fill_in(leaf: dict[str, Any], numbers: sketch.TensorStatistics, element: type, is_wide: bool) -> None:
    """Add statistics to a tensor's JSON. `element` is `float`, `int` or `bool`; floats are wide from 8 bytes up."""
    high, low, mean, norm, nan, positive_inf, negative_inf, masked, lowest, buckets, weighted, lows, sample = numbers
    elements, is_wide = math.prod(leaf["shape"]), is_wide or element is not float
    if element is float:
        leaf["Max"], leaf["Min"], leaf["Mean"], leaf["Norm"] = high, low, mean, norm if leaf["shape"] else mean
    else:
        leaf.update(Max=element(high), Min=element(low))
        if max(high, -low) * elements < 2**63:  # or else the sum may have wrapped around
            leaf["Mean"] = mean
    leaf["nonfinite"] = [nan, positive_inf, negative_inf]
    if masked:
        leaf["masked"] = masked
    if lowest:
        leaf["lowest"] = lowest
    leaf["sketch"] = sketch.encode(buckets, is_wide)
    if elements > SIZE or not sample:
        leaf["weighted"] = sketch.encode(weighted, is_wide)
    if lows:
        leaf["low_places"] = sketch.encode(lows.places, wide=False)
        for key, sums in (("low_values", lows.values), ("half_lowest", lows.half_lowest)):
            if any(sums):
                leaf[key] = sketch.encode(sums, is_wide)
    if sample:
        leaf["sample"] = sample.hex()


def apply_slices(array: Any, slices: Sequence[Slice]) -> Any:
    """Return the part of a tensor or an array that the config's `slice` selects."""
    for cut in slices:
        if -array.ndim <= cut.dim < array.ndim and cut.size in (None, array.shape[cut.dim]):
            array = array[(slice(None),) * (cut.dim % array.ndim) + (slice(cut.begin, cut.end),)]
    return array


def checksum(summary_mode: str, content: memoryview) -> str | int:
    if summary_mode != "xor":
        return f"{zlib.crc32(content):08x}"
    return int(np.bitwise_xor.reduce(np.frombuffer(bytes(content) + bytes(-content.nbytes % 8), np.int64)))


def _slice_bound(end: object) -> int | None:
    return int(end) if isinstance(end, int | np.integer) else None  # reading a tensor would wait for its device
