"""From causes to what a person reads: each with a kind and a message, the likeliest first."""

import heapq
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.results import Cause, Finding, Kind, Table, Verdict
from msprobe.dump.frames import user_frame
from msprobe.dump.model import Phase, Role, enclosing_modules
from msprobe.operators.arguments import draws_random_numbers
from msprobe.operators.table import bare_name

MAX_REPEATS = 100  # findings that repeat another on a further rank
# One line can run many layers. A far larger error there is another fault, and would be lost behind the first.
_SAME_FAULT_RATIO = 16.0
_Fault = tuple[int, str, Kind | None]
_REPLAYED_PREFIXES = ("Functional.", "Tensor.", "Torch.", "VF.", "Aten.")


def describe_causes(table: Table) -> None:
    """Give each cause its kind and its enclosing modules, and a backward call the stack of its forward."""
    if not table.causes:
        return
    calls = {pair.target.name: pair.target for pair in table.calls}
    forwards = {(call.operator, call.number): call for call in calls.values() if call.phase is Phase.FORWARD}
    # Only the folder is resolved: the tensors lie beside dump.json, also where that is a link.
    dump = str(table.target.parent.resolve() / table.target.name) if table.target else ""
    for cause in table.causes:
        cause.kind = cause.kind or _kind_of(cause)
        if cause.pattern:
            cause.reason = f"{cause.reason}; {cause.pattern.text}"
        forward = forwards.get((cause.call.operator, cause.call.number), cause.call)
        cause.stack = cause.call.stack or forward.stack
        cause.modules = enclosing_modules(forward, calls)
        if table.can_be_replayed and cause.call.operator.startswith(_REPLAYED_PREFIXES):
            cause.repro = shlex.join(["msprobe", "repro", dump, cause.call.name, "-o", "repro"])


class Ranking:
    """Every fault so far, with all the ranks that have it.

    Of its repeats on further ranks only the likeliest are kept, so that memory does not grow with the ranks.
    """

    def __init__(self, causes: Iterable[Cause] = ()) -> None:
        self._firsts: dict[_Fault, Cause] = {}
        self._repeats: list[Cause] = []
        self._ranks: defaultdict[_Fault, set[int]] = defaultdict(set)
        self._same_line: defaultdict[Cause, list[Cause]] = defaultdict(list)
        self.add(causes)

    def add(self, causes: Iterable[Cause]) -> None:
        first_of_call: dict[tuple[object, ...], Cause] = {}
        for cause in sorted((cause for cause in causes if cause.verdict is Verdict.ERROR), key=_running_order):
            first_of_call.setdefault((cause.place, cause.call.name), cause)
            self._ranks[_fault_key(cause)].update(cause.ranks or [cause.place.rank or 0])
        for cause in list(self._one_for_each_line(first_of_call.values())):
            first = self._firsts.setdefault(_fault_key(cause), cause)
            if first is not cause:
                self._firsts[_fault_key(cause)], repeat = sorted((first, cause), key=_ranking_order)
                self._repeats.append(repeat)
        self._repeats = heapq.nsmallest(MAX_REPEATS, self._repeats, key=_ranking_order)

    def _one_for_each_line(self, causes: Iterable[Cause]) -> Iterator[Cause]:
        """Give the first cause of each source line, and keep the others as its repeats."""
        firsts: dict[tuple[object, ...], Cause] = {}
        for cause in causes:
            frame, call = user_frame(cause.stack), cause.call
            line = cause.place, frame, bare_name(call.operator), call.phase, cause.row.target.slot
            # Only the first few causes have their pattern looked at, and with it their kind.
            kind = cause.reason if cause.kind is Kind.ARGUMENT else cause.kind if cause.error_map else None
            may_repeat = cause.kind is Kind.ARGUMENT or (frame and not cause.stands_alone)
            first = firsts.setdefault((*line, kind), cause) if may_repeat else cause
            if first is cause or _error_of(cause) > _SAME_FAULT_RATIO * _error_of(first):
                firsts.setdefault((*line, None), cause)
                yield cause
            else:
                self._same_line[first].append(cause)
                if first.reach is None or (cause.reach is not None and cause.reach < first.reach):
                    first.reach = cause.reach

    def suspects(self) -> list[Cause]:
        """Return the causes, the likeliest first. The order can change as later ranks and steps inherit from them."""
        return sorted([*self._firsts.values(), *self._repeats], key=_ranking_order)

    def run_findings(self) -> list[Finding]:
        """Return a finding for each suspect. A call that fails alike on several ranks or steps has one number."""
        numbers: dict[tuple[str, Kind | None], int] = {}
        return [
            self._finding(
                cause, attrgetter("inherited_rows"), numbers.setdefault(_fault_key(cause)[1:], len(numbers) + 1)
            )
            for cause in self.suspects()
        ]

    def table_findings(self, inherited_rows: Counter[Cause]) -> list[Finding]:
        """Return the findings of one table, which have no numbers and count only that table's inherited rows."""
        return [self._finding(cause, inherited_rows.__getitem__, None) for cause in self.suspects()]

    def _finding(self, cause: Cause, count_inherited: Callable[[Cause], int], number: int | None) -> Finding:
        repeats = self._same_line.get(cause, [])
        inherited_rows = sum(map(count_inherited, [cause, *repeats]))
        finding = _finding(cause, tuple(sorted(self._ranks[_fault_key(cause)])), inherited_rows, number)
        return replace(finding, repeats=tuple(other.call.name for other in repeats))


