"""The hooks that find the steps of a training: each update of its optimizers, and each one that a scaler skips."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from msprobe.core.errors import UserError
from msprobe.pytorch.monitoring.wrappers import Function, Wrappers
from msprobe.pytorch.record.loop_hooks import scaler_classes


class StepListener(Protocol):
    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final. This is also called for an update that will be skipped."""

    def after_update(self, optimizer: Optimizer) -> None: ...

    def end_step(self, is_skipped: bool, loss_scale: float) -> None:
        """Every optimizer has had its turn."""


def find_optimizers(given: object) -> list[Optimizer]:
    """Return the optimizers in a list, or inside the wrappers of Accelerate, Megatron and DeepSpeed."""
    if not (found := list(_inner_optimizers(given))):
        raise UserError(f"the optimizer is a {type(given).__name__}", "give a torch.optim.Optimizer, or a list of them")
    return found


def _inner_optimizers(given: object) -> Iterator[Optimizer]:
    attributes = getattr(given, "__dict__", {})
    inner = attributes.get("chained_optimizers") or attributes.get("optimizer") or attributes.get("optim")
    if isinstance(given, list | tuple):
        yield from (optimizer for each in given for optimizer in _inner_optimizers(each))
    elif found := inner and list(_inner_optimizers(inner)):
        yield from found
    elif isinstance(given, Optimizer):
        yield given


class StepHooks:
    def __init__(self, optimizers: Sequence[Optimizer], listener: StepListener) -> None:
        self._optimizers, self._listener = optimizers, listener
        self._updating: list[Optimizer] = []  # one comes twice if its `step` calls that of its base class
        self._begun: set[Optimizer] = set()
        self._done: set[Optimizer] = set()
        self._is_skipped, self._loss_scale = False, 1.0
        self._updates, self._in_scaler = 0, False
        self._handles = [
            handle
            for optimizer in optimizers
            for handle in (
                optimizer.register_step_pre_hook(_disable_dynamo(lambda *args: self._entered(*args))),
                optimizer.register_step_post_hook(_disable_dynamo(lambda *args: self._left(*args))),
            )
        ]
        self._wrappers = Wrappers()
        for kind in scaler_classes():
            self._wrappers.wrap(kind, "step", self._scaler_wrapper)

    def remove(self) -> None:
        self._wrappers.remove()
        for handle in self._handles:
            handle.remove()

    def _entered(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._updating.append(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # the first is the optimizer
        if not callable(closure):
            self._begin(optimizer)
            return None

        def run_closure_and_begin(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._begin(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": run_closure_and_begin}
        return (args[0], run_closure_and_begin, *args[2:]), kwargs

    def _left(self, optimizer: Optimizer, *_: Any) -> None:
        self._updating.remove(optimizer)
        if optimizer not in self._updating:
            # A scaler leaves it to a fused optimizer to skip the update.
            self._finish(optimizer, is_skipped=bool(getattr(optimizer, "found_inf", False)))

    def _begin(self, optimizer: Optimizer) -> None:
        if optimizer in self._done:  # another optimizer has no turn in this step
            self._end_step()
        if optimizer not in self._begun:
            self._begun.add(optimizer)
            self._listener.before_update(optimizer)

    def _finish(self, optimizer: Optimizer, is_skipped: bool) -> None:
        self._begin(optimizer)
        self._listener.after_update(optimizer)
        self._done.add(optimizer)
        self._updates += 1
        self._is_skipped |= is_skipped
        if len(self._done) == len(self._optimizers):
            self._end_step()

    def _end_step(self) -> None:
        self._listener.end_step(self._is_skipped, self._loss_scale)
        self._begun, self._done, self._is_skipped = set(), set(), False

    def _scaler_wrapper(self, step: Function) -> Function:
        @functools.wraps(step)
        def step_or_skip(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            watched = [each for each in _inner_optimizers(optimizer) if each in self._optimizers]
            if not (watched and self._wrappers.are_on) or self._in_scaler:
                return step(scaler, optimizer, *args, **kwargs)
            self._loss_scale, updates, self._in_scaler = scaler.get_scale(), self._updates, True
            try:
                result = step(scaler, optimizer, *args, **kwargs)
            finally:
                self._in_scaler = False
            if self._updates == updates:
                for each in watched:
                    self._finish(each, is_skipped=True)
            return result

        return step_or_skip
