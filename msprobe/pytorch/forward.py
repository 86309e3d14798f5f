"""The record of one forward call, of an API or a module alike."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from msprobe.capture.selection import Identity
from msprobe.capture.step import Entry
from msprobe.dump.model import Phase
from msprobe.pytorch.gradients import Inputs, watch_backward
from msprobe.pytorch.observer import Observer, is_in_backward
from msprobe.pytorch.values import tensors_in


class Forward(NamedTuple):
    """A call that has begun."""

    observer: Observer
    call: Identity
    entry: Entry | None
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
    ) -> "Forward":
        """`differentiable` are the inputs whose gradients the backward record lists."""
        step = observer.step
        call = step.identify(operator, observer.position.module)
        entry = step.open(call, Phase.FORWARD, caller)
        if entry:
            step.describe_inputs(entry, args, kwargs)
        may_have_backward = differentiable is not None and step.wants_backward and torch.is_grad_enabled()
        return cls(observer, call, entry, Inputs(differentiable or ()) if may_have_backward else None)

    def end(self, result: Any, parameters: Mapping[str, Any] | None = None) -> None:
        observer, call, entry, inputs = self
        step = observer.step
        if entry:
            step.describe_results(entry, result, parameters)
            if inputs and is_in_backward():
                entry.record["is_recompute"] = True
        step.close(call, Phase.FORWARD, entry)
        if inputs:
            watch_backward(observer, call, inputs, [tensor for tensor in tensors_in(result) if tensor.requires_grad])

    def abort(self, error: BaseException | None) -> None:
        """A call that raised keeps its inputs. Checkpointing ends a recomputation by raising, and that is no event."""
        is_event = type(error).__name__ != "_StopRecomputationError"
        self.observer.step.close(self.call, Phase.FORWARD, self.entry if is_event else None)


def differentiable_inputs(operator: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """In the order of the gradients that a single autograd node would give, so that devices agree on the slots."""
    if operator in ("Functional.batch_norm", "Functional.instance_norm"):  # the running statistics have none
        args = [*args[:1], *args[3:]]
        kwargs = {key: value for key, value in kwargs.items() if not key.startswith("running_")}
    return [t for t in tensors_in([*args, *kwargs.values()]) if t.dtype.is_floating_point or t.dtype.is_complex]
