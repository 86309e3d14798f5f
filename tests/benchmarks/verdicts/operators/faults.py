"""Ways to corrupt a kernel's result, and a simulated device that does so beneath the recorder."""

from collections.abc import Callable

import torch
from device import Device
from torch.utils._pytree import tree_flatten

Fault = Callable[[torch.Tensor], torch.Tensor]


def _tail(share: float, replace: Fault) -> Fault:
    def corrupt(x: torch.Tensor) -> torch.Tensor:
        flat, length = x.flatten().clone(), max(1, round(x.numel() * share))
        flat[-length:] = replace(flat)[-length:]
        return flat.view(x.shape)

    return corrupt


def _offset(share: float) -> Fault:
    return lambda x: x + share * x.square().mean().sqrt()


def _stale(flat: torch.Tensor) -> torch.Tensor:
    """What an earlier tile left in the buffer."""
    return flat.roll(len(flat) // 2 + 7)


GROSS_FAULTS: dict[str, Fault] = {
    "gain": lambda x: x * 0.7,
    "offset": _offset(0.4),
    "sign_flip": lambda x: -x,
    "zero_tail": _tail(0.2, torch.zeros_like),
    "stale_tail": _tail(0.125, _stale),
    "shifted": lambda x: x.roll(1, -1) if x.ndim else x,
    "transposed": lambda x: x.mT.reshape(x.shape) if x.ndim > 1 else x,
}
SUBTLE_FAULTS: dict[str, Fault] = {
    "slight_gain": lambda x: x * 1.05,
    "slight_offset": _offset(0.05),
    "short_zero_tail": _tail(0.01, torch.zeros_like),
    "short_stale_tail": _tail(0.004, _stale),
}


class FaultyDevice(Device):
    """Counts the kernels that write values for the watched module, and corrupts the one with the given number."""

    def __init__(self, seed: int, site: torch.nn.Module, phase: str, fault: Fault | None = None, number: int = 0):
        super().__init__(seed)
        self.kernel_count = 0
        self._phase, self._fault, self._number = phase, fault, number
        self.watch(site)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():  # or the recorder would see this code, in a backward pass
            result = super().__torch_dispatch__(func, types, args, kwargs)
            phase = "backward" if torch._C._current_autograd_node() else "forward"
            if (
                phase == self._phase
                and self.is_at_site()
                and (written := _written_values(func, phase, result)) is not None
            ):
                self.kernel_count += 1
                if self._fault and self.kernel_count == self._number:
                    written.copy_(self._fault(written.detach().double()))
        return result


def _written_values(func, phase: str, result: object) -> torch.Tensor | None:
    if func.is_view or func.overloadpacket.__name__ in ("_unsafe_view", "squeeze_", "as_strided_"):
        return None
    if phase == "backward" and func.overloadpacket.__name__ in ("add", "add_"):
        return None  # autograd adding up the gradients of a tensor that was used twice, which is no call's work
    return next((x for x in tree_flatten(result)[0] if isinstance(x, torch.Tensor) and x.is_floating_point()), None)
