"""One run of a rebuilt call: on a device as it was recorded, or on the CPU in float64."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch.record.values import map_leaves, tensors_in
from msprobe.pytorch.replay.exact_calls import is_exact, with_rounded_bounds
from msprobe.pytorch.replay.rebuilt_arguments import RebuiltCall

CPU = torch.device("cpu")
_DEPEND_ON_THEIR_DTYPE = ("nantonum", "nextafter", "view", "frexp")


class Results(NamedTuple):
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]  # for each of the arguments' tensors that requires one
    arrivals: dict[int, int]  # which of the recorded gradients went into which output
    is_one_node: bool  # whether autograd sees the call as a single step
    backward_error: Exception | None = None


class RoundingNoise(TorchDispatchMode):
    """Adds the rounding noise of a narrow dtype to the inputs and to every step of a float64 run.

    A correct kernel may be off by as much as this moves the result, also where sums cancel or quotients blow up.
    """

    def __init__(self, epsilon: float, smallest: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._epsilon, self._smallest, self._generator = epsilon, smallest, torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._euclidean_dist.default:
            self._round_squares(result, *args)
        if not func.is_view and func.__name__.partition(".")[0] not in ("_unsafe_view", "_to_copy", "lift_fresh"):
            for tensor in tensors_in(result):
                if tensor.dtype in (torch.float64, torch.complex128) and tensor.layout is torch.strided:
                    step = self._epsilon + (self._smallest / tensor.abs()).clamp(max=0.5)
                    tensor.copy_(tensor * (1 + self._draw(tensor) * step))
        return result

    def _round_squares(self, distances: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
        """`cdist` of many points takes the root of x*x + y*y - 2*x*y, whose terms cancel for points that are close."""
        terms = x.square().sum(-1, keepdim=True) + y.square().sum(-1).unsqueeze(-2)
        distances.square_().add_(terms * self._draw(distances) * self._epsilon).abs_().sqrt_()

    def _draw(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.rand(tensor.shape, dtype=torch.float64, generator=self._generator) * 2 - 1


def run_on(call: RebuiltCall, device: torch.device, autocast: torch.dtype | None = None) -> Results:
    with torch.autocast(device.type, autocast) if autocast else nullcontext():
        leaves, outputs = _run_forward(call, device, lambda dtype: dtype)
    return _run_backward(call, leaves, outputs)


def run_in_float64(call: RebuiltCall, rounding: RoundingNoise | None = None) -> Results:
    widen = (lambda dtype: dtype) if call.name in _DEPEND_ON_THEIR_DTYPE else _widest
    with rounding if rounding and not is_exact(call) else nullcontext():
        leaves, outputs = _run_forward(with_rounded_bounds(call), CPU, widen)
    with rounding or nullcontext():
        return _run_backward(call, leaves, outputs)


def _match_gradients(outputs: list[torch.Tensor], call: RebuiltCall) -> dict[int, int]:
    """Map each output to its recorded gradient, in order and by size: a record may omit those that did not arrive."""
    arrivals: dict[int, int] = {}
    for place, output in enumerate(outputs):
        later = range(max(arrivals.values(), default=-1) + 1, len(call.gradients))
        fitting = (n for n in later if call.gradients[n].numel() == output.numel() and call.gradient_places[n] <= place)
        found = next(fitting, None)
        if output.requires_grad and found is not None:
            arrivals[place] = found
    return arrivals


def _run_forward(
    call: RebuiltCall, device: torch.device, widen: Callable[[torch.dtype], torch.dtype]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    leaves: list[torch.Tensor] = []

    def to_device(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            leaf = value.detach().to(device, widen(value.dtype)).requires_grad_(value.requires_grad)
            if value.requires_grad:
                leaves.append(leaf)
            return leaf.clone()  # the call may work in place
        return device if isinstance(value, torch.device) else widen(value) if isinstance(value, torch.dtype) else value

    args, kwargs = map_leaves((call.args, call.kwargs), to_device)
    with torch.device(device) if not tensors_in(args) else nullcontext():
        result = call.operator.function(*args, **kwargs)
    if isinstance(result, bool | int | float):
        return leaves, [torch.tensor(result, dtype=torch.float64 if isinstance(result, float) else None)]
    written = [tensors_in([args, kwargs])[place] for place in call.written]
    return leaves, tensors_in(args[:1] if result is None else result) + written


def _run_backward(call: RebuiltCall, leaves: list[torch.Tensor], outputs: list[torch.Tensor]) -> Results:
    results = [output.detach().cpu() for output in outputs]
    arrivals = _match_gradients(outputs, call)
    if not (arrivals and leaves):
        return Results(results, [], {}, False)
    roots = [outputs[place] for place in arrivals]
    feeding = (node for root in roots if root.grad_fn for node, _ in root.grad_fn.next_functions if node)
    is_one_node = all(type(node).__name__ == "CloneBackward0" for node in feeding)
    try:
        gradients = [call.gradients[index] for index in arrivals.values()]
        given = [own.to(root).reshape(root.shape).clone() for root, own in zip(roots, gradients, strict=True)]
        found = torch.autograd.grad(roots, leaves, given, allow_unused=True)
        return Results(results, [None if own is None else own.to_dense().cpu() for own in found], arrivals, is_one_node)
    except Exception as error:  # the forward still counts
        return Results(results, [], arrivals, is_one_node, error)


def _widest(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype
