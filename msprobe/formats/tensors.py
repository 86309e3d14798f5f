"""Any tensor file, by its extension."""

from msprobe.core.dtypes import Dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.files import regular_file_size
from msprobe.formats.npy import locate_npy
from msprobe.formats.pt import locate_pt
from msprobe.formats.stored import StoredTensor


def locate_tensor(path: str, declared: Dtype | None = None) -> StoredTensor:
    """Read the header, and none of the elements. Raises `TensorFileError` or `OSError`."""
    if not regular_file_size(path):
        raise TensorFileError("it is empty")
    if path.endswith(".pt"):
        return locate_pt(path)
    if path.endswith(".npy"):
        return locate_npy(path, declared)
    raise TensorFileError("it is neither a .pt nor a .npy file")
