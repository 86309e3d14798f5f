"""A call's result in float64, and the limits on the error that rounding explains."""

import math
from functools import cached_property
from typing import NamedTuple

import torch

from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.diagnosis.tolerances import MARGIN, MAX_ROUNDING, SPIKE_HEIGHT, TF32_EPSILON, summation_steps
from msprobe.dump.model import Phase
from msprobe.operators.entry import Family
from msprobe.pytorch.replay.element_errors import element_errors, resolve_tied_indices
from msprobe.pytorch.replay.exact_calls import find_ranking, with_eps_rounded, with_ties_broken
from msprobe.pytorch.replay.find_function import Unreplayable
from msprobe.pytorch.replay.rebuilt_arguments import RebuiltCall, dtype_named, is_inexact, rebuild_call
from msprobe.pytorch.replay.run_call import Results, RoundingNoise, run_in_float64
from msprobe.replay.recorded_calls import RecordedCall, tensor_leaves

_NOISY_RUNS = 6
_SPIKE_MARGIN = SPIKE_HEIGHT * MARGIN
# `RoundingNoise` does not see the steps inside these kernels.
_COMPUTES_COORDINATES = ("interpolate", "grid_sample")  # in float32, with errors that grow along the axis
_ADDS_ONE_INSIDE = ("crossentropy", "logsoftmax", "gelu", "logsigmoid")  # so a result near zero keeps an absolute error
_ONLY_COPY = ("embedding", "gather", "index", "index_select", "take", "take_along_dim")  # among the lookups
_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16)


class ErrorLimits(NamedTuple):
    """Limits on the absolute error. For integers, `norm` is the square root of the number that may differ."""

    norm: float
    element: float

    def allow(self, gaps: torch.Tensor) -> bool:
        return not gaps.numel() or bool(gaps.norm() <= self.norm and gaps.max() <= self.element)


