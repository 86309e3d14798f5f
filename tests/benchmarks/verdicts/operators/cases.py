"""The set `operators`. A case is named OPERATOR.PHASE.PRECISION.FAULT, where the fault may be `clean`.

The target runs on a simulated device. The fault hits the last kernel of the call, and its size is what it changes in
the call's result or gradients. Faults that turn out neither gross nor subtle are left out.
"""

import itertools
import random
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from benchmarks.verdicts.operators.faults import GROSS_FAULTS, SUBTLE_FAULTS, FaultyDevice
from benchmarks.verdicts.operators.network import Network, build_network
from benchmarks.verdicts.operators.table import OPERATORS
from benchmarks.verdicts.pairs import TASKS, Pair, Selection, Truth

from msprobe.pytorch import PrecisionDebugger

PRECISIONS = {  # of the target and the bench
    "fp32": (torch.float32, torch.float32),
    "bf16": (torch.bfloat16, torch.bfloat16),
    "bf16_fp32": (torch.bfloat16, torch.float32),
    "fp16_fp32": (torch.float16, torch.float32),
}
GROSS_SIZES = (0.25, float("inf"))  # relative L2
SUBTLE_SIZES = (0.03, 0.10)
FAULTS = GROSS_FAULTS | SUBTLE_FAULTS
CLEAN = "clean"


@dataclass(frozen=True)
class Trial:
    """One operator in one phase and precision, ready to run with any fault."""

    operator: str
    phase: str
    precision: str
    seed: int

    def name(self, fault: str) -> str:
        return f"{self.operator}.{self.phase}.{self.precision}.{fault}"

    def measure_fault(self, fault: str) -> float:
        """The relative error of the tensor that the fault hits hardest."""
        corrupted, right = self._run_bare(fault)[0], self._without_fault[0]
        return max(float((x - y).norm() / y.norm()) for x, y in zip(corrupted, right, strict=True))

    def record(self, fault: str, task: str, level: str, folder: Path) -> Truth:
        target, bench = (self._build(dtype) for dtype in PRECISIONS[self.precision])
        for side, network, device in ("target", target, self._device(target, fault)), ("bench", bench, nullcontext()):
            PrecisionDebugger.close()
            debugger = PrecisionDebugger(task=task, level=level, dump_path=str(folder / side))
            try:
                with device, debugger.start(network):
                    self._run(network)
            finally:
                debugger.close()
        if fault == CLEAN:
            return Truth("rounding only")
        # In a custom operator's backward pass, the gradient's kernel is a forward call of its own.
        call = rf"\.{OPERATORS[self.operator].api}\.0\.{self.phase}$"
        own_kernel = (r"_grad\.0\.forward$",) if self.operator == "gated_square" and self.phase == "backward" else ()
        accept = (call, rf"^Module\.site\.Site\.{self.phase}\.0$", *own_kernel)
        return Truth(f"{fault}, of {self.measure_fault(fault):.1%}", accept, is_subtle=fault in SUBTLE_FAULTS)

    @cached_property
    def _without_fault(self) -> tuple[list[torch.Tensor], int]:
        return self._run_bare(CLEAN)

    def _run_bare(self, fault: str) -> tuple[list[torch.Tensor], int]:
        """What the call gives in this phase, and how many kernels it takes."""
        network = self._build(PRECISIONS[self.precision][0])
        device = self._device(network, fault)
        with device:
            output, results = network(network.input), [network.site.result]
            if self.phase == "backward":
                arguments = [x for x in network.site.arguments if x.requires_grad]
                results = torch.autograd.grad(output, arguments, network.output_gradient)
        return [x.detach().double() for x in results], device.kernel_count

    def _build(self, dtype: torch.dtype) -> Network:
        return build_network(OPERATORS[self.operator], dtype, self.seed)

    def _device(self, network: Network, fault: str) -> FaultyDevice:
        if fault == CLEAN:
            return FaultyDevice(self.seed, network.site, self.phase)
        return FaultyDevice(self.seed, network.site, self.phase, FAULTS[fault], number=self._without_fault[1])

    def _run(self, network: Network) -> None:
        output = network(network.input)
        if self.phase == "backward":
            output.backward(network.output_gradient)


def list_pairs(selection: Selection) -> Iterator[Pair]:
    """For each operator and phase, a drawn precision and task: without a fault, with a gross one and a subtle one."""
    for operator, phase in itertools.product(OPERATORS, ("forward", "backward")):
        dice = random.Random(f"{selection.seed} {operator} {phase}")  # a case stays the same whatever else is selected
        precisions, tasks = [dice.choice(list(PRECISIONS))], [dice.choice(TASKS)]
        if selection.is_exhaustive:
            precisions, tasks = list(PRECISIONS), TASKS
        for precision in precisions:
            trial = Trial(operator, phase, precision, selection.seed)
            if not any(selection.includes(trial.name(fault)) for fault in (CLEAN, *FAULTS)):
                continue
            faults = [CLEAN]
            for kinds, sizes in (GROSS_FAULTS, GROSS_SIZES), (SUBTLE_FAULTS, SUBTLE_SIZES):
                fitting = _faults_of_size(trial, dice.sample(list(kinds), len(kinds)), *sizes)
                faults += itertools.islice(fitting, None if selection.is_exhaustive else 1)
            for fault, task in itertools.product(faults, [selection.task] if selection.task else tasks):
                if selection.includes(trial.name(fault)):
                    yield Pair(trial.name(fault), task, partial(trial.record, fault, task, selection.level))


def _faults_of_size(trial: Trial, faults: list[str], least: float, most: float) -> Iterator[str]:
    return (fault for fault in faults if least <= trial.measure_fault(fault) <= most)
