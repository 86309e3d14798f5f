"""Isolating module calls while they are recorded.

A chosen module gets the bench's inputs, and in backward the bench's gradients. Once its results are recorded, the
bench's take their place as well, so that a faulty module spoils nothing after it. What the module would have got is
recorded apart, since it shows whether the code between the modules is right.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from msprobe.capture.selection import CallId
from msprobe.capture.step import listed_results
from msprobe.config.config_json.schema import Load
from msprobe.dump.model import DISPLACED_SUFFIX, Phase, Role, Value
from msprobe.pytorch.isolation.arguments import (
    ReplacedInputs,
    input_tensors,
    replace_tensors,
    tensors_by_slot,
    with_values,
)
from msprobe.pytorch.isolation.bench_tensors import BenchTensors, NotIsolated
from msprobe.pytorch.isolation.choice import is_chosen
from msprobe.pytorch.record.forward import Forward
from msprobe.pytorch.record.gradients import Gradients, Inputs, watch_backward
from msprobe.pytorch.record.observer import Observer, is_in_backward
from msprobe.pytorch.record.values import tensors_in


class Isolator:
    """The isolation of one step. Call its methods, and those of `IsolatedCall`, through the observer."""

    def __init__(self, observer: Observer, load: Load, step: int, rank: int | None) -> None:
        self.observer, self.bench = observer, BenchTensors(load, step, rank)
        # The calls that are listed by name hand their own results on, as they do in mindstudio-probe.
        self.has_names = bool(load.modules)
        self.partners: dict[tuple[str, int], int] = {}  # the bench's number for each call
        self.failed_recomputations: set[str] = set()  # by operator
        self.displaced: set[str] = set()  # the names of the records of what modules would have got
        self._load = load

    def begin(
        self, module: nn.Module, operator: str, args: tuple[Any, ...], kwargs: MutableMapping[str, Any]
    ) -> "IsolatedCall | None":
        """Replace the inputs of the operator's next call, unless it is not chosen. `kwargs` are changed in place."""
        call = CallId(operator, self.observer.step.next_number(operator), self.observer.position.module)
        if not is_chosen(self._load, module, operator, call.number):
            return None
        return IsolatedCall(self, call, args, kwargs)

    def benchs_values(self, call: CallId, phase: Phase, role: Role) -> dict[str, Value]:
        return self.bench.values(call.operator, self.partners[call[:2]], phase, role)


class IsolatedCall:
    """A chosen call. `args` are those to run it with, and `marks` go into its record."""

    def __init__(
        self, isolator: Isolator, call: CallId, args: tuple[Any, ...], kwargs: MutableMapping[str, Any]
    ) -> None:
        self._isolator, self.args = isolator, args
        self._replaced: ReplacedInputs | None = None
        self.marks: dict[str, object] = {"is_isolated": True}
        try:
            number = call.number if isolator.has_names else isolator.bench.partner_of(*call[:2], is_in_backward())
            isolator.partners[call[:2]] = number
            own = input_tensors(args, kwargs)
            values = isolator.bench.read_all(isolator.benchs_values(call, Phase.FORWARD, Role.INPUT), own)
        except NotIsolated as error:
            self.marks = {"not_isolated": str(error)}
            if is_in_backward():
                isolator.failed_recomputations.add(call.operator)
            return
        _record_displaced(isolator, call, Phase.FORWARD, own)
        self._own_inputs = Inputs(_differentiable(args))
        self._replaced = ReplacedInputs(own, values)
        self.args = self._replaced.apply(args, kwargs)
        if not isolator.has_names:
            inputs = _differentiable(self.args)
            for index, tensor in enumerate(inputs):
                if tensor.grad_fn and not any(tensor is earlier for earlier in inputs[:index]):
                    tensor.grad_fn.register_hook(partial(_hook, isolator, _leave, call, f"output.{index}"))

    def end(self, forward: Forward, result: Any) -> Any:
        """Watch the call's backward pass, and return what its caller is to get. The record has been closed."""
        assert self._replaced
        isolator, call = self._isolator, forward.call
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        # An input that is only handed back has the gradients of its other users too, so it stays the caller's tensor.
        replacements = self._replaced.find_untouched()
        if forward.inputs and all(id(tensor) in replacements for tensor in outputs):
            watch_backward(isolator.observer, call, self._own_inputs, [replacements[id(each)] for each in outputs])
        elif forward.inputs:
            watch_backward(isolator.observer, call, forward.inputs, outputs)
        recorded = isolator.benchs_values(call, Phase.FORWARD, Role.OUTPUT)
        for slot, tensor in tensors_by_slot(listed_results(result), "output").items():
            if id(tensor) in replacements:
                continue
            values = tensor
            if not isolator.has_names and slot in recorded:
                with suppress(NotIsolated):  # the comparison reports such a result
                    values = isolator.bench.read(recorded[slot], tensor)
            if values is tensor and not tensor.requires_grad:
                continue
            replacements[id(tensor)] = replacement = with_values(tensor, values)
            if replacement.grad_fn:
                index = next(index for index, output in enumerate(outputs) if output is tensor)
                replacement.grad_fn.register_hook(partial(_hook, isolator, _arrive, call, f"input.{index}"))
        self._replaced.write_back(replacements)
        return replace_tensors(result, replacements)

    @property
    def is_isolated(self) -> bool:
        return self._replaced is not None


