"""A tensor's sampled elements as an array."""

import math

import numpy as np

from msprobe.core.dtypes import DTYPES, find_dtype
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sample import sample_bytes
from msprobe.dump.model import Tensor
from msprobe.formats.stored import numpy_dtype


def decode_sample(tensor: Tensor) -> Array | None:
    """Return the elements at `stored_places(shape)` as float64, int64 or bool. None if they are absent or damaged."""
    dtype = find_dtype(tensor.dtype)
    if dtype is None or dtype.name not in DTYPES or dtype.kind == "complex":
        return None
    raw = sample_bytes(tensor.sample, dtype.size, math.prod(tensor.shape))
    if raw is None:
        return None
    if dtype.kind == "bool":
        return np.frombuffer(raw, np.uint8).astype(bool)
    if dtype.name == "bfloat16":  # by hand, as importing ml_dtypes takes most of a second
        values: Array = (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(raw, f"<u{dtype.size}").astype(f"=u{dtype.size}").view(numpy_dtype(dtype.name))
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.astype(np.float64 if dtype.kind == "float" else np.int64)
