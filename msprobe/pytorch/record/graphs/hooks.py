"""Module hooks that survive `torch.compile`: there, each calls one custom operator, which Dynamo puts into its graph.

Dynamo compiles again whenever a Python value that it has read changes, and gives up after a few times. So in compiled
code a hook reads only tensors, and even the module's number is one.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import nn

from msprobe.capture.values import members_of
from msprobe.pytorch.record import compiled

# Given `args`, `kwargs` and `buffers` before a call, and `result` after it.
Listener = Callable[[dict[str, Any]], None]
_MAX_DEPTH = 8
_ARGUMENT_DEPTH = 2
_listeners: dict[int, Listener] = {}  # by the number of each hooked module
_numbers = count()

# A compiler would drop an operator without results, or move it, unless it claims to write something.
_library = torch.library.Library("msprobe", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("observe(Tensor(a!) order, Tensor number, str form, Tensor[] tensors) -> ()")  # type: ignore[no-untyped-call]


class ModuleHooks:
    """Tells a listener of a module's inputs, and of its outputs. A copy of the module tells the same listener."""

    def __init__(self, module: nn.Module, key: int, order: torch.Tensor, listener: Listener) -> None:
        """Add the hooks. All modules of a model have one `key` and `order`, so that they can share compiled code."""
        self._key, self._order, self._module = key, order, module
        self._number = torch.tensor([next(_numbers)], device="cpu")
        _listeners[int(self._number)] = listener
        module._forward_pre_hooks[key], module._forward_hooks[key] = self.before, self.after
        module._forward_pre_hooks_with_kwargs[key] = True

    def remove(self) -> None:
        module = self._module
        del _listeners[int(self._number)]
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._forward_pre_hooks_with_kwargs):
            hooks.pop(self._key, None)

    @compiled.never_compiled
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tell({"args": args, "kwargs": kwargs, "buffers": dict(module.named_buffers(recurse=False))})

    @compiled.never_compiled
    def after(self, _module: nn.Module, _args: tuple[Any, ...], result: Any) -> None:
        self._tell({"result": result})

    @compiled.never_compiled
    def _tell(self, values: dict[str, Any]) -> None:
        if compiled.is_tracing():
            tensors: list[torch.Tensor] = []
            form = _flatten(values, tensors, 0, "args" in values)
            torch.ops.msprobe.observe(self._order, self._number, form, tensors)
        else:
            _tell_eagerly(self._number, values)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_eagerly(number: torch.Tensor, values: dict[str, Any]) -> None:
    with torch._C.DisableTorchFunction():
        if listener := _listeners.get(int(number)):  # compiled code and copies outlive the hooks
            listener(values)


def _observe(_order: torch.Tensor, number: torch.Tensor, form: str, tensors: Sequence[torch.Tensor]) -> None:
    _tell_eagerly(number, _fill(ast.literal_eval(form), iter(tensors)))


_library.impl("observe", _observe, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_library.impl("observe", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]


def _flatten(value: Any, tensors: list[torch.Tensor], depth: int, is_input: bool) -> str:
    """Return a value's form as a Python literal. A flag stands for each tensor, and says if it needs a gradient."""
    if isinstance(value, (str, int, float)):  # first, since other tests would make Dynamo read its value
        return "None"
    if isinstance(value, torch.Tensor) and not value.is_nested:
        tensors.append(value.detach())
        return "True" if value.requires_grad else "False"
    # An argument such as attention's metadata holds lists whose lengths change, and to touch one is to read its length.
    is_skipped = depth > _MAX_DEPTH or (is_input and depth >= _ARGUMENT_DEPTH and not isinstance(value, tuple | list))
    members = None if value is None or is_skipped else members_of(value)
    if members is None:
        return "None"
    if isinstance(members, list | tuple):
        return "[" + ", ".join([_flatten(item, tensors, depth + 1, is_input) for item in members]) + "]"
    pairs = [repr(str(key)) + ": " + _flatten(item, tensors, depth + 1, is_input) for key, item in members.items()]
    return "{" + ", ".join(pairs) + "}"


def _fill(node: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _fill(item, tensors) for key, item in node.items()}
    if isinstance(node, list):
        return [_fill(item, tensors) for item in node]
    return None if node is None else next(tensors).detach().requires_grad_(node)
