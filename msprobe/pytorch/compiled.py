"""Keeping out of `torch.compile`. Compiled code runs as it would without the recorder, and is not looked into."""

from collections.abc import Callable

import torch

OMISSION = "the calls inside code that torch.compile or TorchScript runs are not recorded"

is_tracing: Callable[[], bool] = getattr(torch.compiler, "is_compiling", bool)
_frame_callback: Callable[[], object] = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)


def is_running() -> bool:
    return bool(_frame_callback())


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)
