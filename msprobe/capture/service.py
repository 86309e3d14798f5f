"""`debugger.service` and `debugger.config`, through which verl and other trainers give each stage a folder."""

import os
from typing import TYPE_CHECKING

from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path

if TYPE_CHECKING:
    from msprobe.capture.control import Control


class LiveConfig:
    """The settings that are in force. Of these, `dump_path` may be assigned."""

    _control: "Control"

    def __init__(self, control: "Control") -> None:
        vars(self)["_control"] = control

    @property
    def dump_path(self) -> str:
        """The folder that the next `start()` records into, as an absolute path."""
        return self._control.next_dump_path or self._control.session.config.dump_path

    @property
    def task(self) -> str:
        return self._control.session.config.task

    @property
    def level(self) -> str:
        return self._control.session.config.level

    @property
    def step(self) -> list[int]:
        return [number for span in self._control.session.config.step.ranges for number in span]

    @property
    def rank(self) -> list[int]:
        return [number for span in self._control.session.config.rank.ranges for number in span]

    def __setattr__(self, name: str, value: object) -> None:
        if name != "dump_path":  # or else the script would go on, and record with other settings than it believes
            raise UserError(
                f"config.{name} cannot be assigned; only config.dump_path can",
                remedy="call close(), and make a new PrecisionDebugger with the other settings",
            )
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise UserError(f"dump_path is {value!r}", remedy="assign the path of a folder")
        self._control.move_to(os.path.abspath(user_path(value)))


class RootConfig(LiveConfig):
    """The debugger's settings. Its `dump_path` does not follow the service's, as scripts build each stage's on it."""

    _root: str

    def __init__(self, control: "Control") -> None:
        super().__init__(control)
        vars(self)["_root"] = super().dump_path

    @property
    def dump_path(self) -> str:
        return self._root

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        vars(self)["_root"] = super().dump_path


class Service:
    """The members of mindstudio-probe's `debugger.service` that trainers and its guides use."""

    def __init__(self, control: "Control") -> None:
        self._control = control
        self.config = LiveConfig(control)
        # MindSpeed-RL sets it for a new model, and expects start() to clear it. Every start() hooks its model anyway.
        self.first_start = True

    @property
    def current_iter(self) -> int:
        """The number of the current step."""
        return self._control.session.step_number

    @property
    def should_stop_service(self) -> bool:
        """Whether nothing more will be recorded: the last selected step is over, the task is done, or it failed."""
        return self._control.session.is_over()

    def reset_status(self) -> None:
        """End a stage, and keep the step's number. Between `start()` and `stop()` it does nothing.

        Nothing is discarded. If the step records into the same folder again, its calls are added and numbered on.
        """
        self._control.end_stage()

    _reset_status = reset_status
