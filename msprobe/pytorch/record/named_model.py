"""A model with the names that its records use."""

from typing import NamedTuple

from torch import nn

from msprobe.pytorch.record import compiled


class NamedModel(NamedTuple):
    root: nn.Module  # with any wrappers around it
    called: nn.Module  # the module whose calls are the model's passes
    prefix: str
    class_name: str
    modules: list[tuple[str, nn.Module]]  # each after its path, which lacks the prefix

    @classmethod
    def as_given(cls, prefix: str, root: nn.Module) -> "NamedModel":
        modules = [
            (compiled.eager_path(path), compiled.unwrapped(module))
            for path, module in root.named_modules()
            if not compiled.is_path_of_wrapped(path)
        ]
        return cls(root, root, prefix, compiled.class_name(root), modules)