class Reference:
    def __init__(self, recorded: RecordedCall) -> None:
        self.recorded = recorded
        self.output_leaves = [leaf for _, leaf in tensor_leaves(recorded.forward.get("output"))]
        self.call = self._rebuild()
        state = torch.get_rng_state()
        try:
            self.results = self._in_float64()
        except Exception as error:
            inputs = "its recorded arguments" if self.call.has_real_inputs else "made-up inputs"
            raise Unreplayable(f"it does not run on the CPU with {inputs}: {describe_error(error)}") from None
        self.is_random = not torch.equal(state, torch.get_rng_state())
        shapes = [list(output.shape) for output in self.results.outputs]
        recorded_shapes = [leaf["shape"] for leaf in self.output_leaves]
        # Devices differ in their further results, and a dump does not tell a list of indices from a tuple.
        is_comparable = len(shapes) == len(recorded_shapes) == 1 and self.call.name != "getitem"
        if self.call.has_real_inputs and self.output_leaves and shapes != recorded_shapes and not is_comparable:
            raise Unreplayable("its recorded arguments give results of other shapes on the CPU")

    def _rebuild(self) -> RebuiltCall:
        return rebuild_call(self.recorded)

    def _in_float64(self, noise: RoundingNoise | None = None) -> Results:
        return run_in_float64(self.call, noise)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """The floating-point and complex dtypes of the call's inputs, gradients and results."""
        given = {tensor.dtype for tensor in (*self.call.inputs, *self.call.gradients)}
        made = {dtype_named(leaf["dtype"]) for leaf in self.output_leaves}
        return set(filter(is_inexact, given | made))

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype that autocast had, if it was on."""
        return next((dtype for dtype in _AUTOCAST_DTYPES if dtype in self.dtypes), None)

    def expected(self, phase: Phase, places: tuple[int, ...], results: Results | None = None) -> torch.Tensor:
        """Return an output or a gradient. Several places give their sum, for a tensor that was passed twice."""
        results = results or self.results
        tensors = results.outputs if phase is Phase.FORWARD else results.gradients
        first, *rest = (tensor for place in places if (tensor := tensors[place]) is not None)
        return sum(rest, first)

    def undefined(self, phase: Phase, places: tuple[int, ...]) -> torch.Tensor:
        """Mark the elements of a result that may hold anything."""
        return torch.tensor(False)

    def settled(self, phase: Phase, actual: dict[tuple[int, ...], torch.Tensor]) -> dict[tuple[int, ...], torch.Tensor]:
        """Return the results that can be judged, by their places, with the expected values where a kernel is free."""
        return actual

    def without_ties(self, phase: Phase, places: tuple[int, ...], actual: torch.Tensor) -> torch.Tensor:
        """Return `actual`, with the expected values wherever it only chose another of several right answers."""
        expected = self.expected(phase, places)
        for call in with_eps_rounded(self.call):
            other = self.expected(phase, places, run_in_float64(call)).to(actual.dtype)
            is_other = actual.isclose(other, rtol=MARGIN * torch.finfo(actual.dtype).eps, atol=0)
            actual = torch.where(is_other, expected.to(actual.dtype), actual)
        if ranking := self.ranking(phase, places):
            return resolve_tied_indices(actual, expected, self.call.args[0], *ranking)
        if phase is Phase.FORWARD or torch.equal(actual, expected.to(actual.dtype)):
            return actual
        return torch.where(self.tied_gradients(places), expected.to(actual.dtype), actual)

    def ranking(self, phase: Phase, places: tuple[int, ...]) -> tuple[int | None, int, bool] | None:
        """Return what `find_ranking` does, if this result is the call's indices."""
        outputs = self.results.outputs
        is_last = phase is Phase.FORWARD and places[0] == len(outputs) - 1
        has_indices = is_last and (len(outputs) > 1 or self.call.name.startswith("arg"))
        return find_ranking(self.call) if has_indices and outputs[-1].dtype in (torch.int32, torch.int64) else None

    def tied_gradients(self, places: tuple[int, ...]) -> torch.Tensor:
        """Mark the elements of a gradient that depend on which of several equal inputs the call chose."""
        if not (variants := with_ties_broken(self.call)):
            return torch.tensor(False)
        shares = torch.stack([self.expected(Phase.BACKWARD, places, run_in_float64(call)) for call in variants])
        return (shares != self.expected(Phase.BACKWARD, places)).any(0)

    def limits(
        self, phase: Phase, places: tuple[int, ...], dtype: torch.dtype, gaps: torch.Tensor | None, is_recorded: bool
    ) -> ErrorLimits:
        """Measure the limits for one result by noisy runs, which stop as soon as the limits allow `gaps`, if given."""
        expected = self.expected(phase, places)
        epsilon, smallest = self._precision(phase, expected, dtype, is_recorded)
        limits = ErrorLimits(0.0, 0.0)
        if is_inexact(dtype):
            sizes = without_extremes(expected, dtype).abs().flatten() if expected.numel() else torch.zeros(1)
            norm = epsilon * float(sizes.norm()) / 2 + smallest * math.sqrt(sizes.numel()) / 2
            limits = ErrorLimits(MARGIN * norm, _SPIKE_MARGIN * (epsilon * float(sizes.max()) / 2 + smallest))
        for seed in range(_NOISY_RUNS if self.dtypes and expected.numel() else 0):
            if gaps is not None and limits.allow(gaps):
                break
            try:
                noisy = self._in_float64(RoundingNoise(epsilon, smallest, seed))
                moved = element_errors(self.expected(phase, places, noisy), expected, dtype).nan_to_num(0, 0)
            except Exception:  # noise can make an input invalid, or change a shape
                continue
            norm, element = MARGIN * float(moved.norm()), _SPIKE_MARGIN * float(moved.max())
            limits = ErrorLimits(max(limits.norm, norm), max(limits.element, element))
        return limits

    def _precision(
        self, phase: Phase, expected: torch.Tensor, dtype: torch.dtype, is_recorded: bool
    ) -> tuple[float, float]:
        """Return the relative error of one step, including its sums, and the absolute error near zero."""
        own = {dtype} if is_inexact(dtype) else set()
        kinds = [torch.finfo(each) for each in self.dtypes | own] or [torch.finfo(torch.float64)]
        epsilon, smallest = max(kind.eps for kind in kinds), max(kind.tiny * kind.eps for kind in kinds)
        family, tf32_kind = self.call.entry.family, "conv" if "conv" in self.call.name else "matmul"
        if is_recorded and family in (Family.CONTRACTION, Family.ATTENTION) and tf32_kind in self.recorded.tf32_kinds:
            epsilon = max(epsilon, TF32_EPSILON)
        is_lookup = family is Family.LOOKUP or (phase is Phase.BACKWARD and self.call.name == "getitem")
        terms = _terms_at_one_index(self.call) if is_lookup else _longest_sum(self.call, expected.numel())
        steps = summation_steps(0 if phase is Phase.FORWARD and self.call.entry.name in _ONLY_COPY else terms)
        # Kernels sum narrow floats in float32, but those that add at indices do so in the tensor itself.
        wide = min(epsilon, torch.finfo(torch.float32).eps)
        accumulator = epsilon if is_lookup else wide
        if self.call.entry.name in _COMPUTES_COORDINATES:
            steps += max(expected.shape[2:], default=0) / 4 * wide / accumulator
        if self.call.name in _ADDS_ONE_INSIDE:
            arriving = [float(g.abs().nan_to_num(0, 0).max()) for g in self.call.gradients if g.numel()]
            size = max(arriving, default=1) if phase is Phase.BACKWARD else 1
            is_averaged = phase is Phase.BACKWARD and self.call.name == "crossentropy" and expected.dim() > 1
            smallest = max(smallest, wide * size / (expected.numel() / expected.shape[1] ** 0.5 if is_averaged else 1))
        return min(epsilon + steps * accumulator, MAX_ROUNDING), smallest


