"""Putting a wrapper in an attribute's place, and taking it out again."""

import functools
from collections.abc import Callable
from typing import Any


class Replacements:
    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[object, object]] = {}
        self._wrappers: dict[tuple[int, str], object] = {}

    def has(self, owner: object, name: str) -> bool:
        return (id(owner), name) in self._originals

    def wrap(self, owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute by `wrapper(attribute)`. An earlier wrapper of it is removed first."""
        self.restore(owner, name)
        stored = vars(owner).get(name)  # None for what it inherits
        wrapped = wrapper(getattr(owner, name))
        setattr(owner, name, staticmethod(wrapped) if isinstance(stored, staticmethod | classmethod) else wrapped)
        self._originals[id(owner), name] = owner, stored
        self._wrappers[id(owner), name] = vars(owner).get(name)

    def restore(self, owner: object, name: str) -> None:
        if self.has(owner, name):
            del self._wrappers[id(owner), name]
            _, stored = self._originals.pop((id(owner), name))
            if stored is None:
                delattr(owner, name)
            else:
                setattr(owner, name, stored)

    def restore_all(self) -> None:
        for (_, name), (owner, _) in list(self._originals.items()):
            self.restore(owner, name)

    def restore_outermost(self) -> None:
        """Restore what nobody has wrapped in turn. The other wrappers stay, and must only pass their calls on."""
        for key, (owner, _) in list(self._originals.items()):
            if vars(owner).get(key[1]) is self._wrappers[key]:
                self.restore(owner, key[1])


def preceded_by(first: Callable[[], object], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that `first` is called before it."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        first()
        return function(*args, **kwargs)

    return wrapper
