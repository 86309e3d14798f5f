"""Which calls of a step are recorded: `list` and `scope`."""

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from msprobe.config.config_json.schema import Filters
from msprobe.dump.model import OPTIMIZER_PREFIX, Phase

_LISTED = 12


class CallId(NamedTuple):
    """One call, for both of its directions."""

    operator: str
    number: int
    parent: "CallId | None" = None  # the call of the enclosing module

    @property
    def is_module(self) -> bool:
        return self.operator.startswith(("Module.", "Cell.", OPTIMIZER_PREFIX))

    def name(self, phase: Phase) -> str:
        # `value` is a property written in Python, and this runs several times for each call.
        if self.is_module:
            return f"{self.operator}.{phase._value_}.{self.number}"
        return f"{self.operator}.{self.number}.{phase._value_}"

    def is_inside(self, module: "CallId") -> bool:
        return self.parent is module or (self.parent is not None and self.parent.is_inside(module))

    def enclosing_names(self, phase: Phase) -> Iterator[str]:
        """Yield the record names of the enclosing modules, innermost first."""
        parent = self.parent
        while parent:
            yield parent.name(Phase.FORWARD if phase is Phase.FORWARD else Phase.BACKWARD)
            parent = parent.parent


class Selection:
    def __init__(self, filters: Filters, modules_bring_contents: bool) -> None:
        self._pieces, self._modules_bring_contents = filters.names, modules_bring_contents
        self._first = filters.scope[0] if filters.scope else None
        self._last = filters.scope[-1] if filters.scope else None
        self._has_opened, self._has_closed = self._first is None, False
        self._unused_pieces = set(self._pieces)
        self._seen: list[str] = []

    def admits(self, name: str, call: CallId, phase: Phase) -> bool:
        if self._first is None and not self._pieces:
            return True
        self._seen.append(name)
        # Hooks do not tell where a module's backward begins and ends among its calls', so those go by their module.
        enclosing = list(call.enclosing_names(phase))
        self._has_opened |= name == self._first or self._first in enclosing
        names = (name, *enclosing) if self._modules_bring_contents else (name,)
        hits = [piece for piece in self._pieces if any(piece in name for name in names)]
        self._unused_pieces.difference_update(hits)
        is_in_scope = self._has_opened and (not self._has_closed or self._last in enclosing)
        return is_in_scope and bool(hits or not self._pieces)

    def ended(self, name: str) -> None:
        self._has_closed |= self._has_opened and name == self._last

    def unused_settings(self, admitted_any: bool) -> list[str]:
        found = [
            f'"{piece}" in "list" is in no call\'s name; {self._nearest_names(piece)}'
            for piece in self._pieces
            if piece in self._unused_pieces
        ]
        if self._first and not self._has_opened:
            found.append(f'"scope" never opened, as no call is named {self._first}; {self._nearest_names(self._first)}')
        elif self._last and not self._has_closed:
            found.append(
                f'"scope" never closed, as no later call is named {self._last}; {self._nearest_names(self._last)}'
            )
        elif self._first and not (admitted_any or found):
            found.append(f'no call is both in "scope" and in "list"; {self._nearest_names(self._first)}')
        return found

    def _nearest_names(self, wanted: str) -> str:
        """Describe the names of the step's calls that are most like the wanted one."""
        if not self._seen:
            return "there were no calls"
        kinds: dict[str, list[str]] = {}
        for name in self._seen:
            kinds.setdefault(".".join(word for word in name.split(".") if not word.isdecimal()), []).append(name)
        nearest = sorted(kinds, key=lambda kind: -difflib.SequenceMatcher(None, wanted.lower(), kind.lower()).ratio())
        listed = ", ".join(" to ".join(dict.fromkeys((kinds[kind][0], kinds[kind][-1]))) for kind in nearest[:_LISTED])
        return f"of the {len(self._seen):,} calls, the nearest are {listed}"
