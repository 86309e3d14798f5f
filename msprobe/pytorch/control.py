"""What the debugger's methods do: checking their arguments, and turning each step's recorder on and off."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.messages import show_messages
from msprobe.capture.session import Rank, Session, Source
from msprobe.config.schema import Config, Slice, Values
from msprobe.core.errors import UserError
from msprobe.pytorch.api_names import Api, Risk
from msprobe.pytorch.environment import environment
from msprobe.pytorch.recorder import Models, Recorder, recorded
from msprobe.pytorch.replacements import Replacements
from msprobe.pytorch.values import ValueDescriber


class Control:
    def __init__(self, source: Source, models: object) -> None:
        show_messages()
        self.session = Session(source, "pytorch")
        self.is_started = False
        self.replaced = Replacements()
        self._models = _weakly(models)
        self._recorder: Recorder | None = None
        self._describer: ValueDescriber | None = None
        self._rank_id: int | None = None
        self._error_at_start: BaseException | None = None
        self._follows_batches = self.session.config.enable_dataloader
        if self._follows_batches:
            self.replaced.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._stepping)

    def start(self, models: object, token_range: object, rank_id: object, tokens: Mapping[str, int] | None) -> None:
        if models is not None:
            self._models = _weakly(models)
        if rank_id is not None:
            self._rank_id = _checked_number("rank_id", rank_id)
        if self._follows_batches:
            self.session.warn_once('start(), stop() and step() do nothing, since "enable_dataloader" is true')
        else:
            self._start(_checked_range(token_range), tokens)

    def stop(self) -> None:
        if not self._follows_batches:
            self._stop(self._interruption(sys.exc_info()[1]))

    def step(self) -> None:
        if not self._follows_batches:
            self._go_to_step(self.session.step_number + 1)

    def set_step(self, number: int) -> None:
        if _checked_number("step", number) != self.session.step_number:
            self._go_to_step(number)

    def save(self, value: object, name: str, with_gradients: bool) -> None:
        if self.session.config.level != "debug":
            return
        if not isinstance(name, str) or not name or type(with_gradients) is not bool:
            self.session.warn_once("save() was skipped: it takes a value, a name, and True or False")
        elif recorder := self._current_recorder():
            recorder.run_any_time(recorder.saved_values.save, value, name, with_gradients)

    def register_api(self, module: object, name: str, prefix: str | None) -> None:
        if not isinstance(name, str) or not callable(getattr(module, name, None)):
            raise UserError(f"{module!r} has no function {name!r}", remedy="give the module, and the function's name")
        api = Api(prefix or getattr(module, "__name__", "Custom"), name, Risk.CORE)
        self.replaced.wrap(module, name, functools.partial(recorded, api, lambda: self._recorder))

    def begin_module_dump(self, module: nn.Module, name: str) -> None:
        if not isinstance(module, nn.Module) or not isinstance(name, str):
            raise UserError("module_dump takes a module and a name", remedy='call module_dump(model.block, "block")')
        if self._recorder and self.is_started:
            self._recorder.begin_module_dump(module, name)

    def end_module_dump(self) -> None:
        if self._recorder:
            self._recorder.end_module_dump()

    def close(self) -> None:
        interruption = self._interruption(sys.exc_info()[1] or getattr(sys, "last_value", None))
        self._stop(interruption or (None if self._follows_batches else "the run ended before stop()"))
        self._go_to_step(self.session.step_number)
        self.session.finish()
        self.replaced.restore_all()

    def leave_to_parent(self) -> None:
        """In a forked child, such as a DataLoader's worker."""
        self.session.abandon()
        if self._recorder:
            self._recorder.detach()
        self._recorder, self.is_started = None, False

    def _start(self, token_range: range | None, scheduled_tokens: Mapping[str, int] | None) -> None:
        models, config = self._models(), self.session.config
        if models is None and (token_range is not None or config.level in ("L0", "mix")):
            need = f'level "{config.level}"' if token_range is None else "token_range"
            raise UserError(f"{need} needs the model", remedy="call start(model)")
        slices = _slices(config, scheduled_tokens)
        self.is_started, self._error_at_start = True, sys.exc_info()[1]
        if slices is not None and (recorder := self._current_recorder()) and self._describer:
            self._describer.slices = slices
            try:
                recorder.attach(models, token_range)
            except OSError as error:
                self.session.fail(error)

    def _stop(self, incomplete: str | None) -> None:
        if self.is_started and self._recorder:
            self._recorder.detach()
            self.session.seal(incomplete)
        self.is_started, self._error_at_start = False, None

    def _go_to_step(self, number: int) -> None:
        self._stop(self._interruption(sys.exc_info()[1]))
        if self._recorder and self.session.config.level == "debug":
            self._recorder.run_any_time(self._recorder.saved_values.detach)
        self.session.end_step()
        self.session.step_number, self._recorder = number, None

    def _interruption(self, error: BaseException | None) -> str | None:
        """For a stop() in a `finally` block, or at the end of a `with`."""
        is_new = error is not None and error is not self._error_at_start
        is_regular = isinstance(error, GeneratorExit | StopIteration)
        return f"the run was interrupted by {type(error).__name__}" if is_new and not is_regular else None

    def _current_recorder(self) -> Recorder | None:
        has_group = dist.is_available() and dist.is_initialized()
        rank = Rank(dist.get_rank(), dist.get_world_size()) if has_group else Rank(None, 1)
        rank = rank if self._rank_id is None else Rank(self._rank_id, None)
        step = self.session.current_step(rank, self._new_describer, environment)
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


def _weakly(models: Any) -> Callable[[], Models | None]:
    """A later start() may leave the model out, and the debugger is not to keep it alive."""
    if models is None or isinstance(models, nn.Module):
        return (lambda: None) if models is None else weakref.ref(models)
    if not (isinstance(models, list | tuple) and models and all(isinstance(item, nn.Module) for item in models)):
        raise UserError(f"the model is a {type(models).__name__}", remedy="give an nn.Module, or a list of them")
    references = [weakref.ref(model) for model in models]
    return lambda: [model for reference in references if (model := reference()) is not None] or None


def _checked_number(name: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise UserError(f"{name} is {value!r}", remedy="give a whole number from 0 up")
    return value


def _checked_range(ends: Any) -> range | None:
    if ends is None:
        return None
    if isinstance(ends, list | tuple) and [type(end) for end in ends] == [int, int] and 0 <= ends[0] <= ends[1]:
        return range(ends[0], ends[1] + 1)
    raise UserError(f"token_range is {ends!r}", remedy="give the first and the last call to record, such as [0, 3]")


def _slices(config: Config, scheduled_tokens: Mapping[str, int] | None) -> list[Slice] | None:
    """None if the request to record is not among those that are about to run."""
    section = config.section
    if not isinstance(section, Values) or config.level == "debug":
        return []
    if not section.request_id:
        return section.slices
    if scheduled_tokens is None:
        raise UserError('the config has a "request_id"', remedy="call start(scheduled_tokens={request: count, ...})")
    begin = 0
    for request, count in scheduled_tokens.items():
        if request == section.request_id:
            return [Slice(begin=begin, end=begin + count, size=sum(scheduled_tokens.values())), *section.slices]
        begin += count
    return None
