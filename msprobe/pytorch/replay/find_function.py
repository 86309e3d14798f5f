"""From a name in a dump to a tensor operator, and to nothing else."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.overrides import get_testing_overrides

from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


class Unreplayable(Exception):
    """Its text is the reason for the skip."""


class Operator(NamedTuple):
    function: Callable[..., Any]
    source: str  # as a script spells it


_NAMESPACES = {
    "Functional": ("torch.nn.functional",),
    "Tensor": ("torch.Tensor",),
    "Torch": ("torch", "torch.linalg"),
    "VF": ("torch",),
    "Aten": ("torch", "torch.nn.functional", "torch.Tensor"),
}
_ELSEWHERE = {"Distributed": "a collective needs its peers", "Function": "a custom function's code is not in the dump"}
_ARITHMETIC = re.compile(
    r"__(getitem|setitem|bool|neg|invert|abs|eq|ne|[lg][te]|[ri]?(add|sub|mul|matmul|truediv|div|floordiv|mod|pow|and|or"
    r"|xor|[lr]shift))__|float|double|half|bfloat16|long|int|bool|byte|char|short|unique|unique_consecutive"
    r"|__reversed__|zero_|new_(full|ones|zeros)"
)
_NOT_UNIQUE = re.compile(r"(linalg_)?(svd|eigh?|qr|lu(_factor)?)")
_CONSTRUCTORS = re.compile(r"arange|linspace|logspace|eye|full|tri[lu]_indices|ones|zeros|as_strided")
_NOT_ARITHMETIC = re.compile(
    r"backward|set_.*|resize.*|from_.*|record_stream|pin_memory|requires_grad_|retain_grad|detach_|cuda|cpu|_print|_assert.*"
)


def find_function(operator: str) -> Operator:
    prefix, _, name = operator.partition(".")
    if prefix not in _NAMESPACES:
        raise Unreplayable(_ELSEWHERE.get(prefix, f"{prefix:.40} operators have no reference on the CPU"))
    if family_of(operator) is Family.UNINITIALIZED:
        raise Unreplayable("its result is uninitialised memory")
    if _NOT_UNIQUE.fullmatch(name):
        raise Unreplayable("its factors are not unique")
    name = name.partition(".")[0] if prefix == "Aten" else name  # an overload may follow
    places = [(space, name) for space in _NAMESPACES[prefix]]
    if prefix == "Torch" and name.startswith(("fft_", "special_", "linalg_")):
        places = [(f"torch.{name.partition('_')[0]}", name.partition("_")[2])]
    for space, member in places:
        function = getattr(_module(space), member, None) if member.isidentifier() else None
        if callable(function) and _computes(space, member, function):
            return Operator(function, f"{space}.{member}")
    raise Unreplayable(f"{operator:.80} is no tensor operator of this PyTorch")


def _computes(space: str, name: str, function: Any) -> bool:
    """PyTorch lists the functions that take tensors. Of those, an operator also has a kernel, or is a layer's."""
    if _ARITHMETIC.fullmatch(name) or (space in ("torch", "torch.Tensor") and _CONSTRUCTORS.fullmatch(name)):
        return not isinstance(function, type) or space == "torch.Tensor"
    if _NOT_ARITHMETIC.fullmatch(name) or name.startswith("__") or function not in _take_tensors():
        return False
    return space not in ("torch", "torch.Tensor") or hasattr(torch.ops.aten, name)


def _module(space: str) -> Any:
    module: Any = torch
    for name in space.split(".")[1:]:
        module = getattr(module, name)
    return module


@cache
def _take_tensors() -> set[Any]:
    return {*get_testing_overrides(), torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.hardswish}
