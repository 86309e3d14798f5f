"""Changing each result by an error of the size of a dtype's rounding, so that the bench's machine can record a control.

This is the one part of the recorder that changes the run.
"""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from msprobe.config.config_json import schema
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of
from msprobe.pytorch.record.observer import Observer
from msprobe.pytorch.record.storages import address_of, storage_of
from msprobe.pytorch.record.values import tensors_in

# These give elements of their inputs, whole numbers, or values that do not depend on the inputs' precision.
_EXACT = frozenset(
    {Family.MOVE, Family.LOOKUP, Family.SELECTION, Family.STEP, Family.COUNT, Family.KINK}
    | {Family.RANDOM, Family.UNINITIALIZED}
)
# The same, for kernels that only the dispatcher calls, so that the operator table does not have them.
_EXACT_KERNELS = frozenset(
    {"_to_copy", "slice_backward", "select_backward", "threshold_backward", "constant_pad_nd"}
    | {"max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
)
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional")  # their results may not have arrived yet
_JITTERED_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_WITH_WEIGHTS = 2**0.5  # a run in a narrow dtype also rounds its weights, which adds as much again
_MIXERS = 0x2C1B3C6D, 0x297A2D39  # odd, with their bits well spread, and within int32


class Jitter(TorchDispatchMode):
    """Jitters the results that descend from a parameter, forward and backward.

    Other results, such as masks and the angles of positions, are ones that a model keeps exact or in float32.
    """

    def __init__(self, settings: schema.Jitter, observer: Observer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._seed, self._observer = getattr(torch, settings.dtype), settings.seed, observer
        # A weak reference frees the memory, and keeps its address from being used again.
        self._descendants: dict[int, tuple[StorageWeakRef, bool]] = {}  # with whether a call made it
        self._prune_at = 1024

    def join(self) -> None:
        """Enter the stack below all other modes, so that those can come and go in any order."""
        _push_all([self, *(mode for mode in _pop_all() if mode is not self)])

    def leave(self) -> None:
        _push_all([mode for mode in _pop_all() if mode is not self])

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # or the recorder would take this for calls of the model
            result = func(*args, **(kwargs or {}))
            if func.namespace not in _COLLECTIVE_NAMESPACES:
                inputs, results = list(tensors_in([args, kwargs])), list(tensors_in(result))
                self._observer.run(self._jitter_results, func, inputs, results)
        return result

    def _jitter_results(self, operator: Any, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        if _takes_only_a_shape(operator) or not any(
            self._descends(each) for each in inputs if each.is_floating_point()
        ):
            return
        given = {address_of(tensor) for tensor in inputs}
        for tensor in results:
            storage = storage_of(tensor) if type(tensor) is torch.Tensor and tensor.dtype in _JITTERED_DTYPES else None
            if storage is None or not tensor.numel() or tensor.is_meta:
                continue
            if storage._cdata not in given:
                self._note_descendant(storage, is_result=True)
            elif not operator._schema.is_mutable:  # a view, such as the transpose of a weight
                self._note_descendant(storage, is_result=False)
                continue
            # In place, only an earlier result is jittered: weights and an optimizer's state are left alone.
            if _rounds(operator) and storage._cdata in self._descendants and self._descendants[storage._cdata][1]:
                _jitter(tensor, self._dtype, self._seed)

    def _descends(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor.requires_grad or address_of(tensor) in self._descendants

    def _note_descendant(self, storage: torch.UntypedStorage, is_result: bool) -> None:
        if storage._cdata not in self._descendants:
            self._descendants[storage._cdata] = StorageWeakRef(storage), is_result  # type: ignore[no-untyped-call]
        if len(self._descendants) > self._prune_at:
            for key, (reference, _) in list(self._descendants.items()):
                if reference.expired():  # type: ignore[no-untyped-call]
                    del self._descendants[key]
            self._prune_at = 1024 + 2 * len(self._descendants)


def _jitter(tensor: torch.Tensor, dtype: torch.dtype, seed: int) -> None:
    """Move each element by about what rounding to `dtype` takes. Masks and what is not finite stay as they are.

    Like rounding, the error is a function of the value. Replicas and a checkpoint's second run therefore agree, and no
    generator's state is used.
    """
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    bits = wide.float().contiguous().view(torch.int32) ^ seed
    for mixer in _MIXERS:
        bits = (bits ^ (bits >> 15)) * mixer
    chance = bits.to(wide.dtype) / 2**31  # even between -1 and 1
    most = wide.abs() * (torch.finfo(dtype).eps / 2)
    # A value that `dtype` holds exactly must stay: the gradient of a saturated tanh or sigmoid is 0 only at 1.
    if torch.finfo(tensor.dtype).eps < torch.finfo(dtype).eps:
        error = torch.minimum((wide.to(dtype) - wide).abs(), most) * chance.sign() * _WITH_WEIGHTS
    else:  # it has been rounded already, and can only move to a neighbour
        error = most * chance * (wide.abs() != 1)
    moved = (wide + error).to(tensor.dtype)
    tensor.copy_(torch.where((wide > MASK_CEILING) & moved.isfinite(), moved, tensor))


@cache
def _rounds(operator: Any) -> bool:
    name = _name_of(operator)
    families = {family_of(f"Torch.{each}") for each in (name, name.removesuffix("_backward"))}
    return families.isdisjoint(_EXACT) and name not in _EXACT_KERNELS


@cache
def _takes_only_a_shape(operator: Any) -> bool:
    name = _name_of(operator)
    return name.endswith("_like") or name.startswith("new_")


def _name_of(operator: Any) -> str:
    return str(operator._schema.name).rpartition("::")[2]


def _pop_all() -> list[Any]:
    """Empty the stack of modes, and return them, bottom first."""
    return [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())][::-1]


def _push_all(modes: list[Any]) -> None:
    for mode in modes:
        _push_mode(mode)
