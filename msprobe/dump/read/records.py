"""From the JSON record of one call to a `Call` with a flat list of values."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from msprobe.dump.model import Call, Constant, Content, Malformed, Phase, Role, Sketch, Statistic, Tensor, Value
from msprobe.dump.names import is_plain_file_name, parse_call_name

try:
    from msprobe.dump.read._values import add_sections
except ImportError:
    IS_COMPILED = False
else:
    IS_COMPILED = True

MAX_NESTING = 450  # mindstudio-probe records 400 levels at most

# In the order of the table's rows: the record's key, the word in row names, the role.
_SECTIONS = (
    ("input_args", "input", Role.INPUT),
    ("input", "input", Role.INPUT),
    ("input_kwargs", "input", Role.INPUT),
    ("parameters", "parameters", Role.PARAMETER),
    ("buffers", "buffers", Role.PARAMETER),
    ("output", "output", Role.OUTPUT),
    ("changed_buffers", "output.buffers", Role.OUTPUT),
)
_HAS_SECTIONS = (Phase.FORWARD, Phase.BACKWARD)
_SECTION_KEYS = frozenset(key for key, _, _ in _SECTIONS)
_MARKS = frozenset({"is_recompute", "is_compiled", "unlike_original", "is_isolated", "not_isolated"})


class Shortcut(NamedTuple):
    """What the C code shares with a `RecordReader`. It reads these fields by their position."""

    sections: tuple[tuple[str, str, Role], ...]
    add: Callable[[Call, str, Role, Any, int], None]
    slots: "_Slots"
    tensors: dict[tuple[Any, ...], Tensor | Malformed]
    tensor_types: set[str]
    value_type: type[Value] = Value
    tensor_type: type[Tensor] = Tensor


class RecordReader:
    """Reads the records of one dump. Most tensors appear several times, and each is checked and kept once."""

    def __init__(self, on_tensor: Callable[[Value, dict[str, Any]], None] | None = None) -> None:
        """`on_tensor` is given each tensor's value and JSON, for the keys that a `Value` does not hold."""
        self._on_tensor = on_tensor
        self._tensors: dict[tuple[Any, ...], Tensor | Malformed] = {}
        self._constants: dict[tuple[str, object], Constant] = {}
        self._slots = _Slots()
        self._sources: dict[str, str] = {}
        self.tensor_types: set[str] = set()
        self.has_checksums = False
        self.has_files = False
        shortcut = Shortcut(_SECTIONS, self._add, self._slots, self._tensors, self.tensor_types)
        self._shortcut = shortcut if IS_COMPILED and not on_tensor else None

    def read(self, name: str, record: Any) -> Call:
        """Return the call that a JSON record describes. Raises `RecursionError` past `MAX_NESTING`."""
        operator, number, phase = parse_call_name(name)
        call = Call(name, operator, number, phase, [])
        if type(record) is dict and phase in _HAS_SECTIONS:
            self._read_sections(call, record)
        elif phase is Phase.SAVED:
            self._add(call, "", Role.OUTPUT, record, 0)
        elif type(record) is not dict:
            self._add(call, "", Role.OUTPUT, Malformed("the call's record is not an object"), 0)
        else:
            for parameter, gradients in record.items():
                is_single = type(gradients) is list and len(gradients) == 1
                self._add(call, parameter, Role.OUTPUT, gradients[0] if is_single else gradients, 0)
        return call

    def _read_sections(self, call: Call, record: dict[str, Any]) -> None:
        if not _SECTION_KEYS.issuperset(record):
            if _SECTION_KEYS.isdisjoint(record) and record.keys() - _MARKS:
                return self._add(call, "", Role.OUTPUT, record, 0)  # an unknown layout, which must not pass unread
            _read_marks(call, record)
        if self._shortcut:
            return add_sections(self._shortcut, call, call.name, call.values, record)
        for key, word, role in _SECTIONS:
            if section := record.get(key):
                self._add(call, word, role, section, 0)
        return None

    def _add(self, call: Call, slot: str, role: Role, node: Any, depth: int) -> None:
        content: Content = None
        children: Any = None
        file = source = kept_source = None
        if type(node) is list:
            children = enumerate(node)
        elif type(node) is dict:
            if type(node.get("type")) is not str:
                if type(node.get("class_type")) is str:  # a P2POp, whose row is that of its tensor
                    return self._add(call, slot, role, node.get("tensor"), depth + 1)
                children = node.items()
            elif "shape" in node or "dtype" in node:
                content, file = self._tensor(node), node.get("data_name")
                if type(text := node.get("source")) is str:
                    source = self._sources.setdefault(text, text)
                    if type(text := node.get("kept_source")) is str:
                        kept_source = text
            else:
                content = self._constant(node["type"], node)
        elif node is not None:
            content = node if isinstance(node, Malformed) else self._constant(type(node).__name__, {"value": node})

        if children is not None:
            if depth > MAX_NESTING:
                raise RecursionError
            slots = self._slots[slot]
            for key, child in children:
                self._add(call, slots[key], role, child, depth + 1)
            return None

        name = f"{call.name}.{slot}" if slot else call.name
        if file is not None:
            self.has_files = True
            file = str(file)
            if is_plain_file_name(file):
                name = file.rpartition(".")[0] or name
        call.values.append(Value(name, slot, role, content, file, source, kept_source))
        if self._on_tensor and type(content) is Tensor:
            self._on_tensor(call.values[-1], node)
        return None

    def _tensor(self, leaf: dict[str, Any]) -> Tensor | Malformed:
        get = leaf.get
        shape = get("shape")
        if type(shape) is not list:
            return Malformed("its shape is not a list")
        fields = (
            get("dtype"),
            tuple(shape),
            get("Max"),
            get("Min"),
            get("Mean"),
            get("Norm"),
            get("requires_grad"),
            get("md5"),
            _sketch(leaf) if "sketch" in leaf else None,
            sample if type(sample := get("sample")) is str else None,
        )
        try:
            tensor = self._tensors.get(fields)
        except TypeError:
            return Malformed("it has a list or an object where a number belongs")
        if tensor is None:
            tensor = self._tensors[fields] = _validate_tensor(Tensor._make(fields))
            self.tensor_types.add(leaf["type"])
            self.has_checksums |= "md5" in leaf
        return tensor

    def _constant(self, kind: str, leaf: dict[str, Any]) -> Constant:
        value = leaf.get("value")
        if "value" not in leaf:
            others = {key: item for key, item in leaf.items() if key != "type"}
            value = others.get("group_ranks", others.get("format", others))
        if type(value) is list and not any(isinstance(item, list | dict) for item in value):
            value = tuple(value)
        elif isinstance(value, list | dict):
            value = json.dumps(value)
        return self._constants.get((kind, value)) or self._constants.setdefault((kind, value), Constant(kind, value))


