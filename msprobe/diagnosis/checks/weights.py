"""Following one table's weights from the step before to the step after."""

from collections import Counter
from collections.abc import Sequence

from msprobe.comparison.results import CallPair, Row, Verdict
from msprobe.diagnosis.case import Judgement
from msprobe.diagnosis.checks.updates import WeightHistory, WeightKey, as_weight, content_key, judge_updates
from msprobe.diagnosis.dataflow.origins import Origins
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import Trace
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.dump.model import Phase, Role, Tensor


class Weights:
    """Judges a table's weights by the step before, and notes what the next step needs to know of them."""

    def __init__(self, sides: Sides, origins: Origins, earlier: WeightHistory, noise: float) -> None:
        self._sides, self._origins, self._earlier = sides, origins, earlier
        self._history = WeightHistory()
        self._rows = self._find_rows() if sides.has_neighbouring_steps else {}
        self._updates = judge_updates(self._rows, sides.table.place.rank, earlier, noise)
        before = ((row, earlier.weights.get((sides.table.place.rank, key))) for key, row in self._rows.items())
        self._earlier_faults = {id(row): weight.fault for row, weight in before if weight and weight.fault}

    def update_of(self, row: Row) -> Judgement | None:
        """Return how the optimizer's step is judged, if the row holds a weight that an earlier step showed."""
        return self._updates.get(id(row))

    def earlier_fault(self, row: Row) -> Trace | None:
        """Return the row's weight as the step before showed it, if it was wrong then. No update makes it right."""
        return self._earlier_faults.get(id(row))

    def written_before(self, row: Row) -> Trace | None:
        """Return the result that the row's weight is, if a recorded call of the step before wrote it."""
        return self._earlier.written.get(content_key(row)) if id(row) in self._updates else None

    def note_call(self, pair: CallPair, results: Sequence[Trace]) -> None:
        if not self._rows:
            return
        if pair.target.phase is Phase.FORWARD:
            self._note_written(pair)
        else:
            self._note_gradients(pair, results)

    def history(self) -> WeightHistory:
        for key, row in self._rows.items():
            if weight := as_weight(row):
                trace = self._origins.traces.get(id(row))
                is_wrong = trace and trace.carried and trace.carried[0].cause.verdict is Verdict.ERROR
                self._history.weights[self._sides.table.place.rank, key] = weight._replace(
                    fault=trace if is_wrong else None
                )
        return self._history

    def _find_rows(self) -> dict[WeightKey, Row]:
        """Return the first row of each weight, and of each other view or slice of it."""
        rows: dict[WeightKey, Row] = {}
        seen: set[tuple[str, int]] = set()
        views: Counter[str] = Counter()
        for pair in self._sides.calls:
            for row in pair.rows:
                name = self._origins.weight_name(pair.target, row) if row.bench else None
                if name and (name, id(row.target.content)) not in seen:
                    seen.add((name, id(row.target.content)))
                    rows[WeightKey(name, views[name])] = row
                    views[name] += 1
        return rows

    def _note_written(self, pair: CallPair) -> None:
        """Keep the results that the next step may show as weights: running statistics, and an optimizer's steps."""
        origins, call = self._origins, pair.target
        tensors = [(row, row.target.content) for row in pair.rows if type(row.target.content) is Tensor]
        shapes = {tensor.shape for row, tensor in tensors if origins.weight_name(call, row)}
        is_update = origins.has_begun_backward and call.operator.endswith("_")
        for row, tensor in tensors:
            trace = origins.traces.get(id(row))
            if trace and trace.error and row.target.role is Role.OUTPUT and (is_update or tensor.shape in shapes):
                self._history.written[content_key(row)] = trace

    def _note_gradients(self, pair: CallPair, gradients: Sequence[Trace]) -> None:
        forward, errors = self._sides.forward_of(pair), self._history.gradient_errors
        for row in forward.rows if forward else ():
            if forward and (name := self._origins.weight_name(forward.target, row)) and (weight := operand_of(row)):
                for gradient in gradients:
                    if gradient.operand and gradient.operand.size == weight.size:
                        errors[name] = max(gradient.operand.error, errors.get(name, 0.0))
