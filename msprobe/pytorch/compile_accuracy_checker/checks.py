"""What `PrecisionChecker` finds, under mindstudio-probe's names, and its CSV rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msprobe.comparison.results import Verdict, worst

COLUMNS = (
    *("module_name", "check_type", "tensor_index", "status"),
    *("max_abs_diff", "mean_abs_diff", "max_rel_diff", "shape", "note"),
)
IGNORED = "IGNORED"
_STATUSES = {Verdict.PASS: "PASS", Verdict.WARNING: "WARNING", Verdict.ERROR: "FAIL"}
_ORDER = list(Verdict)


class TensorDiff(NamedTuple):
    """One tensor of a compiled module against that of its eager twin."""

    max_abs: float
    mean_abs: float
    max_rel: float
    shape: tuple[int, ...]
    verdict: Verdict
    reason: str = ""
    index: int = 0  # type: ignore[assignment]  # among the results, inputs, parameters or written tensors
    name: str = ""  # of a parameter, or of a tensor that the call writes

    @property
    def allclose(self) -> bool:
        return self.verdict is Verdict.PASS


@dataclass(slots=True)
class ModuleDiff:
    """One module. If it ran several times, each tensor is that of its worst call."""

    name: str
    fwd_output: list[TensorDiff] | None = None
    grad_input: list[TensorDiff] | None = None
    grad_param: list[TensorDiff] | None = None
    note: str = ""  # why it, or a part of it, was not checked
    # Both runs are given the same inputs and gradients, so these two stay None.
    fwd_input: None = None
    grad_output: None = None
    fwd_written: list[TensorDiff] | None = None  # the arguments, buffers and other tensors that the call writes

    @property
    def is_compared(self) -> bool:
        return bool(self.fwd_output or self.fwd_written)

    @property
    def verdict(self) -> Verdict:
        unchecked = Verdict.WARNING if self.note and self.note != IGNORED else Verdict.PASS
        return worst([unchecked, *(diff.verdict for _, diff in self.tensors())])

    def tensors(self) -> Iterator[tuple[str, TensorDiff]]:
        for kind in ("fwd_output", "fwd_written", "grad_input", "grad_param"):
            yield from ((kind, diff) for diff in getattr(self, kind) or ())

    def add(self, kind: str, diffs: list[TensorDiff]) -> None:
        ranked = sorted(
            [*(getattr(self, kind) or ()), *diffs], key=lambda own: (_ORDER.index(own.verdict), own.max_abs)
        )
        worst_of_each = {own.name or own.index: own for own in ranked}
        setattr(self, kind, sorted(worst_of_each.values(), key=lambda own: own.index) or None)


@dataclass(slots=True)
class CompareResult:
    diffs: list[ModuleDiff] = field(default_factory=list)
    loss_compiled: float = math.nan
    loss_eager: float = math.nan  # only `compare` runs the whole model eagerly
    loss: TensorDiff | None = None
    cast_dtype: Any = None

    @property
    def loss_diff(self) -> float:
        return abs(self.loss_compiled - self.loss_eager)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict. It is `error` if nothing was compared."""
        if not any(diff.is_compared for diff in self.diffs):
            return Verdict.ERROR
        return worst([*(diff.verdict for diff in self.diffs), self.loss.verdict if self.loss else Verdict.PASS])

    @property
    def all_pass(self) -> bool:
        return self.verdict is Verdict.PASS

    def rows(self) -> Iterator[list[str]]:
        """Yield the rows of the CSV file. The status of the first is that of the whole result."""
        losses, gap = f"compiled={self.loss_compiled:.6f}", "N/A"
        note = "single_pass mode" if any(diff.is_compared for diff in self.diffs) else "no compiled module was checked"
        if self.loss:
            losses, gap, note = f"eager={self.loss_eager:.6f} {losses}", f"{self.loss_diff:.6e}", self.loss.reason
        yield ["LOSS", "loss", "0", _STATUSES[self.verdict], gap, "N/A", "N/A", losses, note]
        for module in self.diffs:
            for kind, own in module.tensors():
                gaps = [f"{gap:.6e}" for gap in (own.max_abs, own.mean_abs, own.max_rel)]
                note = ": ".join(filter(None, (own.name, own.reason)))
                yield [module.name, kind, str(own.index), _STATUSES[own.verdict], *gaps, str(own.shape), note]
            if module.note:
                yield [module.name, "note", "0", "SKIP", "", "", "", "", module.note]