class _Slots(dict[str, "_InnerSlots"]):
    """Each slot as one string for all calls, by the slot around it and then by its key."""

    def __missing__(self, slot: str) -> "_InnerSlots":
        return self.setdefault(slot, _InnerSlots(slot))


class _InnerSlots(dict[int | str, str]):
    def __init__(self, around: str) -> None:
        self._around = around

    def __missing__(self, key: int | str) -> str:
        return self.setdefault(key, f"{self._around}.{key}".lstrip("."))


def _read_marks(call: Call, record: dict[str, Any]) -> None:
    call.recomputed = record.get("is_recompute") is True
    call.is_compiled = record.get("is_compiled") is True
    call.is_isolated = record.get("is_isolated") is True
    if type(reason := record.get("not_isolated")) is str:
        call.not_isolated = reason[:300]
    if type(sections := record.get("unlike_original")) is list:
        call.unlike_original = tuple(map(str, sections))
    if type(names := record.get("argument_names")) is list:
        call.argument_names = tuple(map(str, names))


def _sketch(leaf: dict[str, Any]) -> Sketch:
    counts = leaf.get("nonfinite")
    nan, positive_inf, negative_inf = counts if type(counts) is list and len(counts) == 3 else (None, None, None)
    get = leaf.get
    counts = nan, positive_inf, negative_inf, get("masked", 0), get("lowest", 0)
    return Sketch(leaf["sketch"], *counts, get("weighted"), get("low_places"), get("low_values"), get("half_lowest"))  # type: ignore[arg-type]


def _validate_tensor(tensor: Tensor) -> Tensor | Malformed:
    dtype, shape, highest, lowest, mean, norm, requires_grad, _, sketch, _ = tensor
    if type(dtype) is not str:
        return Malformed("its dtype is not a string")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**63:
            return Malformed("its shape is not a list of sizes")
    if len(shape) > 64:
        return Malformed("its shape has more than 64 dimensions")
    if not (requires_grad is None or type(requires_grad) is bool):
        return Malformed("its requires_grad is neither true nor false")
    if sketch and not _is_valid_sketch(sketch):
        return Malformed("its sketch or its counts of non-finite values are damaged")
    if type(highest) is type(lowest) is type(mean) is type(norm) is float:
        return tensor
    try:
        return tensor._replace(max=_number(highest), min=_number(lowest), mean=_number(mean), norm=_number(norm))
    except (ValueError, OverflowError):
        return Malformed("its statistics are not numbers")


def _is_valid_sketch(sketch: Sketch) -> bool:
    if type(sketch.text) is not str or set(map(type, sketch[1:6])) != {int}:
        return False
    return set(map(type, sketch[6:])) <= {str, type(None)}


def _number(statistic: Any) -> Statistic:
    """Return a statistic as a number. Tools that insist on strict JSON write "inf" and "nan" as strings."""
    if isinstance(statistic, str) or (isinstance(statistic, int) and abs(statistic) > 2**64):
        return float(statistic)
    return statistic  # type: ignore[no-any-return]
