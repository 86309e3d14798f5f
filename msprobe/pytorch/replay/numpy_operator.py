"""An operator's NumPy reference as a PyTorch function in float64, with its backward."""

from typing import Any

import numpy as np
import torch

from msprobe.operators import references
from msprobe.operators.arguments import argument_at
from msprobe.operators.references.reference import NotComputable
from msprobe.operators.table import find_operator
from msprobe.pytorch.record.values import map_leaves, tensors_in


class NumpyOperator:
    """Gives one float64 tensor for each of the recorded `shapes`, with NaN wherever the reference says nothing."""

    def __init__(self, operator: str, shapes: list[list[int]]) -> None:
        self._operator, self._shapes = operator, shapes
        self.reference = references.load(find_operator(operator))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = self.by_name(args, kwargs)
        return _Differentiable.apply(self, named, *tensors_in(named))  # type: ignore[no-untyped-call]

    def by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        given = [*enumerate(args), *kwargs.items()]
        names = [argument_at(self._operator, f"input.{key}", ()) or f"argument {key}" for key, _ in given]
        return {name: value for name, (_, value) in zip(names, given, strict=True)}

    def results(self, named: dict[str, Any]) -> list[torch.Tensor]:
        computed = self.reference.forward(**as_numpy(named))
        arrays = dict(enumerate(computed if isinstance(computed, tuple) else [computed]))
        for place in find_operator(self._operator).meaningless:
            arrays.pop(place, None)
        return [_as_tensor(arrays.get(place), shape) for place, shape in enumerate(self._shapes)]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: NumpyOperator, named: dict[str, Any], *_tensors: torch.Tensor) -> Any:
        first, *rest = operator.results(named)
        ctx.operator, ctx.named, ctx.result = operator, named, as_numpy(first)
        ctx.mark_non_differentiable(*rest)
        return first, *rest

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_others: torch.Tensor) -> Any:
        if (backward := ctx.operator.reference.backward) is None:
            raise NotComputable("its NumPy reference has no backward")
        found = backward(as_numpy(gradient), ctx.result, **as_numpy(ctx.named))
        gradients = [
            _as_tensor(found[name], list(tensor.shape)) if name in found else None
            for name, value in ctx.named.items()
            for tensor in tensors_in(value)
        ]
        return None, None, *gradients


def as_numpy(value: Any) -> Any:
    """Give arguments the form that references take."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            wide = (
                torch.float64 if leaf.is_floating_point() else leaf.dtype if leaf.dtype is torch.bool else torch.int64
            )
            return leaf.detach().to(wide).numpy()
        # The float64 run has widened the dtype that the call asks for. A reference only needs to know its kind.
        return str(torch.float32 if leaf is torch.float64 else leaf) if isinstance(leaf, torch.dtype) else leaf

    return map_leaves(value, convert)


def _as_tensor(array: Any, shape: list[int]) -> torch.Tensor:
    if array is None:
        return torch.from_numpy(np.full(shape, np.nan))
    if [size for size in np.shape(array) if size != 1] != [size for size in shape if size != 1]:
        raise NotComputable(f"the reference gives the shape {list(np.shape(array))}, and the dump has {shape}")
    return torch.from_numpy(np.array(array, np.float64).reshape(shape))
