"""Telling the calls that checkpointing runs again from the other calls of a backward pass."""

import sys
from types import FrameType

import torch

from msprobe.pytorch.record.observer import is_in_backward


def is_recomputing() -> bool:
    if not is_in_backward():
        return False
    if torch.is_grad_enabled():
        return True
    # A recomputation has parts without gradients too: `no_grad` blocks, and the forward of a custom function.
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in ("recompute_fn", "backward"):
        frame = frame.f_back
    if frame is None:
        return False
    # The backward of a reentrant checkpoint, in PyTorch, Megatron or DeepSpeed, turns gradients on for the forward.
    return frame.f_code.co_name == "recompute_fn" or "enable_grad" in frame.f_code.co_names
