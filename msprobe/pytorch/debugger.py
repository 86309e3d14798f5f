"""`PrecisionDebugger`, as scripts written for the original call it. PyTorch is imported when the first one is made."""

import atexit
import os
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar

from msprobe.core.errors import UserError
from msprobe.core.files import PathLike, user_path

if TYPE_CHECKING:
    from torch import nn

    from msprobe.pytorch.control import Control
    from msprobe.pytorch.recorder import Models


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
    _control: "Control"

    def __new__(cls, *_args: Any, **_kwargs: Any) -> "PrecisionDebugger":
        return PrecisionDebugger._instance or super().__new__(cls)

    def __init__(
        self,
        config_path: PathLike | None = None,
        task: str | None = None,
        dump_path: PathLike | None = None,
        level: str | None = None,
        model: "Models | Sequence[int | str] | None" = None,
        step: Sequence[int | str] | None = None,
    ) -> None:
        from msprobe.capture.session import Source
        from msprobe.pytorch.control import Control

        if isinstance(model, list) and all(isinstance(item, int | str) for item in model):
            model, step = None, step or model  # version 26 of the original has `step` in fifth place
        given = {"task": task, "dump_path": dump_path and os.fspath(dump_path), "level": level, "step": step}
        file = None if config_path is None else user_path(config_path).absolute()
        source = Source(file, {key: value for key, value in given.items() if value is not None})
        if PrecisionDebugger._instance is not self:
            self._control = Control(source, model)
            PrecisionDebugger._instance = self
        elif source not in (self._control.session.source, Source(None, {})):
            self._control.session.warn_once(
                "a PrecisionDebugger exists already, and keeps its settings; to change them, call close() first"
            )

    @staticmethod
    def start(
        model: "Models | None" = None,
        token_range: Sequence[int] | None = None,
        rank_id: int | None = None,
        scheduled_tokens: Mapping[str, int] | None = None,
    ) -> "PrecisionDebugger":
        """Record from here on, if the config selects this step and rank. Levels `L0` and `mix` need the model.

        `token_range` gives the first and the last call of the model to record, counted from 0. `rank_id` names the
        rank where there is no process group. `scheduled_tokens` goes with the config's `request_id`.
        """
        _control("start").start(model, token_range, rank_id, scheduled_tokens)
        return PrecisionDebugger()

    @staticmethod
    def stop() -> None:
        """Stop recording, and put all that was recorded on the disk."""
        _control("stop").stop()

    forward_backward_dump_end = stop

    @staticmethod
    def step() -> None:
        """End this step. The next one has a folder of its own, and counts its calls from 0."""
        _control("step").step()

    @staticmethod
    def set_init_step(step: int) -> None:
        """Give the current step this number, as after resuming from a checkpoint."""
        _control("set_init_step").set_step(step)

    @staticmethod
    def monitor(model: "nn.Module") -> None:
        """Belongs to the task `grad_probe`, and does nothing under any other."""
        _control("monitor").session.warn_once('monitor() does nothing, since the task is not "grad_probe"')

    @staticmethod
    def save(variable: object, name: str, save_backward: bool = True) -> None:
        """At level `debug`, record a tensor, a number, a text or any nest of them, and its gradients."""
        if PrecisionDebugger._instance:
            _control("save").save(variable, name, save_backward)

    @staticmethod
    def register_custom_api(module: object, api: str, api_prefix: str | None = None) -> None:
        """Record each call of the function `module.api` as one call named `api_prefix.api`."""
        _control("register_custom_api").register_api(module, api, api_prefix)

    @staticmethod
    def restore_custom_api(module: object, api: str) -> None:
        _control("restore_custom_api").replaced.restore(module, api)

    @staticmethod
    def close() -> None:
        """End the recording for good, so that a new debugger can be made. The end of the process does this too."""
        if PrecisionDebugger._instance:
            _control("close").close()
            PrecisionDebugger._instance = None

    def __enter__(self) -> "PrecisionDebugger":
        """`with debugger:` and `with debugger.start(model):` are start() and stop()."""
        return self if self._control.is_started else self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._control.stop()


def module_dump(module: "nn.Module", dump_name: str) -> None:
    """Record this module's calls as `Module.<dump_name>...`, and no API call until `module_dump_end`."""
    _control("module_dump").begin_module_dump(module, dump_name)


def module_dump_end() -> None:
    _control("module_dump_end").end_module_dump()


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy and PyTorch on every device, and make cuDNN deterministic.

    `mode` asks for deterministic algorithms throughout. `rm_dropout` turns dropout off, since devices draw different
    numbers from one seed. `is_enhanced` seeds again before every draw. A later call undoes the last two.
    """
    from msprobe.pytorch.seeding import fix_randomness

    fix_randomness(seed, mode, rm_dropout, is_enhanced)


def _control(method: str) -> "Control":
    if PrecisionDebugger._instance is None:
        raise UserError(f"{method}() needs a debugger", remedy='first call PrecisionDebugger("config.json")')
    return PrecisionDebugger._instance._control


def _after_fork() -> None:
    if PrecisionDebugger._instance:
        PrecisionDebugger._instance._control.leave_to_parent()


atexit.register(PrecisionDebugger.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
