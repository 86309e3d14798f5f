"""Wrapping PyTorch's functions for as long as a training is watched, and working unseen inside the wrappers."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from msprobe.capture.replacements import Replacements
from msprobe.pytorch.record import compiled

Function = Callable[..., Any]
Result = TypeVar("Result")


class Wrappers:
    """Wrappers that may be taken off in any order, since monitors and recorders overlap in time."""

    def __init__(self) -> None:
        self._process: int | None = os.getpid()
        self._replaced = Replacements()

    @property
    def are_on(self) -> bool:
        """False in a forked child, and after `remove` for a wrapper that another tool has wrapped in turn."""
        return self._process == os.getpid()

    def wrap(self, owner: object, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Wrap a function, unless these wrappers have it already."""
        if not self._replaced.has(owner, name):
            self._replaced.wrap(owner, name, make_wrapper)

    def remove(self) -> None:
        self._process = None
        self._replaced.restore_outermost()


@compiled.never_compiled
def unseen(work: Callable[..., Result], *args: Any) -> Result:
    """Do a monitor's own work outside autograd, compilation, and the modes of other tools."""
    result: Result = compiled.outside_dynamo(_without_modes, work, *args)
    return result


def _without_modes(work: Callable[..., Result], *args: Any) -> Result:
    with torch.no_grad(), torch._C.DisableTorchFunction():
        if not torch._C._len_torch_dispatch_stack():
            return work(*args)
        with torch.utils._python_dispatch._disable_current_modes():
            return work(*args)
