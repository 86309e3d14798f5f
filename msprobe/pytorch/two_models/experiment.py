"""The runs that compare two models, in order.

1. Both run freely, which gives the effect of their differences, and the calls that they have in common.
2. Both run in isolation, so that each tensor between two modules shows the error of one module's own code.
3. If a tensor is off by more than a rounding or two, the bench runs once more, and rounds as the target does.
4. If faults remain, the target runs once more, for the pattern of their errors. No tensor of it is ever kept.

If all modules pass and the free runs still end apart, the bench also runs freely while it rounds as the target does.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import nn

from msprobe.api import Comparison
from msprobe.comparison.kept_tables import KeptTables
from msprobe.comparison.results import Cause, Row, Verdict
from msprobe.core.errors import UserError
from msprobe.core.statistics.difference import Deviation
from msprobe.diagnosis.findings.summarize import Tally
from msprobe.diagnosis.isolation.single_results import Ruling, judge_by_noise, judge_result, judge_weight
from msprobe.diagnosis.patterns.examine import EXAMINED_CAUSES, can_be_examined
from msprobe.diagnosis.patterns.fits import examine_pair
from msprobe.diagnosis.tolerances import GROSS
from msprobe.dump.model import Phase, Tensor, dtype_of
from msprobe.pipeline.job import Outcome
from msprobe.pytorch.two_models import remarks
from msprobe.pytorch.two_models.casts import Arguments, epsilon_of
from msprobe.pytorch.two_models.control_run import RoundingOperands, attention_unfused
from msprobe.pytorch.two_models.free_noise import FreeNoise
from msprobe.pytorch.two_models.free_run import WRITTEN, FreeRun
from msprobe.pytorch.two_models.isolated_runs import STATE, FollowingRun, Kept, LeadingRun, Spot
from msprobe.pytorch.two_models.measure import measure_difference, measure_row, source_of
from msprobe.pytorch.two_models.nests import is_plain
from msprobe.pytorch.two_models.plan import backward_roots, pair_names, plan_calls
from msprobe.pytorch.two_models.results_table import FREE, WEIGHT, Measured, ResultsTable
from msprobe.pytorch.two_models.side import ROOT, CallKey, Side

_RUNS_FOR_A_TIE = 8  # each tips a given tie with a chance of one half at most


def run_experiment(
    target: nn.Module, bench: nn.Module, arguments: Arguments, backward: bool, names: Mapping[str, str]
) -> Comparison:
    sides = Side("target", target, arguments, backward), Side("bench", bench, arguments, backward)
    if sides[0].model is sides[1].model:
        raise UserError(
            "the target and the bench are the same model, so they could never differ",
            remedy="`model.to(...)` changes a model in place: make the target from `copy.deepcopy(bench)`",
        )
    pair_names(*sides, names)
    for side in sides:
        side.shared_dtype = max((each.dtype or torch.float64 for each in sides), key=epsilon_of)
    try:
        experiment = _Experiment(*sides)
    except RuntimeError:
        if not sides[0].has_uncast_arguments():
            raise
        for side in sides:  # the model needs them in its own dtype
            side.keeps_whole_numbers = False
        experiment = _Experiment(*sides)
    return experiment.run()


class _Experiment:
    def __init__(self, target: Side, bench: Side) -> None:
        self._target, self._bench = target, bench
        self._free = FreeRun(target), FreeRun(bench)
        for run in reversed(self._free):
            run.run()
        self._plan = plan_calls(*self._free)
        self._table = ResultsTable(*self._free, self._plan)
        self._measured: dict[Spot, Measured] = {}
        self._weights: dict[Spot, tuple[torch.Tensor, torch.Tensor]] = {}
        self._lead = LeadingRun(bench, self._plan, self._table.coarsest)
        own, other = (run.kernels[torch.ops.aten._softmax.default] for run in self._free)
        self._has_eager_target = own > other

    def run(self) -> Comparison:
        gradients = self._run_freely_backward()
        self._measure_weights()
        self._lead.run()
        isolated = FollowingRun(self._target, self._plan, self._lead.recording, self._measure)
        isolated.run()
        self._settle_doubts()
        outputs = self._measure_free_outputs()
        noise = FreeNoise(self._free[1], self._table.free_dtype(), self._has_eager_target)
        table = self._table.build(self._measured, outputs, noise)
        self._examine([cause for cause in table.causes if cause.verdict is Verdict.ERROR][:EXAMINED_CAUSES])
        remarks.add_remarks(table, *self._free, self._plan, isolated.isolated)
        tally, tables = Tally(self._table.set_sources), KeptTables()
        tally.add(table)
        tally.finish()
        tally.summary.effects = remarks.describe_effects([each.row for each in outputs], gradients)
        tables.add(table)
        return Comparison(Outcome(tally.summary, 1, []), tables, described=EXAMINED_CAUSES)

    def _run_freely_backward(self) -> list[tuple[int, Deviation]]:
        """Return the size and the error of each parameter's gradient."""
        if not (roots := backward_roots(self._plan)):
            return []
        own = self._free[0].run_backward([pair.target for pair in roots])
        other = self._free[1].run_backward([pair.bench for pair in roots])
        pairs = {id(other[path]): (own[path], other[path]) for path in own if path in other}
        return [(t.numel(), measure_difference(t, b).deviation) for t, b in pairs.values() if t.shape == b.shape]

    def _measure_weights(self) -> None:
        others, rows = self._bench.weights(), dict[tuple[int, int], Row]()
        for path, own in self._target.weights().items():
            other = others.get(path)
            if other is not None and own.shape == other.shape and is_plain(own) and is_plain(other):
                spot = Spot(ROOT, WEIGHT + path)
                row = rows.get((id(own), id(other))) or measure_row(spot.slot, own, other)
                rows[id(own), id(other)], self._weights[spot] = row, (own, other)
                owner = self._table.owner_of(spot, ROOT)
                self._measured[spot] = Measured(row, owner, judge_weight(row, self._table.precision_of(None, row)))

    def _measure(self, spot: Spot, maker: CallKey, tensor: torch.Tensor, kept: Kept) -> None:
        is_passed_on = kept.description and tensor.device == kept.values.device and tensor.dtype == kept.values.dtype
        if is_passed_on and spot.is_input and spot.phase is Phase.FORWARD and torch.equal(tensor, kept.values):
            return
        row, maker = measure_row(spot.slot, tensor, kept.values, kept.description), self._table.owner_of(spot, maker)
        assert row.bench and type(row.bench.content) is Tensor
        kept.description = row.bench.content
        self._measured[spot] = Measured(row, maker, judge_result(row, self._table.precision_of(maker, row)))

    def _settle_doubts(self) -> None:
        """Measure the noise of each result that did not pass, in one control run for each dtype among them."""
        doubts: dict[torch.dtype, set[Spot]] = {}
        for spot, (row, maker, ruling) in self._measured.items():
            if ruling.verdict is not Verdict.PASS and row.deviation and spot not in self._weights:
                doubts.setdefault(self._control_dtype(maker, row), set()).add(spot)
        for dtype, spots in doubts.items():
            for seed in range(_RUNS_FOR_A_TIE):
                unjudged = set(spots)
                if self._has_eager_target:
                    # The model's code may rely on the strides of the fused kernel's result.
                    with suppress(RuntimeError), attention_unfused():
                        self._run_control(dtype, unjudged, seed)
                if unjudged:
                    self._run_control(dtype, unjudged, seed)
                spots.intersection_update([spot for spot in spots if _may_be_a_tie(self._measured[spot])])
                if not spots:
                    break

    def _run_control(self, dtype: torch.dtype, spots: set[Spot], seed: int) -> None:
        """Judge the results at these spots again, and take each that is judged out of the set."""

        def judge_again(spot: Spot, _: CallKey, tensor: torch.Tensor, kept: Kept) -> None:
            if spot in spots and tensor.shape == kept.values.shape:
                spots.remove(spot)
                row, maker, ruling = self._measured[spot]
                noise = measure_difference(tensor, kept.values).deviation
                is_sum = spot.phase is not Phase.FORWARD or spot.slot.startswith(STATE)
                ruling = judge_by_noise(row, ruling, noise, self._table.precision_of(maker, row), is_sum)
                self._measured[spot] = Measured(row, maker, ruling)

        run = FollowingRun(self._bench, self._plan, self._lead.recording, judge_again)
        run.run(RoundingOperands(self._bench.model, dtype, seed))

    def _control_dtype(self, maker: CallKey | None, row: Row) -> torch.dtype:
        precision = self._table.precision_of(maker, row)
        dtype: torch.dtype = getattr(torch, precision.dtype.name, torch.float32)
        return max(dtype, torch.float16, key=epsilon_of) if precision.has_tf32 else dtype  # as many bits of fraction

    def _measure_free_outputs(self) -> list[Measured]:
        measured = []
        for pair in (pair for pair in self._plan[ROOT].results if not pair.target.startswith(WRITTEN)):
            own, other = self._free[0].outputs[pair.target], self._free[1].outputs[pair.bench]
            row = measure_row(FREE + pair.target, self._target.padding.filled(own, other), other)
            ruling = judge_result(row, self._table.whole_precision(row), len(self._free[0].calls))
            measured.append(Measured(row, ROOT, ruling if ruling.verdict is not Verdict.PASS else Ruling()))
        return measured

    def _examine(self, causes: list[Cause]) -> None:
        wanted = {spot: cause for cause in causes if (spot := self._table.spot_of(cause)) and cause.row.deviation}

        def examine(spot: Spot, _: CallKey, tensor: torch.Tensor, kept: Kept) -> None:
            cause = wanted.get(spot)
            if cause and cause.row.deviation and tensor.shape == kept.values.shape:
                _examine(cause, cause.row.deviation, tensor, kept.values)

        for spot in wanted.keys() & self._weights.keys():
            examine(spot, ROOT, self._weights[spot][0], Kept(self._weights[spot][1]))
        if wanted.keys() - self._weights.keys():
            FollowingRun(self._target, self._plan, self._lead.recording, examine).run()


def _may_be_a_tie(each: Measured) -> bool:
    """Say whether an error lies in a few of a result's integers, which the control may not have tipped so far."""
    content, deviation = each.row.target.content, each.row.deviation
    assert type(content) is Tensor and deviation is not None
    is_few = deviation.differing <= GROSS * math.prod(content.shape)
    return each.ruling.verdict is Verdict.ERROR and dtype_of(content).is_exact and is_few


def _examine(cause: Cause, deviation: Deviation, target: torch.Tensor, bench: torch.Tensor) -> None:
    content = cause.row.target.content
    assert type(content) is Tensor
    if can_be_examined(dtype_of(content), content.shape):
        allowed = min(cause.row.allowed or dtype_of(content).epsilon, deviation.relative_l2 / 2)
        cause.pattern, cause.error_map = examine_pair(source_of(target), source_of(bench), deviation, allowed, True)
