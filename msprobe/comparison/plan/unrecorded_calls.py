"""Which calls one side's settings leave out, or its recorder: msprobe, or a version of mindstudio-probe."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from msprobe.dump.model import Call, Dump, Phase, Role
from msprobe.operators.entry import Family
from msprobe.operators.risk import Risk, risk_of
from msprobe.operators.table import family_of, is_view

_FILTERED_NAMESPACES = ("Tensor", "Torch", "Functional", "VF")
_NAMESPACES_OF_THE_ORIGINAL = (*_FILTERED_NAMESPACES, "Aten", "NPU", "MindSpeed", "Distributed")
_UNKNOWN_TO_THE_ORIGINAL = ("Functional.rms_norm", "Torch.rms_norm", "Torch.fft_", "Torch.special_")
_NEVER_BEFORE_FORMAT_2 = ("__neg__", "__invert__", "__getitem__", "__rmatmul__", "__rand__", "__rfloordiv__")
_NO_OPS_IN_THE_ORIGINAL = ("Tensor.__getitem__", "Torch.ones_like")  # a slice in 1.x, and the seed of a backward pass
_LINEAR = "Functional.linear"  # mindstudio-probe's level CORE lacks it
RECORDER = "recorder"
_MIN_ABSENT_OPERATORS = 3  # so many kinds of call that a dump lacks altogether are no accident of the run


class UnrecordedCalls:
    """Explains why calls of the dump `other` are not in `dump`."""

    def __init__(self, dump: Dump, other: Dump) -> None:
        self._dump, self._other = dump, other
        self._names = {call.name for call in dump.calls}
        self._operators = {call.operator for call in dump.calls}
        self._positions = {call.name: index for index, call in enumerate(other.calls)}
        self._has_optimizer_records = any(call.is_for_optimizer for call in dump.calls)
        self._end = max((self._positions.get(c.name, 0) for c in dump.calls if not c.is_for_optimizer), default=0)
        self._has_other_recorder = len({(side.format_version, side.is_original_v1) for side in (dump, other)}) > 1
        self._only_dump_is_original = dump.is_original and not other.is_original
        self._risk = self._find_risk() if dump.framework == other.framework == "pytorch" else None
        own, others = filters_of(dump), filters_of(other)
        differing = {key: value for key, value in own.items() if value != others.get(key)}
        self._modes, self._listed = differing.get("data_mode", []), differing.get("list", [])
        self._in_scope = self._names_in_scope(differing["scope"]) if "scope" in differing else None

    def why_missing(self, call: Call) -> str | None:
        """Name the setting or the recorder that leaves a call out, or return None if it should be there."""
        dump = self._dump
        if call.name in self._names or call.phase is Phase.SAVED:
            return None
        if call.is_for_optimizer:
            return self._why_filtered(call) or (None if self._has_optimizer_records else RECORDER)
        if call.recomputed and self._other.is_original and _has_no_result(call):
            return RECORDER  # 8.x keeps the calls in which checkpointing broke off its recomputation
        if dump.level == ("L1" if call.is_module else "L0"):
            return f'level "{dump.level}"'
        if why := self._why_filtered(call):
            return why
        return self._why_module_is_missing(call) if call.is_module else self._why_api_is_missing(call)

    def _why_filtered(self, call: Call) -> str | None:
        if leaves_out(self._modes, "forward" if call.phase is Phase.FORWARD else "backward"):
            return '"data_mode"'
        if self._in_scope is not None and call.name not in self._in_scope:
            return '"scope"'
        return '"list"' if self._listed and not self._is_listed(call) else None

    def _why_module_is_missing(self, call: Call) -> str | None:
        if call.phase is Phase.PARAMETER_GRADIENTS and self._dump.is_original_v1:
            return RECORDER
        # mindstudio-probe loses the backward of a module whose input or result is changed in place.
        if call.operator in self._operators:
            is_lost = call.phase is Phase.BACKWARD and self._only_dump_is_original and self._has_later_call(call)
            return RECORDER if is_lost else None
        if call.operator.split(".")[-2] != "root" or call.parent:
            return None
        if not self._dump.is_format_2 and self._other.is_format_2:
            return RECORDER
        return 'level "mix"' if (self._dump.level, self._other.level) == ("mix", "L0") else None

    def _why_api_is_missing(self, call: Call) -> str | None:
        operator = call.operator
        if self._risk is None or operator in self._operators:
            return None
        if self._dump.is_format_2 and self._risk is Risk.ALL:  # it has all that writes values
            is_no_op = is_view(operator) or operator in _NO_OPS_IN_THE_ORIGINAL
            return RECORDER if is_no_op and self._has_other_recorder else None
        risk = _risk_of_operator(operator)
        if risk is None and self._has_other_recorder:
            return RECORDER
        lacks_linear = self._dump.is_original and self._risk is Risk.CORE
        if risk is None or risk < self._risk or (lacks_linear and operator == _LINEAR):
            return f'risk_level "{self._risk.name}"'
        return RECORDER if self._only_dump_is_original and self._is_unknown_to_the_original(call) else None

    def _is_unknown_to_the_original(self, call: Call) -> bool:
        namespace = call.operator.partition(".")[0]
        if call.operator.startswith(_UNKNOWN_TO_THE_ORIGINAL) or namespace not in _NAMESPACES_OF_THE_ORIGINAL:
            return True
        # It replaces functions when it starts, and so misses an activation that a module has kept as an attribute.
        return namespace != "Tensor" and family_of(call.operator) is Family.SMOOTH and self._has_later_call(call)

    def _has_later_call(self, call: Call) -> bool:
        """Say whether the dump has a later call, so that it did not just stop before this one."""
        return self._positions[call.name] < self._end

    def _find_risk(self) -> Risk | None:
        """Return the dump's risk level, or None if nothing shows that it records other APIs than the other dump."""
        own, other = ((dump.config or {}).get("risk_level") for dump in (self._dump, self._other))
        if isinstance(own, str) and own in Risk.__members__:
            return Risk[own] if self._has_other_recorder or own != other else None
        return self._guess_risk() or (Risk.ALL if self._has_other_recorder else None)

    def _guess_risk(self) -> Risk | None:
        """Return `CORE` or `FOCUS` for a dump of mindstudio-probe that lacks all that this level leaves out."""
        own = {_risk_of_operator(operator) for operator in self._operators}
        if self._dump.is_original_v1 or Risk.ALL in own:
            return None
        others = Counter(map(_risk_of_operator, {call.operator for call in self._other.calls[: self._end]}))
        if Risk.FOCUS not in own and _LINEAR not in self._operators and others[Risk.FOCUS] >= _MIN_ABSENT_OPERATORS:
            return Risk.CORE
        return Risk.FOCUS if self._has_other_recorder or others[Risk.ALL] >= _MIN_ABSENT_OPERATORS else None

    def _is_listed(self, call: Call) -> bool:
        names = [call.name, *self._enclosing_names(call)] if self._dump.level == "mix" else [call.name]
        return any(part in name for part in self._listed for name in names)

    def _names_in_scope(self, scope: list[str]) -> set[str] | None:
        """Return the calls of `other` from the start of the scope's first call to the end of its last."""
        calls = self._other.calls
        spans = [
            [index for index, call in enumerate(calls) if name == call.name or name in self._enclosing_names(call)]
            for name in (scope[0], scope[-1])
        ]
        if not spans[0]:
            return None
        begun_earlier = set(self._enclosing_names(calls[spans[0][0]])) - {calls[index].name for index in spans[0]}
        return {call.name for call in calls[spans[0][0] : spans[1][-1] + 1 if spans[1] else None]} - begun_earlier

    def _enclosing_names(self, call: Call) -> Iterator[str]:
        name = call.parent
        if call.phase is Phase.PARAMETER_GRADIENTS:  # it has no parent of its own
            name = f"{call.operator}.backward.{call.number}"
        for _ in range(len(self._positions)):  # a damaged file may hold a cycle
            if name is None:
                return
            yield name
            index = self._positions.get(name, self._positions.get(name.replace(".backward.", ".forward.")))
            name = None if index is None else self._other.calls[index].parent


