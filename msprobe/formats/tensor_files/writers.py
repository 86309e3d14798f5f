"""Writing a tensor as `.npy`, `.pt` or bare bytes, in pieces so that memory does not grow with its size."""

import pickle
import sys
import zipfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.lazy import Readable, slabs
from msprobe.formats.pickles.torch_pickle import STORAGE_DTYPES
from msprobe.formats.stored import contiguous_strides, widened

_WRITE_BYTES = 256 << 10  # larger writes make the kernel look for huge pages, which can take thrice as long
_STORAGES = {dtype: storage for storage, dtype in reversed(STORAGE_DTYPES.items())}


def write_npy(file: IO[bytes], tensor: Readable) -> None:
    """Write a `.npy` file. NumPy has no bfloat16 and no float8, so those become float32."""
    header = {"descr": _plain_dtype(tensor).str, "fortran_order": False, "shape": tensor.shape}
    npy_format.write_array_header_1_0(file, header)
    _write_all(file, map(widened, slabs(tensor)))


def write_bytes(file: IO[bytes], tensor: Readable) -> None:
    _write_all(file, slabs(tensor))


def write_pt(file: IO[bytes], tensor: Readable, keep_bfloat16: bool) -> None:
    """Write what `torch.save` would, without PyTorch."""
    is_kept = keep_bfloat16 and tensor.dtype.name == "bfloat16"
    dtype = "bfloat16" if is_kept else _plain_dtype(tensor).name
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("tensor/data.pkl", _rebuild_pickle(tensor, dtype))
        archive.writestr("tensor/byteorder", sys.byteorder)
        with archive.open("tensor/data/0", "w", force_zip64=tensor.count >= 1 << 26) as member:
            _write_all(member, slabs(tensor) if is_kept else map(widened, slabs(tensor)))
        archive.writestr("tensor/version", "3\n")


def _plain_dtype(tensor: Readable) -> np.dtype[Any]:
    name = "complex64" if tensor.dtype.name.endswith("complex32") else tensor.dtype.name
    return np.dtype("float32" if "float8" in name or name == "bfloat16" else name)


def _write_all(file: IO[bytes], arrays: Iterable[Array]) -> None:
    """Write arrays in a thread, so that the next one is computed meanwhile."""
    with ThreadPoolExecutor(1) as writer:
        pending: Future[None] | None = None
        for array in arrays:
            if pending:
                pending.result()
            if array.nbytes < 1 << 20:  # not worth a thread
                _write(file, array)
            else:
                pending = writer.submit(_write, file, array)
        if pending:
            pending.result()


def _write(file: IO[bytes], array: Array) -> None:
    raw = array.view(np.uint8).data
    for start in range(0, len(raw), _WRITE_BYTES):
        file.write(raw[start : start + _WRITE_BYTES])


def _rebuild_pickle(tensor: Readable, dtype: str) -> bytes:
    """Return the pickle of a call that rebuilds the tensor. Dtypes without a storage class need the v3 call."""

    def value(plain: object) -> bytes:
        return pickle.dumps(plain, 2)[2:-1]

    def name(module: str, member: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{member}\n".encode()

    def row(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    is_typed = dtype in _STORAGES
    kind = name("torch", _STORAGES[dtype]) if is_typed else name("torch.storage", "UntypedStorage")
    length = tensor.count * (1 if is_typed else tensor.dtype.size)
    storage = row(value("storage"), kind, value("0"), value("cpu"), value(length)) + pickle.BINPERSID
    no_hooks = name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    view = map(value, (0, tensor.shape, contiguous_strides(tensor.shape), False))
    arguments = row(storage, *view, no_hooks, b"" if is_typed else name("torch", dtype))
    rebuild = name("torch._utils", f"_rebuild_tensor_v{2 if is_typed else 3}")
    return pickle.PROTO + b"\x02" + rebuild + arguments + pickle.REDUCE + pickle.STOP
