"""PyTorch's part of the debugger's methods."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from msprobe.capture.control import Control
from msprobe.capture.early_steps import EarlySteps
from msprobe.capture.session import Session
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import Rank, Step
from msprobe.core.errors import UserError
from msprobe.operators.risk import Risk
from msprobe.pytorch.record.api_names import Api
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.recorder import Recorder, recorded
from msprobe.pytorch.record.step_counter import StepCounter
from msprobe.pytorch.record.switches import describe_torch
from msprobe.pytorch.record.values import ValueDescriber


class TorchControl(Control):
    model_type = nn.Module
    _recorder: Recorder | None

    def __init__(self, session: Session, models: object) -> None:
        super().__init__(session, models)
        self._loop_hooks: LoopHooks | None = None
        self._early_steps: EarlySteps | None = None
        if session.config.enable_dataloader:
            self.leave_steps_to_counter(None)
            self._loop_hooks = LoopHooks(StepCounter(self, counts_batches=True))

    def leave_steps_to_counter(self, rank: int | None) -> None:
        """Prepare for a `StepCounter`, which calls the next four methods in place of start(), stop() and step()."""
        self._follows_batches, self._rank_id, self._early_steps = True, rank, EarlySteps(self.session)

    def resume_step(self, model: nn.Module | None) -> None:
        if not self.is_started:
            self._start(None, None)

    def pause_step(self, incomplete: str | None = None) -> None:
        self._stop(incomplete)

    def next_step(self) -> None:
        if self._early_steps:
            self._early_steps.count_current()
        self._go_to_step(self.session.step_number + 1)

    def begin_training(self) -> None:
        if self._early_steps:
            self._early_steps.take_back()

    def close(self) -> None:
        self._remove_loop_hooks()
        super().close()
        if self._early_steps:
            self._early_steps.remove_emptied_folders()

    def begin_module_dump(self, module: nn.Module, name: str) -> None:
        if not isinstance(module, nn.Module) or not isinstance(name, str):
            raise UserError("module_dump takes a module and a name", remedy='call module_dump(model.block, "block")')
        if self._recorder and self.is_started:
            self._recorder.begin_module_dump(module, name)

    def end_module_dump(self) -> None:
        if self._recorder:
            self._recorder.end_module_dump()

    def _group_rank(self) -> Rank:
        has_group = dist.is_available() and dist.is_initialized()
        return Rank(dist.get_rank(), dist.get_world_size()) if has_group else Rank(None, 1)

    def _environment(self) -> dict[str, Any]:
        return describe_torch()

    def _new_describer(self, summary_mode: str, sink: Sink) -> ValueDescriber:
        return ValueDescriber(summary_mode, defers_saving=sink.keeps_few_calls)

    def _new_recorder(self, step: Step) -> Recorder:
        return Recorder(self.session, step, self._rank())

    def _as_one_call(self, prefix: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return recorded(Api(prefix, name, Risk.CORE, is_custom=True), lambda: self._recorder, function)

    def _remove_loop_hooks(self) -> None:
        if self._loop_hooks:
            self._loop_hooks.remove()
