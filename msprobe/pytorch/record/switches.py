"""The device, the seed and the switches of PyTorch that change results."""

import operator
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from msprobe.capture.environment import SATURATES, describe_environment
from msprobe.pytorch.record.device import backends

_SWITCHES = (
    *("backends.cudnn.deterministic", "backends.cudnn.benchmark", "backends.cudnn.allow_tf32"),
    *("backends.cuda.matmul.allow_tf32", "backends.cuda.matmul.fp32_precision"),
    *("backends.cuda.matmul.allow_fp16_reduced_precision_reduction", "npu.matmul.allow_hf32", "npu.conv.allow_hf32"),
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)


def describe_torch() -> dict[str, Any]:
    """Return the `environment` of a dump's header."""
    questions: dict[str, Callable[[], object]] = {
        "device": _device,
        "world_size": lambda: dist.get_world_size() if dist.is_initialized() else 1,
        "seed": torch.initial_seed,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        **{name.removeprefix("backends."): partial(operator.attrgetter(name), torch) for name in _SWITCHES},
        **({SATURATES: lambda: True} if backends.saturates() else {}),
        "default_dtype": lambda: str(torch.get_default_dtype()),
        "threads": torch.get_num_threads,
    }
    return describe_environment(questions)


def _device() -> str:
    """Name the accelerator that the script has started, or the CPU. Starting one would take memory and forbid forks."""
    for kind, backend in backends.accelerators().items():
        if backends.is_started(backend):
            return f"{kind}: {backend.get_device_name()}"
    return f"cpu: {platform.machine()}"
