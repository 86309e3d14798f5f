"""`grad_probe`: a summary of each parameter's gradient, ahead of every step of an optimizer."""

import logging
import zlib
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from msprobe.capture.session import Session
from msprobe.config.config_json.schema import GradProbe
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.gradients.gradient_folders import NAME, directions_file, summary_file
from msprobe.pytorch.record.control import TorchControl
from msprobe.pytorch.record.storages import local_part

log = logging.getLogger("msprobe")


class GradientProbe(TorchControl):
    def __init__(self, session: Session, models: object) -> None:
        super().__init__(session, models)
        self._remove_loop_hooks()  # batches are no steps either
        self._hook: Any = None
        self._folder: Path | None = None

    def start(self, models: object, token_range: object, rank_id: object, tokens: Mapping[str, int] | None) -> None:
        """Do nothing: `monitor` starts this task."""

    def step(self) -> None:
        """Do nothing: the optimizer's steps are counted instead."""

    def monitor(self, watched: object) -> None:
        if not isinstance(watched, nn.Module):
            raise UserError(f"monitor() was given a {type(watched).__name__}", remedy="give the model, an nn.Module")
        self._models, names = self._hold_weakly(watched), dict(watched.named_parameters())
        for name in self.session.config.grad_probe.param_list:
            if name not in names:
                self.session.warn_once(f'"{name}" in "param_list" is none of the model\'s named_parameters()')
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_step)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        super().close()

    def _warn_if_nothing_recorded(self) -> None:
        if not self._folder and self.session.config.rank.selects(self._rank().number or 0):
            cause = 'no optimizer made a step that "step" selects' if self._hook else "monitor(model) was never called"
            self.session.warn_once(f"no gradient was recorded, as {cause}")

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # the first is the optimizer
        if not callable(closure):
            return self._probe(optimizer)
        pending = [optimizer]

        def probing_closure() -> Any:
            """Run the closure first, as it computes the gradients of this step."""
            loss = closure()
            if pending:
                self._probe(pending.pop())
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": probing_closure}
        return (args[0], probing_closure, *args[2:]), kwargs

    def _probe(self, optimizer: Any) -> None:
        try:
            if (model := self._models()) is not None and self.session.is_due(self._rank()):
                with torch.no_grad(), torch._C.DisableTorchFunction():
                    self._record(model, getattr(optimizer, "grad_scale", None))
        except Exception as error:
            self.session.fail(error)
        self.session.step_number += 1

    def _record(self, model: nn.Module, scale: torch.Tensor | None) -> None:
        """Write this step's files. `scale` is what a `GradScaler` leaves for a fused optimizer to divide by."""
        settings, step = self.session.config.grad_probe, self.session.step_number
        if self._folder is None:
            self._folder = self.session.claim(Path(f"rank{self._rank().number or 0}"))
            log.info("gradients are recorded in %s", self._folder)
        rows = []
        for name, parameter in model.named_parameters():
            gradient = parameter.grad if getattr(parameter, "main_grad", None) is None else vars(parameter)["main_grad"]
            if gradient is None or (settings.param_list and name not in settings.param_list):
                continue
            values = local_part(gradient).detach().to_dense()
            values = values if scale is None else values / scale.to(values.device)
            values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            if not values.numel():  # another rank holds all of it
                continue
            rows.append([name, *map(str, _summary_cells(values, settings))])
            if settings.grad_level != "L0":
                (path := directions_file(self._folder, step, name)).parent.mkdir(exist_ok=True)
                np.save(path, (values > 0).cpu().numpy())
        with replacing(summary_file(self._folder, step)) as file:
            text = csv_text(_summary_columns(settings), rows).replace(
                ",'=0,", ",=0,", 1
            )  # our own title, and no formula
            file.write(text.encode("utf-8-sig"))


def _summary_columns(settings: GradProbe) -> list[str]:
    edges = ["-inf", *settings.bounds, "inf"]
    intervals = [f"({low}, {high}{')' if high == 'inf' else ']'}" for low, high in pairwise(edges)]
    own = {"L0": ["MD5"], "L1": [], "L2": [*intervals, "=0"]}[settings.grad_level]
    return [NAME, *own, "max", "min", "norm", "shape"]


def _summary_cells(gradient: torch.Tensor, settings: GradProbe) -> list[object]:
    values = gradient if gradient.dtype is torch.float64 else gradient.float()
    own: list[object] = []
    if settings.grad_level == "L0":
        own = [f"{zlib.crc32(values.float().cpu().contiguous().numpy().tobytes()):08x}"]
    elif settings.grad_level == "L2":  # a NaN lies in no interval
        tests = [*(values <= float(bound) for bound in settings.bounds), values == values, values == 0]
        *below, zeros = torch.stack([test.count_nonzero() for test in tests]).tolist()
        own = [count / values.numel() for count in (*(high - low for low, high in pairwise([0, *below])), zeros)]
    return [*own, *torch.stack([values.max(), values.min(), values.norm()]).tolist(), list(gradient.shape)]
