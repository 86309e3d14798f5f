"""Reading a call's tensors, or as much of them as a check needs. This runs in a worker process."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from msprobe.comparison.measure.tensor_pairs import open_side
from msprobe.core.statistics import sample
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.diagnosis.own_error.bound_calls import Recorded
from msprobe.dump.samples import decode_sample
from msprobe.operators.references.reference import NotComputable

Labels = Sequence[Hashable | None]  # one for each axis of a tensor
Chosen = Mapping[Hashable, tuple[int, Array]]  # by label: the length of its axes, and the indices to keep

_CHECKED_ELEMENTS = 1 << 15
_MAX_PART = 1 << 25  # elements, which take eight bytes each


def choose_indices(checked: Sequence[Recorded], can_be_cut: Sequence[bool]) -> dict[int, Array]:
    """Choose, by axis, the indices at which to check a large result: where the sides differ most, and some others."""
    shape = checked[0].tensor.shape
    sizes = list(shape)
    while math.prod(sizes) > _CHECKED_ELEMENTS and (
        axes := [a for a, n in enumerate(sizes) if can_be_cut[a] and n > 2]
    ):
        longest = max(axes, key=sizes.__getitem__)
        sizes[longest] = -(-sizes[longest] // 2)
    if sizes == list(shape):
        return {}
    errors, worst = _errors_by_axis(*checked) if len(checked) == 2 else ([np.zeros(n) for n in shape], shape)
    chosen = {}
    for axis, size in enumerate(sizes):
        if size < shape[axis]:
            spread = np.linspace(shape[axis] - 1, 0, size).astype(np.int64)  # with the last, where tiles end
            wanted = [min(worst[axis], shape[axis] - 1), *np.argsort(-errors[axis])[: size // 4].tolist()]
            chosen[axis] = np.sort(list(dict.fromkeys([*wanted, *spread[::2].tolist(), *spread.tolist()]))[:size])
    return chosen


def read_part(recorded: Recorded, labels: Labels, chosen: Chosen) -> Array:
    """Read a tensor, widened, and keep only the chosen indices of its labelled axes."""
    if recorded.file is None:
        values = _sample(recorded)
        if values.size != math.prod(recorded.tensor.shape):
            raise NotComputable("only a sample of the tensor was recorded")
    else:
        values = open_side("", *recorded.file).stored.read()
    values = values.reshape(recorded.tensor.shape)
    for axis, label in enumerate(labels):
        if label in chosen and values.shape[axis] == chosen[label][0]:  # an axis of size 1 broadcasts
            values = values.take(chosen[label][1], axis)
    if values.size > _MAX_PART:
        raise NotComputable("the tensor is too large")
    return values if values.dtype == bool else values.astype(np.int64 if values.dtype.kind in "iu" else np.float64)


def read_sample(recorded: Recorded) -> Array:
    """Return the 64 elements that line up with those of any tensor that this one broadcasts against."""
    values, shape = _sample(recorded), recorded.tensor.shape
    return values[np.array(sample.sampled_places(shape))] if math.prod(shape) <= sample.SIZE else values


def read_arguments(arguments: Mapping[str, Any], axes: Mapping[str, Labels], chosen: Chosen | None) -> dict[str, Any]:
    """Replace each tensor among a call's arguments by its values. Without `chosen`, these are its sample."""

    def read(value: Any, labels: Labels) -> Any:
        if type(value) is list:
            return [read(item, labels) for item in value]
        if type(value) is not Recorded:
            return value
        return read_sample(value) if chosen is None else read_part(value, labels, chosen)

    return {name: read(value, axes.get(name, ())) for name, value in arguments.items()}


def _sample(recorded: Recorded) -> Array:
    values = decode_sample(recorded.tensor)
    if values is None:
        raise NotComputable("the tensor has no sample")
    return values


def _errors_by_axis(target: Recorded, bench: Recorded) -> tuple[list[Array], Sequence[int]]:
    """Return the relative error at each index of each axis, and the place of the worst element."""
    assert target.file and bench.file
    shape = target.tensor.shape
    width = shape[-1]
    length = max(BLOCK // width, 1) * width
    by_row, by_column, worst, place, done = [], np.zeros((2, width)), -1.0, 0, 0
    for t, b in zip(*(open_side("", *side.file).blocks(length) for side in (target, bench) if side.file), strict=True):
        t, b = t.astype(np.float32).reshape(-1, width), b.astype(np.float32).reshape(-1, width)
        squares = np.stack([(t - b) ** 2, b * b])
        if not np.isfinite(squares).all():  # masks and NaN
            squares = np.where(np.isfinite(squares), squares, np.float32(0))
        by_row.append(squares.sum(2, np.float64))
        by_column += squares.sum(1, np.float64)
        if (peak := squares[0].max()) > worst:
            worst, place = peak, done + int(squares[0].argmax())
        done += t.size
    rows = np.concatenate(by_row, 1).reshape(2, *shape[:-1])
    sums = [np.moveaxis(rows, axis + 1, 1).reshape(2, size, -1).sum(2) for axis, size in enumerate(shape[:-1])]
    errors = [gaps / (np.maximum(sizes, np.median(sizes)) + 1e-300) for gaps, sizes in (*sums, by_column)]
    return errors, [int(index) for index in np.unravel_index(place, shape)]
