"""Finding the PyTorch function for a name in a dump. A dump is untrusted, so only tensor operators are found."""

import pkgutil
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.overrides import get_testing_overrides

from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator


class Unreplayable(Exception):
    """The call cannot be replayed, and is skipped. The message says why."""


class NoKernel(Exception):
    """A fused operator cannot be run here, so that only its recorded results can be checked."""


class TorchFunction(NamedTuple):
    function: Callable[..., Any]
    source: str  # as a script spells it, or empty if no script can call it


_NAMESPACES = {
    "Functional": ("torch.nn.functional",),
    "Tensor": ("torch.Tensor",),
    "Torch": ("torch", "torch.linalg"),
    "VF": ("torch",),
    "Aten": ("torch", "torch.nn.functional", "torch.Tensor"),
}
_WHY_NOT_REPLAYED = {
    "Distributed": "a collective needs its peers",
    "Function": "a custom function's code is not in the dump",
}
_ARITHMETIC = re.compile(
    r"__(getitem|setitem|bool|neg|invert|abs|eq|ne|[lg][te]|[ri]?(add|sub|mul|matmul|truediv|div|floordiv|mod|pow|and|or"
    r"|xor|[lr]shift))__|float|double|half|bfloat16|long|int|bool|byte|char|short|unique|unique_consecutive"
    r"|__reversed__|zero_|new_(full|ones|zeros)"
)
_NON_UNIQUE_FACTORS = re.compile(r"(linalg_)?(svd|eigh?|qr|lu(_factor)?)")
_CONSTRUCTORS = re.compile(r"arange|linspace|logspace|eye|full|tri[lu]_indices|ones|zeros|as_strided")
_NOT_ARITHMETIC = re.compile(
    r"backward|set_.*|resize.*|from_.*|record_stream|pin_memory|requires_grad_|retain_grad|detach_|cuda|cpu|_print|_assert.*"
)


def is_fused(operator: str) -> bool:
    """Say whether this is one of an NPU's own operators, and has a NumPy reference."""
    entry = find_operator(operator)
    return operator.startswith(("NPU.", "atb.", "MindSpeed.")) and "npu_" in entry.name and entry.reference is not None


def find_function(operator: str) -> TorchFunction:
    prefix, _, name = operator.partition(".")
    if is_fused(operator):
        return _fused_function(prefix, name.partition(".")[0])
    if prefix not in _NAMESPACES:
        raise Unreplayable(_WHY_NOT_REPLAYED.get(prefix, f"{operator:.80} has no reference on the CPU"))
    if family_of(operator) is Family.UNINITIALIZED:
        raise Unreplayable("its result is uninitialised memory")
    if _NON_UNIQUE_FACTORS.fullmatch(name):
        raise Unreplayable("its factors are not unique")
    name = name.partition(".")[0] if prefix == "Aten" else name  # an overload may follow
    places = [(space, name) for space in _NAMESPACES[prefix]]
    if prefix == "Torch" and name.startswith(("fft_", "special_", "linalg_")):
        places = [(f"torch.{name.partition('_')[0]}", name.partition("_")[2])]
    for space, member in places:
        function = getattr(pkgutil.resolve_name(space), member, None) if member.isidentifier() else None
        if callable(function) and _is_tensor_operator(space, member, function):
            return TorchFunction(function, f"{space}.{member}")
    raise Unreplayable(f"{operator:.80} is no tensor operator of this PyTorch")


def _fused_function(prefix: str, name: str) -> TorchFunction:
    # ATB's operators and version 3 of the attention want some tensors on the host, and a dump does not say which.
    can_be_run = prefix == "NPU" and name.isidentifier() and name.startswith("npu_") and not name.endswith("_v3")

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (can_be_run and hasattr(torch.ops.npu, name)):
            raise NoKernel
        return getattr(torch.ops.npu, name)(*args, **kwargs)

    return TorchFunction(run, f"torch.ops.npu.{name}" if can_be_run else "")


def _is_tensor_operator(space: str, name: str, function: Any) -> bool:
    """Say whether PyTorch lists the function as taking tensors, and it has a kernel or belongs to a layer."""
    if _ARITHMETIC.fullmatch(name) or (space in ("torch", "torch.Tensor") and _CONSTRUCTORS.fullmatch(name)):
        return not isinstance(function, type) or space == "torch.Tensor"
    if _NOT_ARITHMETIC.fullmatch(name) or name.startswith("__") or function not in _tensor_functions():
        return False
    return space not in ("torch", "torch.Tensor") or hasattr(torch.ops.aten, name)


@cache
def _tensor_functions() -> set[Any]:
    return {*get_testing_overrides(), torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.hardswish}
