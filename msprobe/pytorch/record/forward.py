"""The record of one forward call, of an API or a module alike."""

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from msprobe.capture.selection import CallId
from msprobe.capture.step import PendingRecord, TraceSource
from msprobe.dump.model import Phase
from msprobe.pytorch.record.gradients import Inputs, watch_backward
from msprobe.pytorch.record.observer import Observer, is_in_backward
from msprobe.pytorch.record.sources import Sources
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.record.writes import Write


class Forward(NamedTuple):
    """A call that has begun."""

    observer: Observer
    call: CallId
    record: PendingRecord | None
    inputs: Inputs | None  # None where no backward can follow

    @classmethod
    def begin(
        cls,
        observer: Observer,
        operator: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        caller: FrameType,
        differentiable: Sequence[torch.Tensor] | None,
        argument_names: Sequence[str] = (),
    ) -> "Forward":
        """Record a call's inputs. `differentiable` are those whose gradients the backward record lists."""
        step = observer.step
        call = step.identify(operator, observer.position.module)
        record = step.open(call, Phase.FORWARD, caller)
        if record:
            record.trace = lambda tensor, row: (observer.sources.read(tensor, row), None)
            step.describe_inputs(record, args, kwargs)
            if argument_names and step.wants("input"):
                record.data["argument_names"] = argument_names
            if _is_recomputing():
                record.data["is_recompute"] = True
        may_have_backward = differentiable is not None and step.wants_backward and torch.is_grad_enabled()
        return cls(observer, call, record, Inputs(differentiable or ()) if may_have_backward else None)

    def describe_buffers(self, buffers: Mapping[str, torch.Tensor]) -> None:
        """Add a module's buffers as they are before its call."""
        if self.record and buffers and self.observer.step.wants("input"):
            self.record.data["buffers"] = self.observer.step.describe(self.record, "buffers", buffers)

    def end(
        self,
        result: Any,
        parameters: Mapping[str, Any] | None = None,
        writes: Sequence[Write] = (),
        changed_buffers: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """End the record. `writes` are those of the results that were arguments, and have been written."""
        observer, call, record, inputs = self
        step = observer.step
        observer.summaries.forget(write.tensor for write in writes)
        if record and step.wants("output"):
            if not call.is_module:
                record.trace = _result_trace(observer.sources, f"{record.name}.output.", writes)
        else:
            observer.sources.end(write.tensor for write in writes)
        if record:
            step.describe_results(record, result, parameters)
            if changed_buffers and step.wants("output"):
                record.data["changed_buffers"] = step.describe(record, "output.buffers", changed_buffers)
        step.close(call, Phase.FORWARD, record)
        if inputs:
            watch_backward(observer, call, inputs, [tensor for tensor in tensors_in(result) if tensor.requires_grad])

    def abort(self, error: BaseException | None) -> None:
        """End a call that raised, with its inputs. Checkpointing raises to end a recomputation: that is left out."""
        is_failure = type(error).__name__ != "_StopRecomputationError"
        self.observer.step.close(self.call, Phase.FORWARD, self.record if is_failure else None)


def _result_trace(sources: Sources, own_rows: str, writes: Sequence[Write]) -> TraceSource:
    """Return the function that gives an API call's results their sources."""
    unwritten = {id(write.tensor): write for write in writes}

    def trace(tensor: torch.Tensor, row: str) -> tuple[str, str | None]:
        if write := unwritten.pop(id(tensor), None):
            return row, sources.write(tensor, row, write.is_scattered)
        source = sources.read(tensor, row)
        if source != row and source.startswith(own_rows):  # two new results in one storage
            return row, sources.write(tensor, row)
        return source, None

    return trace


def differentiable_inputs(operator: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the inputs that can have gradients, in a single autograd node's order, so that devices agree on slots."""
    if operator in ("Functional.batch_norm", "Functional.instance_norm"):  # the running statistics have none
        args = [*args[:1], *args[3:]]
        kwargs = {key: value for key, value in kwargs.items() if not key.startswith("running_")}
    return [t for t in tensors_in([*args, *kwargs.values()]) if t.dtype.is_floating_point or t.dtype.is_complex]


def _is_recomputing() -> bool:
    """Say whether checkpointing is running a forward call again, as opposed to other work of a backward pass."""
    if not is_in_backward():
        return False
    if torch.is_grad_enabled():
        return True
    # A recomputation has parts without gradients too: `no_grad` blocks, and the forward of a custom function.
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in ("recompute_fn", "backward"):
        frame = frame.f_back
    if frame is None:
        return False
    # The backward of a reentrant checkpoint, in PyTorch, Megatron or DeepSpeed, turns gradients on for the forward.
    return frame.f_code.co_name == "recompute_fn" or "enable_grad" in frame.f_code.co_names
