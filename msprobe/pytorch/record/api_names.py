"""What a PyTorch function is called in a dump, and whether it is recorded, as in mindstudio-probe 26.2.

Beyond its list, everything that computes is recorded: `rms_norm`, `torch.fft`, `torch.special` and more.
At the risk level `ALL`, so is everything else that writes values.
"""

import inspect
import re
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed

from msprobe.core.text import words
from msprobe.operators.risk import VIEWS, Risk, risk_of


class Handling(Enum):
    RECORD = "record"
    COLLECTIVE = "record, with the buffers as results"
    LOOK_INSIDE = "record the calls that it makes"
    MULTI_TENSOR = "say that it is missing, if an optimizer made it"
    ALLOCATE = "mark its result as uninitialized"
    RECORD_IF_NEW = "record, unless it gives a view or its input"
    END_SOURCES = "only end the sources of what it writes"


class Api(NamedTuple):
    prefix: str
    name: str
    risk: Risk = Risk.FOCUS
    handling: Handling = Handling.RECORD
    is_added: bool = False  # mindstudio-probe records it at no risk level
    is_custom: bool = False  # from `torch.ops` or registered by the user, so that its name does not say what it writes


TRITON = "Triton"  # the prefix of its kernels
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
# These write values, and mindstudio-probe never records them.
_ADDED = words("""
    __invert__ __rand__ __reversed__ __rfloordiv__ __rlshift__ __rmatmul__ __rrshift__ apply_ as_strided_scatter clone
    copy_ new_full new_ones new_zeros ones ones_like rand rand_like randint randint_like randn randn_like random_
    randperm uniform_ zero_ zeros zeros_like""")
# Whether these copy depends on their arguments. They change none, so they can be recorded after they have run.
_MAY_COPY = words("""
    __getitem__ as_tensor asarray bfloat16 bool byte cdouble cfloat chalf char coalesce conj_physical contiguous cpu
    cuda double flatten float half int long meshgrid mtia new_tensor npu ravel reshape reshape_as resolve_conj
    resolve_neg short sum_to_size tensor to to_dense to_sparse type type_as xpu""")
FROM_DATA = words("as_tensor asarray new_tensor tensor")
_ALLOCATORS = words("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
_NO_KERNEL = re.compile(r"_(foreach|fused_(adam|adagrad|sgd)|assert|check|empty|functional|test|validate).*|__.*")
# Bookkeeping, and calls whose results may not have arrived yet.
_SILENT_NAMESPACES = words(
    "_c10d_functional _c10d_functional_autograd c10d c10d_functional fsdp inductor prim profiler"
)
_NAMESPACE_PREFIXES = {"aten": "Aten", "npu": "NPU", "mindspeed": "MindSpeed"}


def identify(function: Any, listed_namespaces: tuple[str, ...]) -> Api | None:
    """Return a function's name, risk and handling, or None if it is never recorded."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        packet: Any = getattr(function, "overloadpacket", function)
        namespace, _, name = packet._qualified_op_name.partition("::")
        prefix = _NAMESPACE_PREFIXES.get(namespace, namespace)
        if namespace in listed_namespaces or not (namespace in _SILENT_NAMESPACES or namespace in ("aten", "prims")):
            return Api(prefix, name, Risk.CORE, is_custom=True)
        api = _api_by_name(prefix, name) if namespace == "aten" else None
        return api and api._replace(risk=Risk.ALL, is_added=True, is_custom=True)
    function = _unwrapped(function)
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    if (module, name) in (("torch._tensor", "backward"), ("torch.autograd", "backward"), ("torch.autograd", "grad")):
        return Api("", name, Risk.CORE, Handling.LOOK_INSIDE)
    if module == "torch._tensor" and name == "__rdiv__":  # mindstudio-probe records `2 / a` as reciprocal and mul
        return Api("", name, Risk.FOCUS, Handling.LOOK_INSIDE)
    if module == "torch.distributed.distributed_c10d" and name in COLLECTIVES:
        return collective(name)
    if module == "torch._tensor" or getattr(function, "__objclass__", None) in torch.Tensor.__mro__:
        return _added_api("Tensor", name) if name == "clone" else _api_by_name("Tensor", name)
    if known := _public_names().get(id(function)):
        return _api_by_name(*known)
    if re.fullmatch(r"_foreach_\w+_|_fused_(adam|adagrad|sgd)_", name):
        return Api("Torch", name, Risk.FOCUS, Handling.MULTI_TENSOR)
    if module == "torch.nn.init":
        return Api("Torch", name, Risk.CORE, Handling.END_SOURCES)
    if module == "torch._C._nn" or (module == "torch" and inspect.isbuiltin(function)):
        return _api_by_name("Torch", name) if name.startswith("_") else _added_api("Torch", name)
    return None


def at_risk_level(api: Api, level: Risk) -> Api | None:
    """Return the API with the handling that it gets at a risk level, or None if it needs none."""
    if api.risk < level:
        return None if api.handling is Handling.LOOK_INSIDE else api._replace(handling=Handling.END_SOURCES)
    if level is Risk.ALL and api.handling is Handling.RECORD and api.risk is not Risk.CORE:
        if api.name in VIEWS or api[:2] == ("Tensor", "unfold"):
            return None
        if api.name in _MAY_COPY or api.name.removesuffix("_") in VIEWS:
            return api._replace(handling=Handling.RECORD_IF_NEW)
    return api


def collective(name: str) -> Api:
    return Api("Distributed", _RENAMED.get(name, name), Risk.CORE, Handling.COLLECTIVE)


def is_also_in_torch(api: Api) -> bool:
    """Say whether a function of `F` is the same object in `torch`, as `conv2d` is."""
    return api.prefix == "Functional" and vars(torch).get(api.name) is vars(torch.nn.functional).get(api.name)


def _api_by_name(prefix: str, name: str) -> Api | None:
    """Return the API of this name, or None if it writes no values."""
    is_private = name.startswith("_") and name not in _PRIVATE
    if not is_private and (risk := risk_of(name)) is not None:
        return Api(prefix, name, risk)
    if name in _ALLOCATORS:
        return Api(prefix, name, Risk.CORE, Handling.ALLOCATE)
    if name in _ADDED or name in _MAY_COPY or name.endswith("_copy"):
        return _added_api(prefix, name)
    if is_private and prefix != "Tensor" and not _NO_KERNEL.fullmatch(name):  # such as `_grouped_mm` and `_scaled_mm`
        handling = Handling.RECORD if name.endswith("_") else Handling.RECORD_IF_NEW
        return _added_api(prefix, name)._replace(handling=handling)
    return None


def _added_api(prefix: str, name: str) -> Api:
    return Api(prefix, name, Risk.ALL, is_added=True)


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(function) if inspect.isfunction(function) else function


@cache
def _public_names() -> dict[int, tuple[str, str]]:
    """Return prefixes and names by id, since built-ins that share a C function, like `mm` and `spmm`, are equal."""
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
