"""`PrecisionDebugger` for MindSpore, which is imported when the first one is made."""

import os
import random
from typing import TYPE_CHECKING, Any

from msprobe.capture.debugger import Debugger
from msprobe.core.errors import UserError

if TYPE_CHECKING:
    from msprobe.capture.control import Control
    from msprobe.capture.session import Session


class PrecisionDebugger(Debugger):
    """Records what a model computes in PyNative mode, without changing it.

    Its methods are those of `msprobe.pytorch.PrecisionDebugger`, with cells in place of modules.
    """

    _framework = "mindspore"

    def _new_control(self, session: "Session", model: Any) -> "Control":
        from msprobe.mindspore.record.control import MindSporeControl

        if session.config.jitter:
            raise UserError('"jitter" is for PyTorch only', remedy="remove it, and record a control in another dtype")
        return MindSporeControl(session, model)


def seed_all(seed: int = 1234, mode: bool = False) -> None:
    """Seed Python, NumPy and MindSpore. `mode` asks for deterministic kernels and collectives."""
    import mindspore
    import numpy as np

    random.seed(seed)
    np.random.seed(seed)
    mindspore.set_seed(seed)
    mindspore.manual_seed(seed)
    if mode:
        os.environ["HCCL_DETERMINISTIC"] = "true"
        mindspore.set_deterministic(True)
