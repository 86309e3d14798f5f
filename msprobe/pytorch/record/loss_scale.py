"""The factor that a `GradScaler` has put on the loss, and with it on every gradient of the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from msprobe.capture.replacements import Replacements
from msprobe.pytorch.record.observer import Observer
from msprobe.pytorch.record.optimizer_wrappers import scaler_classes


class LossScale:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.latest: torch.Tensor | None = None
        # The same, until the scaler takes it off the parameters' gradients.
        self.on_gradients: torch.Tensor | None = None

    def attach(self, replaced: Replacements) -> None:
        for kind in scaler_classes():
            replaced.wrap(kind, "scale", functools.partial(self._followed_by, self._note_scale))
            replaced.wrap(kind, "unscale_", functools.partial(self._followed_by, self._note_unscaled))

    def _followed_by(self, note: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call_and_note(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(scaler, *args, **kwargs)
            self._observer.run(note, scaler)
            return result

        return call_and_note

    def _note_scale(self, scaler: Any) -> None:
        if (scale := getattr(scaler, "_scale", None)) is not None:  # `get_scale` would wait for the device
            self.latest = self.on_gradients = scale.clone()

    def _note_unscaled(self, _scaler: Any) -> None:
        self.on_gradients = None
