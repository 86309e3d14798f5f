"""The JSON for one tensor, and the copy of it that goes into a file."""

import contextlib
import ctypes
import logging
import re
import sys
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, BinaryIO

import torch
from torch._C import _functorch

from msprobe.capture.step import PendingRecord, StoreRowSums
from msprobe.capture.tensor_files import Snapshot
from msprobe.capture.values import apply_slices, checksum, fill_in
from msprobe.config.config_json.schema import Slice
from msprobe.core.statistics import sketch
from msprobe.dump.write.journal import Encoded, encode_ahead
from msprobe.pytorch.record import host_statistics
from msprobe.pytorch.record.device import backends
from msprobe.pytorch.record.device.piecewise import copy_to_host
from msprobe.pytorch.record.device.summaries import DeviceSummaries
from msprobe.pytorch.record.layout.placements import describe_distribution
from msprobe.pytorch.record.row_sums import RowSums, kept_axes_of, row_sums_on_host
from msprobe.pytorch.record.storages import local_part

log = logging.getLogger("msprobe")

_MAX_KNOWN = 20_000  # about 40 MB
_MAX_DENSIFIED = 1 << 26  # elements of a sparse tensor, zeros included
_MAX_COPY_ON_DEVICE = 32 << 20  # bytes
_dtype_name = cache(str)  # PyTorch builds the text anew each time
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_NARROW_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16})
_PACKED_DTYPES = frozenset(  # PyTorch can hold them, and cannot convert them
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and re.fullmatch(r"bits.*|float4.*|u?int[1-7]", name)
)


