"""Giving a call the name and the arguments that its caller typed."""

import inspect
import sys
from functools import cache
from types import FrameType, FunctionType
from typing import Any

import torch

from msprobe.capture.call_site import CallSites, Form
from msprobe.pytorch.record.api_names import Api, is_also_in_torch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

NEGATION = "Tensor.__neg__"  # `-a`, which mindstudio-probe does not record
_DISPATCHERS = frozenset({"__torch_function__", "handle_torch_function"})
# They pass *args on.
_FORWARDERS = ("_jit_internal.py", "_tensor.py", "_ops.py", "c10d_logger.py", "replacements.py", "dropout_removal.py")
_OPERATORS = {name: name for name in ("add", "sub", "mul", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge")}
_OPERATORS |= {"div": "truediv", "remainder": "mod", "add_": "iadd", "sub_": "isub", "mul_": "imul", "pow_": "ipow"}
_OPERATORS |= {"div_": "itruediv", "remainder_": "imod", "floor_divide_": "ifloordiv"}
_SITES = CallSites((torch.Tensor, torch.nn.Module))


def find_caller() -> FrameType:
    """Return the frame that made the call for which the torch function mode has been entered."""
    frame = sys._getframe(1)
    while frame.f_code.co_name not in _DISPATCHERS and frame.f_back:
        frame = frame.f_back
    while frame.f_back:
        code = frame.f_code
        if code.co_name == "handle_torch_function" and frame.f_back.f_back:
            frame = frame.f_back  # the function's own frame
        elif not (code.co_name in _DISPATCHERS or _only_forwards(frame)):
            break
        frame = frame.f_back or frame
    return frame


def _only_forwards(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_VARARGS) and code.co_filename.endswith(_FORWARDERS)


def typed_operator(api: Api, args: tuple[Any, ...], caller: FrameType) -> str:
    """Return the operator as it was typed: a mode sees `a + b`, `2 + a` and `a.add(b)` all as `add`."""
    if api.prefix == "Tensor" and (api.name in _OPERATORS or api.name == "neg"):
        form = _SITES.spelling(caller).form
        if form is Form.CALL:
            return f"Tensor.{api.name}"
        if api.name == "neg":
            return NEGATION
        # `total += a`, with a number on the left, is reflected too.
        is_reflected = form in (Form.REFLECTED, Form.AUGMENTED) and api.name in ("add", "mul")
        is_reflected = is_reflected and not isinstance(args[-1], torch.Tensor)
        return f"Tensor.__{'r' if is_reflected else ''}{_OPERATORS[api.name]}__"
    if is_also_in_torch(api):
        names = caller.f_code.co_names
        if "torch" in names and "F" not in names and "functional" not in names:
            return f"Torch.{api.name}"
    return f"{api.prefix}.{api.name}"


def typed_arguments(api: Api, function: Any, arguments: Arguments, caller: FrameType) -> Arguments:
    """Return the arguments as they were typed. A Python function gives the mode all its parameters, most by keyword."""
    args, kwargs = arguments
    # A default device is a mode that adds this keyword to constructors, and may be set in only one of two runs.
    if "device" in kwargs and not api.is_custom and "device" not in _SITES.spelling(caller).keywords:
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        arguments = args, kwargs
    if not kwargs or not (defaults := _defaults(function)):
        return arguments
    spelling = _SITES.spelling(caller)
    values = dict(zip(defaults, args, strict=False)) | kwargs
    count = len(args) if spelling.positional is None else spelling.positional + (api.prefix == "Tensor")
    leading = list(defaults)[:count]
    if len(args) > len(defaults) or not all(name in values for name in leading):
        return arguments
    typed = [name for name in spelling.keywords if name in values and name not in leading]
    # `functools.partial` and `**kwargs` pass keywords that the bytecode does not show.
    hidden = [name for name in values if name not in leading and not _is_default(values[name], defaults.get(name))]
    return tuple(values[name] for name in leading), {name: values[name] for name in (*typed, *hidden)}


def _is_default(value: object, default: object) -> bool:
    return value is default or (type(value) in (int, float, str) and value == default)


@cache
def _defaults(function: Any) -> dict[str, object]:
    """Return each parameter's default, in order. A built-in has none here: its arguments arrive as they were typed."""
    if not isinstance(function, FunctionType) or not isinstance(function := inspect.unwrap(function), FunctionType):
        return {}
    if function.__code__.co_name == "fn" and function.__closure__:  # `max_pool2d` chooses between two functions
        function = inspect.getclosurevars(function).nonlocals.get("if_false", function)
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return {}
    return {parameter.name: parameter.default for parameter in parameters}
