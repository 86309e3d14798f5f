"""The monitor of one training: it joins the hooks, the summaries and the files, and never breaks the training."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe.capture.log_setup import show_messages
from msprobe.core.errors import UserError
from msprobe.core.files.output import explaining_write_errors
from msprobe.core.files.reading import PathLike, user_path
from msprobe.dump.curves.model import Quantity
from msprobe.pytorch.monitoring.parameters import ModelParameters
from msprobe.pytorch.monitoring.pass_hooks import PassHooks
from msprobe.pytorch.monitoring.step_hooks import StepHooks, find_optimizers
from msprobe.pytorch.monitoring.step_summaries import StepSummaries
from msprobe.pytorch.monitoring.step_writer import StepWriter
from msprobe.pytorch.monitoring.wrappers import unseen
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.bare_names import BareModule, layers_of

log = logging.getLogger("msprobe")

WATCHABLE = {
    "batch": Quantity.BATCH,
    "outputs": Quantity.OUTPUT,
    "gradients": Quantity.GRADIENT,
    "updates": Quantity.UPDATE,
    "state": Quantity.STATE,
}


class Monitor:
    """What `msprobe.pytorch.monitor` returns. It watches inside `with`, or from `start()` to `stop()`."""

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: object,
        folder: PathLike,
        watch: Collection[str],
        modules: Collection[str] | None,
        first_step: int | None,
    ) -> None:
        self._models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not self._models or not all(isinstance(each, nn.Module) for each in self._models):
            raise UserError(f"the model is a {type(model).__name__}", "give a torch.nn.Module, or a list of them")
        if isinstance(watch, str) or not watch or not set(watch) <= set(WATCHABLE):
            raise UserError(f"watch is {watch!r}", f"make it a list with some of {', '.join(WATCHABLE)}")
        if first_step is not None and not (isinstance(first_step, int) and first_step >= 0):
            raise UserError(f"first_step is {first_step!r}", "make it a whole number from 0 up, or leave it out")
        self._optimizers, self._first_step = find_optimizers(optimizer), first_step
        self._folder = user_path(folder).absolute()
        parameters = ModelParameters(self._models)
        chosen = _choose_modules(list(parameters.modules.values()), modules) if "outputs" in watch else []
        self._modules = {id(each.boundary) for each in chosen}
        self._summaries = StepSummaries(parameters, self._optimizers, {WATCHABLE[name] for name in watch})
        self._hooks: list[PassHooks | StepHooks] = []
        self._writer: StepWriter | None = None
        self._omissions: list[str] = []

    def start(self) -> None:
        if self._hooks:
            return
        show_messages()
        with explaining_write_errors(f"cannot create {self._folder}", remedy="name another folder"):
            self._folder.mkdir(parents=True, exist_ok=True)
        models = {id(layer) for model in self._models for layer in layers_of(model)}
        self._hooks = [PassHooks(models, self._modules, self), StepHooks(self._optimizers, self)]

    def stop(self, failure: str | None = None) -> None:
        """Stop watching. With a `failure`, a comparison counts the steps that this run lacks as incomplete."""
        hooks, self._hooks = self._hooks, []
        for each in hooks:
            each.remove()
        if self._writer:
            with contextlib.suppress(OSError):  # the disk may be full
                if failure:
                    self._writer.parts.note_failure(failure)
            with contextlib.suppress(OSError):
                self._writer.parts.close()
        elif hooks and not failure:
            log.warning("the monitor saw no update: is it given the optimizer that trains the model?")

    def __enter__(self) -> "Monitor":
        self.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        # Only the kind, since an exception's text may hold anything, credentials too.
        self.stop(f"the training raised {type(error).__name__}" if isinstance(error, Exception) else None)

    @compiled.never_compiled
    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._guarded(self._summaries.model_called, model, args, kwargs)

    @compiled.never_compiled
    def module_returned(self, module: nn.Module, output: object) -> None:
        self._guarded(self._summaries.module_returned, module, output)

    def backward_called(self, loss: torch.Tensor) -> None:
        self._guarded(self._summaries.backward_called, loss)

    def before_update(self, optimizer: Optimizer) -> None:
        self._guarded(self._open_writer)
        self._guarded(self._summaries.before_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._guarded(self._summaries.after_update, optimizer)

    def end_step(self, is_skipped: bool, loss_scale: float) -> None:
        if self._writer:
            self._guarded(self._writer.write, self._summaries, self._omissions, is_skipped, loss_scale)

    def _open_writer(self) -> None:
        self._writer = self._writer or StepWriter(self._folder, self._models, self._optimizers, self._first_step)

    @compiled.never_compiled
    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        if not self._hooks:
            return
        try:
            unseen(work, *args)
        except Exception as error:
            log.error("the monitor has stopped, and the training goes on: %s", error)
            self.stop(f"the monitor stopped with {type(error).__name__}")


def _choose_modules(modules: list[BareModule], patterns: Collection[str] | None) -> list[BareModule]:
    """Return those whose paths match. By default: those without others inside, with parameters, or compiled."""
    if patterns is None:
        return [
            each
            for each in modules
            if not each.module._modules or each.module._parameters or compiled.is_compiled(each.boundary)
        ]
    patterns = [patterns] if isinstance(patterns, str) else patterns
    for pattern in patterns:
        if not any(fnmatchcase(each.path, pattern) for each in modules):
            raise UserError(f"no module's path matches {pattern!r}", "use paths from model.named_modules(), or *")
    return [each for each in modules if any(fnmatchcase(each.path, pattern) for pattern in patterns)]
