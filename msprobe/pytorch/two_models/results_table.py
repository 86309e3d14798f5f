"""Putting the judged tensors into a `Table`, with one cause for each module that is at fault."""

from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import CallPair, Cause, Kind, Row, Table, Verdict
from msprobe.core.dtypes import FLOAT64, coarser, find_dtype
from msprobe.diagnosis.isolation.single_results import Precision, Ruling, judge_free_output
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.tolerances import CLEAR, FORM_ERROR, GROSS, NEGLIGIBLE
from msprobe.dump.model import Call, Mode, Phase, Role, Tensor, dtype_of
from msprobe.pytorch.compile_accuracy_checker.side_runs import may_use_tf32
from msprobe.pytorch.two_models.casts import epsilon_of
from msprobe.pytorch.two_models.free_noise import FreeNoise
from msprobe.pytorch.two_models.free_run import Draw, FreeRun
from msprobe.pytorch.two_models.isolated_runs import GRADIENT, HELD, STATE, Spot
from msprobe.pytorch.two_models.plan import Plan, enclosing
from msprobe.pytorch.two_models.side import ROOT, CallKey

WEIGHT, FREE = "parameters.", "free."  # before a weight's path, and before an output of the free runs
_PLACE = Place(None, None)


class Measured(NamedTuple):
    row: Row
    maker: CallKey  # the call whose own code made the tensor, or whose weight it is
    ruling: Ruling