def without_extremes(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Replace mask constants and overflow by zeros, as they say nothing of the other elements' size."""
    if expected.is_complex():
        return expected.nan_to_num(0, 0, 0)
    values = expected.double()
    return values.where((values > MASK_CEILING) & (values < torch.finfo(dtype).max / 2), 0)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.160}"


def _longest_sum(call: RebuiltCall, results: int) -> float:
    """Estimate how many terms are added up for one of the result's elements, from the sizes of the tensors."""
    tensors, family = [*call.inputs, *call.gradients], call.entry.family
    first, second, *_ = *sorted((tensor.numel() for tensor in tensors), reverse=True), 1, 1
    results = max(results, 1)
    if family in (Family.ADD, Family.MULTIPLY, Family.MOVE, Family.STEEP, Family.KINK):
        return first / results - 1 if first > results else 0
    longest_axis = max((size for tensor in tensors for size in tensor.shape), default=1)
    return max(first / results, math.sqrt(first * second / results) if family is Family.CONTRACTION else longest_axis)


def _terms_at_one_index(call: RebuiltCall) -> float:
    """Count the terms that a lookup typically adds up for one element: those with equal indices, or those of a bag."""
    integers = [tensor for tensor in call.inputs if tensor.dtype in (torch.int32, torch.int64) and tensor.numel()]
    if not integers:
        return 1
    indices = max(integers, key=torch.numel)
    # Several tensors of indices name an element together, so that it repeats no more often than any of them.
    alike = (each for each in integers if each.numel() == indices.numel())
    repeats = min(float(torch.unique(each, return_counts=True)[1].square().sum()) for each in alike) / indices.numel()
    if call.name == "embeddingbag":
        return max(repeats, indices.numel() / len(min(integers, key=torch.numel)))
    # `gather` and `scatter` have an index for each element, and only those along one axis can meet.
    return min(repeats, max(indices.shape, default=1)) if call.name.startswith(("gather", "scatter")) else repeats