def filters_of(dump: Dump) -> dict[str, list[str]]:
    """Return the `scope`, `list` and `data_mode` that the header shows, where they are not empty."""
    sections: list[dict[str, Any]] = [each for each in (dump.config or {}).values() if isinstance(each, dict)]
    given = ((key, section.get(key)) for section in sections for key in ("scope", "list", "data_mode"))
    return {key: list(map(str, value)) for key, value in given if value and isinstance(value, list)}


def leaves_out(data_mode: list[str], word: str) -> bool:
    """Say whether a `data_mode` leaves out a direction or a side, by naming only its opposite."""
    opposite = {"forward": "backward", "backward": "forward", "input": "output", "output": "input"}[word]
    return opposite in data_mode and word not in data_mode and "all" not in data_mode


def _has_no_result(call: Call) -> bool:
    return all(value.content is None for value in call.values if value.role is Role.OUTPUT)


@cache
def _risk_of_operator(operator: str) -> Risk | None:
    """Return the narrowest risk level that records an operator, or None if only msprobe's level `ALL` does."""
    namespace, _, name = operator.partition(".")
    if namespace == "Aten":
        return None
    if namespace not in _FILTERED_NAMESPACES:
        return Risk.CORE
    return None if name in _NEVER_BEFORE_FORMAT_2 or operator == "Tensor.clone" else risk_of(name)
