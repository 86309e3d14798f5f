"""The backward pass of a side run. It shares the parameters with the real step, and leaves no trace on them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from msprobe.pytorch.compile_accuracy_checker.side_runs import SideRun, random_state_kept
from msprobe.pytorch.record.main_gradients import FLAG, autograd_has_a_share, is_flagged


def gradients_of(run: SideRun, arriving: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """Return the gradients of the inputs and then of the parameters, given those of the results by their places."""
    inputs = [*run.inputs.values(), *run.parameters.values()]
    live = {place: own.clone() for place, own in arriving.items() if run.outputs[place].requires_grad}
    if not live:
        return list(map(torch.zeros_like, inputs))
    with random_state_kept({tensor.device for tensor in inputs}), ExitStack() as stack:
        for tensor in inputs:
            stack.enter_context(_set_apart(tensor))
        roots = [run.outputs[place] for place in live]
        found = torch.autograd.grad(roots, inputs, list(live.values()), allow_unused=True)
        return list(map(_whole_gradient, inputs, found))


@contextmanager
def _set_apart(tensor: Any) -> Iterator[None]:
    """Take a leaf's hooks off and empty its `main_grad`, to which Megatron's backward adds. Undo both afterwards."""
    attributes, hooks = dict(vars(tensor)), tensor._backward_hooks or {}
    registered, main_grad = dict(hooks), _main_grad(tensor)
    accumulated = None if main_grad is None else main_grad.clone()
    try:
        hooks.clear()  # autograd holds this very dict
        if main_grad is not None:
            main_grad.zero_()  # in place, since a compiled graph may hold it
        if FLAG in attributes:
            setattr(tensor, FLAG, False)
        yield
    finally:
        hooks.update(registered)
        vars(tensor).clear()
        vars(tensor).update(attributes)
        if main_grad is not None and accumulated is not None:
            main_grad.copy_(accumulated)


def _whole_gradient(tensor: torch.Tensor, arrived: torch.Tensor | None) -> torch.Tensor:
    added = _main_grad(tensor)
    if added is None or not (is_flagged(tensor) or added.any()):
        return torch.zeros_like(tensor) if arrived is None else arrived
    added = added.reshape(tensor.shape)
    return added + arrived if autograd_has_a_share(tensor) and arrived is not None else added.clone()


def _main_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    main_grad = getattr(tensor, "main_grad", None)
    return main_grad.data if isinstance(main_grad, torch.Tensor) else None
