"""Telling a run that stopped early from one that only ends in other calls."""

import math
from dataclasses import replace

from msprobe.comparison.alignment.similarity import ALIKE, statistics_gap
from msprobe.comparison.plan.loss_scales import loss_scale_of
from msprobe.comparison.results import Table
from msprobe.dump.model import OPTIMIZER_OMISSION, Call, Dump, Phase, Role, Tensor, dtype_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of


def find_early_stop(table: Table, target: Dump, bench: Dump, paired_ids: set[int]) -> str | None:
    """Say which side stops early, or return None. `paired_ids` holds the `id` of each call that has a partner."""
    if skipped := _describe_skipped_update(target, bench):
        return skipped
    # A run that is cut short has the optimizer's records too, since stop() makes them.
    target, bench = (replace(dump, calls=[c for c in dump.calls if not c.is_for_optimizer]) for dump in (target, bench))
    if not (target.calls and bench.calls):
        return None
    last = next(pair for pair in reversed(table.calls) if not pair.target.is_for_optimizer)
    is_cut_off = last.bench and _has_outputs(last.bench) and not _has_outputs(last.target)
    if is_cut_off and any(map(_has_outputs, target.calls)):
        return f"the target stops early: its last call, {last.target.name}, has no output"
    if missed := _missed_calls(target, bench, paired_ids):
        return f"the target stops early: after {last.target.name}, the bench goes on with {describe_calls(missed)}"
    # A target often ends in calls of its own, such as checks and an optimizer. So the bench has stopped only if it
    # misses most of the run, and that goes on with the operators that both sides have been running.
    shared = [pair.target.operator for pair in table.calls if pair.bench and not pair.target.is_for_optimizer]
    operators, missed = set(shared), _missed_calls(bench, target, paired_ids)
    repeated = sum(call.operator in operators and call.phase is Phase.FORWARD for call in missed)
    if repeated > len(shared) and not bench.skipped:
        return f"the bench stops early: after {bench.calls[-1].name}, the target goes on with {describe_calls(missed)}"
    return None


def describe_calls(calls: list[Call], noun: str = "calls") -> str:
    return calls[0].name if len(calls) == 1 else f"{len(calls):,} {noun}, from {calls[0].name} to {calls[-1].name}"


def _describe_skipped_update(target: Dump, bench: Dump) -> str | None:
    """Say so if just one side has gradients for which its `GradScaler` makes no update."""
    sides = {"target": target, "bench": bench}
    norms = {side: _gradient_norms(dump) for side, dump in sides.items()}
    overflowed = [side for side in sides if not all(map(math.isfinite, norms[side]))]
    if len(overflowed) != 1 or not all(norms.values()) or (scale := loss_scale_of(sides[overflowed[0]])) == 1:
        return None
    return (
        f"the {overflowed[0]}'s scaler skips this step's update, since its gradients are not finite at a loss scale of "
        f"{scale:g}; that is usual while a scaler lowers its first scale, so record again with a smaller init_scale"
    )


def _gradient_norms(dump: Dump) -> list[float]:
    """Return the norms of the gradients that the optimizer gets."""
    contents = (value.content for call in dump.calls if call.is_for_optimizer for value in call.values)
    return [tensor.norm for tensor in contents if type(tensor) is Tensor and tensor.norm is not None]


def _missed_calls(side: Dump, other: Dump, paired_ids: set[int]) -> list[Call]:
    """Return the last calls of `other` that `side` neither made nor replaced with calls of its own."""
    end = _unmatched_end(other.calls, paired_ids)
    if not end:
        return []
    # What a side's level or version does not record is no sign that it stopped.
    kinds = {call.is_module for call in side.calls}
    missed = [
        call
        for call in end
        if call.is_module in kinds
        and (call.is_module or family_of(call.operator) is not Family.MOVE)
        and not (side.is_original_v1 and call.phase is Phase.PARAMETER_GRADIENTS)
    ]
    if {call.name for call in missed} <= {call.name for call in side.calls if id(call) not in paired_ids}:
        return []  # it made these calls too, in another order
    if any(call.phase is Phase.BACKWARD for call in missed) and all(c.phase is not Phase.BACKWARD for c in side.calls):
        return missed

    is_update = all(call.phase is Phase.FORWARD and not call.is_module for call in missed)
    if is_update and any(OPTIMIZER_OMISSION in text for text in side.skipped):
        return []  # it has reached its optimizer, whose kernels leave no records

    # A fused call stands for many, which shows in its arriving at their results. Any other call stands for one at
    # most, and a check such as `isnan`, which gives no floats, for none.
    own_results = [results for call in _unmatched_end(side.calls, paired_ids) if (results := _float_results(call))]
    by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for tensor in (tensor for results in own_results for tensor in results):
        by_shape.setdefault(tensor.shape, []).append(tensor)
    # Checks on its way out, such as the maximum of each tensor, can be many. They give nothing like the last results.
    sizes = set(map(math.prod, by_shape))
    last_results = next(filter(None, map(_float_results, reversed(missed))), [])
    ends_alike = not last_results or any(math.prod(tensor.shape) in sizes for tensor in last_results)
    replaced = len(own_results) if ends_alike else min(len(own_results), 1)
    final_tensors = (tensor for call in missed[-replaced - 1 :] for tensor in _float_results(call))
    if any(statistics_gap(own, tensor) <= ALIKE for tensor in final_tensors for own in by_shape.get(tensor.shape, ())):
        return []
    return [] if ends_alike and len(missed) <= replaced else missed


def _unmatched_end(calls: list[Call], paired_ids: set[int]) -> list[Call]:
    """Return the calls after the last matched one with a tensor. A run that gives up may still end in a `barrier`."""
    end = []
    for call in reversed(calls):
        if id(call) not in paired_ids:
            end.append(call)
        elif any(type(value.content) is Tensor for value in call.values):
            break
    return end[::-1]


def _float_results(call: Call) -> list[Tensor]:
    """Return a call's float outputs. One without outputs, such as a fused optimizer, writes into its inputs."""
    has_results = any(value.role is Role.OUTPUT and value.content is not None for value in call.values)
    contents = (value.content for value in call.values if value.role is Role.OUTPUT or not has_results)
    return [tensor for tensor in contents if type(tensor) is Tensor and not dtype_of(tensor).is_exact]


def _has_outputs(call: Call) -> bool:
    return any(value.role is Role.OUTPUT for value in call.values)
