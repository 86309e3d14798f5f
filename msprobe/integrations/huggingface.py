"""A callback that records the steps of a Hugging Face `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from msprobe.core.errors import UserError
from msprobe.pytorch import PrecisionDebugger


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
