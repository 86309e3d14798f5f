"""What the debugger's methods do in any framework: checking arguments, and turning each step's hooks on and off."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

from msprobe.capture.replacements import Replacements
from msprobe.capture.session import Session
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import Describer, Rank, Step
from msprobe.config.config_json.schema import Config, Slice, Values
from msprobe.core.errors import UserError


class StepRecorder(Protocol):
    """A framework's hooks for one step."""

    def attach(self, roots: list[tuple[str, Any]], token_range: range | None) -> None:
        """Put the hooks in place. `roots` are the models, each after the prefix of its modules' names."""

    def detach(self) -> None: ...

    def save(self, value: object, name: str, with_gradients: bool) -> None: ...

    def end_step(self) -> None:
        """Remove the hooks that outlast stop()."""


class Control(ABC):
    """Does the work of the debugger's methods. Each framework has a subclass."""

    model_type: ClassVar[type]

    def __init__(self, session: Session, models: object) -> None:
        self.session = session
        self.is_started = False
        self.next_dump_path: str | None = None  # assigned while recording, and in force from the next start()
        self.replaced = Replacements()
        self._recorder: StepRecorder | None = None
        self._models = self._hold_weakly(models)
        self._rank_id: int | None = None
        self._error_at_start: BaseException | None = None
        self._follows_batches = False

    def start(self, models: object, token_range: object, rank_id: object, tokens: Mapping[str, int] | None) -> None:
        self.set_models(models)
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

    @property
    def has_model(self) -> bool:
        return self._models() is not None

    def set_models(self, models: object) -> None:
        if models is not None:
            self._models = self._hold_weakly(models)

    def move_to(self, dump_path: str) -> None:
        """Record into another folder. Calls that are being recorded stay in theirs until stop() or start()."""
        is_new = dump_path != self.session.config.dump_path
        self.next_dump_path = dump_path if is_new and self.is_started else None
        if is_new and not self.is_started:
            self.end_stage()
            self.session.move_to(dump_path)

    def end_stage(self) -> None:
        """Remove the step's remaining hooks, and keep its record in case that its folder is used again."""
        if not self.is_started:
            self._forget_step()
            self.session.set_step_aside()

    def monitor(self, watched: object) -> None:
        self.session.warn_once('monitor() does nothing, since the task is not "grad_probe"')

    def save(self, value: object, name: str, with_gradients: bool) -> None:
        if self.session.config.level != "debug":
            return
        if not (isinstance(name, str) and name and type(with_gradients) is bool):
            self.session.warn_once("save() was skipped: it takes a value, a name, and True or False")
        elif recorder := self._current_recorder():
            recorder.save(value, name, with_gradients)

    def register_api(self, module: object, name: str, prefix: str | None) -> None:
        if not isinstance(name, str) or not callable(getattr(module, name, None)):
            raise UserError(f"{module!r} has no function {name!r}", remedy="give the module, and the function's name")
        lead = prefix or getattr(module, "__name__", "Custom")
        self.replaced.wrap(module, name, lambda function: self._as_one_call(lead, name, function))

    def close(self) -> None:
        interruption = self._interruption(sys.exc_info()[1] or getattr(sys, "last_value", None))
        self._stop(interruption or (None if self._follows_batches else "the run ended before stop()"))
        self._go_to_step(self.session.step_number)
        self.session.finish(interruption)
        self._warn_if_nothing_recorded()
        self.replaced.restore_all()

    def leave_to_parent(self) -> None:
        """Stop recording in a forked child, such as a DataLoader's worker, without touching the parent's files."""
        self.session.abandon()
        self._detach()
        self._forget_step()
        self.is_started = False

    @abstractmethod
    def _group_rank(self) -> Rank: ...

    @abstractmethod
    def _environment(self) -> Mapping[str, object]: ...

    @abstractmethod
    def _new_describer(self, summary_mode: str, sink: Sink) -> Describer: ...

    @abstractmethod
    def _new_recorder(self, step: Step) -> StepRecorder: ...

    @abstractmethod
    def _as_one_call(self, prefix: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def _attach(self, models: Any, token_range: range | None, slices: list[Slice]) -> None:
        if not ((recorder := self._current_recorder()) and (step := self.session.step)):
            return
        step.describer.slices = slices
        step.resume()
        if step.config.level == "debug":
            return
        if isinstance(models, self.model_type):
            recorder.attach([("", models)], token_range)
        else:
            recorder.attach([(f"{index}.", model) for index, model in enumerate(models or ())], token_range)

    def _detach(self) -> None:
        if self._recorder:
            self._recorder.detach()

    def _forget_step(self) -> None:
        if self._recorder:
            self._recorder.end_step()
        self._recorder = None

    def _current_recorder(self) -> StepRecorder | None:
        step = self.session.current_step(self._rank(), self._new_describer, self._environment)
        if step and not self._recorder:
            self._recorder = self._new_recorder(step)
        return self._recorder if step else None

    def _warn_if_nothing_recorded(self) -> None:
        self.session.warn_if_nothing_recorded()

    def _rank(self) -> Rank:
        return self._group_rank() if self._rank_id is None else Rank(self._rank_id, None)

    def _start(self, token_range: range | None, scheduled_tokens: Mapping[str, int] | None) -> None:
        models, config = self._models(), self.session.config
        if models is None and (token_range is not None or config.level in ("L0", "mix")):
            need = f'level "{config.level}"' if token_range is None else "token_range"
            raise UserError(f"{need} needs the model", remedy="call start(model)")
        slices = _slices(config, scheduled_tokens)
        if self.next_dump_path:
            self._stop("the next stage began before stop()")
        self.is_started, self._error_at_start = True, sys.exc_info()[1]
        try:
            if slices is not None:
                self._attach(models, token_range, slices)
        except OSError as error:
            self.session.fail(error)

    def _stop(self, incomplete: str | None) -> None:
        if self.is_started:
            self._detach()
            self.session.seal(incomplete)
        self.is_started, self._error_at_start = False, None
        if self.next_dump_path:
            self.move_to(self.next_dump_path)

    def _go_to_step(self, number: int) -> None:
        self._stop(self._interruption(sys.exc_info()[1]))
        self._forget_step()
        self.session.end_step()
        self.session.step_number = number

    def _interruption(self, error: BaseException | None) -> str | None:
        """Describe the exception that has cut the step short, for a stop() in a `finally` block or a `with`."""
        is_new = error is not None and error is not self._error_at_start
        is_regular = isinstance(error, GeneratorExit | StopIteration)
        return f"the run was interrupted by {type(error).__name__}" if is_new and not is_regular else None

    def _hold_weakly(self, models: Any) -> Callable[[], Any]:
        """Check the models' type, and return a function that gives them back without keeping them alive."""
        kind = self.model_type
        if models is None or isinstance(models, kind):
            return (lambda: None) if models is None else weakref.ref(models)
        if not (isinstance(models, list | tuple) and models and all(isinstance(item, kind) for item in models)):
            raise UserError(
                f"the model is a {type(models).__name__}", remedy=f"give an nn.{kind.__name__}, or a list of them"
            )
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
    """Return the parts of each tensor to record, or None if the config's `request_id` is not in this batch."""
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
