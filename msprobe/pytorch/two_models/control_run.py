"""Making the bench round as a narrower model does, to measure how far that alone moves each tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe.diagnosis.tolerances import UNSEEN_STEPS
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of
from msprobe.pytorch.record.storages import address_of
from msprobe.pytorch.record.values import map_leaves, tensors_in
from msprobe.pytorch.two_models.casts import cast, epsilon_of
from msprobe.pytorch.two_models.kept_state import ModeBesideCompiler, written_arguments
from msprobe.pytorch.two_models.nests import is_plain

_COPYING = (Family.MOVE, Family.RANDOM, Family.UNINITIALIZED)
_CHOOSING = (Family.STEP, Family.SELECTION, Family.COUNT, Family.LOOKUP)  # these round nothing inside
_TIPPING = (Family.STEP, Family.SELECTION, Family.COUNT)


class RoundingOperands(ModeBesideCompiler):
    """Rounds what each kernel reads to `dtype`, and moves it at random by as much again.

    The second stands for the roundings inside a kernel: fused attention has none where eager attention has many.

    Tables that come from buffers and integers alone, such as the angles of positions, keep their own precision. A
    model that computes them in a narrow dtype has a fault, which the control must not excuse.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, seed: int = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._generator = dtype, torch.Generator().manual_seed(seed)
        self.has_choices = False  # whether a kernel chose by float values, so that rounding can tip a tie
        self._precise: dict[int | None, StorageWeakRef] = {}  # the reference keeps an address from being used again
        self._buffers = set(map(address_of, model.buffers()))  # batch norm writes them, though its schema hides that
        self._note(list(model.buffers()), is_precise=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "is_view", True):
            return func(*args, **kwargs)
        floats = [tensor for tensor in tensors_in([args, kwargs]) if tensor.is_floating_point()]
        is_precise = all(address_of(tensor) in self._precise for tensor in floats)
        if (family := _family_of_kernel(func)) not in _COPYING:
            self.has_choices |= family in _TIPPING and not is_precise
            written = set(map(id, written_arguments(func, args, kwargs)))
            args, kwargs = map_leaves(
                (args, kwargs), lambda own: own if id(own) in written else self._rounded(own, family)
            )
        result = func(*args, **kwargs)
        results = tensors_in(result)
        self._note(results[:1], is_precise)
        if "backward" not in func.__name__:  # a norm's statistics and attention's log-sum-exp stay in float32
            self._note(results[1:], is_precise=True)
        return result

    def _rounded(self, value: Any, family: Family) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point() and is_plain(value)):
            return value
        # A copy of an expanded tensor would have other strides.
        if value.element_size() == 1 or 0 in value.stride() or address_of(value) in self._buffers:
            return value
        if address_of(value) in self._precise:  # an index may be cut from it, so only angles are moved
            return self._moved(value, value.dtype) if family is Family.PERIODIC else value
        dtype = max(value.dtype, self._dtype, key=epsilon_of)
        if dtype is not value.dtype:
            value = cast(cast(value, value.device, dtype), value.device, value.dtype)
        return value if family in _CHOOSING else self._moved(value, dtype)

    def _moved(self, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # In float32 the order of a sum matters as much as the rounding of its terms.
        size = epsilon_of(dtype) * (UNSEEN_STEPS if torch.finfo(dtype).bits >= 32 else 1)
        factors = torch.empty(value.shape, dtype=torch.promote_types(value.dtype, torch.float32), device="cpu")
        factors.uniform_(1 - size / 2, 1 + size / 2, generator=self._generator)
        moved = torch.empty_like(value).copy_(value * factors.to(value.device))
        return moved.where(moved.isfinite() & (value != 1), value)  # masks hold ones, and the lowest value

    def _note(self, tensors: list[torch.Tensor], is_precise: bool) -> None:
        for tensor in filter(is_plain, tensors):
            if is_precise:
                self._precise[address_of(tensor)] = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
            else:
                self._precise.pop(address_of(tensor), None)


@contextmanager
def attention_unfused() -> Iterator[None]:
    """Make PyTorch's attention run as separate kernels, so that its scores are rounded as eager attention's are."""
    switches = torch.backends.cuda  # they hold for the CPU too
    kinds = [kind for kind in ("flash", "mem_efficient", "cudnn", "math") if hasattr(switches, f"enable_{kind}_sdp")]
    before = {kind: getattr(switches, f"{kind}_sdp_enabled")() for kind in kinds}
    try:
        for kind in kinds:
            getattr(switches, f"enable_{kind}_sdp")(kind == "math")
        yield
    finally:
        for kind, was_on in before.items():
            getattr(switches, f"enable_{kind}_sdp")(was_on)


@cache
def _family_of_kernel(kernel: Any) -> Family:
    name = kernel._schema.name.rpartition("::")[2]
    is_copy = name in ("_to_copy", "_unsafe_view", "_local_scalar_dense") or name.endswith("_like")
    # A custom kernel may write an argument without saying so, and must then get the argument itself.
    return Family.MOVE if is_copy or kernel.namespace != "aten" else family_of(f"Torch.{name}")