def _differentiable(args: Sequence[Any]) -> list[torch.Tensor]:
    return [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]


def _hook(isolator: Isolator, work: Any, call: CallId, slot: str, leaving: Gradients, _arrived: Gradients) -> Any:
    """Replace the gradient that passes a copy's node. It refers to no tensor, as the graph would never be freed."""
    gradient = leaving[0]
    replacement = None if gradient is None else isolator.observer.run(work, isolator, call, slot, gradient)
    return None if replacement is None else (replacement,)


def _arrive(isolator: Isolator, call: CallId, slot: str, gradient: torch.Tensor) -> torch.Tensor | None:
    marks = isolator.observer.backward_marks.setdefault(call[:2], {"is_isolated": True})
    try:
        if call.operator in isolator.failed_recomputations:
            raise NotIsolated("checkpointing has run it again, and the bench has no inputs for that run")
        replacement = _benchs_gradient(isolator, call, slot, Role.INPUT, gradient)
    except NotIsolated as error:
        isolator.observer.backward_marks[call[:2]] = {"not_isolated": marks.get("not_isolated", str(error))}
        return None
    _record_displaced(isolator, call, Phase.BACKWARD, {slot: gradient})
    return replacement


def _leave(isolator: Isolator, call: CallId, slot: str, gradient: torch.Tensor) -> torch.Tensor | None:
    with suppress(NotIsolated):
        return _benchs_gradient(isolator, call, slot, Role.OUTPUT, gradient)
    return None


def _benchs_gradient(isolator: Isolator, call: CallId, slot: str, role: Role, like: torch.Tensor) -> torch.Tensor:
    value = isolator.benchs_values(call, Phase.BACKWARD, role).get(slot)
    if value is None:
        raise NotIsolated(f"the bench has no gradient as {slot}")
    return isolator.bench.read(value, like).to(like.device)


def _record_displaced(isolator: Isolator, call: CallId, phase: Phase, tensors: Mapping[str, torch.Tensor]) -> None:
    """Record what a module would have got. Of several gradients, the first to arrive is enough."""
    observer, displaced = isolator.observer, call._replace(operator=call.operator + DISPLACED_SUFFIX)
    step = observer.step
    if not (tensors and step.wants("input")) or displaced.name(phase) in isolator.displaced:
        return
    isolator.displaced.add(displaced.name(phase))
    if phase is Phase.BACKWARD:
        observer.close_postponed(displaced)
    if record := step.open(displaced, phase):
        if phase is Phase.FORWARD:
            record.trace = lambda tensor, row: (observer.sources.read(tensor, row), None)
        described = {slot: step.describe(record, slot, tensor) for slot, tensor in tensors.items()}
        record.data["input"] = {slot.removeprefix("input."): leaf for slot, leaf in described.items()}
    step.close(displaced, phase, record)
