"""A tensor's statistics and sketch: by one loop in C in host memory, and by PyTorch's own operators anywhere else."""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from msprobe.core.sketch import BUCKETS, PERIOD, Profile, signs
from msprobe.core.sums import MASK_CEILING

try:
    from msprobe.core._sketch import profile as _compiled_profile
except ImportError:
    _CODES: dict[torch.dtype, str] = {}
else:
    _CODES = {torch.float32: "f", torch.bfloat16: "E", torch.float16: "e", torch.float64: "d", torch.bool: "B"}
    _CODES |= {torch.int64: "q", torch.int32: "i", torch.int16: "h", torch.int8: "b", torch.uint8: "B"}

_CHUNK = PERIOD * 1021  # 32 million elements bound the scratch memory, and the outer signs repeat from there
_SCAN = struct.Struct(f"=4d4q{BUCKETS}d")
_EXACT_INTEGERS = 2.0**31  # sums of these are exact in float64


class Pending(NamedTuple):
    """A profile that is still on its device: a row for each chunk."""

    rows: list[torch.Tensor]  # max, min, sum, norm, four counts in two halves each, the buckets
    elements: int


def scan_on_host(tensor: torch.Tensor) -> bytes | None:
    """For a contiguous tensor with elements. None where the C loop does not apply."""
    code = _CODES.get(tensor.dtype) if tensor.is_cpu else None
    return _compiled_profile(tensor.data_ptr(), code, tensor.numel(), signs()) if code else None


def profile_of_scan(scan: bytes, tensor: torch.Tensor) -> Profile | None:
    """None for integers that are too large for the loop to sum exactly."""
    high, low, total, squares, nan, positive, negative, masked, *buckets = _SCAN.unpack(scan)
    if tensor.dtype is torch.int64 and max(high, -low) > _EXACT_INTEGERS:
        return None
    count = tensor.numel()
    return Profile(high, low, total / count, math.sqrt(squares), nan, positive, negative, masked, buckets[:count])


def profile_on_device(tensor: torch.Tensor) -> Pending:
    """Nothing here waits for the device. It avoids float64, which NPUs lack, and products, which TF32 would round."""
    flat = tensor.detach().reshape(-1)
    return Pending([_row(chunk) for chunk in torch.split(flat, _CHUNK)], flat.numel())


def fetch(pending: Sequence[Pending]) -> Iterator[Profile]:
    """One transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for row in (row for one in pending for row in one.rows):
        groups.setdefault((row.device, row.dtype), []).append(row)
    for device in {device for device, _ in groups if device.type != "cpu"}:
        if synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
            synchronize(device)  # a row may have been computed on any stream
    fetched = {key: iter(torch.stack(rows).tolist()) for key, rows in groups.items()}
    for rows, count in pending:
        highs, lows, sums, norms, *rest = zip(*(next(fetched[row.device, row.dtype]) for row in rows), strict=True)
        nan, positive, negative, masked = (int(sum(rest[i])) + (int(sum(rest[4 + i])) << 12) for i in range(4))
        high, low = (math.nan, math.nan) if nan else (max(highs), min(lows))
        buckets = [sum(parts) for parts in rest[8:]][:count]
        yield Profile(high, low, sum(sums) / count, math.hypot(*norms), nan, positive, negative, masked, buckets)


def _row(chunk: torch.Tensor) -> torch.Tensor:
    if not chunk.is_floating_point():
        values = chunk.long()
        zeros = values.new_zeros(10)
        return torch.cat([torch.stack([values.max(), values.min()]), zeros, _buckets(values)])
    values = chunk if chunk.dtype is torch.float64 else chunk.float()
    is_low = values <= MASK_CEILING
    tests = (values != values, values == math.inf, values == -math.inf, is_low)
    counts = torch.stack([test.count_nonzero() for test in tests])
    counts[3] -= counts[2]
    kept = values.nan_to_num(0.0, 0.0, 0.0).masked_fill_(is_low, 0.0)
    summary = torch.stack([values.max(), values.min(), values.sum(), torch.linalg.vector_norm(values)])
    halves = torch.cat([counts % 4096, counts // 4096])  # float32 counts exactly only up to 16 million
    return torch.cat([summary, halves.to(values.dtype), _buckets(kept)])


def _buckets(values: torch.Tensor) -> torch.Tensor:
    inner, outer = _signs(values.device, values.dtype)
    rows = min(PERIOD // BUCKETS, -(-values.numel() // BUCKETS))
    blocks = torch.nn.functional.pad(values, (0, -values.numel() % (rows * BUCKETS))).view(-1, rows, BUCKETS)
    return ((blocks * inner[:rows]).sum(1) * outer[: len(blocks)]).sum(0)


@cache
def _signs(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch.tensor(signs(), dtype=dtype, device=device).view(2, -1, BUCKETS).unbind()
