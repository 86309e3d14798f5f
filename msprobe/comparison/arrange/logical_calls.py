"""The two logical runs: their paired calls, in the order in which a single process would make them."""

from collections import Counter
from dataclasses import dataclass, field

from msprobe.comparison.arrange.logical_values import LogicalValues
from msprobe.comparison.arrange.module_pairs import CallKey, ModulePair, SideModules
from msprobe.comparison.arrange.rank_runs import ROOT, ModuleCall, Record, is_of_expert
from msprobe.comparison.arrange.value_pairs import Calls, Quantity, ValuePair, pair_activations, pair_parameters
from msprobe.comparison.results import CallPair, Row
from msprobe.dump.model import Call, Phase, Role, Value

_PHASES = {Record.FORWARD: Phase.FORWARD, Record.BACKWARD: Phase.BACKWARD}


@dataclass(slots=True)
class LeftOut:
    """The values that could not be put together, by their rows' names."""

    weights: list[str] = field(default_factory=list)  # each with its two shapes
    results: list[str] = field(default_factory=list)  # of the model, and of the modules that have none inside
    unchecked: list[str] = field(default_factory=list)  # whose errors no other value would show
    losses: list[str] = field(default_factory=list)  # of several batches, whose sum and mean both differ
    others: int = 0
    lone_parameters: list[str] = field(default_factory=list)
    compared: Counter[Quantity] = field(default_factory=Counter)


