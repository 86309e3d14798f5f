"""Any tensor file, by its extension. These read headers, and raise `TensorFileError` or `OSError`."""

import os
from functools import lru_cache

from msprobe.core.dtypes import Dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.files.reading import regular_file_size
from msprobe.formats.atb import is_atb_file, locate_atb
from msprobe.formats.npy import locate_npy
from msprobe.formats.npz import list_npz
from msprobe.formats.pt import list_pt, locate_pt
from msprobe.formats.safetensors import list_safetensors
from msprobe.formats.stored import Members, StoredTensor

_PYTORCH_SUFFIXES = (".pt", ".pth", ".bin")


def locate_tensor(path: str, declared: Dtype | None = None, key: str | None = None) -> StoredTensor:
    """The file's only tensor, or the one under `key`."""
    suffix = _suffix(path)
    if key is not None:
        member = list_members(path).get(key)
        if not isinstance(member, StoredTensor):
            raise TensorFileError(f"it has no tensor {key}")
        return member
    if suffix == ".bin" and is_atb_file(path):
        return locate_atb(path)
    if suffix in _PYTORCH_SUFFIXES:
        return locate_pt(path)
    if suffix == ".npy":
        return locate_npy(path, declared)
    raise TensorFileError("it is neither a .pt nor a .npy file")


def list_members(path: str) -> Members:
    suffix, status = _suffix(path), os.stat(path)
    return _list_members(path, suffix, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=64)  # a worker comes back to a checkpoint for each of its tensors
def _list_members(path: str, suffix: str, _version: tuple[int, ...]) -> Members:
    if suffix == ".npz":
        return list_npz(path)
    if suffix == ".safetensors":
        return list_safetensors(path)
    is_pytorch = suffix in _PYTORCH_SUFFIXES and not (suffix == ".bin" and is_atb_file(path))
    return list_pt(path) if is_pytorch else {None: locate_tensor(path)}


def _suffix(path: str) -> str:
    if not regular_file_size(path):
        raise TensorFileError("it is empty")
    return "." + path.rpartition(".")[2].lower()
