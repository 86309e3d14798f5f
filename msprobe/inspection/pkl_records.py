"""`pk`: the statistics and stacks of the records whose names start with a prefix."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.dump.frames import Frame, parse_frame
from msprobe.dump.model import Constant, Malformed, Tensor, Value
from msprobe.dump.read.dump_json import attach_stacks, read_dump
from msprobe.formats.pkl import read_records

_BOUNDED = reprlib.Repr()  # a pickle can hold one list twice at each of a hundred levels
_BOUNDED.maxlist = _BOUNDED.maxtuple = 32
_BOUNDED.maxlevel = 2


class Statistics(NamedTuple):
    name: str
    fields: dict[str, str]


class Stack(NamedTuple):
    name: str
    frames: list[tuple[str, ...]]  # file, line, function and code, the innermost first


def look_up(path: Path, prefix: str) -> Iterator[Statistics | Stack]:
    return _from_dump(path, prefix) if path.suffix.lower() == ".json" else _from_pkl(path, prefix)


def _from_pkl(path: Path, prefix: str) -> Iterator[Statistics | Stack]:
    for record in read_records(path):
        match record:
            case [str(name), *_] if not name.startswith(prefix):
                pass
            case [str(name), [*frames]]:
                whole = (frame for frame in frames if type(frame) in (list, tuple) and len(frame) >= 4)
                yield Stack(name, [tuple(map(_text, frame[:4])) for frame in whole])
            case [str(name), _, checksum, dtype, shape, [*numbers], *_]:
                fields = {"dtype": dtype, "shape": shape} | dict(zip(("max", "min", "mean"), numbers, strict=False))
                fields |= {"md5": checksum} if checksum and type(checksum) is str else {}
                yield Statistics(name, {key: _text(value) for key, value in fields.items()})


def _from_dump(path: Path, prefix: str) -> Iterator[Statistics | Stack]:
    dump = read_dump(path)
    attach_stacks(dump)
    for call in dump.calls:
        yield from (_statistics(value) for value in call.values if value.name.startswith(prefix))
        if call.stack and call.name.startswith(prefix):
            frames = (parse_frame(text) or Frame(text, 0, "", "") for text in call.stack)
            yield Stack(call.name, [tuple(map(str, frame)) for frame in frames])
    if dump.damage:
        raise UserError(dump.damage, remedy="the calls ahead of that place were searched")


def _statistics(value: Value) -> Statistics:
    content = value.content
    fields: dict[str, object] = {"value": None}
    if isinstance(content, Tensor):
        fields = {"dtype": content.dtype, "shape": list(content.shape)}
        fields |= {"max": content.max, "min": content.min, "mean": content.mean}
        fields |= {} if content.checksum is None else {"md5": content.checksum}
    elif isinstance(content, Constant | Malformed):
        fields = content._asdict()
    return Statistics(value.name, {key: _text(field) for key, field in fields.items()})


def _text(value: object) -> str:
    return value if isinstance(value, str) else _BOUNDED.repr(value)
