"""MindSpore's functions, methods and primitives that are recorded, and what they are called in a dump."""

import inspect
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import mindspore
import mindspore.mint.nn.functional

from msprobe.operators.risk import Risk, risk_of

_OPERATORS = re.compile(r"__([ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor)|eq|setitem)__")
# Beyond those of all frameworks: questions about a tensor, bookkeeping, and functions of functions.
_NEVER = re.compile(
    r"(dyn_|tensor_)?shape|rank|d_?type|asnumpy|assign_value.*|init_data|data_sync|flush_from_cache|hooks|.*_hook|value"
    r"|stop_gradient_?|(deep)?copy|clone|move_to|offload.*|wait_pipeline|delete_|.*_info|.*_register|.*dump|print_?"
    r"|.*_process_group|.*grad|jac.*|jvp|vjp|vmap|linearize|jet|derivative|.*kernel|constexpr|add_flags|convert_.*"
    r"|depend|load|partial|identity|.*_backward|.*bprop|(scalar|tuple|list|sequence|make|hyper)_.*|map|jit_.*"
)
_AS_IN_PYTORCH = {"astype": "to", "cast": "to", "expand_dims": "unsqueeze", "broadcast_to": "expand"}
_AS_IN_PYTORCH |= {"dense": "linear", "mat_mul": "matmul", "batch_mat_mul": "bmm", "conv2_d": "conv2d"}


class Api(NamedTuple):
    owner: Any
    prefix: str
    name: str
    risk: Risk | None  # None for one that is never recorded


@cache
def functions() -> list[Api]:
    mint = mindspore.mint
    spaces = (("Functional", mindspore.ops), ("Mint", mint), ("MintFunctional", mint.nn.functional))
    found = [
        Api(space, prefix, name, _risk(name))
        for prefix, space in spaces
        for name, function in list(vars(space).items())
        if inspect.isroutine(function) and not name.startswith("_")
    ]
    for name in dir(mindspore.Tensor):
        method = inspect.getattr_static(mindspore.Tensor, name)
        is_bound = hasattr(method, "__get__") and not isinstance(method, staticmethod | classmethod)
        if callable(method) and is_bound and (not name.startswith("_") or _OPERATORS.fullmatch(name)):
            found.append(Api(mindspore.Tensor, "Tensor", name, _risk(name)))
    return found


def primitive_classes(base: type = mindspore.ops.Primitive) -> Iterator[type]:
    """Yield the primitive classes that have a `__call__` of their own."""
    if "__call__" in vars(base):
        yield base
    subclasses: list[type] = base.__subclasses__()
    for kind in subclasses:
        yield from primitive_classes(kind)


@cache
def primitive_name(class_name: str) -> tuple[str, Risk | None]:
    """Return a primitive class's name in snake case, and its risk."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()
    return name, _risk(re.sub(r"_(ext|view|ext_view)$", "", name))


def _risk(name: str) -> Risk | None:
    return None if _NEVER.fullmatch(name) else risk_of(_AS_IN_PYTORCH.get(name, name))
