"""The `Optimizer` records: parameters' gradients after accumulation, the reduction between ranks, and clipping."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, _global_optimizer_pre_hooks

from msprobe.capture.selection import CallId
from msprobe.capture.step import Step
from msprobe.dump.model import OPTIMIZER_PREFIX, Phase
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.held_gradients import HeldGradient, find_gradients
from msprobe.pytorch.record.loss_scale import LossScale
from msprobe.pytorch.record.observer import Observer, is_in_backward
from msprobe.pytorch.record.setup import describe_optimizers
from msprobe.pytorch.record.storages import address_of


@dataclass
class _Progress:
    """How far a step has come. It outlives a recorder, as a step may return to a folder that it has left."""

    numbers: Counter[str] = field(default_factory=Counter)  # of the optimizer steps that each operator has had
    provisional: list[str] = field(default_factory=list)  # the operators that the latest stop() has looked at
    updated: set[str] = field(default_factory=set)  # those that have had their step since the latest backward pass
    # The value of `Step.backward_calls` at the latest stop(), recorded update, and update that was not recorded.
    seen_at_stop: int = 0
    seen_at_update: int = 0
    used_up: int = 0


_PROGRESS = WeakKeyDictionary[Step, _Progress]()
_HOOKS: Any = _global_optimizer_pre_hooks
# A compiled optimizer guards on the hooks and their keys. With new ones, each step would be compiled anew.
_HOOK_KEY = -1
_listeners: dict["OptimizerGradients", None] = {}


class OptimizerGradients:
    """Records the gradients before each optimizer's step, or else at stop().

    What stop() records is provisional: the next start() of the step may add further micro-batches to it.
    """

    def __init__(self, observer: Observer, loss_scale: LossScale) -> None:
        self._observer, self._step, self._loss_scale = observer, observer.step, loss_scale
        self._roots: list[nn.Module] = []
        self._operators: dict[int, str] = {}  # by the id of the module
        self._progress = _PROGRESS.setdefault(observer.step, _Progress())

    def attach(self, roots: list[nn.Module]) -> None:
        step = self._step
        if not (step.wants_backward and step.wants("output")) or step.sink.keeps_few_calls:
            return
        self._roots = roots
        if self._progress.used_up == self._progress.seen_at_stop:
            self._progress.numbers.update(self._progress.provisional)
            self._progress.provisional = []
            step.keep_provisional()
        if roots:
            _listeners[self] = None
            if _HOOK_KEY not in _HOOKS:
                _HOOKS[_HOOK_KEY] = _hook()
                _HOOKS.move_to_end(_HOOK_KEY, last=False)  # `msprobe record` pauses in a hook of its own

    def include(self, module: nn.Module, path: str, class_name: str | None = None) -> None:
        """Name the records of a module, as its `Module` records are named."""
        if not compiled.is_path_of_wrapped(path):
            operator = f"{OPTIMIZER_PREFIX}{compiled.eager_path(path)}.{class_name or compiled.class_name(module)}"
            self._operators.setdefault(id(compiled.unwrapped(module)), operator)

    def detach(self) -> None:
        if self._roots and self._step.backward_calls > max(self._progress.used_up, self._progress.seen_at_update):
            self._observer.run(self._record_at_stop)
        self._roots, self._operators = [], {}

    def end_step(self) -> None:
        """Remove the hook. It outlasts stop(), to tell an update from a pause between micro-batches."""
        _listeners.pop(self, None)
        if not _listeners:
            _HOOKS.pop(_HOOK_KEY, None)

    def before_step(self, optimizer: Optimizer) -> None:
        if is_in_backward():  # one optimizer for each parameter
            return
        self._step.setup.add(describe_optimizers([optimizer]))
        if not self._step.is_on:
            with suppress(OSError):  # the dump is whole without it
                self._step.setup.write()
            self._progress.used_up = self._step.backward_calls
        elif self._step.backward_calls > self._progress.used_up:
            self._observer.run(self._record_at_update, optimizer)

    def _record_at_stop(self) -> None:
        gradients = self._gradients()
        if self._progress.seen_at_stop == self._step.backward_calls and all(held.values is None for held in gradients):
            return  # they were used and cleared since the last stop()
        self._progress.seen_at_stop = self._step.backward_calls
        self._step.drop_provisional()
        if (scale := self._loss_scale.on_gradients) is not None:  # the optimizer will get them without it
            gradients = [_unscaled(held, scale) for held in gradients]
        by_operator = self._by_operator(gradients)
        self._progress.provisional = list(by_operator)
        for operator, gradients in by_operator.items():
            self._record(operator, gradients, is_provisional=True)

    def _record_at_update(self, optimizer: Optimizer) -> None:
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients, owned = _as_given(self._gradients(), given)
        if not owned:  # it is another model's optimizer, or keeps copies that cannot be traced
            return
        if self._progress.seen_at_update != self._step.backward_calls:
            self._progress.seen_at_update, self._progress.updated = self._step.backward_calls, set()
        self._step.drop_provisional()
        self._progress.provisional = []
        # A `GradScaler` leaves it to a fused optimizer to divide by the scale.
        scale = getattr(optimizer, "grad_scale", None)
        for operator, own in self._by_operator(gradients).items():
            if operator not in self._progress.updated and any(id(held.parameter) in owned for held in own):
                if isinstance(scale, torch.Tensor):
                    own = [_unscaled(held, scale) for held in own]
                self._record(operator, own, is_provisional=False)
                self._progress.updated.add(operator)
                self._progress.numbers[operator] += 1

    def _gradients(self) -> list[HeldGradient]:
        return find_gradients(module for root in self._roots for module in root.modules())

    def _by_operator(self, gradients: list[HeldGradient]) -> dict[str, list[HeldGradient]]:
        found: dict[str, list[HeldGradient]] = {operator: [] for operator in self._operators.values()}
        for held in gradients:
            if operator := self._operators.get(id(held.module)):
                found[operator].append(held)
        return {operator: own for operator, own in found.items() if own}

    def _record(self, operator: str, gradients: list[HeldGradient], is_provisional: bool) -> None:
        step, call = self._step, CallId(operator, self._progress.numbers[operator])
        present = [held for held in gradients if held.values is not None]
        if not present or (record := step.open(call, Phase.PARAMETER_GRADIENTS)) is None:
            return
        for held in present:
            leaf = step.describe(record, held.name, held.values)
            if held.placement and not step.describer.slices:
                leaf = json.loads(leaf) if isinstance(leaf, str) else leaf
                leaf["placement"] = held.placement
            record.data[held.name] = [leaf]
        if is_provisional:
            step.add_provisional(record)
        else:
            step.close(call, Phase.PARAMETER_GRADIENTS, record)


@cache
def _hook() -> Callable[..., None]:
    def tell_listeners(optimizer: Optimizer, *_: Any) -> None:
        for listener in list(_listeners):
            listener.before_step(optimizer)

    return _disable_dynamo(tell_listeners)


def _as_given(gradients: list[HeldGradient], given: list[torch.Tensor]) -> tuple[list[HeldGradient], set[int]]:
    """Put the gradients of master weights in place of the model's. Also return the ids of the updated parameters."""
    ids, addresses = set(map(id, given)), set(map(address_of, given))
    masters = {id(held.parameter): getattr(held.parameter, "main_param", None) for held in gradients}
    masters = {key: master for key, master in masters.items() if id(master) in ids}
    owned = set(masters) | {
        id(parameter)
        for parameter in (held.parameter for held in gradients)
        # Megatron's distributed optimizer is given views of float32 parameters.
        if id(parameter) in ids or (hasattr(parameter, "main_grad") and address_of(parameter) in addresses)
    }
    if not owned:
        masters = unmarked_masters(gradients, given)
        owned = set(masters)
    return [_from_master(held, masters.get(id(held.parameter))) for held in gradients], owned


