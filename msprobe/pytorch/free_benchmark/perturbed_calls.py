"""Intercepting the model's calls, and writing the inconsistent ones to `free_benchmark.csv`."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from msprobe.capture.session import Session
from msprobe.config.config_json.schema import Slice
from msprobe.core.text import printable
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.operators.risk import Risk
from msprobe.pytorch.free_benchmark.checker import CallChecker, Inconsistency
from msprobe.pytorch.free_benchmark.preheat import Preheat
from msprobe.pytorch.record import api_names, compiled
from msprobe.pytorch.record.api_names import Api, Handling
from msprobe.pytorch.record.as_typed import NEGATION, find_caller, typed_operator
from msprobe.pytorch.record.control import TorchControl
from msprobe.pytorch.record.function_mode import QuietMode
from msprobe.pytorch.record.observer import is_in_backward
from msprobe.pytorch.record.tensors import is_batched
from msprobe.pytorch.record.values import tensors_in

log = logging.getLogger("msprobe")

_COLUMNS = ("rank", "pert_mode", "stage", "step", "api_name", "max_rel", "dtype", "shape", "output_index")


class PerturbingControl(TorchControl):
    def __init__(self, session: Session, models: object) -> None:
        super().__init__(session, models)
        settings = session.config.free_benchmark
        self._preheat = Preheat(settings.preheat_step, settings.max_sample) if settings.if_preheat else None
        self._calls: _PerturbedCalls | None = None
        self._file: Path | None = None
        self._inconsistent: dict[str, None] = {}

    def _attach(self, models: Any, token_range: range | None, slices: list[Slice]) -> None:
        if self.session.is_due(self._rank()):
            checker = CallChecker(self.session.config.free_benchmark, self._preheat, self._write)
            self._calls = self._calls or _PerturbedCalls(self.session, checker)
            self._calls.join()

    def _detach(self) -> None:
        if self._calls:
            self._calls.leave()

    def _forget_step(self) -> None:
        if self._calls:
            self._calls.checker.is_open = False
            self._log_step_summary(self._calls)
            if self._preheat:
                self._preheat.end_step()
        self._calls, self._file, self._inconsistent = None, None, {}

    def leave_to_parent(self) -> None:
        self._detach()
        self._calls = None
        super().leave_to_parent()

    def _write(self, found: Inconsistency) -> None:
        settings, rank, step = self.session.config.free_benchmark, self._rank().number or 0, self.session.step_number
        self._inconsistent[found.call] = None
        values = (rank, settings.pert_mode, settings.fuzz_stage, step, *found)
        cells = ["" if value is None else str(value) for value in values]
        try:
            rows = [cells] if self._file else [list(_COLUMNS), cells]
            self._file = self._file or self.session.claim(Path(f"step{step}", f"rank{rank}")) / "free_benchmark.csv"
            with self._file.open("ab") as file:
                file.write(csv_text(rows[0], rows[1:]).encode())
        except OSError as error:
            self.session.fail(error)

    def _log_step_summary(self, calls: "_PerturbedCalls") -> None:
        checker, first = calls.checker, next(iter(self._inconsistent), None)
        if self._preheat and self._preheat.only_counts:
            outcome = "calls were only counted, for preheating"
        elif self.session.config.free_benchmark.handler_type == "fix":
            outcome = f"{checker.done:,} calls were replaced"
        else:
            outcome = f"{len(self._inconsistent):,} of {checker.done:,} calls are inconsistent"
        remarks = [f"the first is {first}, in {self._file}"] if first else []
        remarks += [f"{count:,} skipped, as {reason}" for reason, count in checker.skips.most_common(3)]
        remarks += [f'no call is named like "{name}"' for name in calls.unused_names]
        level = logging.WARNING if first or calls.unused_names or not checker.done else logging.INFO
        log.log(level, "step %d: %s", self.session.step_number, printable("; ".join([outcome, *remarks])))


class _PerturbedCalls(QuietMode):
    def __init__(self, session: Session, checker: CallChecker) -> None:
        super().__init__()
        self.checker, self._config, self._settings = checker, session.config, session.config.free_benchmark
        self.unused_names = dict.fromkeys([*self._settings.scope, *self._settings.names])
        self._apis: dict[Any, Api | None] = {}
        self._numbers: Counter[str] = Counter()
        is_chosen = "risk_level" in self._config.model_fields_set  # by default, copies and casts are not worth a rerun
        self._risk = Risk[self._config.risk_level] if is_chosen else Risk.FOCUS

    @compiled.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compiled.is_tracing():
            return func(*args, **kwargs)
        if func not in self._apis:
            self._apis[func] = api_names.identify(func, ())
        api, fixes = self._apis[func], self._settings.handler_type == "fix"
        # A checkpoint's recomputation must be fixed as its forward was, and needs no second check.
        if api and api.handling is Handling.LOOK_INSIDE and (fixes or api.name == "__rdiv__"):
            return self.run_inside(func, types, args, kwargs)
        is_wanted = api and api.handling is Handling.RECORD and api.risk >= self._risk and not api.is_added
        if not (api and is_wanted) or (is_in_backward() and not fixes) or compiled.is_running():
            return func(*args, **kwargs)
        if (operator := typed_operator(api, args, find_caller())) == NEGATION:
            return func(*args, **kwargs)
        name = f"{operator}.{self._numbers[operator]}.forward"
        self._numbers[operator] += 1
        if not (self._selects(name) and _can_run_twice(api, tensors_in([args, kwargs]))):
            return func(*args, **kwargs)
        return self.checker.run_call(operator, name, func, (args, kwargs))

    def _selects(self, name: str) -> bool:
        scope, pieces = self._settings.scope, self._settings.names
        hits = [piece for piece in pieces if piece in name]
        hits += [full for full in scope if full.replace(".backward", ".forward") == name]
        for hit in hits:
            self.unused_names.pop(hit, None)
        return bool(hits) or not (scope or pieces)


def _can_run_twice(api: Api, tensors: list[torch.Tensor]) -> bool:
    """Say whether a call is safe to repeat. Operators of other namespaces may communicate, or keep a state."""
    is_own = api.prefix in ("Functional", "Tensor", "Torch", "VF", "NPU")
    are_plain = all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or is_batched(tensor))
        for tensor in tensors
    )
    return is_own and are_plain and any(tensor.is_floating_point() for tensor in tensors)
