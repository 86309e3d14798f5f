"""What a call should give, and how far from it rounding may take a kernel."""

import math
from functools import cached_property
from typing import NamedTuple

import torch

from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.diagnosis.tolerances import MARGIN, MAX_ROUNDING, summation_steps
from msprobe.dump.model import Phase
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.replay.element_errors import errors
from msprobe.pytorch.replay.exact_calls import as_the_reference_chooses, with_ties_broken
from msprobe.pytorch.replay.find_function import Unreplayable
from msprobe.pytorch.replay.rebuilt_arguments import Rebuilt, dtype_named, rebuild
from msprobe.pytorch.replay.run_call import Results, Rounding, run_in_float64
from msprobe.replay.recorded_calls import RecordedCall, tensor_leaves

_NOISY_RUNS = 6
_SPIKE_MARGIN = 2 * MARGIN
_TF32_EPSILON = 2.0**-10
# What these do inside one kernel is hidden from the noise.
_COMPUTES_COORDINATES = ("interpolate", "gridsample", "upsample")  # in float32, with errors that grow along the axis
_ADDS_ONE_INSIDE = ("crossentropy", "logsoftmax", "gelu", "logsigmoid")  # so a result near zero keeps an absolute error
_HALVES = (torch.bfloat16, torch.float16)


class Limits(NamedTuple):
    """Absolute. For integers, `norm` is the root of the number that may differ."""

    norm: float
    element: float

    def admit(self, gaps: torch.Tensor) -> bool:
        return not gaps.numel() or bool(gaps.norm() <= self.norm and gaps.max() <= self.element)


