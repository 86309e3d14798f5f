"""The numbers that the collectors have taken in the current step, until they are written."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from msprobe.core.text import printable
from msprobe.pytorch.monitor.collectors.statistics import measure
from msprobe.pytorch.monitor.sample import Measures, Sample
from msprobe.pytorch.monitoring.wrappers import unseen
from msprobe.pytorch.record.compiled import is_tracing

log = logging.getLogger("msprobe")


class StepSamples:
    def __init__(self) -> None:
        self.has_failed = False
        self.measures: Mapping[str, Measures] = {}  # for each kind of sample that is wanted
        self._pending: dict[Hashable, tuple[Sample, dict[str, torch.Tensor]]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self._pending)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", printable(message))

    def guarded(self, work: Callable[..., object]) -> Callable[..., None]:
        """Return `work` as a hook that autograd and other tools do not see, and that cannot stop the training."""

        def hook(*args: Any) -> None:
            if is_tracing() or self.has_failed:
                return
            try:
                with torch._C._DisableAutocast():
                    unseen(work, *args)
            except Exception:
                self.has_failed = True
                log.exception("the monitor has failed and writes no more steps, but the training goes on")

        return hook

    def count_call(self, key: Hashable) -> int:
        """Return how often `key` has been counted in this step before now."""
        self._calls[key] += 1
        return self._calls[key] - 1

    def add(self, sample: Sample, value: object, key: Hashable = None) -> None:
        """Add a sample with the statistics of `value`. It replaces an earlier one with the same `key`."""
        if sample.kind not in self.measures:
            return
        numbers = {}
        if isinstance(value, torch.Tensor):
            numbers = measure(value, self.measures[sample.kind])
            sample.shape, sample.dtype = None if value.is_nested else list(value.shape), str(value.dtype)
        self._pending[key or object()] = sample, numbers

    def add_numbers(self, sample: Sample, numbers: dict[str, torch.Tensor]) -> None:
        self._pending[object()] = sample, numbers

    def so_far(self) -> list[Sample]:
        """Return this step's samples in the order in which they were taken. This waits for the device."""
        places: dict[tuple[torch.device, torch.dtype], list[tuple[Sample, str, torch.Tensor]]] = {}
        for sample, numbers in self._pending.values():
            for name, number in numbers.items():
                places.setdefault((number.device, number.dtype), []).append((sample, name, number))
        for entries in places.values():  # one copy for each device and dtype, and not one for each number
            values = torch.stack([number for _, _, number in entries]).tolist()
            for (sample, name, _), value in zip(entries, values, strict=True):
                sample.values[name] = value
        return [sample for sample, _ in self._pending.values()]

    def clear(self) -> None:
        self._pending.clear()
        self._calls.clear()
