"""NumPy's basic slices, such as `[0, 2:5, ..., ::-1]`, from text that is never evaluated."""

import re

from msprobe.core.errors import UserError
from msprobe.formats.lazy import Readable, sliced, with_unit_axes

_INDEX = r"\s*([-+]?[0-9]{1,18})?\s*"
_PART = re.compile(rf"{_INDEX}(?:(:){_INDEX}(?::{_INDEX})?)?")
_REMEDY = "write it as NumPy does: [0, 2:5, ..., ::-1]"


def apply_subscript(tensor: Readable, text: str) -> Readable:
    parts = [part.strip() for part in text.strip().removeprefix("[").removesuffix("]").rstrip(", ").split(",")]
    spare = len(tensor.shape) - sum(part != "..." for part in parts)
    if parts.count("...") > 1 or spare < 0:
        raise UserError(f"the slice {text} does not fit shape {list(tensor.shape)}", _REMEDY)
    place = parts.index("...") if "..." in parts else len(parts)
    parts[place : place + 1] = [":"] * spare
    axes = [_parse_axis(part, axis, size) for axis, (part, size) in enumerate(zip(parts, tensor.shape, strict=True))]
    box = tuple(indices if isinstance(indices, range) else range(indices, indices + 1) for indices in axes)
    return with_unit_axes(sliced(tensor, box), tuple(len(indices) for indices in axes if isinstance(indices, range)))


def _parse_axis(part: str, axis: int, size: int) -> range | int:
    match = _PART.fullmatch(part) if part else None
    start, stop, step = (None if not (match and match[group]) else int(match[group]) for group in (1, 3, 4))
    if match is None or step == 0:
        raise UserError(f"{part!r} is neither an index nor a slice", _REMEDY)
    if match[2]:
        return range(size)[start:stop:step]
    if start is None or not -size <= start < size:
        raise UserError(f"axis {axis} has {size:,} elements, and no index {start}", remedy="count from 0")
    return start % size
