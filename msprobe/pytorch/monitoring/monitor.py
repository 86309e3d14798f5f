"""The monitor of one training: it joins the hooks, the summaries and the files, and never breaks the training."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from msprobe.capture.log_setup import show_messages
from msprobe.core.files.output import explaining_write_errors
from msprobe.dump.curves.write_parts import note_no_steps
from msprobe.pytorch.monitoring.options import Options
from msprobe.pytorch.monitoring.parameters import ModelParameters
from msprobe.pytorch.monitoring.pass_hooks import PassHooks
from msprobe.pytorch.monitoring.step_hooks import StepHooks
from msprobe.pytorch.monitoring.step_summaries import StepSummaries
from msprobe.pytorch.monitoring.step_writer import StepWriter
from msprobe.pytorch.monitoring.wrappers import unseen
from msprobe.pytorch.record.bare_names import unwrapped
from msprobe.pytorch.record.device.backends import is_any_capturing
from msprobe.pytorch.record.process_rank import rank_of_process

log = logging.getLogger("msprobe")


class Monitor:
    """What `msprobe.pytorch.monitor` returns. It watches inside `with`, or from `start()` to `stop()`."""

    def __init__(self, models: list[nn.Module], optimizers: list[Optimizer], folder: Path, options: Options) -> None:
        self._parameters, self._optimizers = ModelParameters(models), optimizers
        self._folder, self._options = folder, options
        options.require_matches_among(self._parameters.modules.values())
        self._watch: Watch | None = None

    def start(self) -> None:
        if self._watch is None:
            self._watch = Watch(self._parameters, self._optimizers, self._folder, self._options)

    def stop(self) -> None:
        """Stop watching. After another `start()`, the steps are numbered on."""
        self._stop(None)

    def __enter__(self) -> "Monitor":
        self.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop(error)

    def _stop(self, error: BaseException | None) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close(error)
            self._options = self._options._replace(first_step=watch.next_step)


class Watch:
    """A monitor while it is on. It listens to the hooks."""

    def __init__(self, parameters: ModelParameters, optimizers: list[Optimizer], folder: Path, options: Options):
        show_messages()
        with explaining_write_errors(f"cannot create {folder}", remedy="name another folder"):
            folder.mkdir(parents=True, exist_ok=True)
        self._parameters, self._folder, self._options = parameters, folder, options
        self._process: int | None = os.getpid()  # None once it is off
        self._lock = threading.RLock()  # several threads may run the model
        self._writer: StepWriter | None = None
        self._steps = StepHooks(optimizers, self)
        self._summaries = StepSummaries(parameters, self._steps.optimizers, options.watched)
        self._passes = PassHooks(parameters.modules, self)

    @property
    def next_step(self) -> int | None:
        return self._writer.next_step if self._writer else self._options.first_step

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._steps.optimizers:
            self._steps.add(optimizer)

    def close(self, error: BaseException | None) -> None:
        """End the watch. After an exception, a comparison counts the steps that this run lacks as incomplete."""
        if isinstance(error, Exception):
            # Only the kind, since an exception's text may hold anything, credentials too.
            self._switch_off(f"the training raised {type(error).__name__}")
        elif error is None:
            self._steps.next_step()  # if it still waits for an optimizer
            if self._is_on and not self._writer:
                self._explain_no_steps()
        self._switch_off(None)
        self._steps.remove()

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._steps.model_called(model)
        self._in_pass(self._summaries.model_called, model, args, kwargs)

    def module_returned(self, module: nn.Module, output: object) -> None:
        bare = self._parameters.modules.get(id(unwrapped(module)))
        if bare and self._options.wants_output(bare, module):
            self._in_pass(self._summaries.module_returned, bare, output)

    def backward_called(self, loss: torch.Tensor) -> None:
        self._in_pass(self._summaries.backward_called, loss)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_on and is_any_capturing():
            self._fail("its updates run in a captured graph, which it cannot see into")
        self._guarded(self._prepare_update)
        self._guarded(self._summaries.before_update, optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._guarded(self._summaries.after_update, optimizer)

    def end_step(self, is_skipped: bool, loss_scale: float) -> None:
        if self._writer:
            self._guarded(self._writer.write, self._summaries, is_skipped, loss_scale)

    @property
    def _is_on(self) -> bool:
        return self._process == os.getpid()

    def _prepare_update(self) -> None:
        self._parameters.refresh()
        if not self._writer:
            models, optimizers = list(self._parameters.prefixes), list(self._steps.optimizers)
            self._writer = StepWriter(self._folder, models, optimizers, self._options.first_step)

    def _in_pass(self, work: Callable[..., None], *args: Any) -> None:
        if is_any_capturing():  # the kernels have not run, and ours would become part of the graph
            self._summaries.omit("the batches, outputs and losses of passes in a captured graph are not watched")
        elif not self._steps.is_repeating_closure:
            self._guarded(work, *args)

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        if self._is_on:
            try:
                with self._lock:
                    unseen(work, *args)
            except Exception as error:
                log.debug("the monitor's traceback", exc_info=True)
                system_message = error.strerror if isinstance(error, OSError) else None
                self._fail(system_message or f"it raised {type(error).__name__}")

    def _fail(self, reason: str) -> None:
        log.error("the monitor has stopped, and the training goes on: %s", reason)
        self._switch_off(failure := f"the monitor stopped: {reason}")
        if not (self._writer and self._writer.has_begun):
            note_no_steps(self._folder, rank_of_process() or 0, failure)

    def _explain_no_steps(self) -> None:
        log.warning("the monitor saw no update: is it given the optimizer that trains the model?")
        if self._summaries.graph.facts is not None:  # or else there was no training, as in a job that had finished
            note_no_steps(self._folder, rank_of_process() or 0, "the optimizer that it was given made no update")

    def _switch_off(self, failure: str | None) -> None:
        if self._is_on and self._writer:
            self._writer.close(failure)
        self._process = None
        self._passes.remove()
        self._steps.switch_off()
