"""The statistics, sketches and sample of a tensor in host memory: by one loop in C, or else by NumPy."""

import math
import struct

import torch

from msprobe.core.statistics.numpy_sketch import statistics_of_array
from msprobe.core.statistics.sample import SIZE, stored_places
from msprobe.core.statistics.sketch import BUCKETS, WEIGHTED_SUMS, TensorStatistics, make_statistics, signs, weights

# As the C loops name the dtypes.
ELEMENT_CODES = {torch.float32: "f", torch.bfloat16: "E", torch.float16: "e", torch.float64: "d", torch.bool: "B"}
ELEMENT_CODES |= {torch.int64: "q", torch.int32: "i", torch.int16: "h", torch.int8: "b", torch.uint8: "B"}

try:
    from msprobe.core.statistics._sketch import profile as _compiled_profile
except ImportError:
    _CODES: dict[torch.dtype, str] = {}
else:
    _CODES = ELEMENT_CODES

_COUNTS = 5
_SCAN = struct.Struct(f"=4d{_COUNTS}q{BUCKETS + WEIGHTED_SUMS}d")
_NAN_AND_POSITIVE_INF = struct.Struct("=32x2q")
_LOW_SCAN = struct.Struct(f"={3 * BUCKETS}d")
_NARROW_SUMS = struct.Struct(f"<{BUCKETS + WEIGHTED_SUMS}f")
_EXACT_INTEGERS = 2.0**31  # sums of these are exact in float64


def statistics_on_host(tensor: torch.Tensor) -> TensorStatistics:
    """Return the statistics of a contiguous tensor with elements."""
    # As pairs of reals, so that the sketch sees the phase.
    reals = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if (scan := scan_on_host(reals)) and (statistics := statistics_of_scan(scan, reals)):
        return statistics
    flat = reals.reshape(-1)
    sample = flat.view(torch.uint8).view(-1, flat.element_size())[stored_places(reals.shape).tolist()]
    is_narrow = flat.is_floating_point() and flat.element_size() < 4
    # A copy, since PyTorch refuses to resize a storage that NumPy has seen, as FSDP must.
    array = flat.to(torch.float32 if is_narrow else flat.dtype, copy=True).numpy()
    return statistics_of_array(array, sample.numpy().tobytes())


def scan_on_host(tensor: torch.Tensor) -> bytes | None:
    """Return the C loop's output for a contiguous tensor with elements, or None where the loop does not apply."""
    code = _CODES.get(tensor.dtype) if tensor.is_cpu else None
    if code is None:
        return None
    return _compiled_profile(tensor.data_ptr(), code, tensor.numel(), signs(), weights(), stored_places(tensor.shape))


def statistics_of_scan(scan: bytes, tensor: torch.Tensor) -> TensorStatistics | None:
    """Unpack the C loop's output. Return None for integers that are too large for it to sum exactly."""
    found = _SCAN.unpack_from(scan)
    high, low, total, squares = found[:4]
    if tensor.dtype is torch.int64 and max(high, -low) > _EXACT_INTEGERS:
        return None
    counts, sums, end = found[4 : 4 + _COUNTS], found[4 + _COUNTS :], _SCAN.size
    _, _, negative_inf, masked, _ = counts
    if negative_inf or masked:
        sums += _LOW_SCAN.unpack_from(scan, end)
        end += _LOW_SCAN.size
    return make_statistics((high, low, total, math.sqrt(squares)), counts, sums, tensor.numel(), scan[end:])


def has_nan_or_positive_inf(scan: bytes) -> bool:
    """Say whether the tensor has elements that the scan counts, without showing their places."""
    return any(_NAN_AND_POSITIVE_INF.unpack_from(scan))


def common_case_json(scan: bytes, elements: int) -> str | None:
    """Return what `fill_in` adds for the common case, as members of a JSON object, in a third of its time.

    That is a scan of more than 64 floats of at most 4 bytes, with none that the sketch leaves out.
    """
    high, low, total, squares, nan, positive_inf, negative_inf, masked, _, *sums = _SCAN.unpack_from(scan)
    if elements <= SIZE or nan or positive_inf or negative_inf or masked:
        return None
    try:
        text = _NARROW_SUMS.pack(*sums).hex()
    except OverflowError:
        return None
    return (
        f'"Max":{high!r},"Min":{low!r},"Mean":{total / elements!r},"Norm":{math.sqrt(squares)!r},"nonfinite":[0,0,0],'
        f'"sketch":"{text[: 8 * BUCKETS]}","weighted":"{text[8 * BUCKETS :]}","sample":"{scan[_SCAN.size :].hex()}"'
    )
