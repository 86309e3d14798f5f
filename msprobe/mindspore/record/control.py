"""MindSpore's part of the debugger's methods."""

import functools
import platform
from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import communication

from msprobe.capture.control import Control
from msprobe.capture.environment import describe_environment
from msprobe.capture.session import Session
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import Rank, Step
from msprobe.config.config_json.schema import Slice
from msprobe.core.errors import UserError
from msprobe.mindspore.record.recorder import Recorder
from msprobe.mindspore.record.values import ValueDescriber


class MindSporeControl(Control):
    model_type = mindspore.nn.Cell
    _recorder: Recorder | None

    def __init__(self, session: Session, models: object) -> None:
        config = session.config
        for is_refused, what in (
            (config.task in ("free_benchmark", "grad_probe"), f'the task "{config.task}"'),
            (config.task == "tensor" and config.tensor.online_run_ut, '"online_run_ut"'),
            (config.enable_dataloader, '"enable_dataloader"'),
        ):
            if is_refused:
                raise UserError(f"{what} is for PyTorch only", remedy='record "statistics" or "tensor", with start()')
        super().__init__(session, models)

    def _group_rank(self) -> Rank:
        has_group = communication.GlobalComm.INITED
        return Rank(communication.get_rank(), communication.get_group_size()) if has_group else Rank(None, 1)

    def _attach(self, models: Any, token_range: range | None, slices: list[Slice]) -> None:
        if mindspore.get_context("mode") != mindspore.PYNATIVE_MODE:
            raise UserError("MindSpore is in graph mode", "call mindspore.set_context(mode=mindspore.PYNATIVE_MODE)")
        super()._attach(models, token_range, slices)

    def _environment(self) -> dict[str, Any]:
        return describe_environment(
            {
                "device": lambda: f"{mindspore.get_context('device_target').lower()}: {platform.machine()}",
                "seed": mindspore.get_seed,
            }
        )

    def _new_describer(self, summary_mode: str, sink: Sink) -> ValueDescriber:
        return ValueDescriber(summary_mode)

    def _new_recorder(self, step: Step) -> Recorder:
        return Recorder(self.session, step)

    def _as_one_call(self, prefix: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._recorder is None:
                return function(*args, **kwargs)
            return self._recorder.call_api(f"{prefix}.{name}", function, args, kwargs)

        return wrapper
