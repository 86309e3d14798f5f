"""Giving tensors in memory to the diagnosis, as the results of one call of a compiled module and of its eager twin."""

import math
from collections.abc import Sequence

import torch

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import CallPair, Row, Table, Verdict
from msprobe.core.dtypes import FLOAT32, find_dtype
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.propagation import CarriedError, diagnose_table
from msprobe.dump.model import Call, Constant, InnerCalls, Mode, Phase, Role, Tensor, Value
from msprobe.dump.read.describe_files import statistics_of
from msprobe.formats.lazy import Readable, from_array
from msprobe.pytorch.compile_accuracy_checker.checks import TensorDiff
from msprobe.pytorch.record.storages import local_part


def judge_tensors(
    compiled: Sequence[torch.Tensor], eager: Sequence[torch.Tensor], phase: Phase, inner: InnerCalls
) -> list[TensorDiff]:
    """Judge results or gradients that both sides computed from the same inputs."""
    same = Value("input", "input.0", Role.INPUT, Constant("str", "the same on both sides"))
    rows, gaps = [], []
    for index, pair in enumerate(zip(compiled, eager, strict=True)):
        target, bench = map(_on_host, pair)
        sides = [_readable(wide, tensor.dtype) for wide, tensor in zip((target, bench), pair, strict=True)]
        contents = (Tensor(str(t.dtype), side.shape, *statistics_of(side)) for t, side in zip(pair, sides, strict=True))
        own, twin = (Value(f"output.{index}", f"output.{index}", Role.OUTPUT, each) for each in contents)
        rows.append(row := Row(own, twin))
        if target.shape == bench.shape:
            row.difference = measure_blocks(sides[0].blocks(), sides[1].blocks(), sides[0].dtype, sides[1].dtype)
            row.deviation = row.difference.deviation
        gaps.append((*_gaps(target, bench), tuple(pair[0].shape)))
    calls = [
        Call("Compiled.module.0", "Compiled.module", 0, phase, [same, *values], inner=inner)
        for values in ([row.target for row in rows], [row.bench for row in rows if row.bench])
    ]
    table = Table(
        Place(None, None), None, None, Mode.TENSOR, [CallPair(calls[0], calls[1], [Row(same, same), *rows], [])]
    )
    diagnose_table(Sides(table, None), CarriedError(), None)
    return [TensorDiff(*own, row.verdict, row.reason, n) for n, (own, row) in enumerate(zip(gaps, rows, strict=True))]


def allow_for_cancellation(diff: TensorDiff, written: torch.Tensor, results: Sequence[torch.Tensor]) -> TensorDiff:
    """Make an error in a written tensor a warning if it is smaller than one rounding of the call's results.

    The running mean of centred values is a sum that cancels, and holds nothing but rounding.
    """
    if diff.verdict is not Verdict.ERROR or not written.is_floating_point():
        return diff
    floats = (result for result in results if result.is_floating_point() and result.numel())
    steps = (torch.finfo(result.dtype).eps * float(_on_host(result).abs().mean()) for result in floats)
    if not any(diff.max_abs <= step < math.inf for step in steps):
        return diff
    return diff._replace(verdict=Verdict.WARNING, reason=f"not decided: it may be a sum that cancels; {diff.reason}")


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    host = local_part(tensor.detach()).to_dense().cpu()
    wide = torch.complex128 if host.is_complex() else torch.float64 if host.is_floating_point() else torch.int64
    return host.to(wide).resolve_conj()


def _readable(wide: torch.Tensor, dtype: torch.dtype) -> Readable:
    return from_array(wide.numpy(), find_dtype(str(dtype)) or FLOAT32)


def _gaps(target: torch.Tensor, bench: torch.Tensor) -> tuple[float, float, float]:
    """Return the largest and the mean absolute difference, and the largest relative one."""
    if target.shape != bench.shape:
        return math.nan, math.nan, math.nan
    if not target.numel():
        return 0.0, 0.0, 0.0
    gaps = (target - bench).abs().double().masked_fill(target == bench, 0)
    return float(gaps.max()), float(gaps.mean()), float((gaps / (bench.abs() + 1e-8)).max())
