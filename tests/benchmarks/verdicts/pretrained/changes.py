"""Changes to a model's form that leave its values as they are, and a helper for writing bugs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F


def modules_of(model, class_name: str) -> list[torch.nn.Module]:
    found = [module for module in model.modules() if type(module).__name__ == class_name]
    if not found:
        raise LookupError(f"{type(model).__name__} has no {class_name}: transformers may have renamed it")
    return found


def replace_forward(class_name: str, forward: Callable, model) -> None:
    for module in modules_of(model, class_name):
        module.forward = partial(forward, module)


def _fused_rms_norm(norm, x):
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _unfused_layer_norm(norm, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + norm.eps) * norm.weight + norm.bias


fuse_t5_norms = partial(replace_forward, "T5LayerNorm", _fused_rms_norm)
unfuse_layer_norms = partial(replace_forward, "LayerNorm", _unfused_layer_norm)


def checkpoint_layers(model) -> None:
    model.gradient_checkpointing_enable({"use_reentrant": False})
