"""Keeping out of `torch.compile`. Compiled code runs as it would without the recorder, and is not looked into."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch

OMISSION = "the calls inside code that torch.compile or TorchScript runs are not recorded"
_RUNNERS = frozenset({"compile_wrapper", "call_func_at_runtime_with_args"})
_OLD_RUNNERS_MODULE = "torch._dynamo.eval_frame"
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
def is_running() -> bool:
    """Say whether the caller is inside compiled or traced code."""
    if torch._C._is_tracing():  # torch.jit.trace would take the recorder's work into its graph
        return True
    frame: FrameType | None = sys._getframe(1) if "torch._dynamo" in sys.modules else None
    while frame:
        if (name := frame.f_code.co_name) in _RUNNERS:
            return True
        # Older versions give one name to the runner and to the wrapper that turns Dynamo off, which has no callback.
        if name == "_fn" and frame.f_globals.get("__name__") == _OLD_RUNNERS_MODULE and frame.f_locals.get("callback"):
            return True
        frame = frame.f_back
    return False


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)
