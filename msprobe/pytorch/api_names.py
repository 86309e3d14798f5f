"""What a PyTorch function is called in a dump, and whether it is recorded, as in version 26.2 of the original.

Beyond the original's list, everything that computes is recorded: `rms_norm`, `torch.fft`, `torch.special` and more.
"""

import inspect
import re
from enum import Enum, IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed


class Risk(IntEnum):
    """The narrowest `risk_level` that records a call."""

    ALL = 0
    FOCUS = 1
    CORE = 2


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


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLLECTIVES = _words("""
    _all_gather_base _reduce_scatter_base all_gather all_gather_into_tensor all_gather_single all_reduce all_to_all
    all_to_all_single batch_isend_irecv broadcast gather irecv isend recv reduce reduce_scatter reduce_scatter_single
    reduce_scatter_tensor scatter send""")
_RENAMED = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
_LOW_RISK = _words("""
    __bool__ arange atleast_1d atleast_2d atleast_3d bfloat16 bool byte cat cfloat char chunk clamp clone column_stack
    concat concatenate diag diag_embed diagflat double dsplit dstack expand expand_as eye flatten float full full_like
    half hsplit hstack int linspace logspace long moveaxis movedim permute ravel repeat repeat_interleave reshape
    reshape_as row_stack split split_with_sizes squeeze stack swapaxes swapdims tensor_split tile to transpose tril
    tril_indices triu triu_indices type_as unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes
    unsqueeze view_as vsplit vstack""")
_CORE = _words("""
    _fused_adamw_ addbmm addbmm_ addmm addmm_ addmv addmv_ addr addr_ baddbmm baddbmm_ batch_norm bilinear bmm conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding embedding_bag gather group_norm
    instance_norm layer_norm linear local_response_norm matmul mm multi_head_attention_forward mv rms_norm
    scaled_dot_product_attention scatter""")
_PRIVATE = _words("""
    _adaptive_avg_pool2d _add_relu _add_relu_ _aminmax _batch_norm_impl_index _convolution _foreach_norm _fused_adamw_
    _softmax_backward_data __and__ __bool__ __eq__ __floordiv__ __iand__ __ifloordiv__ __ilshift__ __ior__ __ipow__
    __irshift__ __ixor__ __lshift__ __or__ __rmod__ __ror__ __rpow__ __rshift__ __rsub__ __rxor__ __setitem__ __xor__
    """)
# Questions about a tensor, views, copies, and constructors of constant or random tensors.
_NEVER = re.compile(
    r"(is|q|new|to|as|from|sym|sparse|register|storage|get|set|resize|empty|zeros|ones|rand|view)(_(?!as$).*)?(?<!^to)"
    r"|rand(n|int|perm)(_like)?|.*_copy(?<!index_copy)(?<!narrow_copy)|.*data_ptr|c?(row|col)_indices"
    r"|apply_|asarray|broadcast_shapes|can_cast|coalesce|conj|contiguous|copy_|cpu|cuda|dense_dim|detach_?|dim|dim_order"
    r"|element_size|frombuffer|imag|indices|ipu|item|meshgrid|module_load|mtia|ndimension|nelement|npu|numel|numpy"
    r"|pin_memory|positive|promote_types|qscheme|random_|record_stream|requires_grad_|resolve_conj|result_type"
    r"|retain_grad|share_memory_|size|stride|tensor|tolist|type|uniform_|untyped_storage|values|xpu|zero_"
)
# Bookkeeping, and calls whose results may not have arrived yet.
_SILENT_NAMESPACES = _words(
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
    if (name.startswith("_") and name not in _PRIVATE) or _NEVER.fullmatch(name):
        return None
    return Api(prefix, name, Risk.ALL if name in _LOW_RISK else Risk.CORE if name in _CORE else Risk.FOCUS)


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
