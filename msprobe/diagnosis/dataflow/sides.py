"""A table together with the dataflow of its two dumps."""

from collections import defaultdict
from functools import cached_property

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair, Row, Table
from msprobe.core.dtypes import Dtype
from msprobe.diagnosis.dataflow.edges import Ancestry, Dataflow
from msprobe.diagnosis.tolerances import TF32_EPSILON
from msprobe.dump.model import Call, Dump, Format, Role, Tensor, Value
from msprobe.dump.tf32 import tf32_kinds
from msprobe.operators.entry import Family
from msprobe.operators.table import find_operator

_TF32 = Dtype("TF32 or HF32", "float", 4, TF32_EPSILON, 2.0**-136)
_NO_ANCESTRY = Ancestry([], [])


class Sides:
    def __init__(self, table: Table, dumps: tuple[Dump, Dump] | None, has_neighbouring_steps: bool = False) -> None:
        self.has_neighbouring_steps = has_neighbouring_steps
        self.table, self.dumps = table, dumps
        self.hidden_ties: dict[int, str] = {}  # why a router's ties explain a row, by its `id`
        self.wrong_mixtures: list[tuple[CallPair, Row, str]] = []  # results that recorded ties do not explain, and why
        self.calls = causal_order(table.calls)
        # Edges of one side alone would link tensors that the other side's dump cannot.
        self.has_edges = bool(dumps and all(dump.has_edges for dump in dumps))
        self.has_api_calls = any(not pair.target.is_module for pair in self.calls)
        self.is_fully_recorded = self.has_edges and self.has_api_calls and not any(map(_leaves_calls_out, dumps or ()))

    @cached_property
    def target(self) -> Dataflow:
        return Dataflow((pair.target for pair in self.calls), self.has_edges)

    @cached_property
    def bench(self) -> Dataflow:
        calls = self.dumps[1].calls if self.dumps and self.table.place.format is Format.RECORDS else []
        return Dataflow(
            (pair.target for pair in causal_order([CallPair(call, None, [], []) for call in calls])), self.has_edges
        )

    @cached_property
    def has_inputs(self) -> bool:
        """Whether inputs were compared. An Ascend device dumps only results by default, and `data_mode` can too."""
        return any(row.bench and row.target.role is Role.INPUT for row in self.table.rows())

    @cached_property
    def pairs(self) -> dict[int, CallPair]:
        """The paired calls, by the `id` of the target's call."""
        return {id(pair.target): pair for pair in self.calls}

    @cached_property
    def by_name(self) -> dict[str, CallPair]:
        return {pair.target.name: pair for pair in self.calls}

    @cached_property
    def rows(self) -> dict[int, Row]:
        """The rows that have two values, by the `id` of either."""
        return {id(value): row for row in self.table.rows() if row.bench for value in (row.target, row.bench)}

    @cached_property
    def model_inputs(self) -> set[str | None]:
        """The sources of the tensors that the target's outermost modules are given."""
        models = (pair.target for pair in self.calls if pair.target.is_module and pair.target.parent is None)
        return {value.source for call in models for value in call.values if value.role is Role.INPUT}

    @cached_property
    def modules_by_parameter(self) -> dict[str, list[Call]]:
        """The target's forward calls of modules, by the source of each of their parameters."""
        modules: dict[str, list[Call]] = {}
        for call in (pair.target for pair in self.calls):
            for value in call.values:
                if value.role is Role.PARAMETER and value.source:
                    modules.setdefault(value.source, []).append(call)
        return modules

    def is_one_of_many_slices(self, row: Row) -> bool:
        """Say whether the row holds a part of a parameter that is read part by part, as stacked experts are."""
        source, tensor = row.target.source, row.target.content
        return source is not None and type(tensor) is Tensor and (source, tensor.shape) in self._sliced_parameters

    @cached_property
    def _sliced_parameters(self) -> set[tuple[str, tuple[int, ...]]]:
        contents: defaultdict[tuple[str, tuple[int, ...]], set[object]] = defaultdict(set)
        for value in (value for pair in self.calls for value in pair.target.values if value.role is Role.INPUT):
            if value.source and value.source.startswith("parameter:") and type(value.content) is Tensor:
                contents[value.source, value.content.shape].add((value.content.max, value.content.min))
        return {key for key, slices in contents.items() if len(slices) > 1}

    def is_enclosed(self, call: Call) -> bool:
        """Say whether a module around the call has results that are compared, so that the call's are not final."""
        if call.first_run in self.by_name:  # what encloses a checkpoint does not run again
            call = self.by_name[call.first_run].target
        around = self.by_name.get(call.parent) if call.parent else None
        return around is not None and any(row.bench and row.deviation for row in around.rows if row.target.is_output)

    def is_intermediate_module(self, call: Call) -> bool:
        """Say whether it is a module whose results go on into later calls, or a recomputation of one."""
        return call.is_module and bool(call.first_run or self.target.is_read(call))

    def calls_tied_to(self, call: Call) -> list[Call]:
        """Return the calls of the other modules that have one of this call's parameters."""
        readers = (self.modules_by_parameter.get(value.source or "", ()) for value in call.values)
        return [other for calls in readers for other in calls if other.operator != call.operator]

    def forward_of(self, pair: CallPair) -> CallPair | None:
        if pair.target.is_forward:
            return pair
        forward = self.target.forward_of(pair.target)
        return (self._recomputations.get(forward.name) or self.pairs[id(forward)]) if forward else None

    @cached_property
    def _recomputations(self) -> dict[str, CallPair]:
        """The recomputed calls, by the name of their first run. A backward call uses their tensors."""
        return {pair.target.first_run: pair for pair in self.calls if pair.target.first_run}

    def is_checkpointed(self, pair: CallPair) -> bool:
        """Say whether either side runs this call again in its backward pass, or this is such a second run."""
        return pair.target.name in self._checkpointed

    @cached_property
    def _checkpointed(self) -> set[str]:
        names = {call.first_run for call in self.table.bench_only_calls}
        return {
            pair.target.name
            for pair in self.calls
            if pair.target.first_run
            or pair.target.name in self._recomputations
            or (pair.bench and pair.bench.name in names)
        }

    def ancestries(self, row: Row) -> tuple[Ancestry, Ancestry]:
        """Return where the target's and the bench's tensor come from."""
        target = self.target.ancestry(row.target, self._is_compared)
        if not (row.bench and (self.has_edges or self.table.bench_only_calls)):
            return target, _NO_ANCESTRY
        return target, self.bench.ancestry(row.bench, self._is_compared)

    def reduced_precision(self, call: Call) -> Dtype | None:
        """Return the precision in which either side computes this call, if its header says that TF32 or HF32 is on.

        A jittered run computes every call as if in the dtype of its jitter.
        """
        if self.jitter:
            return self.jitter
        operator = find_operator(call.operator)
        if not self._tf32_kinds or operator.family not in (Family.CONTRACTION, Family.ATTENTION, Family.OPAQUE):
            return None
        products, convolutions = "matmul" in self._tf32_kinds, "conv" in self._tf32_kinds
        is_on = convolutions if operator.name.startswith("conv") else products or (convolutions and _has_filters(call))
        return _TF32 if is_on else None

    @cached_property
    def jitter(self) -> Dtype | None:
        return next((dump.jitter for dump in self.dumps or () if dump.jitter), None)

    @cached_property
    def _tf32_kinds(self) -> set[str]:
        return {kind for dump in self.dumps or () for kind in tf32_kinds(dump.environment)}

    def _is_compared(self, value: Value) -> bool:
        return id(value) in self.rows


def _has_filters(call: Call) -> bool:
    """Say whether a module has the weight of a convolution."""
    weights = (value for value in call.values if value.role is Role.PARAMETER and value.slot.endswith(".weight"))
    return any(len(getattr(value.content, "shape", ())) > 2 for value in weights)


def _leaves_calls_out(dump: Dump) -> bool:
    config = dump.config or {}
    sections = [section for section in config.values() if isinstance(section, dict)]
    is_filtered = any(s.get("list") or s.get("scope") or s.get("data_mode", ["all"]) != ["all"] for s in sections)
    return bool(dump.skipped) or is_filtered or config.get("risk_level", "ALL") != "ALL"