class ResultsTable:
    def __init__(self, target: FreeRun, bench: FreeRun, plan: Plan) -> None:
        self._runs, self._plan = (target, bench), plan
        self._table = Table(_PLACE, None, None, Mode.TENSOR)
        self._pairs: dict[tuple[CallKey, Phase], CallPair] = {}
        self._spots: dict[Cause, tuple[Spot | None, CallKey]] = {}
        self._faults: dict[str, Cause] = {}  # by the module's path
        self._first_calls = {key.path: key for key in reversed(plan)}
        self._draws = [_draws_by_call(run, plan) for run in self._runs]
        self._readers = self._readers_by_weight()
        self._forms = self._forms_by_call()
        self._tf32 = {
            kernel
            for kernel in ("mm", "conv")
            for run in self._runs
            for device in run.side.devices
            if may_use_tf32(kernel, device)
        }
        dtypes = (dtype for forms in self._forms.values() for dtype, _ in forms)
        self.coarsest = max(dtypes, key=epsilon_of, default=torch.float64)

    def owner_of(self, spot: Spot, maker: CallKey) -> CallKey:
        """Return the call that answers for a tensor. That for a weight is the first of the nearest module around it."""
        prefix = next((prefix for prefix in (WEIGHT, GRADIENT, STATE) if spot.slot.startswith(prefix)), None)
        return maker if prefix is None else self._call_around(spot.slot.removeprefix(prefix))

    def precision_of(self, key: CallKey | None, row: Row) -> Precision:
        """Return how exactly the own code of a call can compute this row. Without a call, only the row counts."""
        forms = self._forms[key] if key else set()
        tensors = [value.content for value in (row.target, row.bench) if value and type(value.content) is Tensor]
        dtypes = [*filter(None, (find_dtype(str(dtype)) for dtype, _ in forms)), *map(dtype_of, tensors)]
        dtype = reduce(coarser, (dtype for dtype in dtypes if not dtype.is_exact), FLOAT64)
        has_filters = key is not None and "conv" in self._tf32 and (torch.float32, 0) in forms
        has_tf32 = (has_filters or (key is not None and "mm" in self._tf32)) and dtype.name == "float32"
        return Precision(dtype, max([1, *(length for _, length in forms)]), has_tf32)

    def whole_precision(self, row: Row) -> Precision:
        own = self.precision_of(ROOT, row)
        return Precision(coarser(own.dtype, find_dtype(str(self.coarsest)) or own.dtype), own.length, bool(self._tf32))

    def free_dtype(self) -> torch.dtype:
        """Return the narrowest dtype in which the free runs compute. TF32 has as many bits of fraction as float16."""
        return max(torch.float64, self.coarsest, torch.float16 if self._tf32 else torch.float64, key=epsilon_of)

    def build(self, measured: dict[Spot, Measured], outputs: list[Measured], free_noise: FreeNoise) -> Table:
        """Give each row its verdict. The weights come first in `measured`, and the rest in the order of the run."""
        results = [each for spot, each in measured.items() if _is_forward_result(spot)]
        failing = {each.maker.path for each in results if each.ruling.verdict is not Verdict.PASS}
        shared: dict[int, Cause | None] = {}  # by the row of a weight, which several modules may have
        for spot, each in measured.items():
            row = self._add_row(spot, each)
            if each.ruling.verdict is Verdict.PASS:
                continue
            if not spot.slot.startswith(WEIGHT):
                self._blame(spot, each.maker, row, each.ruling)
            elif cause := shared.get(id(each.row)):
                self._faults.setdefault(each.maker.path, cause).inherit(row, _PLACE)
            else:
                readers = {other.maker.path for other in measured.values() if other.row is each.row}
                self._blame(spot, each.maker, row, _ruling_on_weight(each, bool(readers & failing)))
                shared[id(each.row)] = row.cause
        noise = max((each.row.deviation.relative_l2 for each in results if each.row.deviation), default=0.0)
        for each in outputs:
            self._add_free_output(each, max(CLEAR * noise, NEGLIGIBLE), free_noise)
        self._table.calls = sorted(self._pairs.values(), key=lambda pair: pair.target.phase is not Phase.FORWARD)
        self._table.bench_calls = [pair.bench for pair in self._table.calls if pair.bench]
        return self._table

    def spot_of(self, cause: Cause) -> Spot | None:
        return self._spots[cause][0]

    def set_sources(self, table: Table) -> None:
        """Point each cause at the code that is to blame: where it handed the tensor on, or else where it begins."""
        run = self._runs[0]
        for cause, (spot, maker) in self._spots.items():
            is_inside = spot is not None and spot.call not in (maker, ROOT)
            own = (*run.side.definition(maker.path), *run.calls[maker].stack)
            cause.stack = run.calls[spot.call].stack if spot and is_inside else own
            if cause.kind is Kind.DATA and is_inside:  # the row is an inner module's input, and yet a result
                cause.kind = cause.pattern.kind if cause.pattern else Kind.UNEXPLAINED
            if cause.kind is Kind.UNEXPLAINED and run.side.has_children(maker.path):
                cause.kind = Kind.CALLS

    def _blame(self, spot: Spot, maker: CallKey, row: Row, ruling: Ruling) -> None:
        earlier = self._faults.get(maker.path)
        if spot.slot.startswith(HELD):  # any module may have written into such an object
            earlier = earlier or self._first_forward_cause()
        if spot.slot.startswith(GRADIENT):  # it is a sum over all the modules that read the weight
            readers = sorted(self._readers.get(spot.slot.removeprefix(GRADIENT), set()) - {maker.path})
            faults = filter(None, (earlier, *map(self._faults.get, readers)))
            earlier = min(faults, key=lambda cause: cause.verdict is not Verdict.ERROR, default=None)
            if readers:
                names = ", ".join(path or "the model" for path in readers[:3])
                ruling = ruling._replace(reason=f"{ruling.reason}; the code of {names} adds to this gradient too")
        is_alike = earlier and (earlier.verdict is Verdict.ERROR or earlier.kind is Kind.RANDOM_STATE)
        if earlier and (is_alike or ruling.verdict is Verdict.WARNING or spot.slot.startswith((GRADIENT, STATE))):
            earlier.inherit(row, _PLACE)
            return
        if not spot.slot.startswith(WEIGHT):
            ruling = self._with_random_numbers(maker, ruling)
        if spot.call not in (maker, ROOT):
            what = "this input of an inner module" if spot.phase is Phase.FORWARD else "this gradient"
            ruling = ruling._replace(reason=f"its own code makes {what}; {ruling.reason}")
        cause = self._faults[maker.path] = self._add_cause(spot, maker, row, ruling)
        parent = self._runs[0].calls[maker].parent if ruling.kind is Kind.SHAPE else None
        while parent:  # a tensor of another shape could not be replaced
            self._faults.setdefault(parent.path, cause)
            parent = self._runs[0].calls[parent].parent

    def _with_random_numbers(self, maker: CallKey, ruling: Ruling) -> Ruling:
        own, other = (draws.get(maker, set()) for draws in self._draws)
        if own == other and all(draw.kernels for draw in own):
            return ruling
        drawing = [run.side.label for run, draws in zip(self._runs, (own, other), strict=True) if draws]
        if len(drawing) == 2 and ruling.kind not in (Kind.SHAPE, Kind.NONFINITE):
            reason = "not checked: it draws random numbers, and the results differ; call eval() on both models"
            return Ruling(Verdict.WARNING, reason, kind=Kind.RANDOM_STATE)
        if len(drawing) == 1:
            reason = f"only the {drawing[0]} draws random numbers here, as dropout does in training mode"
            return ruling._replace(reason=f"{reason}; {ruling.reason}", kind=Kind.RANDOM_STATE)
        return ruling

    def _add_free_output(self, each: Measured, explained: float, noise: FreeNoise) -> None:
        """Add an output of the free runs. Unless a module is at fault, an error up to `explained` is their noise."""
        row = self._add_row(Spot(ROOT, each.row.target.slot), each)
        ruling, operand, cause = each.ruling, operand_of(row), self._first_forward_cause()
        if ruling.verdict is Verdict.PASS:
            return
        if cause:
            cause.inherit(row, _PLACE)
            return
        if ruling.kind or operand is None:
            ruling = ruling._replace(verdict=Verdict.ERROR if ruling.kind else Verdict.WARNING)
        elif operand.deviation.relative_l2 >= GROSS or (
            ruling.verdict is Verdict.ERROR and operand.deviation.relative_l2 > explained
        ):
            slot = next(pair.bench for pair in self._plan[ROOT].results if FREE + pair.target == each.row.target.slot)
            judged = judge_free_output(row, *noise.of(slot))
            ruling = ruling._replace(verdict=judged.verdict, reason=judged.reason, rule=ruling.rule or judged.rule)
        else:
            row.reason = "within rounding: every module passes by itself, and their roundings add up"
            return
        reason = f"every module passes by itself, and yet the free runs end apart: {ruling.reason}"
        if ruling.verdict is Verdict.ERROR:
            self._add_cause(None, ROOT, row, ruling._replace(reason=reason))
        else:
            row.verdict, row.reason = Verdict.WARNING, reason

    def _readers_by_weight(self) -> dict[str, set[str]]:
        """Return the paths of the modules whose own code reads each parameter, on either side."""
        readers: defaultdict[str, set[str]] = defaultdict(set)
        for run in self._runs:
            for path, weight in run.side.weights().items():
                readers[path] |= {enclosing(run, key, self._plan).path for key in run.readers.get(id(weight), ())}
        return readers

    def _first_forward_cause(self) -> Cause | None:
        causes = [cause for cause in self._table.causes if cause.call.phase is Phase.FORWARD]
        # A weight that is only a warning has changed no result.
        causes = [cause for cause in causes if cause.verdict is Verdict.ERROR or cause.kind is not Kind.WEIGHTS]
        return min(causes, key=lambda cause: cause.verdict is not Verdict.ERROR, default=None)

    def _add_cause(self, spot: Spot | None, maker: CallKey, row: Row, ruling: Ruling) -> Cause:
        call = self._pair(maker, spot.phase if spot else Phase.FORWARD).target
        position = len(self._table.causes)
        cause = Cause(
            _PLACE, position, call, row, ruling.kind, ruling.reason, ruling.verdict, ruling.rule, ruling.evidence
        )
        cause.stands_alone = True
        row.verdict, row.reason, row.cause = ruling.verdict, ruling.reason, cause
        self._table.causes.append(cause)
        self._spots[cause] = spot, maker
        return cause

    def _add_row(self, spot: Spot, each: Measured) -> Row:
        """Add a row to the call that shows the tensor, which need not be the one that made it."""
        key, slot, role = spot.call, spot.slot, Role.INPUT if spot.is_input else Role.OUTPUT
        if prefix := next((prefix for prefix in (WEIGHT, GRADIENT, STATE) if slot.startswith(prefix)), None):
            key, role = each.maker, Role.PARAMETER if prefix == WEIGHT else Role.OUTPUT
            name = slot.removeprefix(prefix).removeprefix(f"{key.path}." if key.path else "")
            slot = name if prefix == GRADIENT else prefix + name
        elif spot.phase is Phase.BACKWARD:
            slot, role = f"grad_{slot}", Role.OUTPUT if spot.is_input else Role.INPUT
        pair = self._pair(key, spot.phase)
        assert pair.bench and each.row.bench
        values = [
            replace(value, name=f"{call.name}.{slot}", slot=slot, role=role)
            for call, value in ((pair.target, each.row.target), (pair.bench, each.row.bench))
        ]
        pair.target.values.append(values[0])
        pair.bench.values.append(values[1])
        reason = each.ruling.reason if each.ruling.verdict is Verdict.PASS else ""
        pair.rows.append(
            replace(each.row, target=values[0], bench=values[1], allowed=each.ruling.allowed, reason=reason)
        )
        if not spot.slot.startswith(WEIGHT):  # calls are listed in the order in which they finished
            self._pairs[key, spot.phase] = self._pairs.pop((key, spot.phase))
        return pair.rows[-1]

    def _pair(self, key: CallKey, phase: Phase) -> CallPair:
        if (key, phase) not in self._pairs:
            target, bench = (self._call(run, key, phase) for run in self._runs)
            self._pairs[key, phase] = CallPair(target, bench, [], [])
        return self._pairs[key, phase]

    def _call(self, run: FreeRun, key: CallKey, phase: Phase) -> Call:
        operator, seen = run.side.operator(key.path), run.calls[key]
        number = "" if phase is Phase.PARAMETER_GRADIENTS else f".{key.number}"
        parent = seen.parent and enclosing(run, seen.parent, self._plan)
        around = parent and f"{run.side.operator(parent.path)}.forward.{parent.number}"
        name = f"{operator}.{phase.value}{number}"
        return Call(name, operator, key.number, phase, [], parent=around, stack=seen.stack, is_isolated=True)

    def _call_around(self, weight: str) -> CallKey:
        path = weight.rpartition(".")[0]
        while path not in self._first_calls:
            path = path.rpartition(".")[0]
        return self._first_calls[path]

    def _forms_by_call(self) -> dict[CallKey, set[tuple[torch.dtype, int]]]:
        """Return the dtype and the longest axis of each tensor that a call's code meets, and 0 for a filter."""
        forms: defaultdict[CallKey, set[tuple[torch.dtype, int]]] = defaultdict(set)
        for run in self._runs:
            for key, seen in run.calls.items():
                own = {
                    (form.dtype, max(form.shape, default=1)) for form in (*seen.inputs.values(), *seen.results.values())
                }
                forms[enclosing(run, key, self._plan)] |= own
                forms[enclosing(run, seen.parent, self._plan)] |= own
            for path, weight in run.side.weights().items():
                if isinstance(weight, torch.nn.Parameter):
                    lengths = [weight[:1].numel() if weight.dim() else 1, *[0] * (weight.dim() > 2)]
                    forms[self._call_around(path)] |= {(weight.dtype, length) for length in lengths}
        return forms


def _draws_by_call(run: FreeRun, plan: Plan) -> dict[CallKey, set[Draw]]:
    draws: defaultdict[CallKey, set[Draw]] = defaultdict(set)
    for key, seen in run.calls.items():
        draws[enclosing(run, key, plan)].update(seen.draws)
    return draws


def _is_forward_result(spot: Spot) -> bool:
    return spot.phase is Phase.FORWARD and not spot.slot.startswith((WEIGHT, STATE))


def _ruling_on_weight(each: Measured, changes_results: bool) -> Ruling:
    """A weight that is wholly different to no effect is stored in another form, such as transposed, or is not used."""
    operand = operand_of(each.row)
    if changes_results or (operand and (operand.error < FORM_ERROR or operand.deviation.nonfinite_mismatches)):
        return each.ruling
    reason = (
        f"{each.ruling.reason}; the module's results agree, so it is stored in another form or these inputs miss it"
    )
    return each.ruling._replace(verdict=Verdict.WARNING, reason=reason)
