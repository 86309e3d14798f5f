"""Measuring how far rounding alone moves the outputs of the bench's free run."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from msprobe.core.statistics.difference import Deviation
from msprobe.pytorch.two_models.control_run import RoundingOperands, attention_unfused
from msprobe.pytorch.two_models.free_run import FreeRun, results_of
from msprobe.pytorch.two_models.measure import measure_difference
from msprobe.pytorch.two_models.side import ROOT

_RUNS = 2
_RUNS_WITH_CHOICES = 8  # each tips a given tie with a chance of one half at most


class FreeNoise:
    """Runs the bench freely with its operands rounded to `dtype`, when it is first asked."""

    def __init__(self, bench: FreeRun, dtype: torch.dtype, has_eager_target: bool) -> None:
        self._bench, self._dtype, self._has_eager_target = bench, dtype, has_eager_target
        self._found: dict[str, list[Deviation]] = {}
        self._runs, self._has_choices = 0, False

    def of(self, slot: str) -> tuple[Deviation | None, bool]:
        """Return the largest error of an output, and whether the runs may have missed a tie that the target tipped."""
        is_wide = torch.finfo(self._dtype).bits >= 32  # these runs then move each value much further than rounding does
        while self._runs < (_RUNS_WITH_CHOICES if self._has_choices and is_wide else _RUNS):
            self._run(attention_unfused() if self._has_eager_target and self._runs % 2 else nullcontext())
        largest = max(self._found.get(slot, ()), key=lambda each: each.rms, default=None)
        return largest, self._has_choices and not is_wide

    def _run(self, attention: AbstractContextManager[Any]) -> None:
        side, self._runs = self._bench.side, self._runs + 1
        mode = RoundingOperands(side.model, self._dtype, self._runs)
        # The model's code may rely on the strides of a fused kernel's result, or on sizes that rounding changes.
        with suppress(RuntimeError), side.running():
            (args, kwargs), _ = side.arguments()
            with attention, mode:
                outputs = results_of(side.model(*args, **kwargs), {})
            for slot, other in self._bench.outputs.items():
                if slot in outputs and slot in self._bench.calls[ROOT].results and outputs[slot].shape == other.shape:
                    self._found.setdefault(slot, []).append(measure_difference(outputs[slot], other).deviation)
        self._has_choices |= mode.has_choices
