"""What a dump says of the run that it came from: the things, beside the model and its data, that change results."""

import contextlib
import operator
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

_LIBRARIES = (
    *("msprobe", "torch", "torch_npu", "numpy", "transformers", "accelerate", "peft", "datasets", "deepspeed"),
    *("megatron.core", "mindspeed", "apex", "flash_attn", "transformer_engine", "triton", "vllm", "vllm_ascend"),
)
# Never the whole environment, which holds tokens and passwords.
_VARIABLES = (
    *("ASCEND_LAUNCH_BLOCKING", "ASCEND_RT_VISIBLE_DEVICES", "ATB_LLM_LCOC_ENABLE", "CLOSE_MATMUL_K_SHIFT"),
    *("HCCL_ALGO", "HCCL_DETERMINISTIC", "HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE", "INF_NAN_MODE_ENABLE"),
    *("LCCL_DETERMINISTIC", "CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING"),
    *("CUDA_VISIBLE_DEVICES", "NCCL_ALGO", "NCCL_DETERMINISTIC", "NCCL_PROTO", "NVIDIA_TF32_OVERRIDE"),
    *("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "PYTHONHASHSEED"),
)
_SWITCHES = (
    *("backends.cudnn.deterministic", "backends.cudnn.benchmark", "backends.cudnn.allow_tf32"),
    *("backends.cuda.matmul.allow_tf32", "backends.cuda.matmul.fp32_precision"),
    *("backends.cuda.matmul.allow_fp16_reduced_precision_reduction", "npu.matmul.allow_hf32", "npu.conv.allow_hf32"),
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)


def environment() -> dict[str, Any]:
    questions: dict[str, Callable[[], object]] = {
        "device": _device,
        "world_size": lambda: dist.get_world_size() if dist.is_initialized() else 1,
        "seed": torch.initial_seed,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        **{name.removeprefix("backends."): partial(operator.attrgetter(name), torch) for name in _SWITCHES},
        "default_dtype": lambda: str(torch.get_default_dtype()),
        "threads": torch.get_num_threads,
        "python": platform.python_version,
    }
    answers: dict[str, Any] = {}
    for name, question in questions.items():
        with contextlib.suppress(AttributeError, RuntimeError):  # not in this build, or set through another interface
            answers[name] = question()
    answers |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return answers | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _device() -> str:
    """Only an accelerator that the script has started is asked: starting one would take memory, and forbid forks."""
    for kind in ("npu", torch._C._get_privateuse1_backend_name(), "cuda", "xpu"):
        backend = getattr(torch, kind, None)
        if backend and getattr(backend, "is_initialized", bool)():
            return f"{kind}: {backend.get_device_name()}"
    return f"cpu: {platform.machine()}"