def unmarked_masters(gradients: list[HeldGradient], given: list[torch.Tensor]) -> dict[int, Any]:
    """Recognise float32 copies of all the parameters of a narrower model, by the id of each parameter.

    If the optimizer has them in another order, nothing says which is which, and the model's own gradients stand in.
    """
    parameters = list({id(held.parameter): held.parameter for held in gradients}.values())
    shapes, given_shapes = ([tensor.shape for tensor in tensors] for tensors in (parameters, given))
    are_wider = all(tensor.dtype is torch.float32 for tensor in given) and any(p.element_size() < 4 for p in parameters)
    if not are_wider or sorted(shapes) != sorted(given_shapes):
        return {}
    keys = list(map(id, parameters))
    return dict(zip(keys, given, strict=True)) if shapes == given_shapes else dict.fromkeys(keys)


def _from_master(held: HeldGradient, master: torch.Tensor | None) -> HeldGradient:
    if master is None or master.grad is None:
        return held
    shape = held.values.shape if held.placement and held.values is not None else held.parameter.shape
    return held._replace(values=master.grad.reshape(shape)) if master.grad.numel() == shape.numel() else held


def _unscaled(held: HeldGradient, scale: torch.Tensor) -> HeldGradient:
    return held if held.values is None else held._replace(values=held.values.detach() / scale.to(held.values.device))