class Reference:
    def __init__(self, recorded: RecordedCall) -> None:
        self.recorded, self.call = recorded, rebuild(recorded)
        state = torch.get_rng_state()
        try:
            self.results = run_in_float64(self.call)
        except Exception as error:
            inputs = "its recorded arguments" if self.call.is_real else "made-up inputs"
            raise Unreplayable(f"it does not run on the CPU with {inputs}: {first_line(error)}") from None
        self.is_random = not torch.equal(state, torch.get_rng_state())
        self.output_leaves = [leaf for _, leaf in tensor_leaves(recorded.forward.get("output"))]
        shapes = [list(output.shape) for output in self.results.outputs]
        recorded_shapes = [leaf["shape"] for leaf in self.output_leaves]
        # Devices differ in their further results, and a dump does not tell a list of indices from a tuple.
        is_comparable = len(shapes) == len(recorded_shapes) == 1 and self.call.name != "getitem"
        if self.call.is_real and self.output_leaves and shapes != recorded_shapes and not is_comparable:
            raise Unreplayable("its recorded arguments give results of other shapes on the CPU")

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """Those of the floats that it took and gave."""
        given = {tensor.dtype for tensor in tensors_in([self.call.args, self.call.kwargs, self.call.gradients])}
        made = {dtype_named(leaf["dtype"]) for leaf in self.output_leaves}
        return {dtype for dtype in given | made if dtype.is_floating_point or dtype.is_complex}

    @property
    def half(self) -> torch.dtype | None:
        """The dtype of autocast, should it have been on."""
        return next((dtype for dtype in _HALVES if dtype in self.dtypes), None)

    def expected(self, phase: Phase, places: tuple[int, ...], results: Results | None = None) -> torch.Tensor:
        """Several places stand for their sum: the gradient of a tensor that was passed twice."""
        results = results or self.results
        tensors = results.outputs if phase is Phase.FORWARD else results.gradients
        first, *rest = (tensor for place in places if (tensor := tensors[place]) is not None)
        return sum(rest, first)

    def without_ties(self, phase: Phase, places: tuple[int, ...], actual: torch.Tensor) -> torch.Tensor:
        """`actual`, with the expected values wherever it has only chosen another of several equal elements."""
        expected = self.expected(phase, places)
        if phase is Phase.FORWARD:
            is_index = actual.dtype in (torch.int32, torch.int64) and places[0] == len(self.results.outputs) - 1
            has_values = len(self.results.outputs) > 1 or self.call.name.startswith("arg")
            return as_the_reference_chooses(self.call, actual, expected) if is_index and has_values else actual
        if torch.equal(actual, expected.to(actual.dtype)) or not (variants := with_ties_broken(self.call)):
            return actual
        shares = torch.stack([self.expected(phase, places, run_in_float64(call)) for call in variants])
        return torch.where((shares != expected).any(0), expected.to(actual.dtype), actual)

    def limits(
        self, phase: Phase, places: tuple[int, ...], dtype: torch.dtype, gaps: torch.Tensor | None, is_recorded: bool
    ) -> Limits:
        """Noisy runs are made only until the limits admit `gaps`. With None, all are."""
        expected, is_exact = self.expected(phase, places), not (dtype.is_floating_point or dtype.is_complex)
        epsilon, smallest = self._precision(phase, expected, dtype, is_recorded)
        sizes = ordinary(expected, dtype).abs().flatten() if not is_exact and expected.numel() else torch.zeros(1)
        floor = Limits(
            epsilon * float(sizes.norm()) / 2 + smallest * math.sqrt(sizes.numel()) / 2 * (not is_exact),
            epsilon * float(sizes.max()) / 2 + smallest * (not is_exact),
        )
        limits, noise = Limits(MARGIN * floor.norm, _SPIKE_MARGIN * floor.element), Limits(0.0, 0.0)
        for seed in range(_NOISY_RUNS if self.dtypes and expected.numel() else 0):
            if gaps is not None and limits.admit(gaps):
                break
            try:
                noisy = self.expected(phase, places, run_in_float64(self.call, Rounding(epsilon, smallest, seed)))
                moved = errors(noisy, expected, dtype).nan_to_num(0, 0)
            except Exception:  # noise can make an input invalid, or change a shape
                continue
            noise = Limits(max(noise.norm, float(moved.norm())), max(noise.element, float(moved.max())))
            limits = Limits(MARGIN * max(floor.norm, noise.norm), _SPIKE_MARGIN * max(floor.element, noise.element))
        return limits

    def _precision(
        self, phase: Phase, expected: torch.Tensor, dtype: torch.dtype, is_recorded: bool
    ) -> tuple[float, float]:
        """The relative error of one step, its sums included, and the absolute one near zero."""
        own = {dtype} if dtype.is_floating_point or dtype.is_complex else set()
        kinds = [torch.finfo(each) for each in self.dtypes | own] or [torch.finfo(torch.float64)]
        epsilon = max(kind.eps for kind in kinds)
        family, shortcuts = family_of(self.recorded.operator), self.recorded.shortcuts if is_recorded else ()
        if (
            family in (Family.CONTRACTION, Family.ATTENTION)
            and ("conv" if "conv" in self.call.name else "matmul") in shortcuts
        ):
            epsilon = max(epsilon, _TF32_EPSILON)
        steps = summation_steps(_longest_sum(self.call, expected.numel(), family))
        # Kernels sum narrow floats in float32, but those that add at indices do so in the tensor itself.
        accumulator = epsilon if family is Family.LOOKUP else min(epsilon, torch.finfo(torch.float32).eps)
        smallest, wide = max(kind.tiny * kind.eps for kind in kinds), min(epsilon, torch.finfo(torch.float32).eps)
        if self.call.name in _COMPUTES_COORDINATES:
            steps += max(expected.shape[2:], default=0) / 4 * wide / accumulator
        if self.call.name in _ADDS_ONE_INSIDE:
            arriving = [float(g.abs().nan_to_num(0, 0).max()) for g in self.call.gradients if g.numel()]
            size = max(arriving, default=1) if phase is Phase.BACKWARD else 1
            is_averaged = phase is Phase.BACKWARD and self.call.name == "crossentropy" and expected.dim() > 1
            smallest = max(smallest, wide * size / (expected.numel() / expected.shape[1] ** 0.5 if is_averaged else 1))
        return min(epsilon + steps * accumulator, MAX_ROUNDING), smallest


def ordinary(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With zeros for masks and overflow, which say nothing of the other elements' size."""
    if expected.is_complex():
        return expected.nan_to_num(0, 0, 0)
    values = expected.double()
    return values.where((values > MASK_CEILING) & (values < torch.finfo(dtype).max / 2), 0)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.160}"


def _longest_sum(call: Rebuilt, results: int, family: Family) -> float:
    tensors = tensors_in([call.args, call.kwargs, call.gradients])
    first, second, *_ = *sorted((tensor.numel() for tensor in tensors), reverse=True), 1, 1
    results = max(results, 1)
    if family is Family.LOOKUP:
        return math.sqrt(max((tensor.numel() for tensor in tensors if not tensor.is_floating_point()), default=1))
    if family in (Family.ADD, Family.MULTIPLY, Family.MOVE, Family.STEEP, Family.KINK):
        return first / results - 1 if first > results else 0
    longest_axis = max((size for tensor in tensors for size in tensor.shape), default=1)
    return max(first / results, math.sqrt(first * second / results) if family is Family.CONTRACTION else longest_axis)
