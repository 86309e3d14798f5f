"""PyTorch's part of the debugger's methods."""

import operator
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.control import Control
from msprobe.capture.early_steps import EarlySteps
from msprobe.capture.environment import SATURATES, describe_environment
from msprobe.capture.session import Session
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import Rank, Step
from msprobe.core.errors import UserError
from msprobe.operators.risk import Risk
from msprobe.pytorch.record.api_names import Api
from msprobe.pytorch.record.device import backends
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.recorder import Recorder, recorded
from msprobe.pytorch.record.step_counter import StepCounter
from msprobe.pytorch.record.values import ValueDescriber

# PyTorch's settings that change results.
_SWITCHES = (
    *("backends.cudnn.deterministic", "backends.cudnn.benchmark", "backends.cudnn.allow_tf32"),
    *("backends.cuda.matmul.allow_tf32", "backends.cuda.matmul.fp32_precision"),
    *("backends.cuda.matmul.allow_fp16_reduced_precision_reduction", "npu.matmul.allow_hf32", "npu.conv.allow_hf32"),
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)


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
        questions: dict[str, Callable[[], object]] = {
            "device": _device,
            "world_size": lambda: dist.get_world_size() if dist.is_initialized() else 1,
            "seed": torch.initial_seed,
            "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
            "float32_matmul_precision": torch.get_float32_matmul_precision,
            **{name.removeprefix("backends."): partial(operator.attrgetter(name), torch) for name in _SWITCHES},
            **({SATURATES: lambda: True} if backends.saturates() else {}),
            "default_dtype": lambda: str(torch.get_default_dtype()),
            "threads": torch.get_num_threads,
        }
        return describe_environment(questions)

    def _new_describer(self, summary_mode: str, sink: Sink) -> ValueDescriber:
        return ValueDescriber(summary_mode, defers_saving=sink.keeps_few_calls)

    def _new_recorder(self, step: Step) -> Recorder:
        return Recorder(self.session, step, self._rank())

    def _as_one_call(self, prefix: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return recorded(Api(prefix, name, Risk.CORE, is_custom=True), lambda: self._recorder, function)

    def _remove_loop_hooks(self) -> None:
        if self._loop_hooks:
            self._loop_hooks.remove()


def _device() -> str:
    """Name the accelerator that the script has started, or the CPU. Starting one would take memory and forbid forks."""
    for kind, backend in backends.accelerators().items():
        if backends.is_started(backend):
            return f"{kind}: {backend.get_device_name()}"
    return f"cpu: {platform.machine()}"