class LogicalCalls:
    """Builds the calls. `pairs` and `bench_calls` are complete once `build` has run."""

    def __init__(
        self, sides: tuple[SideModules, SideModules], modules: list[ModulePair], values: LogicalValues
    ) -> None:
        self._sides, self._values = sides, values
        self._modules = {path: pair for pair in modules for path in pair.target}
        self._with_other_inputs: set[str] = set()
        self._compared: set[int] = set()  # the `content` of some piece of each value
        self._not_joined: list[tuple[ValuePair, Call, ModulePair]] = []
        self._made: dict[tuple[Record, ModulePair, int], CallPair] = {}
        self.pairs: list[CallPair] = []
        self.bench_calls: list[Call] = []
        self.left_out = LeftOut()

    def build(self) -> None:
        for key in self._keys(Record.FORWARD):
            self._add(Record.FORWARD, *key)
        reduced = self._keys(Record.REDUCED)
        for module, occurrence in reduced:
            target, bench = self._calls(Record.REDUCED, module, occurrence)
            for pair in pair_parameters(target, bench)[0] if occurrence == 0 and all(target + bench) else ():
                self._values.note_reduced_gradient(pair)
        self._add_backward_pass()
        for key in reduced:
            self._add(Record.REDUCED, *key)
        self._set_parents()
        self._sort_left_out()

    def _add_backward_pass(self) -> None:
        """The gradients of a module's parameters follow its last backward call."""
        backward = self._keys(Record.BACKWARD)
        last = {module: place for place, (module, _) in enumerate(backward)}
        for place, (module, occurrence) in enumerate(backward):
            self._add(Record.BACKWARD, module, occurrence)
            if last[module] == place:
                self._add(Record.GRADIENTS, module, 0)
        for module in dict.fromkeys(module for module in self._modules.values() if module not in last):
            self._add(Record.GRADIENTS, module, 0)

    def _sort_left_out(self) -> None:
        forwards = [made.target for made in self.pairs if made.target.phase is Phase.FORWARD]
        with_results = [place for place, call in enumerate(forwards) if any(v.role is Role.OUTPUT for v in call.values)]
        last = {call.name for call in forwards[max(with_results, default=-1) + 1 :]}
        for pair, call, module in self._not_joined:
            self._note_left_out(pair, call, module, is_last=call.name in last or module.target[0] == ROOT)

    def _keys(self, record: Record) -> list[tuple[ModulePair, int]]:
        """Return the target's calls that have a partner. Fused parts end with the last of them."""
        order: list[CallKey] = self._sides[0].order(record)
        keys = [(self._modules[path], occurrence) for path, occurrence in order if path in self._modules]
        return list(dict.fromkeys(keys[::-1]))[::-1]

    def _calls(self, record: Record, module: ModulePair, occurrence: int) -> list[Calls]:
        sides = zip(self._sides, module, strict=True)
        return [[side.calls(record, path, occurrence) for path in paths] for side, paths in sides]

    def _add(self, record: Record, module: ModulePair, occurrence: int) -> None:
        target, bench = self._calls(record, module, occurrence)
        if not all(target + bench):
            if record is Record.GRADIENTS:  # the diagnosis asks which modules have gradients
                self.pairs += [CallPair(_logical_call(target, 0), None, [], [])] if all(target) else []
                self.bench_calls += [_logical_call(bench, 0)] if all(bench) else []
            return
        made = CallPair(_logical_call(target, occurrence), _logical_call(bench, occurrence), [], [])
        assert made.bench
        for pair in self._value_pairs(made.target, module, target, bench):
            if row := self._values.row(pair, made.target, made.bench) or self._row_of_other_shapes(pair, made):
                made.rows.append(row)
                self.left_out.compared[pair.quantity] += 1
                self._compared.update(sections[0][0].part.content for sections in (pair.target, pair.bench))
            else:
                self._not_joined.append((pair, made.target, module))
        made.rows.sort(key=lambda row: list(Role).index(row.target.role))
        made.target.values = [row.target for row in made.rows]
        made.bench.values = [row.bench for row in made.rows if row.bench]
        given = made if record in _PHASES else self._made.get((Record.BACKWARD, module, 0))
        is_given_floats = record is Record.GRADIENTS or any(part.is_float for part in target[0][0].tensors(Role.INPUT))
        has_inputs = given is not None and any(row.target.role is Role.INPUT for row in given.rows)
        made.target.lacks_inputs = is_given_floats and not has_inputs
        if made.rows or record is Record.FORWARD:
            self._made[record, module, occurrence] = made
            self.pairs.append(made)
            self.bench_calls.append(made.bench)

    def _value_pairs(self, call: Call, module: ModulePair, target: Calls, bench: Calls) -> list[ValuePair]:
        record, path = target[0][0].record, module.target[0]
        parameters, lone = pair_parameters(target, bench) if record is not Record.BACKWARD else ([], [])
        if record not in _PHASES:
            return parameters
        if lone and all(calls[0][0].tensors(Role.PARAMETER) for calls in (target, bench)):  # or else it is given them
            self.left_out.lone_parameters += [f"{call.name}.{slot}" for slot in lone]
        if any("norm" in slot for slot in lone):
            self._with_other_inputs |= {path, *([parent.path] if (parent := target[0][0].parent) else [])}
        is_leaf = path not in self._sides[0].containers or module.bench[0] not in self._sides[1].containers
        parameters.sort(key=lambda pair: pair.first.part.slot != "parameters.weight")  # it tells the order of the rows
        return [*parameters, *pair_activations(target, bench, is_leaf, path in self._with_other_inputs)]

    def _row_of_other_shapes(self, pair: ValuePair, made: CallPair) -> Row | None:
        """Return a row for a parameter whose shapes no split reconciles, so that it fails."""
        own, other = pair.first.part, pair.bench[0][0].part
        if not own.slot.startswith("parameters.") or own.shape == other.shape or own.placement or other.placement:
            return None
        assert made.bench
        self.left_out.weights.append(f"{made.target.name}.{own.slot} ({list(own.shape)} against {list(other.shape)})")
        sides = ((made.target, own), (made.bench, other))
        target, bench = (Value(f"{call.name}.{part.slot}", part.slot, part.role, part.tensor) for call, part in sides)
        return Row(target, bench)

    def _note_left_out(self, pair: ValuePair, call: Call, module: ModulePair, is_last: bool) -> None:
        own, part = pair.first
        name, firsts = f"{call.name}.{part.slot}", [sections[0][0].part for sections in (pair.target, pair.bench)]
        if all(each.content in self._compared for each in firsts):
            return
        is_leaf = module.target[0] not in self._sides[0].containers
        is_result = part.role is Role.OUTPUT and own.record is Record.FORWARD and (is_leaf or own.path == ROOT)
        # An error in any other result shows in the modules after it.
        if pair.quantity is Quantity.TOTAL:
            self.left_out.losses.append(name)
        elif (is_result and is_last) or part.slot.startswith("parameters.") or own.record is Record.REDUCED:
            self.left_out.unchecked.append(name)
        else:
            self.left_out.others += 1
        if is_result and not is_of_expert(own.path):  # the sides may have sent an expert no token in common
            self.left_out.results.append(name)

    def _set_parents(self) -> None:
        """Give each call the nearest logical call around it. The model itself is around all others."""
        for (record, module, occurrence), made in self._made.items():
            if record not in _PHASES or module.target[0] == ROOT:
                continue
            first: ModuleCall = self._sides[0].calls(record, module.target[0], occurrence)[0]
            around, found = (first.forward or first).parent, None
            while around and not found:
                found = self._made.get((record, self._modules.get(around.path, ModulePair((), ())), around.occurrence))
                around = around.parent
            found = found or self._made.get((record, ModulePair((ROOT,), (ROOT,)), 0))
            if found and found.bench and made.bench:
                made.target.parent, made.bench.parent = found.target.name, found.bench.name


def _logical_call(calls: Calls, occurrence: int) -> Call:
    """Name a call as the recorder would. The parts of a fused module are named together: `attn.q_proj+k_proj`."""
    first, paths = calls[0][0], [own[0].path for own in calls]
    around = paths[0].rpartition(".")[0]
    path = "+".join([paths[0], *(path.removeprefix(f"{around}.") for path in paths[1:])]) or "root"
    operator = f"{'Optimizer' if first.record is Record.REDUCED else 'Module'}.{path}.{first.class_name}"
    phase = _PHASES.get(first.record, Phase.PARAMETER_GRADIENTS)
    return Call(f"{operator}.{phase.value}.{occurrence}", operator, occurrence, phase, [], stack=first.stack)
