"""The gradients that a fused backward adds straight into `parameter.main_grad`, as Megatron's linear layers do.

Autograd then carries a placeholder of unwritten memory, or nothing. The gradient is what `main_grad` has gained.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from msprobe.pytorch.record.observer import Observer

Gradient = torch.Tensor | None
FLAG = "grad_added_to_main_grad"  # the attribute that a fused backward sets on its parameter
_MAX_EPSILONS = 4  # of a tensor's dtype: so much rounding is within what a comparison allows any result


class _Gain(NamedTuple):
    values: torch.Tensor
    noise: float  # as a norm: the rounding of the running sum, which the subtraction cannot undo

    def as_recorded(self, parameter: torch.Tensor) -> torch.Tensor:
        """Return the values in a dtype that claims no more precision than they have, or a tensor without values."""
        allowed = _MAX_EPSILONS * _norm(self.values)
        is_zero = not allowed and self.values.element_size() >= 4  # as for an expert that has got no token
        # NaN fails these comparisons, and is recorded as it is.
        if is_zero or not self.noise > allowed * max(_epsilon(parameter.dtype), _epsilon(self.values.dtype)):
            return self.values
        if self.noise <= allowed * _epsilon(torch.bfloat16):
            return self.values.bfloat16()
        return torch.empty_like(self.values, device="meta")


class MainGradients:
    def __init__(self, observer: "Observer") -> None:
        self._observer = observer
        # By the id of each parameter, until its gradient has been accumulated:
        self._latest: dict[int, torch.Tensor] = {}  # what the latest backward function has added
        self._totals: dict[int, _Gain] = {}  # what all have, for a weight that is used several times

    def backward_wrapper(self, apply: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the method by which autograd runs the backward of every `torch.autograd.Function`."""

        @wraps(apply)
        def apply_and_measure(node: Any, *gradients: Any) -> Any:
            parameters = _parameters_with_main_grad(node)
            before = parameters and self._observer.run(_copy_main_grads, parameters)
            returned = apply(node, *gradients)
            if before:
                self._observer.run(self._measure, node, parameters, before, returned)
            return returned

        return apply_and_measure

    def of_node(self, node_parameters: dict[int, int], leaving: Sequence[Gradient]) -> list[Gradient]:
        """Return a backward function's results, with true gradients for placeholders. See `parameter_ids`."""
        return [self._latest.get(node_parameters.get(index, 0), given) for index, given in enumerate(leaving)]

    def of_parameter(self, parameter: torch.Tensor | None, arrived: Gradient) -> Gradient:
        """Return the gradient that this backward pass gives a parameter, where autograd has delivered `arrived`."""
        if parameter is None or (gain := self._totals.get(id(parameter))) is None:
            return arrived
        if arrived is not None and autograd_has_a_share(parameter):
            gain = gain._replace(values=gain.values + arrived)
        return gain.as_recorded(parameter)

    def _measure(
        self, node: Any, parameters: dict[int, torch.Tensor], before: dict[int, torch.Tensor], returned: Any
    ) -> None:
        for index, parameter in parameters.items():
            key, main_grad = id(parameter), parameter.main_grad.detach()  # type: ignore[attr-defined]
            self._latest.pop(key, None)
            if not is_flagged(parameter) and _returned_for(node, index, returned) is not None:
                continue
            noise = _epsilon(main_grad.dtype) * _norm(before[index])
            gain = _Gain(torch.sub(main_grad, before[index], out=before[index]).reshape(parameter.shape), noise)
            self._latest[key] = gain.as_recorded(parameter)
            if earlier := self._totals.get(key):
                self._totals[key] = _Gain(earlier.values + gain.values, earlier.noise + noise)
            else:
                self._totals[key] = gain
                self._release_after_accumulation(key, node.next_functions[index][0])

    def _release_after_accumulation(self, key: int, accumulator: Any) -> None:
        def release(*_: Any) -> None:
            self._latest.pop(key, None)
            self._totals.pop(key, None)
            handle.remove()

        handle = accumulator.register_prehook(release)  # it runs after the hooks on the parameter itself
        self._observer.after_backward(release)  # `autograd.grad` runs no accumulator


def parameter_ids(node: Any) -> dict[int, int]:
    """Return the ids of a node's parameters that have a `main_grad`, by their place among its gradients."""
    return {index: id(parameter) for index, parameter in _parameters_with_main_grad(node).items()}


def _parameters_with_main_grad(node: Any) -> dict[int, torch.Tensor]:
    leaves = ((index, getattr(target, "variable", None)) for index, (target, _) in enumerate(node.next_functions))
    return {index: leaf for index, leaf in leaves if leaf is not None and _has_main_grad(leaf)}


def _has_main_grad(parameter: torch.Tensor) -> bool:
    main_grad = getattr(parameter, "main_grad", None)
    with torch._C.DisableTorchFunction():
        return type(main_grad) is torch.Tensor and main_grad.numel() == parameter.numel()


def _copy_main_grads(parameters: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    return {index: parameter.main_grad.detach().clone() for index, parameter in parameters.items()}  # type: ignore[attr-defined]


def is_flagged(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, FLAG, False))


def autograd_has_a_share(parameter: torch.Tensor) -> bool:
    """Say whether what autograd delivers counts beside the gain of `main_grad`, or is unwritten memory.

    A tied weight has zeros for a placeholder, so that autograd's sum is the share of its other uses.
    """
    return getattr(parameter, "zero_out_wgrad", False) or not is_flagged(parameter)


def _returned_for(node: Any, index: int, returned: Any) -> object:
    """Return a backward function's result for one edge. It has a result for each argument, be that a tensor or not."""
    wanted = [place for place, is_needed in enumerate(node.needs_input_grad) if is_needed]
    place = wanted[sum(target is not None for target, _ in node.next_functions[:index])]
    return returned[place] if isinstance(returned, tuple | list) else returned


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps
