"""Bringing the gradients of two twin runs to one loss scale, where a `GradScaler` has given them different ones."""

import math
import re
from contextlib import suppress
from itertools import dropwhile

from msprobe.comparison.measure.rescaled import Rescaler
from msprobe.comparison.plan.scaled_readers import ScaledReaders
from msprobe.comparison.request import Request
from msprobe.comparison.results import CallPair
from msprobe.core.errors import UserError
from msprobe.dump.frames import parse_frame
from msprobe.dump.model import Call, Dump, Format, Mode, Phase, Tensor, dtype_of
from msprobe.dump.read.dump_json import attach_stacks
from msprobe.dump.read.layout_file import read_layout
from msprobe.operators.table import common_name

_SCALER_FILE = re.compile(r"/torch(_npu)?/.*grad_scaler\.py$")


class LossScales:
    """Call `rescale_gradients` before the calls are paired, and `rescale_readers` afterwards."""

    def __init__(self, target: Dump, bench: Dump, request: Request) -> None:
        self._dumps = target, bench
        # An isolated run has the bench's gradients, and a checksum cannot be scaled.
        can_scale = all(dump.format is Format.RECORDS and dump.mode is not Mode.CHECKSUM for dump in self._dumps)
        self._scales = [loss_scale_of(dump) if can_scale and not target.is_isolated else 1.0 for dump in self._dumps]
        self._differ = self._scales[0] != self._scales[1] and all(any(map(_is_scaled, d.calls)) for d in self._dumps)
        if self._differ:
            # The errors of a control are measured at the bench's scale.
            self._common = self._scales[1] if request.controls or request.is_control else self._find_common_scale()
            self._factors = self._common / self._scales[0], self._common / self._scales[1]
        self._after_scaling: set[int] = set()  # the `id` of each call that may read a scaled loss or gradient

    def rescale_gradients(self) -> list[str]:
        """Give the backward passes one scale, and remove the scalers' own calls. Return the note that says so."""
        if not self._differ:
            return []
        _attach_stacks_once(self._dumps[1])
        for dump, factor in zip(self._dumps, self._factors, strict=True):
            own = {(call.operator, call.number) for call in dump.calls if _is_scalers_own(call)}
            later = dropwhile(lambda call: not (_is_scalers_own(call) or _is_scaled(call)), dump.calls)
            self._after_scaling.update(map(id, later))
            dump.calls = [call for call in dump.calls if (call.operator, call.number) not in own]
            rescale = Rescaler(dump, factor)
            for call in filter(_is_scaled, dump.calls):
                call.values = list(map(rescale, call.values))
        target, bench = self._scales
        return [
            f"the target has a loss scale of {target:g} and the bench of {bench:g}, so the gradients of both are shown "
            f"at a scale of {self._common:g}, and the calls of the scalers were left out"
        ]

    def rescale_readers(self, pairs: list[CallPair]) -> None:
        """Do the same in the calls that read a scaled loss or gradient, such as those inside a custom backward."""
        if not self._differ:
            return
        readers = ScaledReaders(self._dumps, self._factors, pairs)
        for pair in pairs:
            if pair.bench:
                readers.follow(pair, not self._after_scaling.isdisjoint((id(pair.target), id(pair.bench))))

    def _find_common_scale(self) -> float:
        """Return the scale at which most is lost to underflow, since the limits must allow for that and no more."""
        sides = zip(self._dumps, self._scales, strict=True)
        return min((scale for dump, scale in sides if _has_float16_gradients(dump)), default=self._scales[1])


def loss_scale_of(dump: Dump) -> float:
    """Return the factor that a `GradScaler` has put on the loss, or 1."""
    if dump.is_original:
        return _scale_in_first_gradient(dump)
    with suppress(UserError):  # twins do without the file
        return read_layout(dump.path).loss_scale
    return 1.0


def _scale_in_first_gradient(dump: Dump) -> float:
    """Return the gradient that a scaler's product gives the loss, if the backward pass begins with that call."""
    first = next((call for call in dump.calls if call.phase is Phase.BACKWARD), None)
    if first is None or common_name(first.operator) != "mul":
        return 1.0
    _attach_stacks_once(dump)
    gradient = next((value.content for value in first.values if value.is_output), None)
    if not any(_is_scalers_own(c) for c in dump.calls if (c.operator, c.number) == (first.operator, first.number)):
        return 1.0
    return float(gradient.max) if type(gradient) is Tensor and gradient.max and 0 < gradient.max < math.inf else 1.0


def _attach_stacks_once(dump: Dump) -> None:
    if not any(call.stack for call in dump.calls):
        attach_stacks(dump)


def _is_scalers_own(call: Call) -> bool:
    frame = parse_frame(call.stack[0]) if call.stack and not call.is_module else None
    return bool(frame and _SCALER_FILE.search(frame.file))


def _is_scaled(call: Call) -> bool:
    return call.phase in (Phase.BACKWARD, Phase.PARAMETER_GRADIENTS) and not call.is_for_optimizer


def _has_float16_gradients(dump: Dump) -> bool:
    contents = (value.content for call in dump.calls if _is_scaled(call) for value in call.values)
    return any(type(content) is Tensor and dtype_of(content).name == "float16" for content in contents)
