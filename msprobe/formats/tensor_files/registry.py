"""The table of tensor file formats, and opening any such file by its extension.

To add a format, write a module beside this one (`safetensors.py` is a short example) and give it a line in `READERS`.
A reader only parses the header into a `StoredTensor`, and raises `TensorFileError` or `OSError` for a bad file.
"""

import os
import pkgutil
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from msprobe.core.dtypes import Dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.files.reading import regular_file_size

if TYPE_CHECKING:
    from msprobe.formats.stored import Members, StoredTensor


class Reader(NamedTuple):
    """The functions that read one format, as `module:function`, so that looking for files does not import NumPy."""

    one: str | None = None  # for a file of one tensor: takes the path and the declared dtype, returns a `StoredTensor`
    many: str | None = None  # for a file of several: takes the path, returns `Members`


READERS = {
    ".npy": Reader(one="npy:locate_npy"),
    ".npz": Reader(many="npz:list_npz"),
    ".pt": Reader(one="pt:locate_pt", many="pt:list_pt"),
    ".pth": Reader(one="pt:locate_pt", many="pt:list_pt"),
    ".safetensors": Reader(many="safetensors:list_safetensors"),
}


def is_loose_file(name: str) -> bool:
    """Say whether a name is that of a tensor file. A `.bin` counts only under Hugging Face's name for weights."""
    return name.lower().endswith(tuple(READERS)) or (name.startswith("pytorch_model") and name.endswith(".bin"))


def locate_tensor(path: str, declared: Dtype | None = None, key: str | None = None) -> "StoredTensor":
    """Return the file's only tensor, or the one under `key`. `declared` is its dtype, in case the file does not say."""
    from msprobe.formats.stored import StoredTensor

    if key is not None:
        tensor = list_members(path).get(key)
    elif locate := _reader_of(path).one:
        tensor = _load(locate)(path, declared)
    else:
        raise TensorFileError("it is neither a .pt nor a .npy file")
    if not isinstance(tensor, StoredTensor):
        raise TensorFileError(f"it has no tensor {key}")
    return tensor


def list_members(path: str) -> "Members":
    """Return all that a file holds, by key."""
    status = os.stat(path)
    return _list_members(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=64)  # a worker comes back to a checkpoint for each of its tensors
def _list_members(path: str, _version: tuple[int, ...]) -> "Members":
    list_all = _reader_of(path).many
    return _load(list_all)(path) if list_all else {None: locate_tensor(path)}


def _reader_of(path: str) -> Reader:
    if not regular_file_size(path):
        raise TensorFileError("it is empty")
    suffix = "." + path.rpartition(".")[2].lower()
    if suffix == ".bin":  # two formats share this extension, so the content decides
        return Reader(one="atb:locate_atb") if _load("atb:is_atb_file")(path) else READERS[".pt"]
    return READERS.get(suffix, Reader())


@cache
def _load(function: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{function}")
