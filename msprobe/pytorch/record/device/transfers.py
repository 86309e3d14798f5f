"""Bringing many small tensors to the host in one transfer, so that no call has to wait for its device."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from msprobe.pytorch.record.device import backends

_BUFFER_BYTES = 4 << 20  # for each stream
_ALIGNMENT = 16
Receiver = Callable[[torch.Tensor], None]


class _Slot(NamedTuple):
    start: int  # in bytes
    dtype: torch.dtype
    shape: Sequence[int]
    receive: Receiver


class _Buffer:
    """Device memory that one stream fills. A copy to the host on that stream therefore waits for all of it."""

    def __init__(self, device: torch.device, stream: Any) -> None:
        self._stream = stream
        with torch.inference_mode(False):  # or it could not be written after that mode has ended
            self._bytes = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._used = 0
        self.slots: list[_Slot] = []

    def add(
        self, dtype: torch.dtype, shape: Sequence[int], fill: Callable[[torch.Tensor], object], receive: Receiver
    ) -> None:
        size = math.prod(shape) * dtype.itemsize
        if self._used + size > _BUFFER_BYTES:
            self.send()
        slot = _Slot(self._used, dtype, shape, receive)
        fill(_view_of(self._bytes, slot))
        self.slots.append(slot)
        self._used += size + -size % _ALIGNMENT

    def send(self) -> None:
        slots, used, self.slots, self._used = self.slots, self._used, [], 0
        if slots:
            with backends.on_stream(self._bytes.device, self._stream):
                host = self._bytes[:used].cpu()
            for slot in slots:
                slot.receive(_view_of(host, slot))


class Transfers:
    def __init__(self) -> None:
        self._buffers: dict[tuple[torch.device, Any], _Buffer] = {}
        self._lock = threading.RLock()  # backward runs in a thread for each device

    def add(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shape: Sequence[int],
        fill: Callable[[torch.Tensor], object],
        receive: Receiver,
    ) -> None:
        """Have `fill` write a device tensor of at most a few megabytes. `receive` later gets it on the host."""
        key = device, backends.current_stream(device)
        with self._lock:
            if key not in self._buffers:
                self._buffers[key] = _Buffer(*key)
            self._buffers[key].add(dtype, shape, fill, receive)

    def is_waiting(self) -> bool:
        with self._lock:
            return any(buffer.slots for buffer in self._buffers.values())

    def send_all(self) -> None:
        """Deliver all that waits. This never waits for the whole device, where a receive may still be posted."""
        with self._lock:
            while self._buffers:  # they are given back, as no further tensor may come
                self._buffers.popitem()[1].send()


def _view_of(memory: torch.Tensor, slot: _Slot) -> torch.Tensor:
    end = slot.start + math.prod(slot.shape) * slot.dtype.itemsize
    return memory[slot.start : end].view(slot.dtype).view(slot.shape)
