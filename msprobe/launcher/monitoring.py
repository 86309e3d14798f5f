"""The monitor of one process of a command that `msprobe record --task monitor` has started."""

import atexit
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from msprobe.launcher.messages import Job, Obstacle
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.optimizer_wrappers import inner_optimizers
from msprobe.pytorch.record.process_rank import has_process_group, is_helper
from msprobe.pytorch.record.step_counter import StepCounter

if TYPE_CHECKING:
    from msprobe.pytorch.monitoring.monitor import Watch

log = logging.getLogger("msprobe")


class ProcessMonitoring:
    """Gives a monitor each model that the script trains, and each of its optimizers. No error reaches the script."""

    def __init__(self, job: Job) -> None:
        self._job, self._counter = job, StepCounter(self, counts_batches=False)
        self.hooks = LoopHooks(self._counter)
        self._watch: Watch | None = None
        self._is_over = self._is_forked = False

    def resume_step(self, model: nn.Module | None) -> None:
        if self._is_over:
            return
        try:
            if self._watch is None:
                self._open()
            if self._watch:
                self._add_new(self._watch, model)
        except Exception as error:
            self._is_over = True
            self._job.note(Obstacle.FAILED)
            log.error("the monitor cannot follow this training: %s", error)

    def pause_step(self, incomplete: str | None = None) -> None:
        self.resume_step(None)  # an update is about to begin, and its optimizer may be new

    def next_step(self) -> None:
        """The monitor finds that by the same rule."""

    def begin_training(self) -> None:
        """The monitor sees nothing that comes before it."""

    def restart_in_child(self) -> None:
        self._watch, self._is_forked = None, True
        self._is_over = has_process_group()  # a rank's child seems to be in the group too

    def _open(self) -> None:
        # These are imported late, because most processes that import PyTorch never call a model.
        from msprobe.launcher.models import FoundModels
        from msprobe.pytorch.monitoring.monitor import Watch
        from msprobe.pytorch.monitoring.options import Options
        from msprobe.pytorch.monitoring.parameters import ModelParameters

        if is_helper(self._is_forked):
            self._is_over = True
            self._job.note(Obstacle.NO_RANK)
            return
        self._job.note(Obstacle.NO_UPDATE)
        self._found, self._trained = FoundModels(), ModelParameters([])
        watch = self._watch = Watch(self._trained, [], Path(str(self._job.arguments["dump_path"])), Options())
        atexit.register(lambda: watch.close(getattr(sys, "last_value", None)))

    def _add_new(self, watch: "Watch", called: nn.Module | None) -> None:
        for optimizer in inner_optimizers(list(self._counter.optimizers)):
            watch.add_optimizer(optimizer)
        if called is not None and torch.is_grad_enabled():
            self._found.add(called)
            for model in self._found.prefixes:
                if model not in self._trained.prefixes and any(each.requires_grad for each in model.parameters()):
                    count = len(self._trained.prefixes)
                    self._trained.add(model, f"model{count}" if count else "")
                    self.hooks.repeat_call()
