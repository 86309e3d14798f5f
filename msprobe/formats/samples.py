"""A tensor's sampled elements as an array."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from msprobe.core.dtypes import DTYPES, find_dtype
from msprobe.core.statistics.sample import sample_bytes


class Sampled(Protocol):
    """The fields of a dump's `Tensor` that describe its sample."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def sample(self) -> str | None: ...


def decode_sample(tensor: Sampled) -> NDArray[Any] | None:
    """Return the elements at `stored_places(shape)` as float64, int64 or bool. None if they are absent or damaged."""
    dtype = find_dtype(tensor.dtype)
    if dtype is None or dtype.name not in DTYPES or dtype.kind == "complex":
        return None
    raw = sample_bytes(tensor.sample, dtype.size, math.prod(tensor.shape))
    if raw is None:
        return None
    if dtype.kind == "bool":
        return np.frombuffer(raw, np.uint8).astype(bool)
    values: NDArray[Any]
    if dtype.name == "bfloat16":
        values = (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    elif dtype.name.startswith("float8"):
        import ml_dtypes

        values = np.frombuffer(raw, getattr(ml_dtypes, dtype.name))
    else:
        values = np.frombuffer(raw, np.dtype(dtype.name).newbyteorder("<"))
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.astype(np.float64 if dtype.kind == "float" else np.int64)
