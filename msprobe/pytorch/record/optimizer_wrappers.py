"""What stands between a script and its optimizer: the wrappers of frameworks, and the scalers that skip updates."""

import sys
from collections.abc import Iterator

import torch
from torch.optim import Optimizer

# Where Megatron's chain, Accelerate, DeepSpeed, ZeroRedundancyOptimizer and Lightning keep what they wrap.
_WRAPPED = ("chained_optimizers", "optimizer", "optim", "_optimizer")


def inner_optimizers(given: object) -> list[Optimizer]:
    """Return the optimizers in a list or inside a wrapper, and any other optimizer as it is."""
    attributes = getattr(given, "__dict__", {})
    inside = given if isinstance(given, list | tuple) else [attributes[name] for name in _WRAPPED if name in attributes]
    found = [optimizer for each in inside for optimizer in inner_optimizers(each)]
    return list(dict.fromkeys(found)) or ([given] if isinstance(given, Optimizer) else [])


def scaler_classes() -> set[type]:
    """Return every kind of `GradScaler` that has a `step` of its own."""
    base = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    return {kind for kind in _with_subclasses(base) if "step" in vars(kind)}


def megatron_optimizer_classes() -> set[type]:
    """Return every kind with a `prepare_grads` of its own, which says whether Megatron skips the update."""
    base = getattr(sys.modules.get("megatron.core.optimizer.optimizer"), "MegatronOptimizer", None)
    return {kind for kind in _with_subclasses(base) if "prepare_grads" in vars(kind)} if base else set()


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
