"""A torch function mode that comes and goes without disturbing the others."""

import inspect
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class QuietMode(TorchFunctionMode):
    def join(self) -> None:
        """Enter the stack below all modes but a default device's, so that those can come and go in any order."""
        modes = [mode for mode in _pop_all() if mode is not self]
        index = next((i for i, mode in enumerate(modes) if type(mode).__name__ != "DeviceContext"), len(modes))
        _push_all([*modes[:index], self, *modes[index:]])

    def leave(self) -> bool:
        """Leave this thread's stack, and say whether the mode was on it."""
        modes = _pop_all()
        _push_all([mode for mode in modes if mode is not self])
        return self in modes

    def run_inside(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call with the mode on again, for backward's recomputations. A mode is off while it handles a call."""
        if any(kind is not torch.Tensor for kind in types):  # a subclass may have its own idea of this call
            return function(*args, **kwargs)
        self.join()
        try:
            return _without_dispatch(inspect.unwrap(function))(*args, **kwargs)
        finally:
            self.leave()


class _ProbeMode(TorchFunctionMode):
    was_called = False

    def __torch_function__(self, *_: Any, **__: Any) -> None:
        self.was_called = True


@cache
def sees_assignments() -> bool:
    """Say whether modes see `a[i] = b`. In PyTorch 2.1 they do not if `b` is a tensor."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty(0, device="cpu")
    probe = _ProbeMode()
    with probe, torch._C._DisableTorchDispatch():
        tensor[:] = tensor
    return probe.was_called


def _without_dispatch(function: FunctionType) -> FunctionType:
    """Return a copy of one of PyTorch's Python functions that does not pass itself to the mode a second time."""
    checks = {name: lambda *_: False for name in function.__code__.co_names if name.startswith("has_torch_function")}
    copy = FunctionType(
        function.__code__, function.__globals__ | checks, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _pop_all() -> list[TorchFunctionMode]:
    """Empty the stack of modes, and return them, bottom first."""
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_all(modes: list[TorchFunctionMode]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
