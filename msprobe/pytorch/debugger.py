"""`PrecisionDebugger`, as scripts written for the original call it."""

import atexit
import functools
import logging
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.messages import show_messages
from msprobe.capture.session import Rank, Session, Source
from msprobe.config.schema import Config, Slice, Values
from msprobe.core.errors import UserError
from msprobe.core.files import PathLike, user_path
from msprobe.pytorch.api_names import Api, Risk
from msprobe.pytorch.environment import environment
from msprobe.pytorch.recorder import Models, Recorder, recorded
from msprobe.pytorch.replacements import Replacements
from msprobe.pytorch.values import ValueDescriber

log = logging.getLogger("msprobe")


class PrecisionDebugger:
    """Records what a model computes, without changing it.

        debugger = PrecisionDebugger("config.json")
        for batch in batches:
            debugger.start(model)
            model(batch).backward()
            debugger.stop()
            debugger.step()

    There is one in a process, so the methods may be called on the class as well. `task`, `dump_path`, `level` and
    `step` beat the file.
    """

    _instance: ClassVar["PrecisionDebugger | None"] = None
    _session: Session

    def __new__(cls, *_args: Any, **_kwargs: Any) -> "PrecisionDebugger":
        return PrecisionDebugger._instance or super().__new__(cls)

    def __init__(
        self,
        config_path: PathLike | None = None,
        task: str | None = None,
        dump_path: PathLike | None = None,
        level: str | None = None,
        model: Models | Sequence[int | str] | None = None,
        step: Sequence[int | str] | None = None,
    ) -> None:
        if isinstance(model, list) and all(isinstance(item, int | str) for item in model):
            model, step = None, step or model  # version 26 of the original has no `model` in fifth place
        given = {"task": task, "dump_path": dump_path and os.fspath(dump_path), "level": level, "step": step}
        file = None if config_path is None else user_path(config_path).absolute()
        source = Source(file, {key: value for key, value in given.items() if value is not None})
        if PrecisionDebugger._instance is self:
            if source not in (self._session.source, Source(None, {})):
                self._session.warn_once(
                    "a PrecisionDebugger exists already, and keeps its settings; to change them, call close() first"
                )
            return

        show_messages()
        self._session = Session(source, "pytorch")
        self._recorder: Recorder | None = None
        self._describer: ValueDescriber | None = None
        self._models: Callable[[], Models | None] = _weakly(_checked_models(model))
        self._rank_id: int | None = None
        self._is_started = False
        self._error_at_start: BaseException | None = None
        self._replaced = Replacements()
        if self._session.config.enable_dataloader:
            self._replaced.wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._stepping)
        PrecisionDebugger._instance = self

    @classmethod
    def start(
        cls,
        model: Models | None = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> "PrecisionDebugger":
        """Record from here on, if the config selects this step and rank. Levels `L0` and `mix` need the model.

        `token_range` gives the first and the last call of the model to record, counted from 0. `rank_id` names the
        rank where there is no process group. `scheduled_tokens` goes with the config's `request_id`.
        """
        self = cls._existing("start")
        if model is not None:
            self._models = _weakly(_checked_models(model))
        if rank_id is not None:
            self._rank_id = _checked_number("rank_id", rank_id)
        if self._session.config.enable_dataloader:
            self._session.warn_once('start() and stop() do nothing, since "enable_dataloader" is true')
        else:
            self._start(_checked_range(token_range), scheduled_tokens)
        return self

    @classmethod
    def stop(cls) -> None:
        """Stop recording, and put all that was recorded on the disk."""
        self = cls._existing("stop")
        if not self._session.config.enable_dataloader:
            self._stop(self._interruption(sys.exc_info()[1]))

    @classmethod
    def step(cls) -> None:
        """End this step. The next one has a folder of its own, and counts its calls from 0."""
        self = cls._existing("step")
        if not self._session.config.enable_dataloader:
            self._go_to_step(self._session.step_number + 1)

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Give the current step this number, as after resuming from a checkpoint."""
        self = cls._existing("set_init_step")
        if _checked_number("step", step) != self._session.step_number:
            self._go_to_step(step)

    @classmethod
    def forward_backward_dump_end(cls) -> None:
        """An older name for `stop`."""
        cls.stop()

    @classmethod
    def monitor(cls, model: nn.Module) -> None:
        """Belongs to the task `grad_probe`, and does nothing under any other."""
        cls._existing("monitor")._session.warn_once('monitor() does nothing, since the task is not "grad_probe"')

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        """At level `debug`, record a tensor, a number, a text or any nest of them, and its gradients."""
        self = PrecisionDebugger._instance
        if self is None or self._session.config.level != "debug":
            return
        if not isinstance(name, str) or not name or type(save_backward) is not bool:
            self._session.warn_once("save() was skipped: it takes a value, a name, and True or False")
        elif recorder := self._current_recorder():
            recorder.run_any_time(recorder.saved_values.save, variable, name, save_backward)

    @classmethod
    def register_custom_api(cls, module: object, api: str, api_prefix: str | None = None) -> None:
        """Record each call of the function `module.api` as one call named `api_prefix.api`."""
        self = cls._existing("register_custom_api")
        if not isinstance(api, str) or not callable(getattr(module, api, None)):
            raise UserError(f"{module!r} has no function {api!r}", remedy="give the module, and the function's name")
        prefix = api_prefix or getattr(module, "__name__", "Custom")
        self._replaced.wrap(
            module, api, functools.partial(recorded, Api(prefix, api, Risk.CORE), lambda: self._recorder)
        )

    @classmethod
    def restore_custom_api(cls, module: object, api: str) -> None:
        cls._existing("restore_custom_api")._replaced.restore(module, api)

    @classmethod
    def close(cls) -> None:
        """End the recording for good, so that a new debugger can be made. The end of the process does this too."""
        self = PrecisionDebugger._instance
        if self is None:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        is_unfinished = not self._session.config.enable_dataloader
        self._stop(self._interruption(error) or ("the run ended before stop()" if is_unfinished else None))
        self._go_to_step(self._session.step_number)
        self._session.finish()
        self._replaced.restore_all()
        PrecisionDebugger._instance = None

    def __enter__(self) -> "PrecisionDebugger":
        """`with debugger:` and `with debugger.start(model):` are start() and stop()."""
        return self if self._is_started else self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.stop()

    @staticmethod
    def _existing(method: str) -> "PrecisionDebugger":
        if PrecisionDebugger._instance is None:
            raise UserError(f"{method}() needs a debugger", remedy='first call PrecisionDebugger("config.json")')
        return PrecisionDebugger._instance

    def _start(self, token_range: range | None, scheduled_tokens: Mapping[str, int] | None) -> None:
        models, config = self._models(), self._session.config
        if models is None and (token_range is not None or config.level in ("L0", "mix")):
            need = f'level "{config.level}"' if token_range is None else "token_range"
            raise UserError(f"{need} needs the model", remedy="call start(model)")
        slices = _slices(config, scheduled_tokens)
        self._is_started, self._error_at_start = True, sys.exc_info()[1]
        if slices is not None and (recorder := self._current_recorder()) and self._describer:
            self._describer.slices = slices
            try:
                recorder.attach(models, token_range)
            except OSError as error:
                self._session.fail(error)

    def _stop(self, incomplete: str | None) -> None:
        if self._is_started and self._recorder:
            self._recorder.detach()
            self._session.seal(incomplete)
        self._is_started, self._error_at_start = False, None

    def _go_to_step(self, number: int) -> None:
        self._stop(self._interruption(sys.exc_info()[1]))
        if self._recorder and self._session.config.level == "debug":
            self._recorder.run_any_time(self._recorder.saved_values.detach)
        self._session.end_step()
        self._session.step_number, self._recorder = number, None

    def _interruption(self, error: BaseException | None) -> str | None:
        """For a stop() in a `finally` block, or at the end of a `with`."""
        is_new = error is not None and error is not self._error_at_start and not isinstance(error, GeneratorExit)
        return f"the run was interrupted by {type(error).__name__}" if is_new else None

    def _current_recorder(self) -> Recorder | None:
        has_group = dist.is_available() and dist.is_initialized()
        rank = Rank(dist.get_rank(), dist.get_world_size()) if has_group else Rank(None, 1)
        step = self._session.current_step(
            rank if self._rank_id is None else Rank(self._rank_id, None), self._new_describer, environment
        )
        if step and not self._recorder:
            self._recorder = Recorder(self._session, step)
        return self._recorder if step else None

    def _new_describer(self, config: Config) -> ValueDescriber:
        checksum = str(config.section.summary_mode) if isinstance(config.section, Values) else "statistics"
        self._describer = ValueDescriber(checksum, defers_saving=config.task == "overflow_check")
        return self._describer

    def _stepping(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def fetch_and_step(iterator: Any) -> Any:
            if self._is_started:
                self._go_to_step(self._session.step_number + 1)
            batch = fetch(iterator)
            self._start(None, None)
            return batch

        return fetch_and_step

    @staticmethod
    def _leave_to_parent() -> None:
        """In a forked child, such as a DataLoader's worker."""
        if self := PrecisionDebugger._instance:
            self._session.abandon()
            if self._recorder:
                self._recorder.detach()
            self._recorder, self._is_started = None, False


atexit.register(PrecisionDebugger.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PrecisionDebugger._leave_to_parent)


def module_dump(module: nn.Module, dump_name: str) -> None:
    """Record this module's calls as `Module.<dump_name>...`, and no API call until `module_dump_end`."""
    if not isinstance(module, nn.Module) or not isinstance(dump_name, str):
        raise UserError("module_dump takes a module and a name", remedy='call module_dump(model.block, "block")')
    debugger = PrecisionDebugger._existing("module_dump")
    if debugger._recorder and debugger._is_started:
        debugger._recorder.begin_module_dump(module, dump_name)


def module_dump_end() -> None:
    if recorder := PrecisionDebugger._existing("module_dump_end")._recorder:
        recorder.end_module_dump()


def _checked_models(model: Any) -> Models | None:
    is_list = isinstance(model, list | tuple) and model and all(isinstance(item, nn.Module) for item in model)
    if not (model is None or isinstance(model, nn.Module) or is_list):
        raise UserError(f"the model is a {type(model).__name__}", remedy="give an nn.Module, or a list of them")
    return model  # type: ignore[no-any-return]


def _weakly(models: Models | None) -> Callable[[], Models | None]:
    if models is None or isinstance(models, nn.Module):
        return (lambda: None) if models is None else weakref.ref(models)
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
