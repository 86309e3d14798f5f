"""The hooks that see the passes of a training: the model's batches, its modules' outputs, and the loss."""

import functools
from collections.abc import Container
from typing import Any, Protocol

import torch
from torch import nn

from msprobe.pytorch.monitoring.wrappers import Function, Wrappers
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.observer import is_in_backward


class PassListener(Protocol):
    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def module_returned(self, module: nn.Module, output: object) -> None: ...

    def backward_called(self, loss: torch.Tensor) -> None: ...


class PassHooks:
    """Leaves out evaluation, which runs without gradients, and the calls that checkpointing repeats.

    It wraps `Module.__call__`, because hooks on a model would be copied and pickled with it, and turn off fast paths.
    """

    def __init__(self, models: Container[int], modules: Container[int], listener: PassListener) -> None:
        """`models` has the ids of the models and of their wrappers, and `modules` of those whose outputs are wanted."""
        self._models, self._modules, self._listener = models, modules, listener
        self._is_training: bool | None = None  # None outside the model
        self._wrappers = Wrappers()
        self._wrappers.wrap(nn.Module, "__call__", self._call_wrapper)
        self._wrappers.wrap(torch.autograd, "backward", self._backward_wrapper)

    def remove(self) -> None:
        self._wrappers.remove()

    def _call_wrapper(self, call: Function) -> Function:
        @compiled.never_compiled
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiled.is_tracing() or not (id(module) in self._modules or id(module) in self._models):
                return call(module, *args, **kwargs)
            if not compiled.outside_dynamo(self._is_first_run):
                return call(module, *args, **kwargs)
            outside = self._is_training
            is_training = torch.is_grad_enabled() if outside is None else outside
            if outside is None and id(module) in self._models:
                self._is_training = is_training
                if is_training:
                    self._listener.model_called(module, args, kwargs)
            try:
                output = call(module, *args, **kwargs)
            finally:
                self._is_training = outside
            if is_training and id(module) in self._modules:
                self._listener.module_returned(module, output)
            return output

        return call_module

    def _is_first_run(self) -> bool:
        is_transformed = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
        return self._wrappers.are_on and not is_transformed and not is_in_backward()

    def _backward_wrapper(self, backward: Function) -> Function:
        @functools.wraps(backward)
        def note_loss_and_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if not compiled.is_tracing() and self._is_first_run():
                for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
                    if isinstance(tensor, torch.Tensor):
                        self._listener.backward_called(tensor)
            return backward(tensors, *args, **kwargs)

        return note_loss_and_backward


def backward_node_names(loss: torch.Tensor) -> set[str]:
    """Return the names of the autograd nodes behind a tensor, without their numbers: `ReluBackward`."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.name().rstrip("0123456789") for node in seen}
