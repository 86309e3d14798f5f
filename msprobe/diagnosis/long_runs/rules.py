"""The rules that judge one step of two monitored runs. Their order is that of the step, and the first error counts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from msprobe.comparison.long_runs.distances import Distances, Flags
from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.comparison.results import Kind, Verdict
from msprobe.diagnosis.long_runs import ties
from msprobe.diagnosis.long_runs import tolerances as limit
from msprobe.diagnosis.long_runs.arithmetic import Arithmetic
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.exact_checks import ExactChecks
from msprobe.diagnosis.long_runs.limits import Limits, Pooled
from msprobe.diagnosis.long_runs.optimizer_settings import OptimizerSettings
from msprobe.dump.curves.model import Numbers, Quantity
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_class


@dataclass(frozen=True, slots=True)
class StepCase:
    """One step of a block that has been measured."""

    pair: RankPair
    arithmetic: Arithmetic
    settings: OptimizerSettings
    measured: Distances
    limits: Limits
    checks: ExactChecks
    row: int
    excess: Numbers  # by column: the distance over its limit, or 0 where distances are not judged

    def event(self, column: int, kind: Kind, reason: str, verdict: Verdict = Verdict.ERROR) -> Event:
        channel = self.pair.columns[column].channel
        return Event(int(self.measured.steps[self.row]), self.pair.rank, channel, kind, "", reason, verdict)

    def marked(self, flags: Flags, quantity: Quantity | None = None) -> list[int]:
        span = self.pair.span(quantity) if quantity else slice(0, None)
        return [span.start + place for place in np.flatnonzero(flags[span]).tolist()]

    def first_beyond(self, quantity: Quantity) -> int | None:
        """Return the column at which a quantity begins to differ. That may be just before it passes its limit."""
        peak = self.excess[self.pair.span(quantity)].max(initial=0)
        level = min(max(peak * limit.ONSET_SHARE, limit.ONSET), 1)
        return self.marked(self.excess >= level, quantity)[0] if peak > 1 else None

    def distance_text(self, column: int) -> str:
        distance, earlier = self.limits.distances[self.row, column], self.limits.earlier
        if count := int(earlier.count[self.row, column]):
            steps = f"the {count} steps" if count > 1 else "the step"
            highest = earlier.highest[self.row, column]
            return f"relative error {distance:.1e}, after at most {highest:.1e} in {steps} before"
        return f"relative error {distance:.1e}, where rounding explains {self.limits.allowed[self.row, column]:.1e}"

    def norms(self, column: int) -> tuple[float, float]:
        return float(self.measured.target.norms[self.row, column]), float(self.measured.bench.norms[self.row, column])

    def is_scaled(self, column: int) -> bool:
        """Say whether a factor accounts for a tensor's error."""
        target, bench = self.norms(column)
        share = abs(target - bench) / self.measured.gaps[self.row, column]
        return self.pair.has_sketches and min(target, bench) > 0 and share >= limit.SCALE_SHARE


def other_shapes(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.checks.other_sizes[case.row]):
        target, bench = (f"{side.elements[case.row, column]:,.0f}" for side in case.measured[:2])
        is_batch = case.pair.columns[column].channel.key.quantity is Quantity.BATCH
        what = "batch" if is_batch else "parameter"
        yield case.event(
            column, Kind.DATA if is_batch else Kind.SHAPE, f"the {what} has {target} elements, against {bench}"
        )


def other_batch(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.excess > 1, Quantity.BATCH):
        lag = "".join(
            f": the {side} has the batch that the {other} had in the step before"
            for (side, other), lags in zip((_SIDES, _SIDES[::-1]), case.checks.repeats_other_batch, strict=True)
            if lags[case.row, column]
        )
        is_exact = case.limits.allowed[case.row, column] == limit.EXACT
        yield case.event(
            column, Kind.DATA, "the batches differ" + (lag or ("" if is_exact else f": {case.distance_text(column)}"))
        )


def other_weights(case: StepCase) -> Iterator[Event]:
    for side, changes in zip(_SIDES, case.checks.changed_weights, strict=True):
        if columns := case.marked(changes[case.row] > 0):
            size = f"by {changes[case.row, columns[0]]:.1e}{_and_others(columns)}"
            reason = f"the {side}'s weights changed between two updates, {size}, as when a checkpoint is loaded"
            yield case.event(columns[0], Kind.WEIGHTS, reason)
    if columns := case.marked(case.excess > 1, Quantity.WEIGHT):
        yield case.event(
            columns[0], Kind.WEIGHTS, f"the weights differ: {case.distance_text(columns[0])}{_and_others(columns)}"
        )


