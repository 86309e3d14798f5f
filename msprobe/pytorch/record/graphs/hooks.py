"""Module hooks that survive `torch.compile`: each calls one custom operator, which Dynamo puts into its graph.

An operator takes only tensors, numbers and text. So a hook passes its values flat, with a text that gives their form.
"""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from msprobe.capture.values import members_of

_MAX_DEPTH = 8
Listener = Callable[[str, str, Sequence[torch.Tensor], Sequence[int]], None]  # operator, form, tensors, integers
listeners: dict[int, Listener] = {}  # by the number that `hook_module` was given

# A compiler would drop an operator without results, or move it, unless it claims to write something.
_library = torch.library.Library("msprobe", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "observe(Tensor(a!) order, int listener, str operator, str form, Tensor[] tensors, SymInt[] ints) -> ()"
)  # type: ignore[no-untyped-call]


def _observe(_order: torch.Tensor, listener: int, *observed: Any) -> None:
    if listener in listeners:  # compiled code outlives the hooks
        listeners[listener](*observed)


_library.impl("observe", _observe, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_library.impl("observe", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]


def hook_module(module: nn.Module, operator: str, listener: int, order: torch.Tensor) -> list[Any]:
    """Have a listener told of a module's inputs, and of its outputs. Return the handles of the hooks."""

    def tell(values: dict[str, Any]) -> None:
        tensors: list[torch.Tensor] = []
        integers: list[int] = []
        form = _flatten(values, tensors, integers, 0)
        torch.ops.msprobe.observe(order, listener, operator, form, tensors, integers)

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tell({"args": args, "kwargs": kwargs, "buffers": dict(module.named_buffers(recurse=False))})

    def after(_module: nn.Module, _args: tuple[Any, ...], result: Any) -> None:
        tell({"result": result})

    return [module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after)]


def rebuild(form: str, tensors: Sequence[object], integers: Sequence[int]) -> dict[str, Any]:
    """Return a hook's values: `args`, `kwargs` and `buffers` before a call, and `result` after it."""
    values: dict[str, Any] = _fill(ast.literal_eval(form), iter(tensors), iter(integers))
    return values


def _flatten(value: Any, tensors: list[torch.Tensor], integers: list[int], depth: int) -> str:
    """Return a value's form as a Python literal, in which a tuple stands for each leaf that is not spelled out."""
    if isinstance(value, torch.Tensor):
        tensors.append(value.detach())
        return f"('tensor', {value.requires_grad})"
    if isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, int):  # in compiled code it may be a size that changes from call to call
        integers.append(value)
        return "('int', None)"
    if isinstance(value, float):
        return f"('float', '{value}')"
    if isinstance(value, torch.dtype):
        return f"('dtype', '{value}')"
    members = None if value is None or depth > _MAX_DEPTH else members_of(value)
    if members is None:
        return "None"
    if isinstance(members, list | tuple):
        return "[" + ", ".join([_flatten(item, tensors, integers, depth + 1) for item in members]) + "]"
    pairs = [repr(str(key)) + ": " + _flatten(item, tensors, integers, depth + 1) for key, item in members.items()]
    return "{" + ", ".join(pairs) + "}"


def _fill(node: Any, tensors: Iterator[Any], integers: Iterator[int]) -> Any:
    match node:
        case dict():
            return {key: _fill(item, tensors, integers) for key, item in node.items()}
        case list():
            return [_fill(item, tensors, integers) for item in node]
        case ("tensor", requires_grad):
            return next(tensors)._replace(requires_grad=requires_grad)
        case ("int", _):
            return next(integers)
        case ("float", text):
            return float(text)
        case ("dtype", text):
            return getattr(torch, text.removeprefix("torch."))
    return node
