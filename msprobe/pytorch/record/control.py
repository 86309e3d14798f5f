"""PyTorch's part of the debugger's methods."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.control import Control
from msprobe.capture.session import Rank, Session
from msprobe.config.config_json.schema import Config, Slice, Values
from msprobe.core.errors import UserError
from msprobe.operators.risk import Risk
from msprobe.pytorch.record.api_names import Api
from msprobe.pytorch.record.environment import environment
from msprobe.pytorch.record.recorder import Recorder, recorded
from msprobe.pytorch.record.values import ValueDescriber


class TorchControl(Control):
    model_type = nn.Module

    def __init__(self, session: Session, models: object) -> None:
        super().__init__(session, models)
        self._recorder: Recorder | None = None
        self._describer: ValueDescriber | None = None
        self._follows_batches = session.config.enable_dataloader
        if self._follows_batches:
            self.replaced.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._stepping)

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

    def _attach(self, models: Any, token_range: range | None, slices: list[Slice]) -> None:
        if (recorder := self._current_recorder()) and self._describer:
            self._describer.slices = slices
            recorder.attach(models, token_range)

    def _detach(self) -> None:
        if self._recorder:
            self._recorder.detach()

    def _forget_step(self) -> None:
        if self._recorder and self.session.config.level == "debug":
            self._recorder.run_any_time(self._recorder.saved_values.detach)
        self._recorder = None

    def _save(self, value: object, name: str, with_gradients: bool) -> None:
        if recorder := self._current_recorder():
            recorder.run_any_time(recorder.saved_values.save, value, name, with_gradients)

    def _as_one_call(self, prefix: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return recorded(Api(prefix, name, Risk.CORE, is_custom=True), lambda: self._recorder, function)

    def _current_recorder(self) -> Recorder | None:
        step = self.session.current_step(self._rank(), self._new_describer, environment)
        if step and not self._recorder:
            self._recorder = Recorder(self.session, step)
        return self._recorder if step else None

    def _new_describer(self, config: Config) -> ValueDescriber:
        checksum = str(config.section.summary_mode) if isinstance(config.section, Values) else "statistics"
        self._describer = ValueDescriber(checksum, defers_saving=config.task == "overflow_check")
        return self._describer

    def _stepping(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def fetch_and_step(iterator: Any) -> Any:
            if self.is_started:
                self._go_to_step(self.session.step_number + 1)
            batch = fetch(iterator)
            self._start(None, None)
            return batch

        return fetch_and_step
