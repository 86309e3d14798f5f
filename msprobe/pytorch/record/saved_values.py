"""`PrecisionDebugger.save`: values that the user names, and their gradients."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from msprobe.capture.selection import CallId
from msprobe.capture.step import PendingRecord, Step
from msprobe.capture.values import members_of
from msprobe.dump.model import Phase

_MAX_DEPTH = 8


class SavedValues:
    def __init__(self, step: Step, run: Callable[..., None]) -> None:
        """Set up one step's saved values. `run` calls a function for the step, even outside start() and stop()."""
        self._step, self._run = step, run
        self._handles: list[Any] = []
        self._awaited: dict[str, PendingRecord] = {}

    def save(self, value: object, name: str, with_gradients: bool) -> None:
        call = self._step.record_saved_value(name, value)
        if with_gradients and (gradients := self._step.open(CallId(f"{name}_grad", call.number), Phase.SAVED)):
            hooks, holder = len(self._handles), [None]
            self._mirror(value, gradients, holder, 0, "", 0)
            gradients.data = holder
            if len(self._handles) > hooks:
                self._awaited[gradients.name] = gradients

    def detach(self) -> None:
        """Remove the hooks at the end of the step. A gradient that never came is recorded as None."""
        while self._handles:
            self._handles.pop().remove()
        for name in list(self._awaited):
            self._close(name)

    def _mirror(self, value: Any, record: PendingRecord, holder: Any, key: Any, slot: str, depth: int) -> None:
        """Give `holder[key]` the shape of `value`, with a None for each gradient to take the place of."""
        if isinstance(value, torch.Tensor) and value.requires_grad:
            hook = unserializable_hook(partial(self._run, self._arrive, record, holder, key, slot))  # type: ignore[no-untyped-call]
            self._handles.append(value.register_hook(hook))  # type: ignore[no-untyped-call]
        elif depth < _MAX_DEPTH and (members := members_of(value)) is not None:
            if isinstance(members, Mapping):
                items: list[tuple[Any, Any]] = [(str(name), item) for name, item in members.items()]
                holder[key] = {name: None for name, _ in items}
            else:
                items, holder[key] = list(enumerate(members)), [None] * len(members)
            for name, item in items:
                self._mirror(item, record, holder[key], name, f"{slot}.{name}".lstrip("."), depth + 1)

    def _arrive(self, record: PendingRecord, holder: Any, key: Any, slot: str, gradient: torch.Tensor) -> None:
        if record.name in self._awaited:
            holder[key] = self._step.describe(record, slot, gradient)
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._run, self._close, record.name))

    def _close(self, name: str) -> None:
        if record := self._awaited.pop(name, None):
            record.data = record.data[0]
            self._step.close(record.call, Phase.SAVED, record)
