"""Leaving a model as it was, without holding a copy of all its weights."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch.compile_accuracy_checker.side_runs import random_state_kept
from msprobe.pytorch.record.storages import address_of
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.two_models.attributes import held_by, save
from msprobe.pytorch.two_models.nests import is_plain

Watcher = Callable[[Any, Any, dict[str, Any]], None]  # called with a kernel and its arguments


class KeptState:
    """Puts a model's attributes, buffers and weights back after each run, and the random state too.

    Few models write a weight in their forward pass. The first run is watched, and only such weights are copied.
    """

    def __init__(self, model: nn.Module, devices: set[torch.device], can_be_watched: bool) -> None:
        self._model, self._devices = model, devices
        weights = [weight for weight in model.parameters() if is_plain(weight)]
        others = {
            id(own): own
            for own in tensors_in([each for each in held_by(model) if not isinstance(each, dict | list | tuple)])
        }.values()
        copied = [tensor for tensor in others if not isinstance(tensor, nn.Parameter) and is_plain(tensor)]
        self._memory = [(tensor, tensor.data) for tensor in (*weights, *copied)]
        self._values = {id(tensor): tensor.detach().clone() for tensor in copied}
        self._copies = [(tensor.data, self._values[id(tensor)]) for tensor in copied]
        self._unwritten: dict[int | None, list[torch.Tensor]] = {}
        for weight in weights:
            self._unwritten.setdefault(address_of(weight), []).append(weight.data)
        for address in () if can_be_watched else list(self._unwritten):
            self._copy_weights(address)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        restorers = list(filter(None, map(save, held_by(self._model))))
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with random_state_kept(self._devices):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for restore in restorers:
                restore()
            for tensor, memory in self._memory:
                if address_of(tensor) != address_of(memory) or tensor.shape != memory.shape:
                    tensor.data = memory
            for memory, values in self._copies:
                with torch.inference_mode(memory.is_inference()):
                    if not torch.equal(memory, values):
                        memory.copy_(values)

    def has_changed(self, buffer: torch.Tensor) -> bool:
        """Say whether the run that is under way has written this buffer, or made it."""
        before = self._values.get(id(buffer))
        return before is None or before.shape != buffer.shape or not torch.equal(before, buffer)

    def watching_weights(self, watcher: Watcher) -> TorchDispatchMode:
        """Return the first run's mode, which tells `watcher` of each kernel, and copies a weight before a write."""
        return _WatchingWrites(self, watcher)

    def _copy_weights(self, address: int | None) -> None:
        self._copies += [(memory, memory.clone()) for memory in self._unwritten.pop(address, ())]


class ModeBesideCompiler(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A mode under which `torch.compile` still compiles. Under any other, it runs that code eagerly from then on."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class _WatchingWrites(ModeBesideCompiler):
    def __init__(self, state: KeptState, watcher: Watcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._state, self._watcher = state, watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watcher(func, args, kwargs or {})
        for tensor in written_arguments(func, args, kwargs or {}):
            self._state._copy_weights(address_of(tensor))
        return func(*args, **(kwargs or {}))


def written_arguments(kernel: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors into which a kernel writes, by its schema."""
    schema = getattr(kernel, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = dict(zip((formal.name for formal in schema.arguments), args, strict=False)) | kwargs
    return tensors_in(
        [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    )
