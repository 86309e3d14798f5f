"""A tensor's statistics, sketches and sample: by one loop in C in host memory, and by PyTorch's operators elsewhere."""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from msprobe.core.statistics import sketch
from msprobe.core.statistics.sample import SIZE, stored_places
from msprobe.core.statistics.sketch import (
    BUCKETS,
    PERIOD,
    ROWS,
    WEIGHTED_SUMS,
    TensorStatistics,
    make_statistics,
    signs,
    weights,
)
from msprobe.core.statistics.sums import MASK_CEILING

try:
    from msprobe.core.statistics._sketch import profile as _compiled_profile
except ImportError:
    _CODES: dict[torch.dtype, str] = {}
else:
    _CODES = {torch.float32: "f", torch.bfloat16: "E", torch.float16: "e", torch.float64: "d", torch.bool: "B"}
    _CODES |= {torch.int64: "q", torch.int32: "i", torch.int16: "h", torch.int8: "b", torch.uint8: "B"}

_CHUNK = PERIOD * ROWS  # 32 million elements bound the scratch memory, and the outer signs repeat from there
_COUNTS = 5
_SCAN = struct.Struct(f"=4d{_COUNTS}q{BUCKETS + WEIGHTED_SUMS}d")
_LOW_SCAN = struct.Struct(f"={3 * BUCKETS}d")
_NARROW_SUMS = struct.Struct(f"<{BUCKETS + WEIGHTED_SUMS}f")
_EXACT_INTEGERS = 2.0**31  # sums of these are exact in float64
_SAME_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Pending(NamedTuple):
    """Statistics that are still on their device: a row for each chunk."""

    rows: list[torch.Tensor]  # max, min, sum, norm, the counts in two halves each, and the sums of `TensorStatistics`
    elements: int
    sample: torch.Tensor  # its bits, as integers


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


def statistics_on_device(tensor: torch.Tensor) -> Pending:
    """Queue the computation, without waiting. It avoids float64, which NPUs lack, and matmuls, which TF32 rounds."""
    flat = tensor.detach().reshape(-1)
    bits = flat.view(_SAME_SIZE[flat.element_size()])  # not every dtype can be indexed
    if flat.numel() <= SIZE:
        sample = bits.clone()
    else:  # the places are copied each time, since another stream might read a kept copy before it has arrived
        sample = bits.index_select(0, _places(tensor.shape).to(flat.device, non_blocking=True))
    return Pending([_reduce_chunk(chunk) for chunk in torch.split(flat, _CHUNK)], flat.numel(), sample)


def fetch(pending: Sequence[Pending]) -> Iterator[TensorStatistics]:
    """Yield the statistics, after one transfer to the host for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for part in (part for one in pending for part in (*one.rows, one.sample)):
        groups.setdefault((part.device, part.dtype), []).append(part)
    for device in {device for device, _ in groups if device.type != "cpu"}:
        if synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
            synchronize(device)  # a row may have been computed on any stream
    fetched = {key: iter(_to_host(parts)) for key, parts in groups.items()}
    for rows, elements, sample in pending:
        numbers = [next(fetched[row.device, row.dtype]).tolist() for row in rows]
        highs, lows, totals, norms, *rest = zip(*numbers, strict=True)
        counts = [int(sum(rest[i])) + (int(sum(rest[_COUNTS + i])) << 12) for i in range(_COUNTS)]
        high, low = (math.nan, math.nan) if counts[0] else (max(highs), min(lows))
        sums = [sum(parts) for parts in rest[2 * _COUNTS :]]
        bits = next(fetched[sample.device, sample.dtype]).numpy().tobytes()
        yield make_statistics((high, low, sum(totals), math.hypot(*norms)), counts, sums, elements, bits)


def _to_host(parts: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch.split(torch.cat(parts).cpu(), [len(part) for part in parts])


def _reduce_chunk(chunk: torch.Tensor) -> torch.Tensor:
    if not chunk.is_floating_point():
        values = chunk.long()
        summary, blocks = torch.stack([values.max(), values.min(), values.sum()]), _in_blocks(values)
        return torch.cat([summary, values.new_zeros(1 + 2 * _COUNTS), _buckets(blocks), _weighted(blocks)])
    values = chunk if chunk.dtype is torch.float64 else chunk.float()
    summary = torch.stack([values.max(), values.min(), values.sum(), torch.linalg.vector_norm(values)])
    blocks = _in_blocks(values)
    finite = blocks.nan_to_num(0.0, 0.0, 0.0)
    is_low, is_masked = blocks <= MASK_CEILING, finite <= MASK_CEILING
    is_half = (finite >= sketch.HALF_LOWEST[0]) & (finite <= sketch.HALF_LOWEST[1])
    is_wider = finite <= sketch.SINGLE_LOWEST[1]
    if values.dtype is torch.float64:
        is_wider &= (finite >= sketch.SINGLE_LOWEST[0]) | (finite <= sketch.DOUBLE_LOWEST)
    is_lowest = is_half | is_wider
    tests = (blocks != blocks, blocks == math.inf, is_low, is_masked, is_lowest)
    counts = torch.stack([test.count_nonzero() for test in tests])
    counts[2] -= counts[3]
    halves = torch.cat([counts % 4096, counts // 4096])  # float32 counts exactly only up to 16 million
    low = [_buckets(is_low.to(values.dtype)), _buckets(finite * (is_masked ^ is_lowest)), _buckets(finite * is_half)]
    kept = finite.masked_fill_(is_masked, 0.0)
    return torch.cat([summary, halves.to(values.dtype), _buckets(kept), _weighted(kept), *low])


def _in_blocks(values: torch.Tensor) -> torch.Tensor:
    """Return the elements by block, row and bucket, with zeros after the last."""
    rows = min(ROWS, -(-values.numel() // BUCKETS))
    return torch.nn.functional.pad(values, (0, -values.numel() % (rows * BUCKETS))).view(-1, rows, BUCKETS)


def _buckets(blocks: torch.Tensor) -> torch.Tensor:
    inner, outer = _signs(blocks.device, blocks.dtype)
    return ((blocks * inner[: blocks.shape[1]]).sum(1) * outer[: len(blocks)]).sum(0)


def _weighted(blocks: torch.Tensor) -> torch.Tensor:
    outer = _signs(blocks.device, blocks.dtype)[1][: len(blocks)]
    tables = _weights(blocks.device, blocks.dtype)
    shifted = (table.as_strided(blocks.shape, (1, BUCKETS, 1)) for table in tables)  # by one for each block
    return torch.stack([((blocks * weight).sum(1) * outer).sum() for weight in shifted])


@cache
def _signs(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch.tensor(signs(), dtype=dtype, device=device).view(2, -1, BUCKETS).unbind()


@cache
def _weights(device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch.tensor(weights(), dtype=dtype, device=device).view(WEIGHTED_SUMS, -1).unbind()


@lru_cache(maxsize=4096)
def _places(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(stored_places(shape), dtype=torch.int64, device="cpu")
