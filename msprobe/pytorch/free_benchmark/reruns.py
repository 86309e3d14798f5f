"""Running a call again without the model noticing: no random number is used up, and nothing is saved for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _pop_mode

from msprobe.pytorch.free_benchmark.alterations import CHANGES_DTYPES, altered, copied
from msprobe.pytorch.record.as_typed import Arguments
from msprobe.pytorch.record.values import tensors_in


class Trial(NamedTuple):
    results: list[torch.Tensor]
    changed_inputs: set[int]
    is_replaceable: bool  # not if it gives a view, or changes an input's shape or a trained weight


class Rerun:
    """A call, with the random state and the autocast of the moment at which this is made."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._function, self._arguments = function, arguments
        self._device = next((t.device for t in tensors_in(arguments) if not t.is_cpu), torch.device("cpu"))
        self._generators = [
            value for value in (*arguments[0], *arguments[1].values()) if isinstance(value, torch.Generator)
        ]
        self._states, self._autocast = self._random_states(), _autocast_dtype(self._device.type)
        self.is_random = False

    def trial(self) -> "Trial":
        """What the unaltered call does."""
        with _unseen():
            arguments = copied(self._arguments)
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
        """For a rerun after the model has moved on."""
        with _unseen():
            self._arguments = copied(self._arguments)

    def results(self, mode: str) -> list[torch.Tensor] | None:
        """None where the mode has nothing to alter."""
        with _unseen():
            return self._run(mode, copied(self._arguments))

    def gradients(self, mode: str, place: int, arriving: torch.Tensor) -> list[torch.Tensor | None] | None:
        """Of the inputs that require one, from the gradient of one result."""
        with _unseen(), torch.enable_grad():
            arguments = copied(self._arguments)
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

    def altered(self, mode: str, arguments: Arguments) -> Arguments | None:
        """Under autocast, float32 arguments gain precision too."""
        changed = altered(mode, arguments)
        return arguments if changed is None and mode == "improve_precision" and self._autocast else changed

    def _run(self, mode: str, arguments: Arguments) -> list[torch.Tensor] | None:
        if (changed := self.altered(mode, arguments)) is None:
            return None
        now = self._random_states()
        self._set_random_states(self._states)
        try:
            with self.precision(mode):
                result = self._function(*changed[0], **changed[1])
            self.is_random |= not all(map(torch.equal, self._states, self._random_states()))
        finally:
            self._set_random_states(now)
        return tensors_in(changed[0][:1] if result is None else result)

    @contextmanager
    def precision(self, mode: str) -> Iterator[None]:
        """Autocast would undo a mode that widens the arguments."""
        is_on = self._autocast is not None and mode not in CHANGES_DTYPES
        with torch.autocast(self._device.type, self._autocast, enabled=is_on):
            yield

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
    """Batch norm changes its running statistics without counting up their versions."""
    return bool((not copy.is_inference() and copy._version) or ((copy != own) & (own == own)).any())


@contextmanager
def _unseen() -> Iterator[None]:
    """By checkpointing. It counts what is saved for backward, and its selective kind keeps results through a mode."""
    modes = _replace_dispatch_modes([])
    _replace_dispatch_modes([mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"])
    try:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            yield
    finally:
        _replace_dispatch_modes(modes)


def _replace_dispatch_modes(modes: list[Any]) -> list[Any]:
    """Returns those that were on, bottom first."""
    earlier = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)
    return earlier[::-1]


def _autocast_dtype(device: str) -> torch.dtype | None:
    """By asking an operator, since the functions that tell differ by version and by back end."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        probe = torch.empty(0, 0, dtype=torch.float32, device=device)
        dtype = torch.mm(probe, probe).dtype
    return None if dtype is probe.dtype else dtype