def _error_of(cause: Cause) -> float:
    deviation = cause.row.deviation
    return deviation.relative_l2 if deviation and cause.kind is not Kind.ARGUMENT else math.inf


def _fault_key(cause: Cause) -> _Fault:
    return cause.place.step or 0, cause.call.name, cause.kind


def _running_order(cause: Cause) -> tuple[int, ...]:
    return cause.place.step or 0, cause.position, cause.place.rank or 0


def _ranking_order(cause: Cause) -> tuple[float, ...]:
    """Return the sort key: the first step first, then the share of the last results, then the order of running."""
    place, reach = cause.place, math.inf if cause.reach is None else cause.reach
    return (
        place.step or 0,
        cause.kind is Kind.ARGUMENT and _is_input_without_effect(cause),
        reach,
        cause.position,
        place.rank or 0,
    )


def _is_input_without_effect(cause: Cause) -> bool:
    return not cause.inherited_rows and cause.row.target.role is not Role.OUTPUT


def _finding(cause: Cause, ranks: tuple[int, ...], inherited_rows: int, number: int | None) -> Finding:
    row, frame = cause.row, user_frame(cause.stack)
    error = row.deviation.relative_l2 if row.deviation and row.allowed is not None else math.inf
    where = row.target.slot if row.target.name.startswith(cause.call.name) else row.target.name  # a later call's row
    return Finding(
        call=cause.call.name,
        row=row.target.name,
        rank=cause.ranks[0] if cause.ranks else cause.place.rank or 0,
        step=cause.place.step or 0,
        kind=cause.kind or Kind.UNEXPLAINED,
        message=f"{where}: {cause.reason}" if where else cause.reason,
        source=str(frame) if frame else None,
        stack=cause.stack,
        modules=cause.modules,
        error_in=cause.error_in,
        error_out=error if math.isfinite(error) else None,
        allowed=row.allowed,
        inherited_rows=inherited_rows,
        replay=cause.replay,
        wrong_side=cause.wrong_side,
        repro=cause.repro,
        ranks=ranks,
        number=number,
        rule=cause.rule,
        evidence=cause.evidence,
        stage=cause.stage,
    )


def _kind_of(cause: Cause) -> Kind:
    seen = cause.pattern.kind if cause.pattern else Kind.UNEXPLAINED
    if type(cause.row.target) is StoredWeight and not cause.pattern:
        return Kind.WEIGHTS
    if cause.call.phase in (Phase.BACKWARD, Phase.PARAMETER_GRADIENTS):
        return seen if seen is Kind.PRECISION else Kind.GRADIENT
    if cause.row.target.role is not Role.OUTPUT or cause.call.operator == "Ascend.Data":
        return Kind.DATA
    return Kind.RANDOM_STATE if seen is not Kind.SCALE and draws_random_numbers(cause.call) else seen
