"""The switches that let a device compute float32 operators in TF32 or HF32, and which of them a dump had on."""

from collections.abc import Mapping
from typing import Any

# Attributes of `torch`, by the kind of operator that they affect. A dump's header has them without `backends.`.
TF32_SWITCHES = {
    "conv": ("backends.cudnn.allow_tf32", "npu.conv.allow_hf32"),
    "matmul": ("backends.cuda.matmul.allow_tf32", "npu.matmul.allow_hf32"),
}


def tf32_kinds(environment: Mapping[str, Any] | None) -> tuple[str, ...]:
    """Return the kinds of operator that could run in reduced precision, by the `environment` of a dump's header."""
    settings = dict(environment or {})
    if str(settings.get("device")).startswith("cpu"):
        settings.pop("cudnn.allow_tf32", None)  # it is on by default, also without cuDNN
    if settings.get("cuda.matmul.fp32_precision") == "tf32":  # the newer way to set it
        settings["cuda.matmul.allow_tf32"] = True
    return tuple(
        kind
        for kind, switches in TF32_SWITCHES.items()
        if any(settings.get(switch.removeprefix("backends.")) is True for switch in switches)
    )
