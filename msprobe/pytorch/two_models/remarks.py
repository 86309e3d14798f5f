"""What a comparison of two models says beside its findings: their effect, and all that was not compared."""

import math

import numpy as np
from torch import nn

from msprobe.comparison.results import Row, Table
from msprobe.core.statistics.difference import Deviation
from msprobe.core.text import counted, first_few
from msprobe.dump.model import Tensor, dtype_of
from msprobe.pytorch.two_models.free_run import FreeRun
from msprobe.pytorch.two_models.nests import is_plain
from msprobe.pytorch.two_models.plan import Plan, backward_roots
from msprobe.pytorch.two_models.results_table import FREE
from msprobe.pytorch.two_models.side import ROOT, CallKey

_LISTED = 3


def describe_effects(outputs: list[Row], gradients: list[tuple[int, Deviation]]) -> list[str]:
    """Say how far apart the free runs end. `gradients` has the size and the error of each parameter's."""
    effects = [first_few(list(map(_describe_output, outputs)), _LISTED, "; ")] if outputs else []
    if any(each.nonfinite_mismatches for _, each in gradients):
        effects.append("the parameters' gradients: NaN or infinities disagree")
    elif norm := math.hypot(*(each.scale * math.sqrt(size) for size, each in gradients)):
        error = math.hypot(*(each.rms * math.sqrt(size) for size, each in gradients)) / norm
        effects.append(f"the parameters' gradients: relative error {error:.1e}")
    return effects


def add_remarks(table: Table, target: FreeRun, bench: FreeRun, plan: Plan, isolated: set[CallKey]) -> None:
    """Say in the table's summary what only one side has, and what could not be compared."""
    summary, results = table.summary, plan[ROOT].results
    if not any(pair.target in target.outputs for pair in results):
        table.absent.append(
            "the models return no tensors that can be compared: return them in a tuple, dict or dataclass"
        )
    elif target.side.wants_gradients and not backward_roots(plan):
        table.absent.append("backward was not compared, since no output that both models return needs a gradient")
    for row in table.rows():
        if row.target.slot.startswith(FREE) and _is_nan_on_both_sides(row):
            table.absent.append(
                f"{row.target.slot.removeprefix(FREE)} holds NaN on both sides, which cannot be compared"
            )
    if padding := target.side.padding.count:
        summary.notes.append(f"the values at {counted(padding, 'position')} of left padding are left out")
    if not _are_equal(target.numbers, bench.numbers):
        summary.unmatched.append("the outputs differ in values that are no tensors, and only tensors are judged")
    if modes := [
        path for path, own in target.side.modules.items() if own.training != bench.side.modules.get(path, own).training
    ]:
        summary.settings.append(
            f"only one side is in training mode, in {_listed([path or 'the model' for path in modes])}"
        )
    if target.side.wants_gradients:
        _add_hooks(table, target, bench)
    for run, other, paired in (
        (target, bench, {p.target for p in results}),
        (bench, target, {p.bench for p in results}),
    ):
        if lone := [slot for slot, tensor in run.outputs.items() if slot not in paired and tensor.numel()]:
            summary.unmatched.append(f"the {run.side.label}'s {_listed(lone)} could not be paired with an output")
        _add_lone_weights(table, run, other)
        _add_merged_modules(table, run, other, isolated)


def _add_hooks(table: Table, target: FreeRun, bench: FreeRun) -> None:
    """Name the parameters with hooks. Those do not run, since they may step an optimizer or wait for other ranks."""
    own, other = (
        {path: hooks for path, weight in run.side.weights().items() if (hooks := _hooks_of(weight))}
        for run in (target, bench)
    )
    if unlike := [path for path in own | other if own.get(path) != other.get(path)]:
        table.summary.unmatched.append(f"the hooks on {_listed(unlike)} differ, and hooks on parameters do not run")
    if alike := [path for path in own if path not in unlike]:
        table.summary.notes.append(f"both sides have hooks on {_listed(alike)}, and hooks on parameters do not run")


def _hooks_of(weight: object) -> list[object]:
    """Return the code of each hook on a tensor's gradient, or else its class."""
    kinds = (getattr(weight, name, None) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
    return [getattr(hook, "__code__", type(hook)) for hooks in kinds for hook in hooks.values()]


def _add_lone_weights(table: Table, run: FreeRun, other: FreeRun) -> None:
    side, twins = run.side, other.side.weights()
    weights = {path: weight for path, weight in side.weights().items() if isinstance(weight, nn.Parameter)}
    paired = {
        path for path, own in weights.items() if path in twins and own.shape == twins[path].shape and is_plain(own)
    }
    distinct = {id(weights[path]) for path in paired}
    lone = [path for path, own in weights.items() if id(own) not in distinct and own.numel()]
    if lone:
        table.summary.notes.append(
            f"the {side.label}'s weights {_listed(lone)} have no partner: results alone judge them"
        )
    trained = [path for path, own in weights.items() if own.requires_grad and side.wants_gradients]
    if unchecked := [path for path in trained if path in lone or (path in paired and not twins[path].requires_grad)]:
        table.summary.unmatched.append(f"only the {side.label} has gradients for {_listed(unchecked)}")


def _add_merged_modules(table: Table, run: FreeRun, other: FreeRun, isolated: set[CallKey]) -> None:
    side = run.side
    if side.compiled:
        names = _listed([name or "the model" for name in side.compiled])
        table.summary.notes.append(f"compiled code is compared as a whole, in the {side.label}: {names}")
    merged = {side.names[key.path]: None for key in run.calls if key not in isolated and key != ROOT}
    if merged and not other.side.compiled:
        table.summary.notes.append(
            f"{counted(len(merged), 'module')} of the {side.label} had no like call on the other side, "
            f"and counted as code of the enclosing module: {_listed(list(merged))}"
        )


def _describe_output(row: Row) -> str:
    name, deviation = row.target.slot.removeprefix(FREE), row.deviation
    target, bench = row.target.content, row.bench and row.bench.content
    assert type(target) is Tensor and type(bench) is Tensor
    if deviation is None:
        return f"{name}: shape {list(target.shape)} against {list(bench.shape)}"
    if deviation.nonfinite_mismatches:
        return f"{name}: NaN or infinities disagree"
    if dtype_of(bench).is_exact:
        return f"{name}: {deviation.differing:,} of {math.prod(bench.shape):,} values differ"
    if math.prod(bench.shape) == 1:
        return f"{name}: {target.max:.7g} against {bench.max:.7g}"
    return f"{name}: relative error {deviation.relative_l2:.1e}"


def _is_nan_on_both_sides(row: Row) -> bool:
    tensors = (value and value.content for value in (row.target, row.bench))
    return all(type(tensor) is Tensor and tensor.max != tensor.max for tensor in tensors)


def _are_equal(target: list[object], bench: list[object]) -> bool:
    return len(target) == len(bench) and all(map(np.array_equal, target, bench))  # type: ignore[arg-type]


def _listed(names: list[str]) -> str:
    return first_few(names, _LISTED)
