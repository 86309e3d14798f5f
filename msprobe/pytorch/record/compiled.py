"""Keeping out of `torch.compile`. Compiled code runs as it would without the recorder, and is not looked into."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

OMISSION = "the calls inside code that torch.compile or TorchScript runs are not recorded"
_RUNNERS = frozenset({"compile_wrapper", "call_func_at_runtime_with_args"})
_OLD_RUNNERS_MODULE = "torch._dynamo.eval_frame"
_Result = TypeVar("_Result")
_WRAPPED = "_orig_mod"  # the attribute in which `torch.compile` keeps a module
_eval_frame: Any = torch._C._dynamo.eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])
is_tracing: Callable[[], bool] = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling


def never_compiled(hook: Function) -> Function:
    """Make Dynamo skip a hook. Between two graphs it would compile the hook, and with it the operator that it runs."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        actions = _eval_frame._FrameAction
        _eval_frame.set_code_exec_strategy(hook.__code__, _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    else:
        _eval_frame.skip_code(hook.__code__)
    return hook


@never_compiled
def is_running(own_runners: int = 0) -> bool:
    """Say whether the caller is inside compiled or traced code, apart from the innermost `own_runners` wrappers."""
    if torch._C._is_tracing():  # torch.jit.trace would take the recorder's work into its graph
        return True
    frame: FrameType | None = sys._getframe(1) if "torch._dynamo" in sys.modules else None
    while frame:
        name = frame.f_code.co_name
        # Older versions give one name to the runner and to the wrapper that turns Dynamo off, which has no callback.
        if name in _RUNNERS or (
            name == "_fn" and frame.f_globals.get("__name__") == _OLD_RUNNERS_MODULE and frame.f_locals.get("callback")
        ):
            if not own_runners:
                return True
            own_runners -= 1
        frame = frame.f_back
    return False


@never_compiled
def outside_dynamo(work: Callable[..., _Result], *args: Any) -> _Result:
    """Run `work` without compiling any of it. After `module.compile()`, that module's hooks run with Dynamo on."""
    callback = _eval_frame.set_eval_frame(None)
    try:
        return work(*args)
    finally:
        _eval_frame.set_eval_frame(callback)


def is_compiled(module: torch.nn.Module) -> bool:
    is_compiled_in_place = getattr(module, "_compiled_call_impl", None) is not None
    return is_compiled_in_place or _WRAPPED in module._modules or isinstance(module, torch.jit.ScriptModule)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module that `torch.compile` was given, or else `module` itself."""
    return unwrapped(getattr(module, _WRAPPED)) if _WRAPPED in module._modules else module


def class_name(module: torch.nn.Module) -> str:
    """Return the name of the class that a module has in an eager run."""
    inner = unwrapped(module)
    default = type(inner).__name__
    return getattr(inner, "original_name", default) if isinstance(inner, torch.jit.ScriptModule) else default


def eager_path(path: str) -> str:
    """Return the path that a module or a parameter has in an eager run."""
    return path.replace(f"{_WRAPPED}.", "")


def is_path_of_wrapped(path: str) -> bool:
    """Say whether the module at this path is only the content of the wrapper before it."""
    return path.rpartition(".")[2] == _WRAPPED
