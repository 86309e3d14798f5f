"""Callbacks that record or monitor the steps of a Hugging Face `Trainer`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from transformers import TrainerCallback

from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path
from msprobe.pytorch import PrecisionDebugger
from msprobe.pytorch.monitoring.monitor import Monitor
from msprobe.pytorch.monitoring.options import WATCHABLE, Options
from msprobe.pytorch.monitoring.step_hooks import find_optimizers


class RecordingCallback(TrainerCallback):  # type: ignore[misc]
    """Calls a debugger's `start()`, `stop()` and `step()` for a `Trainer`.

        debugger = PrecisionDebugger(dump_path="dump", level="mix", step=[0, 1])
        trainer = Trainer(model, arguments, callbacks=[RecordingCallback(debugger)])

    A step holds all the batches of one update. Its number is the `global_step` at its beginning, so a run that resumes
    from a checkpoint goes on counting from there. Evaluation and the optimizer's own calls are not recorded.
    """

    def __init__(self, debugger: PrecisionDebugger) -> None:
        if not isinstance(debugger, PrecisionDebugger):
            raise UserError(
                f"RecordingCallback was given a {type(debugger).__name__}",
                remedy='write RecordingCallback(PrecisionDebugger("config.json"))',
            )
        self._debugger = debugger

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._debugger.set_init_step(state.global_step)
        self._debugger.start(kwargs["model"])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._debugger.stop()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._debugger.step()


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    """Watches the whole training of a `Trainer`, with the arguments of `msprobe.pytorch.monitor`.

        trainer = Trainer(model, arguments, callbacks=[MonitorCallback("npu_run")])

    A step's number is the `global_step` at its beginning, so a run that resumes goes on counting from its checkpoint.
    """

    # By their folders. A `Trainer` does not tell its callbacks of an exception, so the next training stops it.
    _running: ClassVar[dict[Path, Monitor]] = {}

    def __init__(
        self, folder: PathLike, *, watch: Collection[str] = tuple(WATCHABLE), modules: Collection[str] | None = None
    ) -> None:
        self._folder, self._options = user_path(folder).absolute(), Options.checked(watch, modules, None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._folder not in self._running:
            options = self._options._replace(first_step=state.global_step)
            monitor = Monitor([kwargs["model"]], find_optimizers(kwargs["optimizer"]), self._folder, options)
            monitor.start()
            self._running[self._folder] = monitor

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if monitor := self._running.pop(self._folder, None):
            monitor.stop()
