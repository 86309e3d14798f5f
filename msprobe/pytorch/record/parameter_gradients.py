"""The `parameters_grad` records: what each backward pass gives a module's own parameters, before it is accumulated."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from msprobe.capture.selection import CallId
from msprobe.capture.step import PendingRecord
from msprobe.dump.model import Phase
from msprobe.pytorch.record.observer import Observer


class ParameterGradients:
    """The hooks on one module's parameters."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._handles: dict[str, Any] = {}
        self._parameters: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        self._latest_forward = CallId("", 0)
        self._open: tuple[CallId, PendingRecord | None] | None = None
        self._missing: set[str] = set()

    def watch(self, call: CallId, parameters: Mapping[str, torch.Tensor]) -> None:
        """Hook the parameters anew for each forward, as FSDP puts other tensors in their places."""
        self._latest_forward, self._parameters = call, weakref.WeakValueDictionary(parameters)
        self.hook()

    def hook(self) -> None:
        self.unhook()
        for name, parameter in [item for item in self._parameters.items() if item[1].requires_grad]:
            hook = unserializable_hook(partial(self._observer.run, self._arrive, name))  # type: ignore[no-untyped-call]
            self._handles[name] = parameter.register_hook(hook)  # type: ignore[no-untyped-call]

    def unhook(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _arrive(self, name: str, gradient: torch.Tensor | None) -> None:
        step, forward = self._observer.step, self._latest_forward
        if name not in self._missing:  # a backward pass within another, as checkpointing runs them
            self._close()
        if self._open is None:
            call = step.identify_parameter_gradients(forward)
            self._observer.close_postponed(call)
            self._open, self._missing = (call, step.open(call, Phase.PARAMETER_GRADIENTS)), set(self._handles)
            self._observer.after_backward(self._close)
        if (record := self._open[1]) and step.wants("output"):
            gradient = self._observer.main_gradients.of_parameter(self._parameters.get(name), gradient)
            record.data[name] = [step.describe(record, name, gradient)]
        self._missing.discard(name)
        if not self._missing:
            self._observer.postpone(self._open[0], self._close, goes_first=True)

    def _close(self) -> None:
        if self._open:
            (call, record), self._open = self._open, None
            if record:
                record.data = {name: record.data[name] for name in self._handles if name in record.data}
            self._observer.step.close(call, Phase.PARAMETER_GRADIENTS, record)
