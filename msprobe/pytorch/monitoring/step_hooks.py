"""The hooks that find the steps of a training: each update of its optimizers, and each one that a scaler skips."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from msprobe.core.errors import UserError
from msprobe.pytorch.monitoring.wrappers import Function, Wrappers
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.device.backends import is_any_capturing
from msprobe.pytorch.record.observer import is_in_backward
from msprobe.pytorch.record.optimizer_wrappers import inner_optimizers, megatron_optimizer_classes, scaler_classes
from msprobe.pytorch.record.step_counter import StepCounter, StepEnds


class StepListener(Protocol):
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final. This is also called for an update that will be skipped, or will raise."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def end_step(self, is_skipped: bool, loss_scale: float) -> None:
        """Every optimizer has had its turn."""


def find_optimizers(given: object) -> list[Optimizer]:
    """Return the optimizers in a list, or inside the wrappers of Accelerate, Lightning, Megatron and DeepSpeed."""
    if not (found := inner_optimizers(given)):
        raise UserError(f"the optimizer is a {type(given).__name__}", "give a torch.optim.Optimizer, or a list of them")
    return found


class StepHooks:
    """Where it is told of the model's calls, steps end by the rule of `msprobe record`, so both number them alike.

    A step without such calls ends when each optimizer has had its turn, or before one has its second.
    """

    def __init__(self, optimizers: Sequence[Optimizer], listener: StepListener) -> None:
        self.is_repeating_closure = False  # as in the line search of L-BFGS
        # With their places in the order of `add`. One that the script drops must free its state.
        self.optimizers, self._places = WeakKeyDictionary[Optimizer, int](), itertools.count()
        self._listener = listener
        self._counter = StepCounter(StepEnds(self.next_step), counts_batches=False)
        self._depths = WeakKeyDictionary[Optimizer, int]()  # of `step`, which may call that of its base class
        self._begun: set[Optimizer] = set()  # those between `before_update` and `after_update`
        self._updated: set[Optimizer] = set()  # in this step
        self._has_model_call = self._is_skipped = self._is_in_scaler = False
        self._loss_scale, self._updates = 1.0, 0
        self._read_scale: Callable[[], float] | None = None  # called after the update, since it waits for the device
        self._handles: list[Any] = []
        self._wrappers = Wrappers()
        for optimizer in optimizers:
            self.add(optimizer)

    def add(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = next(self._places)
        self._depths[optimizer] = 0
        self._counter.add_optimizer(optimizer)
        self._handles += [
            optimizer.register_step_pre_hook(_disable_dynamo(lambda *args: self._entered(*args))),
            optimizer.register_step_post_hook(_disable_dynamo(lambda *args: self._left(*args))),
        ]
        for kind in scaler_classes():
            self._wrappers.wrap(kind, "step", self._scaler_wrapper)
        for kind in megatron_optimizer_classes():
            self._wrappers.wrap(kind, "prepare_grads", self._megatron_wrapper)

    def switch_off(self) -> None:
        """Do nothing from now on. Unlike `remove`, this is safe while an optimizer is running its hooks."""
        self._wrappers.remove()

    def remove(self) -> None:
        self.switch_off()
        for handle in self._handles:
            handle.remove()

    def model_called(self, model: nn.Module) -> None:
        """Take note of a call that has gradients enabled."""
        self._counter.model_called(model)
        self._has_model_call = True

    def next_step(self) -> None:
        """End the step, if it has had an update."""
        if self._updated:
            self._listener.end_step(self._is_skipped, self._loss_scale)
            self._updated, self._loss_scale = set(), 1.0
            self._has_model_call = self._is_skipped = False

    def _entered(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._depths[optimizer] and _count_running_steps(optimizer) < 2:  # its last step has raised
            self._depths[optimizer] = 0
            self._begun.discard(optimizer)
        self._depths[optimizer] += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # the first is the optimizer
        if not callable(closure):
            self._begin(optimizer)
            return None

        @compiled.never_compiled
        def run_closure_and_begin(*args: Any, **kwargs: Any) -> Any:
            self.is_repeating_closure = optimizer in self._begun
            try:
                loss = closure(*args, **kwargs)
            finally:
                self.is_repeating_closure = False
            compiled.outside_dynamo(self._begin, optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": run_closure_and_begin}
        return (args[0], run_closure_and_begin, *args[2:]), kwargs

    def _left(self, optimizer: Optimizer, *_: Any) -> None:
        self._depths[optimizer] -= 1
        if self._wrappers.are_on and not self._depths[optimizer]:
            # A scaler leaves it to a fused optimizer to skip the update.
            self._finish(optimizer, is_skipped=bool(getattr(optimizer, "found_inf", False)))

    def _begin(self, optimizer: Optimizer) -> None:
        if self._wrappers.are_on and optimizer not in self._begun:
            if optimizer in self._updated and not self._has_model_call:
                self.next_step()
            self._begun.add(optimizer)
            self._listener.before_update(optimizer)

    def _finish(self, optimizer: Optimizer, is_skipped: bool) -> None:
        self._begin(optimizer)
        self._begun.discard(optimizer)
        self._listener.after_update(optimizer)
        self._updated.add(optimizer)
        self._updates += 1
        self._is_skipped |= is_skipped
        if self._read_scale:
            self._loss_scale, self._read_scale = self._read_scale(), None
        if self._has_model_call:
            self._counter.updated(optimizer, is_in_backward())
        elif len(self._updated) == len(self.optimizers):
            self.next_step()

    def _watched_in(self, optimizer: object) -> list[Optimizer]:
        """Return the optimizers that a scaler is about to serve. One scaler may call another, which gets none."""
        is_on = self._wrappers.are_on and not self._is_in_scaler and not is_any_capturing()
        return [each for each in inner_optimizers(optimizer) if is_on and each in self.optimizers]

    @compiled.never_compiled
    def _run_scaler(self, read_scale: Callable[[], float], work: Function) -> Any:
        self._read_scale, self._is_in_scaler = read_scale, True
        try:
            return work()
        finally:
            self._is_in_scaler = False

    def _skip(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self._finish(optimizer, is_skipped=True)

    def _scaler_wrapper(self, step: Function) -> Function:
        @compiled.never_compiled
        @functools.wraps(step)
        def step_or_skip(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            work = functools.partial(step, scaler, optimizer, *args, **kwargs)
            if not (watched := compiled.outside_dynamo(self._watched_in, optimizer)):
                return work()
            updates = self._updates
            result = self._run_scaler(scaler.get_scale, work)
            if self._updates == updates:
                compiled.outside_dynamo(self._skip, watched)
            return result

        return step_or_skip

    def _megatron_wrapper(self, prepare_grads: Function) -> Function:
        @functools.wraps(prepare_grads)
        def prepare_or_skip(optimizer: Any) -> Any:
            if not (watched := self._watched_in(optimizer)):
                return prepare_grads(optimizer)
            scale = float(optimizer.get_loss_scale())  # `prepare_grads` replaces it by that of the next step
            has_overflowed = self._run_scaler(lambda: scale, lambda: prepare_grads(optimizer))
            if has_overflowed:
                self._skip(watched)
            return has_overflowed

        return prepare_or_skip


def _count_running_steps(optimizer: Optimizer) -> int:
    """Count the calls of an optimizer's `step` on the stack, by the wrapper in which PyTorch runs the hooks."""
    count = 0
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == Optimizer.__module__:
            count += frame.f_locals.get("self", optimizer) is optimizer
        frame = frame.f_back
    return count