class TensorDescriber:
    """Its caller switches torch function and dispatch modes off: no other tool is to see this work."""

    def __init__(self, summary_mode: str, defers_saving: bool) -> None:
        """Set up the describing of tensors. Set `defers_saving` if few of the kept tensors will be saved."""
        self.slices: Sequence[Slice] = ()
        self._summary_mode, self._defers_saving = summary_mode, defers_saving
        self._known: dict[Hashable, Encoded] = {}
        self._row_offsets: dict[Hashable, int] = {}
        self._distributions: dict[Hashable, dict[str, Any]] = {}
        self.meshes: dict[Any, None] = {}  # of the DTensors that were described
        self.on_device = DeviceSummaries()

    def tensor(self, tensor: torch.Tensor, row: str, record: PendingRecord) -> dict[str, Any] | Encoded:
        needs_copy = record.keep is not None or self._summary_mode != "statistics"
        if not needs_copy and not self.slices and (plain := self._describe_plain(tensor, row, record)):
            return plain
        leaf = self._describe_any(tensor, row, record, needs_copy)
        if local_part(tensor) is not tensor and not self.slices:
            try:
                leaf |= self._distribution(tensor)
            except (AttributeError, TypeError):  # another library's DTensor, whose values are worth having all the same
                log.debug("cannot place %s", row, exc_info=True)
        return leaf

    def _describe_any(self, tensor: torch.Tensor, row: str, record: PendingRecord, needs_copy: bool) -> dict[str, Any]:
        # A call that computes with the result of a functional collective waits for it in any case.
        may_wait = record.is_at_module_boundary or row.startswith((".input.", ".kwargs."), len(record.name))
        try:
            dense = readable(tensor, may_wait)
            if dense is not None:
                return self._describe_dense(tensor, apply_slices(dense.detach(), self.slices), row, record, needs_copy)
        except RuntimeError:  # the device refuses even to copy it, which is no reason to lose the other tensors
            log.debug("cannot read %s", row, exc_info=True)
        return _blank_leaf(
            tensor, [] if tensor.is_nested else [size if type(size) is int else 0 for size in tensor.shape]
        )

    def is_waiting(self) -> bool:
        return self.on_device.transfers.is_waiting()

    def fetch(self) -> None:
        # A copy would spoil a capture whose beginning was not seen. The tensors that wait then get no statistics.
        if self.is_waiting() and not backends.is_any_capturing():
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.on_device.transfers.send_all()

    def _describe_dense(
        self, tensor: torch.Tensor, dense: torch.Tensor, row: str, record: PendingRecord, needs_copy: bool
    ) -> dict[str, Any]:
        leaf = _blank_leaf(tensor, dense.shape)
        if needs_copy and not self._defers_saving:
            dense = copy_to_host(dense)
        store = record.store_row_sums
        kept = None if tensor.is_quantized else kept_axes_of(dense, row, record)
        if dense.numel() and dense.is_cpu:
            values = dense.resolve_neg().resolve_conj().contiguous()
            fill_leaf(leaf, dense.dtype, statistics := host_statistics.statistics_on_host(values))
            if store and kept is not None:
                leaf["row_sums"] = [self._row_sums_offset(values, kept, store, _content_key(statistics)), kept]
        elif dense.numel():
            rows = RowSums(kept, store, leaf) if store and kept is not None else None
            self.on_device.summarize(dense, partial(fill_leaf, leaf, dense.dtype), rows)
        if self._summary_mode != "statistics":
            leaf["md5"] = checksum(self._summary_mode, _bytes_of(dense))
        if record.keep:
            record.keep(leaf, row, partial(_snapshot, _copy_nearby(dense) if self._defers_saving else dense))
        return leaf

    def _describe_plain(self, tensor: torch.Tensor, row: str, record: PendingRecord) -> Encoded | None:
        """Describe an ordinary tensor in host memory, and return None for any other."""
        try:
            if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or tensor.is_nested or tensor.is_neg():
                return None
            if _functorch.is_functorch_wrapped_tensor(tensor) or not tensor.untyped_storage().nbytes():
                return None
            dense = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
            scan = host_statistics.scan_on_host(dense)
        except (RuntimeError, ValueError):  # it has no storage, or no elements
            return None
        if scan is None:
            return None
        encoded = self._encode_scan(tensor, dense, scan)
        if encoded and record.store_row_sums and (kept := kept_axes_of(dense, row, record)) is not None:
            content = None if host_statistics.has_nan_or_positive_inf(scan) else scan
            offset = self._row_sums_offset(dense, kept, record.store_row_sums, content)
            return Encoded(f'{encoded[:-1]},"row_sums":[{offset},{kept}]}}')
        return encoded

    def _encode_scan(self, tensor: torch.Tensor, dense: torch.Tensor, scan: bytes) -> Encoded | None:
        # Most tensors come several times, and writing their numbers out costs more than the scan. Only the scan can
        # tell that one is unchanged: fused optimizers and `.data` leave its version counter alone.
        kind = tuple(tensor.shape), tensor.dtype, tensor.requires_grad
        if known := self._known.get((scan, kind)):
            return known
        if tensor.dtype in _NARROW_FLOATS and (numbers := host_statistics.common_case_json(scan, tensor.numel())):
            encoded = Encoded(f"{_leaf_prefix(*kind)},{numbers}}}")
        elif statistics := host_statistics.statistics_of_scan(scan, dense):
            leaf = _blank_leaf(tensor, kind[0])
            fill_leaf(leaf, tensor.dtype, statistics)
            encoded = encode_ahead(leaf)
        else:
            return None
        if len(self._known) >= _MAX_KNOWN:
            self._known.clear()
        self._known[scan, kind] = encoded
        return encoded

    def _row_sums_offset(self, values: torch.Tensor, kept: int, store: StoreRowSums, content: Hashable | None) -> int:
        """Store a host tensor's row sums, unless those of the same `content` are known. None stands for any content."""
        key = content, values.shape, values.dtype, kept
        if content is None or (offset := self._row_offsets.get(key)) is None:
            if len(self._row_offsets) >= _MAX_KNOWN:
                self._row_offsets.clear()
            offset = self._row_offsets[key] = store(row_sums_on_host(values, kept))
        return offset

    def _distribution(self, tensor: Any) -> dict[str, Any]:
        key = tensor.device_mesh, tuple(tensor.placements), tensor.shape, local_part(tensor).shape
        if (known := self._distributions.get(key)) is None:
            known = self._distributions[key] = describe_distribution(tensor)
            self.meshes[tensor.device_mesh] = None
        return known


def _content_key(statistics: sketch.TensorStatistics) -> Hashable | None:
    """Return what tells a tensor from others of its shape, or None if it has elements whose places no sum shows."""
    if statistics.nan or statistics.positive_inf or statistics.low:
        return None
    return *statistics[:4], *statistics.buckets, *statistics.weighted, statistics.sample


