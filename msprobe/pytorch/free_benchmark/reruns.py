"""Running a call again without the model noticing: no random number is used up, and nothing is saved for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _pop_mode

from msprobe.pytorch.free_benchmark.alterations import CHANGES_DTYPES, alter_arguments, copy_arguments
from msprobe.pytorch.record.as_typed import Arguments
from msprobe.pytorch.record.values import tensors_in


class Trial(NamedTuple):
    results: list[torch.Tensor]
    changed_inputs: set[int]
    is_replaceable: bool  # not if it gives a view, or changes an input's shape or a trained weight


class Rerun:
    """Repeats a call with the random state and the autocast of the moment at which this object was made."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self._arguments = function, arguments
        self._device = next((t.device for t in tensors_in(arguments) if not t.is_cpu), torch.device("cpu"))
        values = (*arguments[0], *arguments[1].values())
        self._generators = [value for value in values if isinstance(value, torch.Generator)]
        self._states, self._autocast = self._random_states(), _autocast_dtype(self._device.type)
        self.is_random = False

    def trial(self) -> Trial:
        """Run the unaltered call on copies, to see what it returns and which inputs it changes."""
        with _hidden_from_checkpointing():
            arguments = copy_arguments(self._arguments)
            inputs, results = tensors_in(arguments), self._run("no_change", arguments) or []
        memories = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        fresh = [result for result in results if not any(result is tensor for tensor in inputs)]
        pairs = list(zip(inputs, tensors_in(self._arguments), strict=True))
        if any((copy.shape, copy.stride()) != (own.shape, own.stride()) for copy, own in pairs):
            return Trial(results, set(), is_replaceable=False)
        changed = {index for index, (copy, own) in enumerate(pairs) if _has_changed(copy, own)}
        gives_views = any(result.untyped_storage().data_ptr() in memories for result in fresh)
        changes_weights = any(pairs[index][1].is_leaf and pairs[index][1].requires_grad for index in changed)
        return Trial(results, changed, not (gives_views or changes_weights))

    def keep_inputs(self) -> None:
        """Copy the arguments, for a rerun after the model may have changed them."""
        with _hidden_from_checkpointing():
            self._arguments = copy_arguments(self._arguments)

    def results(self, mode: str) -> list[torch.Tensor] | None:
        """Return the call's results under a mode, or None if the mode has nothing to alter."""
        with _hidden_from_checkpointing():
            return self._run(mode, copy_arguments(self._arguments))

    def gradients(self, mode: str, place: int, arriving: torch.Tensor) -> list[torch.Tensor | None] | None:
        """Return the gradients of the inputs that require one, given the gradient that arrives at one result."""
        with _hidden_from_checkpointing(), torch.enable_grad():
            arguments = copy_arguments(self._arguments)
            inputs = list({id(tensor): tensor for tensor in tensors_in(arguments) if tensor.requires_grad}.values())
            edges = [tensor._base if tensor._base is not None else tensor for tensor in inputs]
            leaves = [edge.grad_fn.next_functions[0][0].variable for edge in edges]  # type: ignore[union-attr]
            if (results := self._run(mode, arguments)) is None:
                return None
            found = torch.autograd.grad(results[place], leaves, arriving.detach().to(results[place]), allow_unused=True)
            return [
                None if flat is None else flat.as_strided(tensor.shape, tensor.stride())
                for flat, tensor in zip(found, inputs, strict=True)
            ]

    def alter_arguments(self, mode: str, arguments: Arguments) -> Arguments | None:
        """Alter the arguments. Under autocast, `improve_precision` also applies to float32 ones, by turning it off."""
        changed = alter_arguments(mode, arguments)
        return arguments if changed is None and mode == "improve_precision" and self._autocast else changed

    def _run(self, mode: str, arguments: Arguments) -> list[torch.Tensor] | None:
        if (changed := self.alter_arguments(mode, arguments)) is None:
            return None
        now = self._random_states()
        self._set_random_states(self._states)
        try:
            with self.autocast_for(mode):
                result = self._function(*changed[0], **changed[1])
            self.is_random |= not all(map(torch.equal, self._states, self._random_states()))
        finally:
            self._set_random_states(now)
        return tensors_in(changed[0][:1] if result is None else result)

    def autocast_for(self, mode: str) -> torch.autocast:
        """Restore the call's autocast, unless that would undo a mode that widens the arguments."""
        is_on = self._autocast is not None and mode not in CHANGES_DTYPES
        return torch.autocast(self._device.type, self._autocast, enabled=is_on)

    def _random_states(self) -> list[torch.Tensor]:
        states = [torch.get_rng_state(), *(generator.get_state() for generator in self._generators)]
        is_cpu = self._device.type == "cpu"
        return states if is_cpu else [*states, getattr(torch, self._device.type).get_rng_state(self._device)]

    def _set_random_states(self, states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for generator, state in zip(self._generators, states[1:], strict=False):
            generator.set_state(state)
        if self._device.type != "cpu":
            getattr(torch, self._device.type).set_rng_state(states[-1], self._device)


def _has_changed(copy: torch.Tensor, own: torch.Tensor) -> bool:
    """Say whether the call wrote into a copy. Batch norm changes its statistics without raising their versions."""
    return bool((not copy.is_inference() and copy._version) or ((copy != own) & (own == own)).any())


@contextmanager
def _hidden_from_checkpointing() -> Iterator[None]:
    """Bypass checkpointing, which counts the tensors saved for backward and may cache results in a dispatch mode."""
    modes = _replace_dispatch_modes([])
    _replace_dispatch_modes([mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"])
    try:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            yield
    finally:
        _replace_dispatch_modes(modes)


def _replace_dispatch_modes(modes: list[Any]) -> list[Any]:
    """Set the stack of dispatch modes, and return the earlier one, bottom first."""
    earlier = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)
    return earlier[::-1]


def _autocast_dtype(device: str) -> torch.dtype | None:
    """Find autocast's dtype by running an operator, as the functions that report it differ by version and device."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        probe = torch.empty(0, 0, dtype=torch.float32, device=device)
        dtype = torch.mm(probe, probe).dtype
    return None if dtype is probe.dtype else dtype
