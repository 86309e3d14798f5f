"""What the recorder asks of `torch.cuda`, `torch.npu` and their like. No question starts a device."""

import contextlib
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

_GRAPH_CLASSES = ("CUDAGraph", "NPUGraph", "XPUGraph", "MLUGraph", "MUSAGraph")
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW


def accelerators() -> dict[str, Any]:
    """Return the modules of the accelerators that this PyTorch supports, by their device type."""
    is_built = {"cuda": torch.backends.cuda.is_built(), "xpu": getattr(torch._C, "_has_xpu", False)}  # type: ignore[no-untyped-call]
    kinds = ("npu", torch._C._get_privateuse1_backend_name(), "cuda", "xpu")
    return {kind: getattr(torch, kind) for kind in kinds if hasattr(torch, kind) and is_built.get(kind, True)}


def is_started(backend: Any) -> bool:
    return bool(getattr(backend, "is_initialized", bool)())


def is_capturing(backend: Any) -> bool:
    """Say whether kernels that are launched now go into a graph instead of running."""
    return is_started(backend) and bool(getattr(backend, "is_current_stream_capturing", bool)())


def is_any_capturing() -> bool:
    return any(map(is_capturing, accelerators().values()))


def graph_classes() -> list[type]:
    """Return the classes whose `replay` runs a captured graph."""
    found = (getattr(backend, name, None) for backend in accelerators().values() for name in _GRAPH_CLASSES)
    return list(dict.fromkeys(filter(None, found)))  # `transfer_to_npu` gives one class two names


def current_stream(device: torch.device) -> Any:
    """Return the stream on which kernels are launched now, or None for a device that has no streams."""
    ask = getattr(getattr(torch, device.type, None), "current_stream", None)
    return ask(device) if ask else None


def on_stream(device: torch.device, stream: Any) -> AbstractContextManager[Any]:
    if stream is None or stream == current_stream(device):
        return contextlib.nullcontext()
    return getattr(torch, device.type).stream(stream)  # type: ignore[no-any-return]


def has_private_format(tensor: torch.Tensor) -> bool:
    """Say whether an NPU stores the tensor in a tiled layout, which its strides do not describe."""
    ask = getattr(sys.modules.get("torch_npu"), "get_npu_format", None)
    return bool(ask and tensor.device.type == "npu" and ask(tensor) not in _PLAIN_NPU_FORMATS)


def saturates() -> bool:
    """Say whether an overflow on the NPU gives the largest finite value instead of an infinity."""
    npu = getattr(torch, "npu", None)
    has_infinities = getattr(getattr(npu, "utils", None), "is_support_inf_nan", None)
    return bool(has_infinities and is_started(npu) and not has_infinities())
