"""The rules that judge one step of two monitored runs. Their order is that of the step, and the first error counts."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from msprobe.comparison.results import Kind
from msprobe.diagnosis.long_runs import ties, tolerances
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.gradient_patterns import (
    describe_loop_fault,
    find_end_of_shared_factor,
    find_start_of_factor,
)
from msprobe.diagnosis.long_runs.step_case import SIDES, StepCase
from msprobe.dump.curves.model import Quantity
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_class

_AGREEING = "although the gradients and the settings agree"


def other_sizes(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.checks.other_sizes[case.row]):
        target, bench = (f"{side.elements[case.row, column]:,.0f}" for side in case.measured.sides)
        is_batch = case.channel(column).key.quantity is Quantity.BATCH
        what, kind = ("batch", Kind.DATA) if is_batch else ("parameter", Kind.SHAPE)
        yield case.error(
            column, kind, f"the {what} has {target} elements, against {bench}{_describe_lag(case, column)}"
        )


def other_batch(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.excess > 1, Quantity.BATCH):
        is_exact = case.limits.allowed[case.row, column] == tolerances.EXACT
        size = "" if is_exact else f": {case.describe_distance(column)}"
        yield case.error(column, Kind.DATA, f"the batches differ{_describe_lag(case, column) or size}")


def other_weights(case: StepCase) -> Iterator[Event]:
    for side, changes in zip(SIDES, case.checks.changed_weights, strict=True):
        if columns := case.marked(changes[case.row] > 0):
            size = f"by {changes[case.row, columns[0]]:.1e}{_and_others(columns)}"
            reason = f"only the {side}'s weights changed between two updates, {size}, as when a checkpoint is loaded"
            yield case.error(columns[0], Kind.WEIGHTS, reason)
    if columns := case.marked(case.excess > 1, Quantity.WEIGHT):
        size = f"{case.describe_distance(columns[0])}{_and_others(columns)}"
        yield case.error(columns[0], Kind.WEIGHTS, f"the runs begin with other weights: {size}")


def scaled_weights(case: StepCase) -> Iterator[Event]:
    if not math.isnan(factor := case.limits.weight_factors[case.row]):
        reason = f"most weights have gradually come to {factor:.4f} times the bench's: compare the weight decay"
        yield case.warning(_most_typical(case, Quantity.WEIGHT), reason)


def other_outputs(case: StepCase) -> Iterator[Event]:
    column = case.first_beyond(Quantity.OUTPUT)
    yield from _first_nonfinite(case, Quantity.OUTPUT, up_to=column)
    if column is None:
        return
    size, (target, bench) = case.describe_distance(column), case.norms(column)
    if _has_no_effect(case, column):
        yield case.warning(column, f"{size}, which the gradients do not show, as with the outputs at padding")
    elif _is_scaled(case, column):
        yield case.error(column, Kind.SCALE, f"the output is {target / bench:.4g} times the bench's: {size}")
    elif explained := ties.explain_by_choice(case, column):
        yield case.warning(column, f"{size}; rounding may have tipped a choice such as a router's", explained)
    elif family_of_class(case.channel(column).class_name) is Family.RANDOM:
        yield case.error(column, Kind.RANDOM_STATE, size)
    else:
        yield case.error(column, Kind.UNEXPLAINED, f"{size}; it begins in this module, or since the one before")


def other_loss(case: StepCase) -> Iterator[Event]:
    yield from _first_nonfinite(case, Quantity.LOSS)
    # A loss is one number, whose error is a matter of luck. It only says where the gradients' error comes from.
    is_followed = any(
        _is_at_loss(case, each) for each in case.marked(case.excess >= tolerances.CLEAR, Quantity.GRADIENT)
    )
    for column in case.marked(case.excess > 1, Quantity.LOSS):
        target, bench = (side.sketches[case.row, column, 0] for side in case.measured.sides)
        reason = f"the loss is {target:.7g} against {bench:.7g}, although the watched outputs agree"
        if is_followed or case.is_beyond(case.limits.gradient_gain):
            yield case.error(column, Kind.DATA, f"{reason}: compare the labels and the loss function")
        elif case.excess[column] > tolerances.OTHER_LOSS:
            yield case.warning(column, f"{reason}; clipping may hide a factor on it, such as a sum's against a mean's")


def other_skip(case: StepCase) -> Iterator[Event]:
    if not case.checks.skipped_on_one_side[case.row]:
        return
    gradients = case.pair.span(Quantity.GRADIENT)
    column, *_ = [*case.marked(case.checks.nonfinite_on_one_side[case.row], Quantity.GRADIENT), gradients.start]
    side = int(case.measured.bench.is_skipped[case.row])
    scales = [each.loss_scales[case.row] for each in case.measured.sides]
    reason = f"a gradient overflows at the loss scale {scales[side]:g}, and only the {SIDES[side]} skips the update"
    drift = np.median(case.limits.earlier.highest[case.row, gradients])
    if scales[1 - side] >= tolerances.SCALES_APART * scales[side]:
        yield case.error(column, Kind.NONFINITE, f"{reason}; the {SIDES[1 - side]} has the scale {scales[1 - side]:g}")
    elif scales[1 - side] == 1 < scales[side]:
        yield case.warning(column, f"{reason}, as its scaler must now and then; the other side has none", math.inf)
    elif drift > tolerances.TIPPED_OVERFLOW:
        yield case.warning(column, f"{reason}, as may happen where gradients lie {drift:.1e} apart", math.inf)
    else:
        yield case.error(column, Kind.NONFINITE, reason)


def other_gradients(case: StepCase) -> Iterator[Event]:
    if not case.checks.skipped_on_one_side[case.row]:
        yield from _first_nonfinite(case, Quantity.GRADIENT)
    if columns := case.marked(case.checks.gradient_on_one_side[case.row]):
        side = SIDES[not case.norms(columns[0])[0]]
        yield case.error(columns[0], Kind.GRADIENT, f"only the {side} has this gradient{_and_others(columns)}")
    if (column := case.first_beyond(Quantity.GRADIENT)) is None:
        return
    size, start_of_factor = case.describe_distance(column), find_start_of_factor(case)
    if loop_fault := describe_loop_fault(case):
        yield case.error_if_clear(column, Quantity.GRADIENT, Kind.UPDATE, f"{size}; {loop_fault}")
        return
    if start_of_factor is not None and start_of_factor < column:
        return  # `scaled_gradients` names that one
    if explained := ties.explain_by_kink(case):
        yield case.warning(column, f"{size}; rounding may have tipped a kink such as a ReLU's", explained)
        return
    if _is_at_loss(case, column) and (explained := ties.explain_by_softmax(case)):
        yield case.warning(column, f"{size}; the loss's softmax may have magnified the error of the logits", explained)
        return
    if ties.stands_alone(case):
        where = "this gradient alone differs"
    elif not _is_at_loss(case, column):
        where = "it is the first of the backward pass to differ"
    elif (later := find_end_of_shared_factor(case, column)) is not None:
        yield _behind_clipped_gradients(case, column, later)
        return
    else:
        has_outputs = case.pair.span(Quantity.OUTPUT).stop > 0
        causes = (
            "other labels or another loss function" if has_outputs else "another batch, forward pass or last update"
        )
        where = f"the backward pass differs from its start, as it does with {causes}"
    yield case.error_if_clear(column, Quantity.GRADIENT, Kind.GRADIENT, f"{size}; {where}")


def outlying_gradient(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.limits.is_outlier[case.row]):
        target, bench = case.norms(column)
        norm = f"its norm is {target / bench:.3g} times the bench's"
        yield case.error(
            column, Kind.GRADIENT, f"{case.describe_distance(column)}; this gradient alone leaps, and {norm}"
        )


def scaled_gradients(case: StepCase) -> Iterator[Event]:
    if not case.is_beyond(case.limits.gradient_gain):
        return
    size = f"{case.measured.gains[Quantity.GRADIENT][case.row]:.4g} times the bench's"
    if (column := find_start_of_factor(case)) is not None:
        reason = f"from this one on, most gradients are {size}; those ahead of it in the backward pass agree"
        yield case.error(column, Kind.GRADIENT, reason)
    else:
        reason = f"all gradients are {size}: compare clipping, accumulation, the loss's reduction and its scale"
        yield case.error(_most_typical(case, Quantity.GRADIENT), Kind.SCALE, reason)


def other_settings(case: StepCase) -> Iterator[Event]:
    for place in np.flatnonzero(case.checks.other_settings[case.row]).tolist():
        name, target, bench, columns = case.settings.describe(case.measured, case.row, place)
        name = "the learning rate (lr)" if name == "lr" else name
        yield case.error(columns[0], Kind.UPDATE, f"{name} is {target:.6g} against {bench:.6g}{_and_others(columns)}")


def other_state(case: StepCase) -> Iterator[Event]:
    for side, is_lost in zip(SIDES, case.checks.lost_state, strict=True):
        if columns := case.marked(is_lost[case.row]):
            reason = f"the {side} has lost the optimizer's state{_and_others(columns)}, as in a resume without it"
            yield case.error(columns[0], Kind.UPDATE, reason)
    yield from _first_nonfinite(case, Quantity.STATE)
    yield from _farthest_of_update(case, Quantity.STATE, "the optimizer's state")
    for side, shares in zip(SIDES, case.checks.stray_momentum, strict=True):
        if columns := case.marked(shares[case.row] > 0):
            size = f"by {shares[case.row, columns[0]]:.1e}{_and_others(columns)}"
            reason = f"only the {side}'s momentum strays from its gradients, {size}"
            yield case.error(columns[0], Kind.UPDATE, f"{reason}, as when it is rounded or has weight decay in it")


def other_updates(case: StepCase) -> Iterator[Event]:
    yield from _first_nonfinite(case, Quantity.UPDATE)
    if case.is_beyond(case.limits.update_gain):
        reason = f"all updates are {case.measured.gains[Quantity.UPDATE][case.row]:.3g} times the bench's, {_AGREEING}"
        yield case.error(_most_typical(case, Quantity.UPDATE), Kind.UPDATE, reason)
    if case.is_beyond(case.limits.update_distance):
        reason = f"most updates differ, typically by {case.limits.update_distance.values[case.row]:.1e}, {_AGREEING}"
        yield case.error(_most_typical(case, Quantity.UPDATE), Kind.UPDATE, reason)
    yield from _farthest_of_update(case, Quantity.UPDATE, "the update")


def shared_nan(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.checks.nonfinite_on_both_sides[case.row]):
        yield case.error(
            column, Kind.NONFINITE, "both runs have NaN or infinities here, and cannot be compared further"
        )


RULES: tuple[Callable[[StepCase], Iterator[Event]], ...] = (
    other_sizes,
    other_batch,
    other_weights,
    scaled_weights,
    other_outputs,
    other_loss,
    other_skip,
    other_gradients,
    outlying_gradient,
    scaled_gradients,
    other_settings,
    other_state,
    other_updates,
    shared_nan,
)


def _first_nonfinite(case: StepCase, quantity: Quantity, up_to: int | None = None) -> Iterator[Event]:
    for column in case.marked(case.checks.nonfinite_on_one_side[case.row], quantity):
        if up_to is None or column < up_to:
            side = SIDES[math.isfinite(case.norms(column)[0])]
            yield case.error(column, Kind.NONFINITE, f"only the {side} has NaN or infinities")


def _farthest_of_update(case: StepCase, quantity: Quantity, what: str) -> Iterator[Event]:
    if columns := case.marked(case.excess > 1, quantity):
        column = max(columns, key=case.excess.__getitem__)
        size = f"{case.describe_distance(column)}{_and_others(columns)}"
        yield case.error_if_clear(column, quantity, Kind.UPDATE, f"{what} differs, {_AGREEING}: {size}")


def _is_at_loss(case: StepCase, column: int) -> bool:
    """Say whether a gradient is of the module at which the backward pass begins."""
    return case.channel(column).module == case.channel(case.pair.span(Quantity.GRADIENT).start).module


def _behind_clipped_gradients(case: StepCase, first: int, later: int) -> Event:
    """Name the `later` gradient. Its own limit is too wide, since that follows from the distance of the `first`."""
    first_factor, later_factor = (target / bench for target, bench in map(case.norms, (first, later)))
    reason = (
        f"its norm is {later_factor:.4g} times the bench's; the gradients ahead of it in the backward pass differ "
        f"only by the factor {first_factor:.4g}, which clipping can cause"
    )
    if abs(math.log(later_factor / first_factor)) > tolerances.CLEAR * case.limits.allowed[case.row, first]:
        return case.error(later, Kind.GRADIENT, reason)
    return case.error_if_clear(later, Quantity.GRADIENT, Kind.GRADIENT, reason)


def _has_no_effect(case: StepCase, column: int) -> bool:
    """Say whether the gradients are far closer than they could be if an output's difference reached the loss."""
    span = case.pair.span(Quantity.GRADIENT)
    known = case.distances[span][~np.isnan(case.distances[span])]
    is_within_limits = (case.distances[span] > case.limits.allowed[case.row, span]).sum() == 0
    return bool(known.size and is_within_limits and np.median(known) < tolerances.LEAST_EFFECT * case.distances[column])


def _is_scaled(case: StepCase, column: int) -> bool:
    """Say whether a factor accounts for a tensor's error. One does for any error of a few numbers."""
    target, bench = case.norms(column)
    is_large = case.measured.target.elements[case.row, column] >= tolerances.MANY_ELEMENTS
    share = abs(target - bench) / case.measured.gaps[case.row, column]
    return bool(case.pair.has_sketches and is_large and target * bench > 0 and share >= tolerances.SCALE_SHARE)


def _most_typical(case: StepCase, quantity: Quantity) -> int:
    """Return the column with the median distance, to stand for all."""
    columns = sorted(case.marked(np.isfinite(case.distances), quantity), key=case.distances.__getitem__)
    return columns[len(columns) // 2]


def _describe_lag(case: StepCase, column: int) -> str:
    for side, lags in enumerate(case.checks.repeats_other_batch):
        if column < lags.shape[1] and lags[case.row, column]:
            return f": the {SIDES[side]} has the batch that the {SIDES[1 - side]} had in the step before"
    return ""


def _and_others(columns: list[int]) -> str:
    return f" (and in {len(columns) - 1:,} more)" if columns[1:] else ""