@lru_cache(maxsize=4096)
def _leaf_prefix(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> str:
    """Return the JSON of a leaf without its numbers and its closing bracket."""
    leaf = {"type": "torch.Tensor", "dtype": str(dtype), "shape": shape, "requires_grad": requires_grad}
    return encode_ahead(leaf)[:-1]


def _blank_leaf(tensor: torch.Tensor, shape: Sequence[int]) -> dict[str, Any]:
    kind = "torch.Tensor" if local_part(tensor) is tensor else "torch.distributed.tensor.DTensor"
    return {
        "type": kind,
        "dtype": _dtype_name(tensor.dtype),
        "shape": shape,
        "Max": None,
        "Min": None,
        "Mean": None,
        "Norm": None,
        "requires_grad": tensor.requires_grad,
    }


def fill_leaf(leaf: dict[str, Any], dtype: torch.dtype, statistics: sketch.TensorStatistics) -> None:
    """Add the statistics of values of this dtype, which for a quantized tensor is not the leaf's."""
    element = float if dtype.is_floating_point or dtype.is_complex else bool if dtype is torch.bool else int
    if dtype.is_complex or leaf["dtype"] != _dtype_name(dtype):
        statistics = statistics._replace(sample=None)
    fill_in(leaf, statistics, element, is_wide=dtype in (torch.float64, torch.complex128))


def is_batched(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is inside `vmap` or its like, where it has no values of its own."""
    return _functorch.is_functorch_wrapped_tensor(tensor) or (
        # The older vmap, which vectorized Jacobians use. PyTorch 2.1 has no function that tells.
        not torch._C._has_storage(tensor) and "Batched" in torch._C._dispatch_key_set(tensor)
    )


def readable(tensor: torch.Tensor, may_wait: bool = False) -> torch.Tensor | None:
    """Return an ordinary tensor with the same values, or None if there are none to be read.

    The result of a functional collective has none until it has been waited for, which `may_wait` allows.
    """
    if is_batched(tensor):
        return None
    if type(tensor) not in _PLAIN_TYPES:
        if hasattr(tensor, "_local_tensor"):
            return readable(local_part(tensor), may_wait)
        if hasattr(tensor, "trigger_wait"):
            return _result_of_collective(tensor, may_wait)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        if torch.nn.parameter.is_lazy(tensor):
            return None
    try:
        if tensor.is_nested:
            return torch.nested.to_padded_tensor(tensor.detach(), 0.0)  # type: ignore[no-any-return]
        if tensor.layout is not torch.strided:
            return tensor.detach().to_dense() if tensor.numel() <= _MAX_DENSIFIED else None
        if tensor.is_quantized:
            return tensor.dequantize()
        if tensor.is_meta or tensor.dtype in _PACKED_DTYPES:
            return None
        # FSDP frees a parameter's memory, and leaves its shape.
        return tensor if not tensor.numel() or (tensor.untyped_storage().nbytes() and tensor.data_ptr()) else None
    except (RuntimeError, NotImplementedError):  # it has no storage
        return None


def _result_of_collective(tensor: Any, may_wait: bool) -> torch.Tensor | None:
    if not getattr(tensor, "completed", False):
        if not may_wait or readable(tensor.elem) is None:
            return None
        # Not `trigger_wait`: the wrapper is to stay as it is, and its own wait will then return at once.
        sys.modules[type(tensor).__module__].wait_tensor(tensor.elem.detach())
    return readable(tensor.elem)


def _copy_nearby(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy on the tensor's device, or on the host if that would take much memory or is refused."""
    if tensor.numel() * tensor.element_size() <= _MAX_COPY_ON_DEVICE:
        with contextlib.suppress(RuntimeError):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return copy_to_host(tensor)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a contiguous tensor on the host. It is valid only while the tensor lives."""
    size = tensor.numel() * tensor.element_size()
    return memoryview((ctypes.c_ubyte * size).from_address(tensor.data_ptr()) if size else b"")


def _snapshot(copy: torch.Tensor) -> Snapshot:
    copy = copy.cpu()
    return Snapshot((copy.dtype, copy.shape), _bytes_of(copy), ".pt", partial(write_pt, copy))


def write_pt(content: object, file: BinaryIO) -> None:
    """Save as `torch.save` does, but raise `OSError` on a full disk."""
    try:
        torch.save(content, file)
    except RuntimeError as error:  # raised while closing the archive, on top of the full disk
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
