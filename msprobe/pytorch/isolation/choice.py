"""Which module calls the config's `load` chooses."""

from fnmatch import fnmatchcase

from torch import nn

from msprobe.config.config_json.schema import Load


def is_chosen(load: Load, module: nn.Module, operator: str, number: int) -> bool:
    """Say whether a call is to be isolated. `operator` is `Module.<path>.<Class>`."""
    path, _, class_name = operator.removeprefix("Module.").rpartition(".")
    if f"{operator}.forward.{number}" in load.modules:
        return True
    if any(fnmatchcase(name, pattern) for pattern in load.select for name in (path, class_name)):
        return True
    if "parametrizations" in path.split("."):  # it computes a weight
        return False
    if load.depth is not None:
        depth = 0 if path == "root" else path.count(".") + 1
        return depth == load.depth or (depth < load.depth and _is_leaf(module))
    return not (load.modules or load.select) and _is_leaf(module)


def _is_leaf(module: nn.Module) -> bool:
    """Say whether it calls no other module. `MultiheadAttention` only reads the weights of its child."""
    children = (child for name, child in module.named_children() if name != "parametrizations")
    return isinstance(module, nn.MultiheadAttention) or next(children, None) is None
