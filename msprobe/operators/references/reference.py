"""The form of an operator's reference."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from msprobe.core.statistics.numpy_kernel import Array

RESULT = "result"  # among `Axes`, the key of the first result
Axes = Mapping[str, tuple[Hashable | None, ...]]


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
