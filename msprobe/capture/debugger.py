"""The methods of `PrecisionDebugger`, as scripts written for mindstudio-probe call them."""

import atexit
import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from msprobe.capture.service import RootConfig, Service
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path

if TYPE_CHECKING:
    from msprobe.capture.control import Control
    from msprobe.capture.session import Session

Self = TypeVar("Self", bound="Debugger")
_open: dict[str, Any] = {}  # the debugger of each framework


class Debugger:
    _framework: ClassVar[str]
    _control: "Control"
    _service: Service
    _config: RootConfig

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        return _open.get(cls._framework) or super().__new__(cls)

    def __init__(
        self,
        config_path: PathLike | None = None,
        task: str | None = None,
        dump_path: PathLike | None = None,
        level: str | None = None,
        model: Any = None,
        step: Sequence[int | str] | None = None,
        *,
        isolate: PathLike | None = None,
        jitter: str | Mapping[str, object] | None = None,
    ) -> None:
        from msprobe.capture.session import ConfigSource, Session

        if isinstance(model, list) and all(isinstance(item, int | str) for item in model):
            model, step = None, step or model  # version 26 of mindstudio-probe has `step` in fifth place
        given: dict[str, object] = {
            "task": task,
            "dump_path": dump_path and os.fspath(dump_path),
            "level": level,
            "step": step,
        }
        given["load"] = None if isolate is None else {"path": os.fspath(isolate), "dump_after_load": True}
        given["jitter"] = {"dtype": jitter} if isinstance(jitter, str) else jitter
        file = None if config_path is None else user_path(config_path).absolute()
        source = ConfigSource(file, {key: value for key, value in given.items() if value is not None})
        if _open.get(self._framework) is not self:
            self._control = self._new_control(Session(source, self._framework), model)
            self._service, self._config = Service(self._control), RootConfig(self._control)
            _open[self._framework] = self
            atexit.unregister(_close_all)
            atexit.register(_close_all)  # after the framework's own handlers, so that it runs before them
            return
        self._control.set_models(model)
        if source not in (self._control.session.source, ConfigSource(None, {})):
            self._control.session.warn_once(
                "a PrecisionDebugger exists already, and keeps its settings; to change them, call close() first"
            )

    @property
    def service(self) -> Service:
        """The state of the recording. Assign its `config.dump_path` to record the next stage into another folder."""
        return self._service

    @property
    def config(self) -> RootConfig:
        """The settings that the debugger was made with."""
        return self._config

    @classmethod
    def start(
        cls: type[Self],
        model: Any = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> Self:
        """Record from here on, if the config selects this step and rank. Levels `L0` and `mix` need the model.

        `token_range` gives the first and the last call of the model to record, counted from 0. `rank_id` names the
        rank where there is no process group. `scheduled_tokens` goes with the config's `request_id`.
        """
        cls._control_for("start").start(model, token_range, rank_id, scheduled_tokens)
        debugger: Self = _open[cls._framework]
        debugger._service.first_start = False
        return debugger

    @classmethod
    def stop(cls) -> None:
        """Stop recording, and put all that was recorded on the disk."""
        cls._control_for("stop").stop()

    forward_backward_dump_end = stop

    @classmethod
    def step(cls) -> None:
        """End this step. The next one has a folder of its own, and counts its calls from 0."""
        cls._control_for("step").step()

    @classmethod
    def set_init_step(cls, step: int) -> None:
        """Give the current step this number, as after resuming from a checkpoint."""
        cls._control_for("set_init_step").set_step(step)

    @classmethod
    def monitor(cls, model: Any) -> None:
        """Summarise the model's gradients ahead of each step of an optimizer, under the task `grad_probe`."""
        cls._control_for("monitor").monitor(model)

    @classmethod
    def save(cls, variable: object, name: str, save_backward: bool = True) -> None:
        """Record a tensor, a number, a text or any nest of them, and its gradients, at level `debug`."""
        if cls._framework in _open:
            cls._control_for("save").save(variable, name, save_backward)

    @classmethod
    def register_custom_api(cls, module: object, api: str, api_prefix: str | None = None) -> None:
        """Record each call of the function `module.api` as one call named `api_prefix.api`."""
        cls._control_for("register_custom_api").register_api(module, api, api_prefix)

    @classmethod
    def restore_custom_api(cls, module: object, api: str) -> None:
        cls._control_for("restore_custom_api").replaced.restore(module, api)

    @classmethod
    def close(cls) -> None:
        """End the recording for good, so that a new debugger can be made. The end of the process does this too."""
        if cls._framework in _open:
            cls._control_for("close").close()
            del _open[cls._framework]

    def __enter__(self: Self) -> Self:
        """Start recording, unless `with debugger.start(model):` has done so."""
        return self if self._control.is_started else self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._control.stop()

    def _new_control(self, session: "Session", model: Any) -> "Control":
        raise NotImplementedError

    @classmethod
    def _exists(cls) -> bool:
        return cls._framework in _open

    @classmethod
    def _control_for(cls, method: str) -> Any:
        if cls._framework not in _open:
            raise UserError(f"{method}() needs a debugger", remedy='first call PrecisionDebugger("config.json")')
        return _open[cls._framework]._control


def _close_all() -> None:
    for debugger in list(_open.values()):
        debugger.close()


def _after_fork() -> None:
    for debugger in _open.values():
        debugger._control.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
