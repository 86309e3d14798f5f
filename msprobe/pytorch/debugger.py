"""`PrecisionDebugger` for PyTorch, which is imported when the first one is made."""

from typing import TYPE_CHECKING, Any

from msprobe.capture.debugger import Debugger

if TYPE_CHECKING:
    from torch import nn

    from msprobe.capture.control import Control
    from msprobe.capture.session import Session


class PrecisionDebugger(Debugger):
    """Records what a model computes, without changing it.

        debugger = PrecisionDebugger("config.json")
        for batch in batches:
            debugger.start(model)
            model(batch).backward()
            debugger.stop()
            debugger.step()

    There is one in a process, so the methods may be called on the class as well. `task`, `dump_path`, `level` and
    `step` override the file.
    """

    _framework = "pytorch"

    def _new_control(self, session: "Session", model: Any) -> "Control":
        from msprobe.pytorch.free_benchmark.perturbed_calls import PerturbingControl
        from msprobe.pytorch.grad_probe import GradientProbe
        from msprobe.pytorch.isolation.load_only import LoadingControl
        from msprobe.pytorch.record.control import TorchControl

        if session.config.load and not session.config.load.is_recorded:
            return LoadingControl(session, model)
        kinds = {"free_benchmark": PerturbingControl, "grad_probe": GradientProbe}
        return kinds.get(session.config.task, TorchControl)(session, model)


def module_dump(module: "nn.Module", dump_name: str) -> None:
    """Record this module's calls as `Module.<dump_name>...`, and no API call until `module_dump_end`."""
    PrecisionDebugger._control_for("module_dump").begin_module_dump(module, dump_name)


def module_dump_end() -> None:
    PrecisionDebugger._control_for("module_dump_end").end_module_dump()


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy and PyTorch on every device, and make cuDNN deterministic.

    `mode` asks for deterministic algorithms throughout. `rm_dropout` turns dropout off, since devices draw different
    numbers from one seed. `is_enhanced` seeds again before every draw. A later call undoes the last two.
    """
    from msprobe.pytorch.seeding import fix_randomness

    fix_randomness(seed, mode, rm_dropout, is_enhanced)
