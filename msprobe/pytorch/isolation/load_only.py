"""Giving the listed module calls the bench's inputs without recording, as `load` does without `dump_after_load`."""

import logging
from collections import Counter
from functools import partial
from typing import Any

from torch import nn

from msprobe.capture.session import Session
from msprobe.config.config_json.schema import Slice
from msprobe.core.text import printable
from msprobe.dump.model import Phase, Role
from msprobe.dump.names import parse_call_name
from msprobe.pytorch.isolation.arguments import ReplacedInputs, input_tensors
from msprobe.pytorch.isolation.bench_tensors import BenchTensors, NotIsolated
from msprobe.pytorch.record.control import TorchControl

log = logging.getLogger("msprobe")


class LoadingControl(TorchControl):
    def __init__(self, session: Session, models: object) -> None:
        super().__init__(session, models)
        self._handles: list[Any] = []
        self._numbers: Counter[str] = Counter()
        self._awaited: set[str] | None = None  # the listed calls that this step has not made yet

    def _attach(self, models: Any, token_range: range | None, slices: list[Slice]) -> None:
        self._detach()
        load, rank = self.session.config.load, self._rank()
        if not (load and self.session.is_due(rank)):
            return
        if self._awaited is None:
            self._awaited = set(load.modules)
            self._bench = BenchTensors(load, self.session.step_number, rank.number)
        operators = {parse_call_name(name)[0] for name in load.modules}
        roots = [("", models)] if isinstance(models, nn.Module) else [(f"{i}.", each) for i, each in enumerate(models)]
        for prefix, root in roots:
            for path, module in root.named_modules():
                if (operator := f"Module.{prefix}{path or 'root'}.{type(module).__name__}") in operators:
                    hook = partial(self._replace, operator)
                    self._handles.append(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    def _replace(self, operator: str, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        number = self._numbers[operator]
        self._numbers[operator] += 1
        if self._awaited is None or (name := f"{operator}.forward.{number}") not in self._awaited:
            return None
        self._awaited.remove(name)
        try:
            own = input_tensors(args, kwargs)
            values = self._bench.read_all(self._bench.values(operator, number, Phase.FORWARD, Role.INPUT), own)
        except NotIsolated as error:
            log.warning("%s", printable(f"{name} keeps its own inputs: {error}"))
            return None
        return ReplacedInputs(own, values).apply(args, kwargs), kwargs

    def _detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _forget_step(self) -> None:
        for name in sorted(self._awaited or ()):
            self.session.warn_once(printable(f'{name} is in "load.modules", and no such call was made'))
        self._awaited = None
        self._numbers.clear()
