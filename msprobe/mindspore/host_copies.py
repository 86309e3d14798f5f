"""Copying a tensor to the host for a script that saves it by name."""

import mindspore
import ml_dtypes
from mindspore import communication

from msprobe.core.statistics.numpy_kernel import Array


def current_rank() -> int | None:
    return communication.get_rank() if communication.GlobalComm.INITED else None


def to_array(value: object) -> Array | None:
    """Return a tensor's values in its own dtype, or None for anything else."""
    if not isinstance(value, mindspore.Tensor):
        return None
    is_bfloat16 = value.dtype == mindspore.bfloat16
    with mindspore._no_grad():  # MindSpore hands bfloat16 to NumPy only in some versions of the two
        array: Array = (value.float() if is_bfloat16 else value).asnumpy()
    return array.astype(ml_dtypes.bfloat16) if is_bfloat16 else array
