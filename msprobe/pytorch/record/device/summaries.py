"""Choosing how a device tensor is summarised. The ways give the same numbers, up to the rounding of their sums."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from msprobe.core.statistics.sketch import TensorStatistics
from msprobe.pytorch.record.device import backends, fused, reduction, row_reduction
from msprobe.pytorch.record.device.piecewise import copy_to_host
from msprobe.pytorch.record.device.transfers import Transfers
from msprobe.pytorch.record.host_statistics import statistics_on_host
from msprobe.pytorch.record.row_sums import RowSums, row_sums_on_host
from msprobe.pytorch.record.storages import address_of, version_of

log = logging.getLogger("msprobe")

SMALL = 1 << 17  # elements. The host scans so many in about the time that it takes to launch a reduction
_MAX_STORAGES = 8192
Deliver = Callable[[TensorStatistics], None]


class _Known(NamedTuple):
    version: int
    probe: bytes  # 64 of its elements
    statistics: TensorStatistics
    was_reduced: bool  # or else float32 could not sum it, and the host did
    row_sums: dict[Hashable, RowSums]  # by shape and kept axes


class DeviceSummaries:
    """Its caller switches torch function and dispatch modes off."""

    def __init__(self) -> None:
        self.sees_all_writes: Callable[[], bool] = lambda: False  # only then may a summary be used again
        self.transfers = Transfers()
        # A weak reference keeps no tensor memory, yet no other storage can get the address while it exists.
        self._known: dict[int, tuple[StorageWeakRef, dict[Hashable, _Known]]] = {}

    def summarize(self, tensor: torch.Tensor, deliver: Deliver, rows: RowSums | None) -> None:
        """Deliver the statistics and any row sums, now or from `transfers`.

        Raises `RuntimeError` if the tensor cannot be read at all.
        """
        tensor = tensor.detach()
        try:
            if not backends.has_private_format(tensor):
                self._summarize_on_device(tensor, deliver, rows)
                return
        except RuntimeError:  # a kernel refuses the dtype, or the device has no memory to spare
            log.debug("a tensor is summarised on the host", exc_info=True)
        _summarize_on_host(copy_to_host(tensor), deliver, rows)

    def forget(self, written: Iterable[torch.Tensor]) -> None:
        """Drop the summaries of all tensors that share memory with these."""
        for tensor in written if self._known else ():
            if (address := address_of(tensor)) is not None:
                self._known.pop(address, None)

    def forget_all(self) -> None:
        self._known.clear()

    def _summarize_on_device(self, tensor: torch.Tensor, deliver: Deliver, rows: RowSums | None) -> None:
        device = tensor.device
        if tensor.numel() <= SMALL or (rows and rows.kept == tensor.ndim):  # its elements go to the host anyway
            self.transfers.add(
                device,
                tensor.dtype,
                tensor.shape,
                lambda slot: slot.copy_(tensor),
                lambda host: _summarize_on_host(host, deliver, rows),
            )
        elif fused.can_summarize(tensor):
            elements, dtype = tensor.numel(), tensor.dtype  # the receiver must not keep the tensor alive
            self.transfers.add(
                device,
                torch.float64,
                (fused.RESULT_SIZE,),
                lambda slot: fused.launch(tensor, slot),
                lambda host: deliver(fused.read(host, elements, dtype)),
            )
            if rows:
                self._launch_row_sums(tensor, rows)
        elif tensor.is_complex() or tensor.is_neg():
            _summarize_on_host(copy_to_host(tensor), deliver, rows)
        else:
            deliver(self._reuse_or_reduce(tensor, rows))

    def _launch_row_sums(self, tensor: torch.Tensor, rows: RowSums) -> None:
        count, columns = math.prod(tensor.shape[: rows.kept]), math.prod(tensor.shape[rows.kept :])
        self.transfers.add(
            tensor.device,
            torch.float32,
            (row_reduction.result_size(tensor.shape, rows.kept),),
            lambda slot: row_reduction.launch(tensor, rows.kept, slot),
            lambda host: rows.deliver(row_reduction.read(host, count, columns)),
        )

    def _reuse_or_reduce(self, tensor: torch.Tensor, rows: RowSums | None) -> TensorStatistics:
        """Summarise a large tensor, unless it is unchanged since its last summary. Most are read several times."""
        offsets = reduction.sample_offsets(tensor, tensor.shape, (tensor.numel(),))
        version = version_of(tensor)
        order = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        views, key = self._views_of(tensor), (tensor.storage_offset(), tensor.dtype, order)
        known, host = views.get(key), None
        if known and known.version == version and self.sees_all_writes():
            sample, probe = _sample_and_probe(reduction.launch_gather(tensor, offsets).cpu())
            # A kernel outside PyTorch writes without a trace. If it writes most of the tensor, the probe shows that.
            known = known if probe == known.probe else None
        else:
            known = None
        if known is None:
            statistics, gathered = _reduce(tensor, offsets)
            sample, probe = _sample_and_probe(gathered)
            statistics = statistics or statistics_on_host(host := copy_to_host(tensor))
            known = views[key] = _Known(version, probe, statistics, host is None, {})
        if rows:
            self._reuse_or_sum_rows(tensor, rows, known, host)
        return known.statistics._replace(sample=sample)

    def _reuse_or_sum_rows(self, tensor: torch.Tensor, rows: RowSums, known: _Known, host: torch.Tensor | None) -> None:
        """Deliver the row sums of a summarised tensor. `host` is its copy, if one has just been made."""
        if earlier := known.row_sums.get((tensor.shape, rows.kept)):
            earlier.share_with(rows)
            return
        if known.was_reduced:
            self._launch_row_sums(tensor, rows)
        else:
            rows.deliver(row_sums_on_host(copy_to_host(tensor) if host is None else host, rows.kept))
        known.row_sums[tensor.shape, rows.kept] = rows

    def _views_of(self, tensor: torch.Tensor) -> dict[Hashable, _Known]:
        storage = tensor.untyped_storage()
        if len(self._known) >= _MAX_STORAGES:
            self._known.clear()
        return self._known.setdefault(storage._cdata, (StorageWeakRef(storage), {}))[1]  # type: ignore[no-untyped-call]


def _reduce(tensor: torch.Tensor, offsets: torch.Tensor) -> tuple[TensorStatistics | None, torch.Tensor]:
    """Return the statistics, or None if the device's sums cannot give them, and the elements at `offsets`."""
    if not reduction.can_reduce(tensor.dtype):
        return None, reduction.launch_gather(tensor, offsets).cpu()
    spare = len(offsets) * tensor.element_size() // 4  # the elements come in the same copy as the sums
    results = reduction.launch_sums(tensor, spare)
    reduction.launch_gather(tensor, offsets, out=results[-spare:])
    host = results.cpu()
    return reduction.read_sums(host[:-spare], tensor.numel()), host[-spare:]


def _sample_and_probe(gathered: torch.Tensor) -> tuple[bytes, bytes]:
    content = gathered.numpy().tobytes()
    return content[: len(content) // 2], content[len(content) // 2 :]


def _summarize_on_host(host: torch.Tensor, deliver: Deliver, rows: RowSums | None) -> None:
    deliver(statistics_on_host(host))
    if rows:
        rows.deliver(row_sums_on_host(host, rows.kept))
