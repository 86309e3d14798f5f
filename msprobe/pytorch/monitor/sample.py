"""One row of a monitor's CSV files, before either monitor has named it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isnan, nan
from typing import NamedTuple


class Owner(NamedTuple):
    """A module, a parameter or a collective."""

    chunk: int  # the model's place in a list of virtual-pipeline chunks
    name: str

    def __str__(self) -> str:
        return f"{self.chunk}:{self.name}"

    def member(self, name: str) -> "Owner":
        """Return the owner that stands for this module's parameter."""
        return Owner(self.chunk, f"{self.name}.{name}" if self.name else name)


class Slot(NamedTuple):
    """Which of a module's values a sample describes."""

    side: str  # "input" or "output"
    place: int
    total: int


class Measures(NamedTuple):
    ops: tuple[str, ...]
    eps: float  # an element below this counts for `zeros`


@dataclass(slots=True)
class Sample:
    kind: str  # one of `monitor_folders.KINDS`, a feature's hook, "mg_direction" or "collective"
    owner: Owner
    micro_step: int | None = None
    slot: Slot | None = None
    values: dict[str, float] = field(default_factory=dict)  # empty for a value that is no tensor, or has no element
    shape: list[int] | None = None
    dtype: str | None = None


def remove_loss_scale(samples: Iterable[Sample], scale: float) -> None:
    """Divide the statistics of the gradients that were taken during the backward pass by the loss scale."""
    for sample in samples:
        if sample.kind in ("actv_grad", "grad_unreduced"):
            sample.values |= {op: value / scale for op, value in sample.values.items() if op not in ("zeros", "nans")}


def pool_collectives(samples: list[Sample]) -> list[Sample]:
    """Return the samples with those of each collective merged into one, as mindstudio-probe merges them."""
    calls: dict[Owner, list[dict[str, float]]] = {}
    for sample in samples:
        if sample.kind == "collective" and sample.values:
            calls.setdefault(sample.owner, []).append(sample.values)
    pooled = [
        Sample("collective", owner, values={op: _pool(op, [values[op] for values in own]) for op in own[0]})
        for owner, own in calls.items()
    ]
    return [*(sample for sample in samples if sample.kind != "collective"), *pooled]


def _pool(op: str, values: list[float]) -> float:
    if op in ("min", "max"):
        return nan if any(map(isnan, values)) else {"min": min, "max": max}[op](values)
    return sum(values) if op in ("norm", "nans") else sum(values) / len(values)