def other_outputs(case: StepCase) -> Iterator[Event]:
    column = case.first_beyond(Quantity.OUTPUT)
    for nonfinite in case.marked(case.checks.nonfinite_on_one_side[case.row], Quantity.OUTPUT)[:1]:
        if column is None or nonfinite < column:
            yield _nonfinite_event(case, nonfinite)
    if column is None:
        return
    text = case.distance_text(column)
    gradients = case.excess[case.pair.span(Quantity.GRADIENT)]
    distances = case.limits.distances[case.row]
    # The outputs at padding and masks may hold anything.
    if gradients.any() and gradients.max() < limit.EFFECT and distances[column] > limit.GROSS:
        yield case.event(column, Kind.CALLS, f"{text}; the gradients show no effect", Verdict.WARNING)
    elif case.is_scaled(column) and not ties.has_few_rows(case.pair, case.measured, case.row, column):
        target, bench = case.norms(column)
        yield case.event(column, Kind.SCALE, f"the output is {target / bench:.4g} times the bench's: {text}")
    elif ties.may_be_tipped_choice(case.pair, case.arithmetic, case.measured, distances, case.row, column):
        yield case.event(
            column, Kind.UNEXPLAINED, f"{text}; rounding may have tipped a choice such as a router's", Verdict.WARNING
        )
    else:
        is_random = family_of_class(case.pair.columns[column].channel.class_name) is Family.RANDOM
        kind = Kind.RANDOM_STATE if is_random and distances[column] > limit.GROSS else Kind.UNEXPLAINED
        yield case.event(column, kind, f"{text}; it begins in this module, or since the one before")


def other_loss(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.checks.nonfinite_on_one_side[case.row], Quantity.LOSS):
        yield _nonfinite_event(case, column)
    # A loss is one number, whose error is a matter of luck. It only says where the gradients' error comes from.
    is_followed = case.first_beyond(Quantity.GRADIENT) is not None or case.limits.gradient_gain.excess[case.row] > 1
    for column in case.marked((case.excess > 1) & is_followed, Quantity.LOSS):
        target, bench = (side.sketches[case.row, column, 0] for side in case.measured[:2])
        cause = "the labels, the loss function, or a part of the model whose output is not watched"
        yield case.event(
            column,
            Kind.DATA,
            f"the loss is {target:.7g} against {bench:.7g}, and the gradients follow: compare {cause}",
        )


def other_skip(case: StepCase) -> Iterator[Event]:
    row, blocks = case.row, case.measured[:2]
    scales = [float(side.loss_scales[row]) for side in blocks]
    columns = case.marked(case.checks.nonfinite_on_one_side[row], Quantity.GRADIENT) or [
        case.pair.span(Quantity.GRADIENT).start
    ]
    if case.checks.skipped_on_one_side[row]:
        side = 0 if blocks[0].is_skipped[row] else 1
        reason = (
            f"a gradient overflows at the loss scale {scales[side]:g}, and only the {_SIDES[side]} skips the update"
        )
        drift = np.median(case.limits.earlier.highest[row, case.pair.span(Quantity.GRADIENT)])
        if case.checks.scales_apart[row]:
            yield case.event(
                columns[0], Kind.NONFINITE, f"{reason}; the {_SIDES[1 - side]} has the scale {scales[1 - side]:g}"
            )
        elif drift > limit.TIPPED_OVERFLOW:
            reason += f"; gradients that lie {drift:.1e} apart can do so, and the runs differ from here on"
            yield case.event(columns[0], Kind.NONFINITE, reason, Verdict.WARNING)
        else:
            yield case.event(columns[0], Kind.NONFINITE, reason)


def other_gradients(case: StepCase) -> Iterator[Event]:
    if not case.checks.skipped_on_one_side[case.row]:
        yield from (
            _nonfinite_event(case, each)
            for each in case.marked(case.checks.nonfinite_on_one_side[case.row], Quantity.GRADIENT)[:1]
        )
    gain, distances = case.limits.gradient_gain, case.limits.distances[case.row]
    column = case.first_beyond(Quantity.GRADIENT)
    if column is not None:
        target, bench = case.norms(column)
        if not (target and bench):
            reason = f"only the {_SIDES[not target]} has a gradient other than zero"
            yield case.event(
                column,
                Kind.GRADIENT,
                reason,
                Verdict.WARNING
                if case.arithmetic.has_choices
                and all(case.pair.columns[column])
                and not case.limits.earlier.count[case.row, column]
                else Verdict.ERROR,
            )
        elif ties.may_be_tipped_kink(case.pair, case.arithmetic, case.measured, distances, case.excess, case.row):
            reason = f"{case.distance_text(column)}; rounding may have tipped a kink such as a ReLU's"
            yield case.event(column, Kind.GRADIENT, reason, Verdict.WARNING)
        else:
            where = (
                "this gradient alone differs"
                if ties.stands_alone(case.pair, distances, case.excess)
                else "it is the first of the backward pass to differ"
            )
            yield case.event(column, Kind.GRADIENT, f"{case.distance_text(column)}; {where}")
    elif _is_beyond(case, gain):
        factor = case.measured.gains[Quantity.GRADIENT][case.row]
        reason = f"all gradients are {factor:.4g} times the bench's: compare clipping, accumulation and the loss scale"
        yield case.event(_most_typical(case, Quantity.GRADIENT), Kind.SCALE, reason)


