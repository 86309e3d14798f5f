"""Naming a model's modules as if no wrapper for parallelism, checkpointing or compiling had been put around them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

# The one child of a wrapper. The first is that of DistributedDataParallel, DataParallel and their imitations.
_WRAPPED = ("module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


class BareModule(NamedTuple):
    path: str
    module: nn.Module
    boundary: nn.Module  # the module whose calls are recorded: that of torch.compile hides the calls of its child
    class_name: str


def unwrapped(module: nn.Module) -> nn.Module:
    return layers_of(module)[-1]


def bare_modules(root: nn.Module, path: str = "") -> Iterator[BareModule]:
    """Yield the modules of a model without their wrappers, each after its children."""
    layers = layers_of(root)
    module = layers[-1]
    for name, child in module.named_children():
        yield from bare_modules(child, f"{path}.{name}" if path else name)
    boundary = next((layer for layer in layers if "_orig_mod" in layer._modules), module)
    yield BareModule(path, module, boundary, _class_name(module))


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return the wrappers from the outside in, and last the module that they wrap."""
    children = list(module.named_children())
    is_wrapper = len(children) == 1 and children[0][0] in _WRAPPED and not module._parameters
    return [module, *layers_of(children[0][1])] if is_wrapper else [module]


def _class_name(module: nn.Module) -> str:
    """Return the name of the module's own class. `fully_shard` swaps that for a subclass, such as `FSDPLinear`."""
    kind = type(module)
    is_swapped = len(kind.__bases__) == 2 and kind.__bases__[0].__name__ == "FSDPModule"
    return (kind.__bases__[1] if is_swapped else kind).__name__
