"""The form of an operator's reference, and how its functions get their arguments."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cache, wraps
from typing import Any, NamedTuple

from msprobe.core.statistics.numpy_kernel import Array

RESULT = "result"  # among `Axes`, the key of the first result
Axes = Mapping[str, tuple[Hashable | None, ...]]
Gradients = dict[str, Array]


class NotComputable(Exception):
    """The reference does not cover these arguments."""


class Reference(NamedTuple):
    """What an operator computes.

    Each function takes the call's arguments by the names in the operator's entry, and has PyTorch's defaults. Float
    tensors come as float64 arrays, other tensors as int64 or bool, and lists of tensors as lists.
    """

    # The results in their order. None stands for one that it does not compute, and NaN for an element that may hold
    # anything. An elementwise one must also work on samples, where all tensors are flat and of one length.
    forward: Callable[..., Array | tuple[Array | None, ...]]
    # Takes `gradient` and `result`, both of the first result and as recorded, ahead of the arguments. Returns each
    # input's gradient by name. An elementwise one leaves them in the result's shape, unsummed over broadcast axes.
    backward: Callable[..., Mapping[str, Array]] | None = None
    # Takes the arguments, of whose tensors it may use only `shape` and `ndim`. Gives a label to each axis of each
    # tensor and of `RESULT`, as in `einsum`. Axes of one label can be cut down to the same indices, and the result is
    # then that part of the whole result. An axis labelled None, and any tensor that is not listed, stays whole.
    axes: Callable[..., Axes] | None = None
    # Whether a correct kernel may round values on its way to the result's dtype, which is then as if its inputs had
    # been rounded once more. That holds for products and attention, and is assumed of every backward.
    rounds_inside: bool = False
    # For a selection, which result holds indices, and a function of the arguments that gives the scores and their axis.
    ranking: tuple[int, Callable[..., tuple[Any, int]]] | None = None


def require(is_covered: object, what: str) -> None:
    """Raise `NotComputable`, naming `what`, unless the reference covers it."""
    if not is_covered:
        raise NotComputable(f"the reference does not cover {what}")


def is_tensor(value: object) -> bool:
    """Say whether this is an array, or what stands for one where only its shape is known."""
    return hasattr(value, "shape")


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a function with those of the arguments that it names, or with all if it takes `**`."""
    names = _parameter_names(function)
    return function(**(arguments if names is None else {name: arguments[name] for name in names if name in arguments}))


def followed_by(first: Callable[..., Any], second: Callable[[Any], Any]) -> Callable[..., Any]:
    """Chain two functions into one that has the parameters and the defaults of the first."""

    @wraps(first)
    def both(**arguments: Any) -> Any:
        return second(first(**arguments))

    return both


@cache
def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...] | None:
    parameters = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else tuple(parameters)