def other_settings(case: StepCase) -> Iterator[Event]:
    for place in np.flatnonzero(case.checks.other_settings[case.row]).tolist():
        name, target, bench, columns = case.settings.describe(case.measured, case.row, place)
        name = "the learning rate (lr)" if name == "lr" else name
        first = case.pair.columns[columns[0]].channel.key.name
        yield case.event(
            columns[0], Kind.UPDATE, f"{name} is {target:.6g} against {bench:.6g}, for {first}{_and_others(columns)}"
        )


def other_state(case: StepCase) -> Iterator[Event]:
    for side, is_lost in zip(_SIDES, case.checks.lost_state, strict=True):
        if columns := case.marked(is_lost[case.row]):
            reason = f"the {side} has lost the optimizer's state{_and_others(columns)}, as in a resume without it"
            yield case.event(columns[0], Kind.UPDATE, reason)
    if columns := case.marked(case.excess > 1, Quantity.STATE):
        column = max(columns, key=case.excess.__getitem__)
        text = f"{case.distance_text(column)}{_and_others(columns)}"
        yield case.event(column, Kind.UPDATE, f"the optimizer's state differs, although the gradient agrees: {text}")


def other_updates(case: StepCase) -> Iterator[Event]:
    nonfinite = case.checks.nonfinite_on_one_side[case.row]
    for quantity in (Quantity.STATE, Quantity.UPDATE):
        yield from (_nonfinite_event(case, column) for column in case.marked(nonfinite, quantity)[:1])
    agreeing = "although the gradients and the settings agree"
    if _is_beyond(case, case.limits.update_gain):
        factor = case.measured.gains[Quantity.UPDATE][case.row]
        yield case.event(
            _most_typical(case, Quantity.UPDATE),
            Kind.UPDATE,
            f"all updates are {factor:.3g} times the bench's, {agreeing}",
        )
    if _is_beyond(case, case.limits.update_distance):
        reason = f"most updates differ, typically by {case.limits.update_distance.values[case.row]:.1e}, {agreeing}"
        yield case.event(_most_typical(case, Quantity.UPDATE), Kind.UPDATE, reason)
    if columns := case.marked(case.excess > 1, Quantity.UPDATE):
        column = max(columns, key=case.excess.__getitem__)
        yield case.event(
            column, Kind.UPDATE, f"the update differs, {agreeing}: {case.distance_text(column)}{_and_others(columns)}"
        )


def shared_nan(case: StepCase) -> Iterator[Event]:
    for column in case.marked(case.checks.nonfinite_on_both_sides[case.row])[:1]:
        yield case.event(
            column, Kind.NONFINITE, "both runs have NaN or infinities from here on, which cannot be compared"
        )


RULES: tuple[Callable[[StepCase], Iterator[Event]], ...] = (
    other_shapes,
    other_batch,
    other_weights,
    other_outputs,
    other_loss,
    other_skip,
    other_gradients,
    other_settings,
    other_state,
    other_updates,
    shared_nan,
)
_SIDES = ("target", "bench")


def _nonfinite_event(case: StepCase, column: int) -> Event:
    side = _SIDES[math.isfinite(case.norms(column)[0])]
    return case.event(column, Kind.NONFINITE, f"only the {side} has NaN or infinities")


def _is_beyond(case: StepCase, pooled: Pooled) -> bool:
    # `excess` is also all zeros where a shared factor is the only difference.
    is_judged = case.excess.any() or not np.nansum(case.limits.distances[case.row])
    return bool(is_judged and pooled.excess[case.row] > 1)


def _most_typical(case: StepCase, quantity: Quantity) -> int:
    """Return the column with the median distance, to stand for all."""
    relative = case.measured.relative[case.row]
    columns = sorted(case.marked(np.isfinite(relative), quantity), key=relative.__getitem__)
    return columns[len(columns) // 2]


def _and_others(columns: list[int]) -> str:
    return f" (and {len(columns) - 1:,} more tensors)" if columns[2:] else " (and 1 more tensor)" if columns[1:] else ""
