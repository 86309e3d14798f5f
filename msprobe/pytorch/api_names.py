"""What a PyTorch function is called in a dump, and whether it is recorded, as in version 26.2 of the original.

Beyond the original's list, everything that computes is recorded: `rms_norm`, `torch.fft`, `torch.special` and more.
"""

import inspect
import re
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed

from msprobe.capture.risk import Risk, risk_of, words


class Handling(Enum):
    RECORD = "record"
    COLLECTIVE = "record, with the buffers as results"
    LOOK_INSIDE = "record the calls that it makes"
    MULTI_TENSOR = "say that it is missing, if an optimizer made it"


class Api(NamedTuple):
    prefix: str
    name: str
    risk: Risk = Risk.FOCUS
    handling: Handling = Handling.RECORD


COLLECTIVES = words("""
    _all_gather_base _reduce_scatter_base all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all
    all_to_all_single batch_isend_irecv broadcast gather irecv isend recv reduce reduce_scatter reduce_scatter_single
    reduce_scatter_tensor scatter send""")
_RENAMED = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
_PRIVATE = words("""
    _adaptive_avg_pool2d _add_relu _add_relu_ _aminmax _batch_norm_impl_index _convolution _foreach_norm _fused_adamw_
    _softmax_backward_data __and__ __bool__ __eq__ __floordiv__ __iand__ __ifloordiv__ __ilshift__ __ior__ __ipow__
    __irshift__ __ixor__ __lshift__ __or__ __rmod__ __ror__ __rpow__ __rshift__ __rsub__ __rxor__ __setitem__ __xor__
    """)
# Bookkeeping, and calls whose results may not have arrived yet.
_SILENT_NAMESPACES = words(
    "_c10d_functional _c10d_functional_autograd c10d c10d_functional fsdp inductor prim profiler"
)
_NAMESPACE_PREFIXES = {"aten": "Aten", "npu": "NPU", "mindspeed": "MindSpeed"}


def identify(function: Any, listed_namespaces: tuple[str, ...]) -> Api | None:
    """None for a function that is never recorded."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        packet: Any = getattr(function, "overloadpacket", function)
        namespace, _, name = packet._qualified_op_name.partition("::")
        is_silent = namespace in _SILENT_NAMESPACES or namespace in ("aten", "prims")
        if is_silent and namespace not in listed_namespaces:
            return None
        return Api(_NAMESPACE_PREFIXES.get(namespace, namespace), name, Risk.CORE)
    function = _unwrapped(function)
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if (module, name) in (("torch._tensor", "backward"), ("torch.autograd", "backward"), ("torch.autograd", "grad")):
        return Api("", name, Risk.CORE, Handling.LOOK_INSIDE)
    if module == "torch._tensor" and name == "__rdiv__":  # the original shows `2 / a` as a reciprocal and a product
        return Api("", name, Risk.FOCUS, Handling.LOOK_INSIDE)
    if module == "torch.distributed.distributed_c10d" and name in COLLECTIVES:
        return collective(name)
    if module == "torch._tensor" or getattr(function, "__objclass__", None) in torch.Tensor.__mro__:
        return None if name == "clone" else _filtered("Tensor", name)
    if known := _public_names().get(id(function)):
        return _filtered(*known)
    if re.fullmatch(r"_foreach_\w+_|_fused_(adam|adagrad|sgd)_", name):
        return Api("Torch", name, Risk.FOCUS, Handling.MULTI_TENSOR)
    return None


def collective(name: str) -> Api:
    return Api("Distributed", _RENAMED.get(name, name), Risk.CORE, Handling.COLLECTIVE)


def is_also_in_torch(api: Api) -> bool:
    """`F.conv2d` and `torch.conv2d` are one object."""
    return api.prefix == "Functional" and vars(torch).get(api.name) is vars(torch.nn.functional).get(api.name)


def _filtered(prefix: str, name: str) -> Api | None:
    risk = None if name.startswith("_") and name not in _PRIVATE else risk_of(name)
    return None if risk is None else Api(prefix, name, risk)


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(function) if inspect.isfunction(function) else function


@cache
def _public_names() -> dict[int, tuple[str, str]]:
    """By id, since built-ins that share their C function, as `mm` and `spmm` do, are equal."""
    names: dict[int, tuple[str, str]] = {}
    for space, prefix, lead in (
        (torch.fft, "Torch", "fft_"),
        (torch.special, "Torch", "special_"),
        (torch.linalg, "Torch", ""),
        (torch, "Torch", ""),
        (torch.nn.functional, "Functional", ""),
    ):
        for name, function in list(vars(space).items()):
            if inspect.isroutine(function) and (not name.startswith("_") or name in _PRIVATE):
                names[id(_unwrapped(function))] = prefix, lead + name
    names[id(torch.lstm)] = "VF", "lstm"
    return names
