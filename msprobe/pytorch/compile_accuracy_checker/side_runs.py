"""Running a module on copies of its arguments, so that the real call finds everything as it was."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.core.dtypes import DTYPES, Dtype, coarser, find_dtype
from msprobe.dump.model import InnerCalls
from msprobe.dump.tf32 import TF32_SWITCHES, tf32_kinds
from msprobe.pytorch.compile_accuracy_checker.written_state import Kept, keep, state_kept, state_of
from msprobe.pytorch.record.values import tensors_in


class SideRun(NamedTuple):
    """A run whose graph is its own. It shares with the real call only parameters, and tensors that need no gradient."""

    inputs: dict[int, torch.Tensor]  # those that need a gradient, by their place among the arguments' tensors
    parameters: dict[str, nn.Parameter]  # those that need a gradient. After the call, FSDP puts others in their places
    outputs: list[torch.Tensor]
    is_random: bool
    state: dict[str, Kept]


def run_aside(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> SideRun:
    given = tensors_in([args, kwargs])
    # These are put back, and not copied. A copy would lack a parameter's `main_grad`, and share no memory with a view.
    state = state_of(module, args, kwargs).values()
    shared = [own for own in (*given, *module.parameters(), *state) if isinstance(own, nn.Parameter)]
    leaves: dict[int, torch.Tensor] = {id(own): own for own in shared if own.requires_grad}
    uncopied = {id(own): own for own in (*shared, *module.modules(), *(t for t in state if not t.requires_grad))}
    with _CopyingTensors() as copying:  # a cache of keys is an argument that the call changes
        own_args, own_kwargs = copy.deepcopy((args, kwargs), uncopied)
    leaves |= copying.leaves
    inputs = {place: leaves[id(tensor)] for place, tensor in enumerate(given) if id(tensor) in leaves}
    parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    devices = {tensor.device for tensor in (*given, *module.parameters())}
    # These hooks replace those of activation checkpointing, which counts the tensors that are saved.
    own_saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with random_state_kept(devices) as has_drawn, state_kept(module, args, kwargs) as before, own_saving:
        # A result may be a buffer, whose values are about to be put back.
        outputs = [tensor.clone() for tensor in tensors_in(forward(*own_args, **own_kwargs))]
        return SideRun(inputs, parameters, outputs, has_drawn(), keep(state_of(module, own_args, own_kwargs), before))


class CountingCalls(TorchDispatchMode):
    """Sums up the kernels that run, for the limit on the error that their rounding explains."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._dtypes = 0, set[Dtype]()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and (floats := [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]):
            self._count += 1
            self._dtypes.update(filter(None, (find_dtype(str(tensor.dtype)) for tensor in floats)))
            if may_use_tf32(func.__name__, floats[0].device):
                self._dtypes.add(DTYPES["float16"])  # it has as many bits of fraction
        return result

    @property
    def inner(self) -> InnerCalls:
        return InnerCalls(self._count, reduce(coarser, self._dtypes) if self._dtypes else None)


@contextmanager
def random_state_kept(devices: set[torch.device]) -> Iterator[Callable[[], bool]]:
    """Put the generators back afterwards. Yield a function that says whether any has drawn so far."""

    def has_drawn() -> bool:
        return not all(map(torch.equal, before, random_states(devices)))

    before = random_states(devices)
    try:
        yield has_drawn
    finally:
        torch.set_rng_state(before[0])
        for (device, backend), state in zip(_backends(devices).items(), before[1:], strict=True):
            backend.set_rng_state(state, device)


def random_states(devices: set[torch.device]) -> list[torch.Tensor]:
    """Return the state of the CPU's generator, and then those of the other devices."""
    return [torch.get_rng_state(), *(backend.get_rng_state(device) for device, backend in _backends(devices).items())]


def _backends(devices: set[torch.device]) -> dict[torch.device, Any]:
    return {device: getattr(torch, device.type) for device in devices if device.type not in ("cpu", "meta")}


class _CopyingTensors(TorchFunctionMode):
    """Lets `deepcopy` copy tensors that lie within a graph, which it refuses to do."""

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        leaf = args[0].detach()
        if args[0].requires_grad:
            self.leaves[id(args[0])] = leaf.requires_grad_()
        return leaf.clone()  # the call may work in place


def may_use_tf32(kernel: str, device: torch.device) -> bool:
    kind = "conv" if "conv" in kernel else "matmul" if "mm" in kernel or "matmul" in kernel else None
    if kind is None or device.type == "cpu":
        return False
    settings = {}
    for path in TF32_SWITCHES[kind]:
        with suppress(AttributeError, RuntimeError):  # there is no such device, or it was set in the newer way
            settings[path.removeprefix("backends.")] = operator.attrgetter(path)(torch)
    settings["cuda.matmul.fp32_precision"] = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return kind in tf32_kinds(settings)
