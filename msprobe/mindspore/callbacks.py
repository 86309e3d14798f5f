"""Callbacks for `mindspore.train.Model`. They are functions, so that importing them does not import MindSpore."""

from typing import Any, NoReturn

from msprobe.core.errors import UserError
from msprobe.mindspore.debugger import PrecisionDebugger


def MsprobeStep(debugger: PrecisionDebugger) -> Any:
    """Return a callback that records each training step as a step of the debugger."""
    from mindspore.train import LambdaCallback

    if not isinstance(debugger, PrecisionDebugger):
        raise UserError(f"MsprobeStep was given a {type(debugger).__name__}", remedy="give the PrecisionDebugger")

    def begin(run_context: Any) -> None:
        debugger.start(None if debugger._control.has_model else run_context.original_args().network)

    return LambdaCallback(on_train_step_begin=begin, on_train_step_end=lambda _: debugger.step())


def MsprobeInitStep() -> NoReturn:
    raise UserError(
        "MsprobeInitStep is left out: it is for graph mode, in which msprobe cannot record",
        remedy="run in PyNative mode, and after resuming call PrecisionDebugger.set_init_step(step)",
    )
