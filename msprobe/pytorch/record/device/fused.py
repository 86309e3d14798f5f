"""Summarising a large tensor on a GPU in one pass over its memory, by a Triton kernel, without waiting for it."""

import importlib.util
import logging
import math
from functools import cache

import torch

from msprobe.core.statistics import sketch
from msprobe.core.statistics.sample import SIZE
from msprobe.core.statistics.sketch import BUCKETS, PERIOD, WEIGHTED_SUMS, TensorStatistics
from msprobe.pytorch.record.device import reduction
from msprobe.pytorch.record.host_statistics import statistics_on_host

log = logging.getLogger("msprobe")

# A result has four rows of 32 for the sketch and the low sketches, a row of single numbers, and then the sample.
_ROW, _SUM_ROWS = 32, 5
RESULT_SIZE = _SUM_ROWS * _ROW + SIZE
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_AXES = 4
_MAX_PROGRAMS = 1024
_MAX_INDEX = 2**31 - 2 * PERIOD  # the kernel counts in 32 bits


def can_summarize(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "cuda" or tensor.dtype not in _DTYPES or tensor.is_neg():
        return False
    axes = _merged_axes(tensor)
    span = sum((size - 1) * stride for size, stride in axes)
    return len(axes) <= _MAX_AXES and max(span, tensor.numel()) < _MAX_INDEX and works(tensor.device, tensor.dtype)


def load_kernels() -> None:
    """Compile and load the kernels ahead of a step. Loading one can wait for the whole device."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        for dtype in _DTYPES:
            works(torch.device("cuda", torch.cuda.current_device()), dtype)


@cache
def works(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the kernel on this device, against the host's result. Triton may be absent, or lack its compiler."""
    if importlib.util.find_spec("triton") is None:
        return False
    with torch.inference_mode(False):
        trial = torch.arange(70 * 1000, device="cpu").float().sin().to(dtype).view(70, 1000)
    trial[3, :4] = torch.tensor([torch.finfo(dtype).min, -1e4, -65504, -math.inf], dtype=dtype, device="cpu")
    try:
        for view in (lambda tensor: tensor, torch.t):
            result = torch.empty(RESULT_SIZE, dtype=torch.float64, device=device)
            launch(view(trial.to(device)), result)
            found, expected = read(result.cpu(), trial.numel(), dtype), statistics_on_host(view(trial).contiguous())
            if not _agree(found, expected):
                raise ArithmeticError("its result is wrong")
    except Exception as error:
        log.info("the Triton kernel for summaries is not used, so recording is slower: %s", error)
        return False
    return True


def launch(tensor: torch.Tensor, result: torch.Tensor) -> None:
    """Queue two kernels, which leave `RESULT_SIZE` float64 numbers in `result`."""
    from msprobe.pytorch.record.device import triton_kernels

    axes = _merged_axes(tensor)
    sizes, strides = zip(*[(1, 0)] * (_MAX_AXES - len(axes)), *axes, strict=True)
    programs = min(-(-tensor.numel() // PERIOD), _MAX_PROGRAMS)
    parts = torch.empty((programs, _SUM_ROWS, _ROW), dtype=torch.float64, device=tensor.device)
    offsets = reduction.sample_offsets(tensor, tensor.shape)
    with torch.cuda.device(tensor.device.index if tensor.is_cuda else -1):  # Triton launches on the current device
        triton_kernels.sum_blocks[programs,](
            tensor, *_tables(tensor.device), parts, tensor.numel(), *sizes[1:], *strides, len(axes) == 1, num_warps=8
        )
        triton_kernels.join_parts[1,](tensor, offsets, parts, result, programs)


def read(result: torch.Tensor, elements: int, dtype: torch.dtype) -> TensorStatistics:
    """Return the statistics, given the host's copy of a result."""
    numbers = result.tolist()
    buckets, *lows = (numbers[row * _ROW :][:BUCKETS] for row in range(_SUM_ROWS - 1))
    high, negated_low, total, squares, *rest = numbers[(_SUM_ROWS - 1) * _ROW :]
    weighted, counts = rest[:WEIGHTED_SUMS], [int(count) for count in rest[WEIGHTED_SUMS:][:5]]
    extremes = (math.nan, math.nan) if counts[0] else (high, -negated_low)
    sample = result[-SIZE:].to(dtype).view(torch.uint8).numpy().tobytes()
    sums = [*buckets, *weighted, *(number for low in lows for number in low)]
    return sketch.make_statistics((*extremes, total, math.sqrt(squares)), counts, sums, elements, sample)


def _agree(found: TensorStatistics, expected: TensorStatistics) -> bool:
    if not (found.low and expected.low) or found[:2] + found[4:9] != expected[:2] + expected[4:9]:
        return False
    pairs = zip((found.buckets, found.weighted, *found.low), (expected.buckets, expected.weighted, *expected.low))  # noqa: B905
    return found.sample == expected.sample and all(math.dist(a, b) <= 1e-4 * math.hypot(*b) for a, b in pairs)


def _merged_axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Return the size and stride of each axis, with neighbours merged where one stride serves both."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    return axes


@cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    signs, weights = (torch.tensor(table, device="cpu") for table in (sketch.signs(), sketch.weights()))
    return signs.to(torch.int8).to(device), weights.to(torch.int16).to(device)
