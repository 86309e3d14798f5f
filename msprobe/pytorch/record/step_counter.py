"""The rule that says where steps begin and end in a script that does not call `start()`, `stop()` and `step()`.

In training, a step begins with the first call of a model that has gradients enabled, and ends with the optimizer's
update. Without an optimizer, a step ends when one of its models is called again, or when the next batch arrives.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

MAX_CALLS = 1000  # of one model in a step. An optimizer that never steps must not fill the disk
_BATCH = 0  # stands among the ids of models


class Steps(Protocol):
    """The recording that a `StepCounter` drives."""

    def resume_step(self, model: nn.Module | None) -> None:
        """Record from here on. `model` is the module that is about to be called, if any."""

    def pause_step(self, incomplete: str | None = None) -> None: ...

    def next_step(self) -> None: ...

    def begin_training(self) -> None:
        """Take back the steps that were counted so far, which were no training."""


class StepEnds:
    """The `Steps` of a listener that only needs to know where they end."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end

    def resume_step(self, model: nn.Module | None) -> None: ...

    def pause_step(self, incomplete: str | None = None) -> None: ...

    def next_step(self) -> None:
        self._on_end()

    def begin_training(self) -> None: ...


class StepCounter:
    _is_cut_off: bool

    def __init__(self, steps: Steps, counts_batches: bool) -> None:
        self.optimizers = WeakKeyDictionary[Optimizer, None]()  # in the order in which they were added
        self._steps, self._counts_batches = steps, counts_batches
        self.reset()

    def reset(self) -> None:
        self.is_training = False
        self._never_updated: set[int] = set()  # the ids of parameters whose optimizer let a step wait in vain
        self._clear_step()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizers[optimizer] = None

    def model_called(self, model: nn.Module) -> None:
        self._begin_work(model)

    def batch_arrived(self) -> None:
        if self._counts_batches:
            self._begin_work(None)
        else:
            self.resume()

    def pause(self) -> None:
        if self._calls:
            self._steps.pause_step()

    def resume(self) -> None:
        if self._calls and not self._is_cut_off:
            self._steps.resume_step(None)

    def updated(self, optimizer: Optimizer, is_in_backward: bool) -> None:
        """Take note that an optimizer has made its update, or that a `GradScaler` has skipped it."""
        self.is_training |= bool(self._trained)  # the optimizer may have been made after the forward pass
        if not (self.is_training and self._calls):  # such as the second of two optimizers in a row
            self.resume()
        elif is_in_backward:  # one optimizer for each parameter, and the rest of the backward pass is still to come
            self._ends_at_next_work = True
        elif self._completes_step(optimizer):
            self._end_step()
        else:
            self.resume()

    def _begin_work(self, model: nn.Module | None) -> None:
        key, has_gradients = _BATCH if model is None else id(model), torch.is_grad_enabled()
        if self._ends_at_next_work:
            self._end_step()
        if has_gradients and self.optimizers and not self.is_training:
            if self._calls:
                self._end_step()
            self.is_training = True
            self._steps.begin_training()

        if self.is_training:
            may_begin_step = has_gradients  # or else it is an evaluation
        else:
            may_begin_step = model is None or not self._counts_batches
            if may_begin_step and key in self._calls:
                self._end_step()
        if self._is_cut_off or not (self._calls or may_begin_step):
            return
        self._calls[key] += 1
        if model is not None and has_gradients:
            self._trained.add(model)
        if self.is_training and self._calls[key] > MAX_CALLS:
            self._is_cut_off = True
            self._steps.pause_step(f"no optimizer made a step in {MAX_CALLS:,} calls of the model")
        else:
            self._steps.resume_step(model)

    def _completes_step(self, optimizer: Optimizer) -> bool:
        """Say whether no parameter of this step's models still waits for another optimizer, as a GAN's may."""
        if len(self.optimizers) == 1:
            return True
        self._updated |= _parameter_ids([optimizer])
        used = {id(weight) for model in self._trained for weight in model.parameters() if weight.requires_grad}
        waiting = (used & _parameter_ids(self.optimizers)) - self._updated - self._never_updated
        calls = self._calls.total()
        if self._calls_at_update.setdefault(id(optimizer), calls) != calls:  # its second turn, before another's first
            self._never_updated |= waiting
            return True
        return not waiting

    def _end_step(self) -> None:
        self._steps.next_step()
        self._clear_step()

    def _clear_step(self) -> None:
        self._calls = Counter[int]()  # empty until the step begins
        self._trained = WeakSet[nn.Module]()  # the models that were called with gradients enabled
        self._updated: set[int] = set()
        self._calls_at_update: dict[int, int] = {}  # by the optimizer's id
        self._ends_at_next_work = self._is_cut_off = False


def _parameter_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
