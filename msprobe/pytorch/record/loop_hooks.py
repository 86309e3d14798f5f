"""The hooks that tell a `StepCounter` what a script's loop does: it fetches batches, calls models and updates them."""

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe.capture.replacements import Replacements
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.dry_runs import is_in_dry_run
from msprobe.pytorch.record.observer import is_in_backward
from msprobe.pytorch.record.optimizer_wrappers import inner_optimizers, megatron_optimizer_classes, scaler_classes
from msprobe.pytorch.record.step_counter import StepCounter

Kind = TypeVar("Kind")
Function = Callable[..., Any]


class _Thread(threading.local):
    is_fetching = False


class LoopHooks:
    _process: int | None  # the one in which the hooks are on

    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        self._repeats_call = False
        self._replaced = Replacements()
        self._own_this_process()
        for optimizer in live_instances(Optimizer):
            counter.add_optimizer(optimizer)
        # A forward hook would come too late: the hooks of a call are listed before the first of them runs.
        self._replaced.wrap(nn.Module, "__call__", self._call_wrapper)
        self._replaced.wrap(Optimizer, "__init__", self._optimizer_wrapper)
        self._replaced.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._fetch_wrapper)
        self._handles = [
            register_optimizer_step_pre_hook(_outside_dynamo(self._before_update)),
            register_optimizer_step_post_hook(_outside_dynamo(self._after_update)),
        ]

    def remove(self) -> None:
        self._process = None  # others may have kept a wrapper
        self._replaced.restore_outermost()
        for handle in self._handles:
            handle.remove()

    def restart_in_child(self) -> None:
        """Count from the beginning in a forked child, where the hooks otherwise do nothing."""
        self._own_this_process()
        self._counter.reset()

    def repeat_call(self) -> None:
        """Pass the model's call that is beginning through all wrappers again, so that a new one sees it too."""
        self._repeats_call = True

    def _own_this_process(self) -> None:
        self._process = os.getpid()
        self._thread = _Thread()
        self._model_thread: int | None = None
        self._is_in_model = False  # for all threads, since DataParallel calls its replicas in threads of their own

    def _is_on(self) -> bool:
        return self._process == os.getpid() and not self._is_in_model and not self._thread.is_fetching

    def _call_wrapper(self, call: Function) -> Function:
        @compiled.never_compiled
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiled.is_tracing() or self._is_in_model or compiled.is_running() or not self._is_model_call(module):
                return call(module, *args, **kwargs)
            self._model_thread = threading.get_ident()
            self._counter.model_called(module)
            self._wrap_scalers()
            self._is_in_model = True
            repeats_call, self._repeats_call = self._repeats_call, False
            try:
                return (nn.Module.__call__ if repeats_call else call)(module, *args, **kwargs)
            finally:
                self._is_in_model = False

        return call_module

    def _is_model_call(self, module: nn.Module) -> bool:
        """Leave out losses, metrics and transforms, which have no parameters, and checkpointing's second forward."""
        is_traced_by_fx = getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False)
        if not self._is_on() or is_in_backward() or is_traced_by_fx or is_in_dry_run():
            return False
        return any(True for _ in module.parameters())

    def _optimizer_wrapper(self, initialise: Function) -> Function:
        @functools.wraps(initialise)
        def initialise_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            self._counter.add_optimizer(optimizer)

        return initialise_optimizer

    def _fetch_wrapper(self, fetch: Function) -> Function:
        """Keep a DataLoader's work out of the dump, which then does not depend on its number of workers."""

        def fetch_batch(iterator: Any) -> Any:
            if not self._is_on() or self._model_thread not in (None, threading.get_ident()):
                return fetch(iterator)
            self._counter.pause()
            self._thread.is_fetching = True
            try:
                batch = fetch(iterator)
            except StopIteration:
                self._counter.resume()
                raise
            finally:
                self._thread.is_fetching = False
            self._counter.batch_arrived()
            return batch

        return fetch_batch

    def _before_update(self, _optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Keep the update out of the dump. Its kernels differ between devices, and the next step shows its result."""
        if not self._is_on() or is_in_backward():
            return None
        self._counter.pause()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # the first is the optimizer
        if not callable(closure):
            return None

        def recorded_closure(*args: Any, **kwargs: Any) -> Any:
            self._counter.resume()
            loss = closure(*args, **kwargs)
            self._counter.pause()
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": recorded_closure}
        return (args[0], recorded_closure, *args[2:]), kwargs

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_on():
            self._counter.updated(optimizer, is_in_backward())

    def _wrap_scalers(self) -> None:
        """Wrap `step` in every kind of `GradScaler`. A device's package may bring its own, at any time."""
        for kind in scaler_classes():
            if not self._replaced.has(kind, "step"):
                self._replaced.wrap(kind, "step", self._scaler_wrapper)
        for kind in megatron_optimizer_classes():
            if not self._replaced.has(kind, "prepare_grads"):
                self._replaced.wrap(kind, "prepare_grads", self._megatron_wrapper)

    def _scaler_wrapper(self, step: Function) -> Function:
        """Count an update that is skipped, so that a step has the same batches whether or not a device overflows."""

        @functools.wraps(step)
        def step_or_skip(scaler: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            _outside_dynamo(self._before_update)(optimizer, (), {})
            result = step(scaler, optimizer, *args, **kwargs)
            _outside_dynamo(self._after_update)(optimizer)
            return result

        return step_or_skip

    def _megatron_wrapper(self, prepare_grads: Function) -> Function:
        """Count an update that Megatron's own scaler skips."""

        @functools.wraps(prepare_grads)
        def prepare_or_skip(wrapper: Any) -> Any:
            has_overflowed = prepare_grads(wrapper)
            for optimizer in inner_optimizers(wrapper) if has_overflowed else ():
                self._after_update(optimizer)
            return has_overflowed

        return prepare_or_skip


def live_instances(kind: type[Kind]) -> list[Kind]:
    # `isinstance` would ask each object for its `__class__`, which makes a lazy proxy load its target.
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def _outside_dynamo(hook: Function) -> Function:
    """Keep a hook, and all that it calls, from being compiled along with an optimizer's step."""
    return _disable_dynamo(lambda *args: hook(*args))
