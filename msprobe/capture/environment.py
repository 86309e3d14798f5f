"""What a dump says of the run that it came from: the things, beside the model and its data, that change results."""

import contextlib
import os
import platform
import sys
from collections.abc import Callable, Mapping
from typing import Any

SATURATES = "npu.saturates"  # present if an overflow gives the largest finite value, and no infinity
_LIBRARIES = (
    *("msprobe", "torch", "torch_npu", "mindspore", "numpy", "transformers", "accelerate", "peft", "datasets"),
    "deepspeed",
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


def describe_environment(questions: Mapping[str, Callable[[], object]]) -> dict[str, Any]:
    """Return the answers to the framework's `questions`, the libraries' versions and some environment variables."""
    answers: dict[str, Any] = {}
    for name, question in questions.items():
        # Not in this build (older PyTorch asserts as much), or set through another interface.
        with contextlib.suppress(AttributeError, AssertionError, RuntimeError):
            answers[name] = question()
    answers["python"] = platform.python_version()
    answers |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    return answers | {name: os.environ[name] for name in _VARIABLES if name in os.environ}
