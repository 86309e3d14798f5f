"""`PrecisionChecker`, with the methods that mindstudio-probe gives it."""

import copy
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from msprobe.capture.replacements import Replacements
from msprobe.comparison.results import Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import PathLike, user_path
from msprobe.core.text import counted
from msprobe.dump.model import Phase
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.pytorch.compile_accuracy_checker.checked_forward import CheckedForward, Compiler, in_autocast
from msprobe.pytorch.compile_accuracy_checker.checks import COLUMNS, IGNORED, CompareResult, ModuleDiff, TensorDiff
from msprobe.pytorch.compile_accuracy_checker.judge_tensors import judge_tensors
from msprobe.pytorch.compile_accuracy_checker.side_runs import CountingCalls, random_state_kept

__all__ = ["CompareResult", "ModuleDiff", "PrecisionChecker", "TensorDiff"]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NOT_CALLED = "not checked: it was not called"


class PrecisionChecker:
    """Compiles chosen modules, each on its own, and holds each call against an eager run on the same inputs.

        checker = PrecisionChecker(backend="inductor")
        checker.wrap_by_policy(model, (Block,))
        checker.install(model)
        loss = model(batch)
        loss.backward()
        checker.report(checker.collect(loss))

    `threshold`, `capture_input` and `single_pass` are accepted, and have no effect.
    """

    def __init__(
        self,
        backend: str | Callable[..., Any] = "aot_eager",
        threshold: float = 1e-4,
        dump_graphs: bool = False,
        graph_dir: PathLike = "./graph_dump",
        cast_dtype: torch.dtype | None = None,
        capture_input: bool = True,
        single_pass: bool = True,
    ) -> None:
        if cast_dtype not in (None, torch.float16, torch.bfloat16):
            raise UserError(f"cast_dtype is {cast_dtype!r}", remedy="give torch.bfloat16, torch.float16 or None")
        try:
            self._compiler = Compiler(backend, user_path(graph_dir) if dump_graphs else None)
        except torch._dynamo.exc.InvalidBackend:
            raise UserError(f"there is no backend {backend!r}", 'name one such as "inductor" or "aot_eager"') from None
        self._cast_dtype = cast_dtype
        self._wrapped: dict[int, tuple[nn.Module, str | None]] = {}  # by id, since modules may define `==`
        self._ignored: dict[int, nn.Module] = {}
        self._replaced = Replacements()
        self._installed: list[tuple[ModuleDiff, CheckedForward | None]] | None = None
        self._loss: torch.Tensor | None = None

    def wrap(self, module: nn.Module, name: str | None = None) -> nn.Module:
        """Choose a module to compile. `name` replaces its path in the report."""
        self._wrapped[id(_require_module(module))] = module, name
        return module

    def wrap_by_policy(self, model: nn.Module, module_types: type | tuple[type, ...]) -> nn.Module:
        for module in _require_module(model).modules():
            if isinstance(module, module_types):
                self.wrap(module)
        return model

    def wrap_all_children(self, model: nn.Module, depth: int = 1) -> nn.Module:
        """Choose the modules `depth` levels below the model's children. Lists and `Sequential` count as no level."""
        for child in _require_module(model).children():
            if isinstance(child, _CONTAINERS):
                self.wrap_all_children(child, depth)
            elif depth > 0 and next(child.children(), None) is not None:
                self.wrap_all_children(child, depth - 1)
            else:
                self.wrap(child)
        return model

    def ignore(self, module: nn.Module) -> nn.Module:
        """Do not judge this module, nor any inside it. Those that were chosen still run compiled."""
        self._ignored[id(_require_module(module))] = module
        return module

    def ignore_by_policy(self, model: nn.Module, module_types: type | tuple[type, ...]) -> nn.Module:
        for module in _require_module(model).modules():
            if isinstance(module, module_types):
                self.ignore(module)
        return model

    def install(self, model: nn.Module) -> nn.Module:
        """Compile the chosen modules in place, and check each of their calls until `uninstall`."""
        self._install(model, model)
        return model

    def uninstall(self) -> None:
        """Make the modules eager again."""
        self._replaced.restore_all()
        self._installed = None

    def record_loss(self, loss: torch.Tensor) -> None:
        self._loss = loss.detach()

    def collect(self, loss: torch.Tensor | None = None) -> CompareResult:
        """Return what was found since `install`, or since the last `collect`."""
        if self._installed is None:
            raise UserError("collect() has nothing to collect", remedy="call install(model) before the step")
        diffs, loss, self._loss = [diff for diff, _ in self._installed], self._loss if loss is None else loss, None
        for place, (diff, forward) in enumerate(self._installed):
            if forward:
                diff.note = diff.note or ("" if diff.is_compared else _NOT_CALLED)
                forward.diff = ModuleDiff(diff.name)
                self._installed[place] = forward.diff, forward
        return CompareResult(diffs, _number(loss), cast_dtype=self._cast_dtype)

    def compare(self, fn: Callable[[nn.Module], torch.Tensor], model: nn.Module) -> CompareResult:
        """Run the step `fn` on an eager copy of the model and on a compiled one, and compare their losses too."""
        self.uninstall()
        eager = copy.deepcopy(_require_module(model))
        with random_state_kept({tensor.device for tensor in model.parameters()}), CountingCalls() as counting:
            for own, module in zip(model.modules(), eager.modules(), strict=True):
                if id(own) in self._wrapped:
                    vars(module)["forward"] = partial(in_autocast, module, self._cast_dtype, module.forward)
            eager_loss = _require_loss(fn(eager))
        del eager
        compiled = copy.deepcopy(model)
        self._install(model, compiled)
        try:
            result = self.collect(loss := _require_loss(fn(compiled)))
        finally:
            self.uninstall()
        result.loss_eager, (gap,) = (
            _number(eager_loss),
            judge_tensors([loss], [eager_loss], Phase.FORWARD, counting.inner),
        )
        if gap.verdict is Verdict.ERROR and result.verdict is not Verdict.ERROR:  # a loss may be a sum that cancels
            gap = gap._replace(verdict=Verdict.WARNING, reason=f"no module that was judged is wrong, yet: {gap.reason}")
        result.loss = gap
        return result

    def report(self, result: CompareResult, csv_path: PathLike | None = None) -> None:
        """Print the verdict with each row that did not pass, and write all rows to `csv_path`."""
        rows = list(result.rows())
        checked = counted(sum(diff.is_compared for diff in result.diffs), "compiled module")
        lines = [f"Verdict  {result.verdict}: {checked} compared", f"Loss     {rows[0][7]}"]
        lines += [f"{row[3]:8} {row[0]} {row[1]} {row[2]}: {row[8]}" for row in rows[1:] if row[3] != "PASS"]
        if csv_path is not None:
            path = user_path(csv_path)
            with writing_into(path.parent), replacing(path) as file:
                file.write(csv_text(COLUMNS, rows).encode())
            lines.append(f"File     {path}")
        sys.stdout.write("\n".join(lines) + "\n")

    def _install(self, chosen_in: nn.Module, model: nn.Module) -> None:
        """Install on `model`, which is the model `chosen_in` or a copy of it."""
        self.uninstall()
        installed: list[tuple[ModuleDiff, CheckedForward | None]] = []
        compiled: set[int] = set()  # the modules that are compiled, or lie inside one that is
        ignored = {id(inner) for module in self._ignored.values() for inner in module.modules()}
        for (path, own), module in zip(_require_module(chosen_in).named_modules(), model.modules(), strict=True):
            name = self._wrapped.get(id(own), (own, None))[1] or path or "root"
            if id(own) in self._ignored:
                installed.append((ModuleDiff(name, note=IGNORED), None))
            if id(own) not in self._wrapped or id(own) in compiled:
                continue
            compiled.update(map(id, own.modules()))
            diff = None if id(own) in ignored else ModuleDiff(name)
            forward = CheckedForward(module, self._compiler, self._cast_dtype, diff)
            self._replaced.wrap(module, "forward", lambda _, forward=forward: forward)  # type: ignore[misc]
            if diff:
                installed.append((diff, forward))
        if not compiled:
            raise UserError("no module of this model has been chosen", remedy="call wrap or wrap_all_children first")
        self._installed = installed


def _require_module(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise UserError(f"PrecisionChecker was given a {type(module).__name__}", remedy="give a torch.nn.Module")
    return module


def _require_loss(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise UserError("the step did not return a loss", remedy="let it return a tensor of one element")
    return loss.detach()


def _number(loss: torch.Tensor | float | None) -> float:
    return math.nan if loss is None else float(torch.as_tensor(loss).detach().float().mean())
