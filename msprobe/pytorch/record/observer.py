"""What all hooks of one step share. Through it, they can neither be seen by other tools nor break the training."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from msprobe.capture.selection import CallId
from msprobe.capture.step import Step
from msprobe.pytorch.record.device import backends
from msprobe.pytorch.record.main_gradients import MainGradients
from msprobe.pytorch.record.sources import Sources
from msprobe.pytorch.record.tensors import TensorDescriber

CAPTURE_OMISSION = "the calls that were captured into a graph are not recorded"

Result = TypeVar("Result")


class _Position(threading.local):
    """Where one thread is."""

    module: CallId | None = None
    hidden = 0  # above 0 inside a call that is recorded as a whole


class Observer:
    def __init__(self, step: Step, fail: Callable[[Exception], None]) -> None:
        self.step = step
        assert isinstance(step.describer, TensorDescriber)
        self.summaries, self.meshes = step.describer.on_device, step.describer.meshes
        self.sources = Sources(self.summaries.forget)
        self.main_gradients = MainGradients(self)
        self._accelerators = list(backends.accelerators().values())
        self.position = _Position()
        self.backward_marks: dict[tuple[str, int], dict[str, object]] = {}  # further keys for modules' records
        self.in_token_range = True
        self.is_paused = False  # during work that is no part of the step
        self._fail = fail
        self._lock = threading.Lock()
        self._postponed: list[tuple[CallId, Callable[[], None]]] = []

    @property
    def is_on(self) -> bool:
        return self.step.is_on and self.in_token_range and not self.is_paused

    def run(self, work: Callable[..., Result], *args: Any) -> Result | None:
        """Do the recorder's own work, unseen by other modes. Return None if it was not done, or raised."""
        if self.is_paused or not (self.step.is_on and self.in_token_range):
            return None
        try:
            # Captured kernels have not run, ours would become part of the graph, and a copy would spoil it.
            if self._accelerators and any(map(backends.is_capturing, self._accelerators)):
                self.step.omit(CAPTURE_OMISSION)
                return None
            with torch._C.DisableTorchFunction():
                if not (torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()):
                    return work(*args)
                with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
                    return work(*args)
        except Exception as error:
            self._fail(error)
            return None

    def postpone(self, module: CallId, close: Callable[[], None], goes_first: bool = False) -> None:
        """Close a module's record later. It must follow those of the calls inside, which may end after it."""
        with self._lock:
            self._postponed.insert(0 if goes_first else len(self._postponed), (module, close))

    def close_postponed(self, call: CallId | None) -> None:
        """Close the postponed modules that do not enclose `call`, innermost first."""
        with self._lock:
            postponed, self._postponed = self._postponed, []
            for module, close in postponed:
                if call and call.is_inside(module):
                    self._postponed.append((module, close))
                else:
                    close()

    def after_backward(self, close: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self.run(self._end_of_pass, close))

    def _end_of_pass(self, close: Callable[[], None]) -> None:
        if self._postponed:
            self.close_postponed(None)
        close()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
