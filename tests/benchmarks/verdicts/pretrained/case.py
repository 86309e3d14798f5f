"""How a case on a pretrained model is written down."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

Batch = dict[str, torch.Tensor]
Change = Callable[[Any], None]  # alters a loaded model


@dataclass(frozen=True)
class Architecture:
    class_name: str  # in transformers
    source: str  # on Hugging Face
    make_batch: Callable[[Any, int], Batch]  # from the model and a seed
    config: dict[str, object] = field(default_factory=dict)  # overrides, as for fewer layers
    shorten: Change | None = None


class Kernel(NamedTuple):
    """A wrong kernel beneath the recorder. Like a device's, it runs for every call of its operator."""

    operator: str  # aten's name for it
    run: Callable[..., object]  # takes the correct kernel, then the operator's arguments


@dataclass(frozen=True)
class Side:
    """How one run is set up."""

    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    attention: str | None = None
    uses_onednn: bool = True
    environment: dict[str, str] = field(default_factory=dict)
    config: dict[str, object] = field(default_factory=dict)
    change: Change | None = None
    change_batch: Callable[[Batch], Batch] | None = None
    kernel: Kernel | None = None
    make_optimizer: Callable[[Any], torch.optim.Optimizer] = lambda model: torch.optim.AdamW(model.parameters(), 5e-5)

    def but(self, **changes: Any) -> "Side":
        return replace(self, **changes)


FP32 = Side()
BF16 = Side(torch.bfloat16)
FP16 = Side(torch.float16)
AUTOCAST = Side(autocast=torch.bfloat16)
EAGER = Side(attention="eager")
BF16_NO_ONEDNN = BF16.but(uses_onednn=False)
# Neither ATen's vector kernels nor oneDNN, and MKL's most portable code.
PLAIN_KERNELS = Side(uses_onednn=False, environment={"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"})


class Culprit(NamedTuple):
    """Where a bug may be laid: on the first run of a module, or on some of the calls that it makes itself."""

    module: str  # its path in the model
    calls: str = "."  # a regular expression for their names
    phase: str = "forward"
    or_module: bool = True

    def find_names(self, parents: dict[str, str | None]) -> Iterator[str]:
        """The recorded names that this stands for, given each call's enclosing module."""
        first_run = re.compile(rf"Module\.{re.escape(self.module)}\.\w+\.forward\.0")
        # A backward call's recorded parent is whichever module hook fired last, so go by its forward call.
        for name, parent in parents.items():
            if name.startswith("Module."):
                is_accepted = self.or_module and first_run.fullmatch(name)
            else:
                is_accepted = name.endswith(".forward") and first_run.fullmatch(parent or "")
                is_accepted = is_accepted and re.search(self.calls, name)
            if is_accepted:
                yield name.replace(".forward", f".{self.phase}")
                if self.phase == "backward" and name.startswith("Module."):
                    yield name.replace(".forward", ".parameters_grad")


class Bug(NamedTuple):
    story: str
    settings: dict[str, Any]  # fields of the target's `Side`
    culprits: tuple[Culprit, ...]  # none for a wrong update, which is laid on `Optimizer.step`


def bug(story: str, *culprits: Culprit, **settings: Any) -> Bug:
    return Bug(story, settings, culprits)


@dataclass(frozen=True)
class Case:
    architecture: Architecture
    workload: Callable[..., torch.Tensor]
    target: Side  # without the bug, so that every faulty case has a clean twin
    bench: Side
    rounding: str  # what differs harmlessly
    bug: Bug | None = None

    def side(self, name: str) -> Side:
        """`name` is "target", "bench", "control", or "twin" for the target without its bug."""
        if name == "bench":
            return self.bench
        if name == "control":
            return self._control()
        return self.target.but(**self.bug.settings) if self.bug and name == "target" else self.target

    def _control(self) -> Side:
        """The bench in the target's precision on other kernels, or in float32 if both sides share a narrow dtype."""
        target, bench = self.target, self.bench
        if (target.dtype, target.autocast) == (bench.dtype, bench.autocast) != (torch.float32, None):
            return bench.but(dtype=torch.float32, autocast=None)
        return bench.but(dtype=target.dtype, autocast=target.autocast, uses_onednn=not target.uses_onednn)
