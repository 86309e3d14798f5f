"""The hooks that see the passes of a training: the model's batches, its modules' outputs, and the loss."""

import functools
import threading
from collections.abc import Container
from typing import Any, Protocol

import torch
from torch import nn

from msprobe.pytorch.monitoring.wrappers import Function, Wrappers
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.bare_names import unwrapped
from msprobe.pytorch.record.dry_runs import is_in_dry_run
from msprobe.pytorch.record.observer import is_in_backward


class PassListener(Protocol):
    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The script calls a model, or a part of it that has parameters."""

    def module_returned(self, module: nn.Module, output: object) -> None: ...

    def backward_called(self, loss: torch.Tensor) -> None: ...


class _Position(threading.local):
    """Where one thread is."""

    is_in_model = False
    is_hidden = False  # nothing inside the current call is watched


class PassHooks:
    """Leaves out evaluation, which runs without gradients, and the calls that checkpointing repeats.

    It wraps `Module.__call__`, because hooks on a model would be copied and pickled with it, and turn off fast paths.
    """

    def __init__(self, modules: Container[int], listener: PassListener) -> None:
        """`modules` has the ids of all modules of the models, without their wrappers."""
        self._modules, self._listener = modules, listener
        self._position = _Position()
        self._wrappers = Wrappers()
        self._wrappers.wrap(nn.Module, "__call__", self._call_wrapper)
        self._wrappers.wrap(torch.autograd, "backward", self._backward_wrapper)

    def remove(self) -> None:
        self._wrappers.remove()

    def _call_wrapper(self, call: Function) -> Function:
        @compiled.never_compiled
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiled.is_tracing() or not compiled.outside_dynamo(self._is_watched, module):
                return call(module, *args, **kwargs)
            position, was_in_model = self._position, self._position.is_in_model
            is_training = compiled.outside_dynamo(self._enter, module, args, kwargs)
            try:
                output = call(module, *args, **kwargs)
            finally:
                position.is_in_model, position.is_hidden = was_in_model, False
            if is_training:
                compiled.outside_dynamo(self._listener.module_returned, module, output)
            return output

        return call_module

    def _is_watched(self, module: nn.Module) -> bool:
        # A module that is being built has no `_modules` yet.
        return self._is_first_run() and hasattr(module, "_modules") and id(unwrapped(module)) in self._modules

    def _is_first_run(self) -> bool:
        is_transformed = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
        return self._wrappers.are_on and not (self._position.is_hidden or is_transformed or is_in_backward())

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Take note that a call begins, and say whether it is part of the training."""
        is_outermost = not self._position.is_in_model
        # Only the outermost call tells, since reentrant checkpointing turns gradients off inside the model.
        is_training = not is_outermost or (torch.is_grad_enabled() and not is_in_dry_run())
        if is_outermost and is_training and any(True for _ in module.parameters()):
            self._listener.model_called(module, args, kwargs)
        # Which calls show inside a compiled module depends on where its graph breaks.
        self._position.is_in_model, self._position.is_hidden = True, not is_training or compiled.is_compiled(module)
        return is_training

    def _backward_wrapper(self, backward: Function) -> Function:
        @compiled.never_compiled
        @functools.wraps(backward)
        def note_loss_and_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if compiled.is_tracing() or not compiled.outside_dynamo(self._is_first_run):
                return backward(tensors, *args, **kwargs)
            for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
                if isinstance(tensor, torch.Tensor):
                    compiled.outside_dynamo(self._listener.backward_called, tensor)
            self._position.is_hidden = True  # under a torch function mode, `backward` calls itself
            try:
                return backward(tensors, *args, **kwargs)
            finally:
                self._position.is_hidden = False

        return note_loss_and_backward
