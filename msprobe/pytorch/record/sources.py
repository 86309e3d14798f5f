"""Where each tensor's values came from, followed by storage through views and in-place writes."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe.dump.model import UNINITIALIZED
from msprobe.pytorch.record.storages import address_of, local_part, storage_of, version_of

_FIRST_SWEEP = 4096  # storages


@dataclass(slots=True)
class _Region:
    """A storage, or the part of one that holds one parameter among many."""

    source: str | None  # None after a write that has no row
    version: int
    start: int = 0  # in bytes


class Sources:
    """The sources of one step. Its caller switches torch function and dispatch modes off."""

    def __init__(self, after_unrecorded_write: Callable[[Iterable[torch.Tensor]], None]) -> None:
        self._after_unrecorded_write = after_unrecorded_write
        # A weak reference keeps no tensor memory, yet no other storage can get the address while it exists.
        self._storages: dict[int, tuple[StorageWeakRef, list[_Region]]] = {}
        self._next_sweep = _FIRST_SWEEP

    def name_weights(self, model: nn.Module, prefix: str) -> None:
        """Make the names of a model's parameters and buffers their sources, unless they have one in this step."""
        named = chain(
            ((f"parameter:{prefix}{name}", tensor) for name, tensor in model.named_parameters()),
            ((f"buffer:{prefix}{name}", tensor) for name, tensor in model.named_buffers()),
        )
        for source, whole in named:
            tensor = local_part(whole)
            if (storage := storage_of(tensor)) is None:
                continue
            region = _Region(source, version_of(tensor), _start_of(tensor))
            if (known := self._storages.get(storage._cdata)) is None:
                self._add(storage, region)
            elif all(other.start != region.start for other in known[1]):  # Megatron and FSDP keep many in one storage
                bisect.insort(known[1], region, key=lambda other: other.start)

    def read(self, tensor: torch.Tensor, row: str) -> str:
        """Return the source of a tensor that `row` shows. A tensor that has none gets that row."""
        local = local_part(tensor)
        if (storage := storage_of(local)) is None:
            return _first_source(tensor, row)
        version = version_of(local)
        if (known := self._storages.get(storage._cdata)) is None:
            source = _first_source(tensor, row)
            self._add(storage, _Region(source, version))
            return source
        regions = known[1]
        region = regions[0] if len(regions) == 1 else regions[_index_at(regions, _start_of(local))]
        # A higher version shows a write that no hook saw. A lower one is that of `.data`, which counts by itself.
        if region.source is None or version > region.version:
            region.source, region.version = row, max(version, region.version)
        if region.source == UNINITIALIZED and _is_parameter(tensor):  # FSDP has gathered it, by calls without a record
            region.source = _first_source(tensor, row)
        return region.source

    def write(self, tensor: torch.Tensor, source: str | None, is_scattered: bool = False) -> str | None:
        """Give a tensor's memory a new source, or none. Return the source of the part that was not written, if any.

        `is_scattered` says that only some of the tensor's own elements were written.
        """
        tensor = local_part(tensor)
        if (storage := storage_of(tensor)) is None:
            return None
        if (known := self._storages.get(storage._cdata)) is None:
            self._add(storage, _Region(source, version_of(tensor)))
            return None
        regions, size = known[1], tensor.numel() * tensor.element_size()
        touched = list(_touched(regions, tensor))
        is_partial = is_scattered or (len(regions) == 1 and size < storage.nbytes())
        kept = touched[0].source if is_partial else None
        for region in touched:
            region.source, region.version = source, max(version_of(tensor), region.version)
        return kept

    def end(self, tensors: Iterable[torch.Tensor]) -> None:
        """End the sources of tensors that a call without a record has written."""
        for tensor in tensors:
            self.write(tensor, None)
            self._after_unrecorded_write([tensor])

    def keep(self, tensor: torch.Tensor) -> None:
        """Keep the source of a tensor whose shape has changed in place, which PyTorch counts as a write."""
        if region := self._region(tensor):
            region.version = max(version_of(local_part(tensor)), region.version)

    def peek(self, tensor: torch.Tensor) -> str | None:
        region = self._region(tensor)
        return region.source if region else None

    def _region(self, tensor: torch.Tensor) -> _Region | None:
        tensor = local_part(tensor)
        known = self._storages.get(address_of(tensor) or 0)
        return next(_touched(known[1], tensor)) if known else None

    def _add(self, storage: torch.UntypedStorage, region: _Region) -> None:
        if len(self._storages) >= self._next_sweep:
            for address, (reference, _) in list(self._storages.items()):
                if reference.expired():  # type: ignore[no-untyped-call]
                    self._storages.pop(address, None)
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(self._storages))
        self._storages[storage._cdata] = StorageWeakRef(storage), [region]  # type: ignore[no-untyped-call]


def _first_source(tensor: torch.Tensor, row: str) -> str:
    return f"parameter:{row}" if _is_parameter(tensor) else row


def _is_parameter(tensor: torch.Tensor) -> bool:
    base = tensor._base
    owner = tensor if base is None or type(tensor) is not torch.Tensor else base
    return type(owner) is not torch.Tensor and isinstance(owner, nn.Parameter)  # the second test is slow


def _start_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_nested else int(tensor.storage_offset()) * tensor.element_size()


def _index_at(regions: list[_Region], position: int) -> int:
    return max(bisect.bisect_right(regions, position, key=lambda region: region.start) - 1, 0)


def _touched(regions: list[_Region], tensor: torch.Tensor) -> Iterator[_Region]:
    if len(regions) == 1:
        return iter(regions)
    start = _start_of(tensor)
    last = start + max(tensor.numel() * tensor.element_size() - 1, 0)
    return iter(regions[_index_at(regions, start) : _index_at(regions, last) + 1])
