"""The device on which a worker replays."""

import contextlib
import operator
import os
from collections.abc import Sequence
from functools import cache

import torch

from msprobe.core.errors import UserError
from msprobe.core.pools.pool import WORKER_NUMBER
from msprobe.dump.tf32 import TF32_SWITCHES
from msprobe.pytorch.optional_modules import import_if_installed

REDUCED_PRECISION_SWITCHES = (*TF32_SWITCHES["conv"], *TF32_SWITCHES["matmul"])


def resolve_devices(wanted: Sequence[str]) -> tuple[str, ...]:
    """Return the devices' full names, after checking that each can hold a tensor."""
    import_if_installed("torch_npu")
    kinds = [kind for kind in ("npu", "cuda", "xpu") if getattr(getattr(torch, kind, None), "is_available", bool)()]
    if not kinds and any(map(str.isdecimal, wanted)):
        raise UserError("this machine has no NPU or GPU that PyTorch can use", "")
    names = tuple(f"{kinds[0]}:{name}" if name.isdecimal() else name for name in wanted)
    for name in names:
        try:
            torch.ones(1, device=name).cpu()
        except Exception as error:  # each back end has its own
            raise UserError(f"cannot use the device {name}: {str(error).partition(chr(10))[0]:.200}", "") from None
    return names


@cache
def worker_device(devices: tuple[str, ...], uses_jit: bool) -> torch.device:
    import_if_installed("torch_npu")
    device = torch.device(devices[int(os.environ.get(WORKER_NUMBER, 0)) % len(devices)])
    turn_off_tf32(REDUCED_PRECISION_SWITCHES)
    if device.type == "npu":
        getattr(torch, "npu").set_compile_mode(jit_compile=uses_jit)  # noqa: B009 (mypy does not know it)
    if device.index is not None and hasattr(backend := getattr(torch, device.type, None), "set_device"):
        backend.set_device(device)  # type: ignore[union-attr]
    return device


def turn_off_tf32(switches: tuple[str, ...]) -> None:
    """Make float32 kernels compute in float32, and not in TF32 or in an NPU's HF32."""
    for path in switches:
        owner, _, switch = path.rpartition(".")
        with contextlib.suppress(AttributeError):  # this PyTorch has no such device
            setattr(operator.attrgetter(owner)(torch), switch, False)
