"""Running a model as it is, for its results and for the list of its modules' calls."""

import numbers
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from msprobe.capture.values import instances_in
from msprobe.core.errors import UserError
from msprobe.pytorch.compile_accuracy_checker.side_gradients import gradients_of
from msprobe.pytorch.compile_accuracy_checker.side_runs import SideRun, random_states
from msprobe.pytorch.record.storages import version_of
from msprobe.pytorch.two_models.casts import cast
from msprobe.pytorch.two_models.nests import Tensors, is_plain, result_slot, tensors_by_slot
from msprobe.pytorch.two_models.side import CallKey, ModuleCall, Side

LOSS = "output.loss"
WRITTEN = "written."  # in place of `input.`, for the values that a call leaves in an argument


class Form(NamedTuple):
    """What a tensor is, apart from its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    first_slot: str  # the first of its call's slots that holds this very tensor


class Draw(NamedTuple):
    """A stretch of code that drew random numbers. Two that are equal, and have kernels, drew the same numbers."""

    states: tuple[int, ...]  # hashes of the generators' states, before and after
    kernels: tuple[Any, ...]  # with the forms of their operands, which decide where each number goes


@dataclass(slots=True)
class SeenCall:
    parent: CallKey | None
    stack: tuple[str, ...]
    inputs: dict[str, Form]
    results: dict[str, Form] = field(default_factory=dict)
    draws: list[Draw] = field(default_factory=list)  # of its own code


class FreeRun:
    def __init__(self, side: Side) -> None:
        self.side = side
        self.calls: dict[CallKey, SeenCall] = {}  # in the order in which they began
        self.outputs: Tensors = {}
        self.numbers: list[Any] = []  # what the model returns beside tensors
        self.kernels: Counter[Any] = Counter()
        self.readers: defaultdict[int, set[CallKey]] = defaultdict(set)  # by the id of a parameter
        self._random_kernels: list[Any] = []
        self._open: list[CallKey] = []
        self._states: list[torch.Tensor] = []

    def run(self) -> None:
        side = self.side
        with side.running():
            arguments, _ = side.arguments()
            self._states = random_states(side.devices)
            # Older releases of PyTorch compile nothing under any mode.
            with nullcontext() if side.compiled else side.state.watching_weights(self._note_kernel):
                result = side.call(arguments, self)
            outputs = dict(tensors_by_slot(result_slot(result), result))
            self.outputs = {slot: tensor.detach().clone() for slot, tensor in outputs.items()}
            self.numbers = instances_in((numbers.Number, str, np.ndarray), [result])  # type: ignore[arg-type]

    def run_backward(self, slots: list[str]) -> Tensors:
        """Run the model again, and then backward from the outputs in these slots. Return the parameters' gradients."""
        side = self.side
        with side.running():
            arguments, _ = side.arguments()
            result = side.model(*arguments[0], **arguments[1])
            outputs = dict(tensors_by_slot(result_slot(result), result))
            roots = [outputs[slot] for slot in slots]
            return parameter_gradients(side, roots, list(first_gradients(side, roots)), [])

    def around(self, call: ModuleCall) -> Any:
        self._note_draws()
        inputs = call.inputs()
        versions = {slot: version_of(tensor) for slot, tensor in inputs.items()}
        seen = self.calls[call.key] = SeenCall(
            self._open[-1] if self._open else None, self.side.stack(), _forms(inputs)
        )
        self._open.append(call.key)
        try:
            result = call.run({})
            self._note_draws()
        finally:
            self._open.pop()
        written = {slot: tensor for slot, tensor in inputs.items() if version_of(tensor) != versions[slot]}
        seen.results = _forms(results_of(result, written))
        return result

    def _note_kernel(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.kernels[kernel] += 1
        for operand in args:
            if isinstance(operand, torch.nn.Parameter):
                self.readers[id(operand)].update(self._open[-1:])
        if torch.Tag.nondeterministic_seeded in getattr(kernel, "tags", ()):
            forms = filter(None, (_random_form(kernel, own) for own in args))
            self._random_kernels.append((kernel, kwargs.get("dtype"), kwargs.get("device"), *forms))

    def _note_draws(self) -> None:
        kernels, self._random_kernels = tuple(self._random_kernels), []
        before, self._states = self._states, random_states(self.side.devices)
        if self._open and not all(map(torch.equal, before, self._states)):
            states = tuple(hash(bytes(state.tolist())) for state in (*before, *self._states))
            self.calls[self._open[-1]].draws.append(Draw(states, kernels))


def _random_form(kernel: Any, operand: Any) -> Any:
    """Return what decides an operand's share of the random numbers. Dropout on the CPU draws alike in every dtype."""
    if not isinstance(operand, torch.Tensor) or not is_plain(operand):
        return tuple(operand) if isinstance(operand, list) and all(type(own) is int for own in operand) else None
    is_mask = operand.device.type == "cpu" and kernel is torch.ops.aten.bernoulli_.float
    return operand.device.type, tuple(operand.shape), operand.stride(), None if is_mask else operand.dtype


def results_of(result: Any, written: Tensors) -> Tensors:
    """Return a call's outputs, and the inputs that it wrote without returning them."""
    outputs = dict(tensors_by_slot(result_slot(result), result))
    returned = set(map(id, outputs.values()))
    return outputs | {
        WRITTEN + slot.removeprefix("input."): tensor for slot, tensor in written.items() if id(tensor) not in returned
    }


def first_gradients(side: Side, outputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield the gradients from which backward starts: 1 for a single number, and fixed random numbers otherwise.

    Those of a plain sum would vanish behind a softmax or a norm. These are exact in every dtype of 16 bits or more.
    """
    generator = torch.Generator().manual_seed(0)
    for output in outputs:
        drawn = torch.randint(-64, 65, output.shape, generator=generator, dtype=torch.int8, device="cpu")
        if output.numel() == 1:
            yield torch.ones_like(output)
        else:  # small, so that sums over the batch stay within float16
            gradient = cast(drawn, output.device, output.dtype).mul_(2.0**-10)
            yield side.padding.filled(gradient, torch.zeros_like(gradient))


def parameter_gradients(
    side: Side, roots: list[torch.Tensor], gradients: list[torch.Tensor], leaves: list[torch.Tensor]
) -> Tensors:
    """Run backward as far as the parameters and the `leaves`, and touch no `grad`. Return the parameters' gradients."""
    weights = {path: weight for path, weight in side.weights().items() if weight.requires_grad and is_plain(weight)}
    distinct: dict[str, Any] = {str(id(weight)): weight for weight in weights.values()}
    if not distinct and not leaves:
        return {}
    try:
        found = gradients_of(SideRun(dict(enumerate(leaves)), distinct, roots, False, {}), dict(enumerate(gradients)))
    except RuntimeError as error:
        if "compatible with .grad()" not in str(error):  # every version of PyTorch has these words
            raise
        raise UserError(
            f"the {side.label} uses reentrant activation checkpointing, whose backward would write into `grad`",
            remedy="pass use_reentrant=False to `checkpoint`, or turn checkpointing off",
        ) from error
    by_id = {key: gradient.to_dense() for key, gradient in zip(distinct, found[len(leaves) :], strict=True)}
    return {path: by_id[str(id(weight))] for path, weight in weights.items()}


def _forms(tensors: Tensors) -> dict[str, Form]:
    firsts: dict[int, str] = {}
    return {
        slot: Form(tuple(tensor.shape), tensor.dtype, tensor.requires_grad, firsts.setdefault(id(tensor), slot))
        for slot, tensor in tensors.items()
        if is_plain(tensor)
    }
