"""Comparing a compiled module with its eager twin, by folding the twin's inner calls into calls like the module's.

The inner calls leave the eager dump. A twin that has no record of its own is made by `span_twins`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from msprobe.comparison.alignment.recomputed_calls import link_marked_calls
from msprobe.comparison.alignment.renaming import module_path
from msprobe.comparison.plan.span_twins import SpanTwins, as_value_of
from msprobe.core.dtypes import coarser
from msprobe.core.text import counted
from msprobe.dump.model import Call, Dump, InnerCalls, Phase, Role, Tensor, Value, dtype_of, enclosing_modules
from msprobe.dump.read.dump_json import attach_parents
from msprobe.operators.arguments import is_weight


def fold_eager_twins(target: Dump, bench: Dump) -> list[str]:
    """Change both dumps so that each module which only one side compiles is one call on both. Return a note of it."""
    if not any(call.is_compiled for dump in (target, bench) for call in dump.calls):
        return []
    attach_parents(bench)
    # Both are planned before either is applied, since spans count the calls as they were recorded.
    foldings = {"target": _Folding(target, bench), "bench": _Folding(bench, target)}
    for folding in foldings.values():
        folding.apply()
    return [
        f"the {side} ran {counted(folding.count, 'module call')} compiled, so only inputs, results and gradients "
        "were compared there, and not the calls inside"
        for side, folding in foldings.items()
        if folding.count
    ]


def inner_calls(calls: Sequence[Call]) -> InnerCalls:
    """Sum up forward calls, for the limit on the error that their rounding explains."""
    tensors = {value.content for call in calls for value in call.values if type(value.content) is Tensor}
    floats = [dtype for tensor in tensors if not (dtype := dtype_of(tensor)).is_exact]
    return InnerCalls(len(calls), reduce(coarser, floats) if floats else None)


def parameter_shapes(call: Call) -> tuple[tuple[str, tuple[int, ...]], ...]:
    weights = (value for value in call.values if value.role is Role.PARAMETER)
    return tuple((value.slot, value.content.shape) for value in weights if type(value.content) is Tensor)


class _Folding:
    """The twins, in the dump `eager`, of the calls that the other dump has compiled."""

    def __init__(self, compiled: Dump, eager: Dump) -> None:
        self.count = 0
        self._eager = eager
        self._eager_calls = {(call.operator, call.number, call.phase): call for call in eager.calls}
        self._compiled_calls = {(call.operator, call.number, call.phase): call for call in compiled.calls}
        self._twins: dict[str, Call] = {}  # the forward call of the twin, by the name of each inner forward call
        self._added_after: dict[str, list[Call]] = {}
        by_name = {call.name: call for call in eager.calls}
        boundaries = [call for call in compiled.calls if call.is_compiled]
        recorded = {call.name for call in boundaries if call.name in by_name and call.is_module}
        inside: dict[str, list[Call]] = {name: [] for name in recorded}
        for call in eager.calls if recorded else ():
            around = enclosing_modules(call, by_name) if call.phase is Phase.FORWARD else ()
            if name := next((name for name in around if name in recorded), None):
                inside[name].append(call)
        spans = self._spans = SpanTwins(compiled, eager)
        for call in boundaries:
            if call.name in recorded and not by_name[call.name].is_compiled:
                self._fold(call, by_name[call.name], inside[call.name])
            elif call.name not in by_name and (found := spans.forward_twin(call)):
                twin, calls = found
                self._added_after.setdefault(calls[-1].name, []).append(twin)
                backward = self._compiled_calls.get((call.operator, call.number, Phase.BACKWARD))
                if backward and (made := spans.backward_twin(call, backward)):
                    made[0].inner = inner_calls(calls)
                    self._added_after.setdefault(made[1].name, []).append(made[0])
                self._fold(call, twin, calls)
        self._gradients = list(self._merged_gradients())

    def apply(self) -> None:
        eager = self._eager
        if not self._twins:
            return
        link_marked_calls(eager.calls)
        forwards = {(call.operator, call.number): call for call in eager.calls if call.phase is Phase.FORWARD}
        folded = {key for key, call in forwards.items() if call.name in self._twins or call.first_run in self._twins}
        operators = {key[0] for key in folded} - {key[0] for key in forwards.keys() - folded}
        replaced = {id(call) for _, parts in self._gradients for call in parts}
        for merged, parts in self._gradients:
            self._added_after.setdefault(parts[-1].name, []).append(merged)
        kept = []
        for call in eager.calls:
            if call.phase is Phase.PARAMETER_GRADIENTS:
                is_gone = id(call) in replaced and (call.operator in operators or call.inner is not None)
            else:
                is_gone = (call.operator, call.number) in folded
            kept += [*([] if is_gone else [call]), *self._added_after.get(call.name, ())]
        eager.calls = kept

    def _fold(self, compiled: Call, twin: Call, calls: list[Call]) -> None:
        self.count += 1
        self._twins.update(dict.fromkeys((call.name for call in calls), twin))
        twin.inner = inner_calls(calls)._replace(parameter_shapes=parameter_shapes(compiled))
        for phase in (Phase.BACKWARD, Phase.PARAMETER_GRADIENTS):
            if own := self._eager_calls.get((twin.operator, twin.number, phase)):
                own.inner = twin.inner
        # The compiled call lists the parameters of all modules inside it.
        weights, slots = _weights_by_name(calls), {value.slot for value in twin.values}
        kept, added = [], []
        for value in compiled.values:
            if value.slot.startswith("parameters.") and value.slot not in slots:
                shape = value.content.shape if type(value.content) is Tensor else None
                if (weight := weights.get((self._spans.eager_source(value), shape))) is None:
                    continue
                added.append(as_value_of(twin, value, weight))
            kept.append(value)
        compiled.values = kept
        twin.values = sorted([*twin.values, *added], key=lambda value: value.role is Role.OUTPUT)

    def _merged_gradients(self) -> Iterator[tuple[Call, list[Call]]]:
        """Yield each twin's record of its parameters' gradients, with the records that it is made of."""
        owners = {
            call.operator: self._twins[call.name]
            for call in self._eager.calls
            if call.is_module and call.name in self._twins
        }
        owners |= {twin.operator: twin for twin in self._twins.values()}
        groups: dict[tuple[str, int], list[Call]] = {}
        for call in self._eager.calls:
            if call.phase is Phase.PARAMETER_GRADIENTS and call.operator in owners:
                groups.setdefault((owners[call.operator].operator, call.number), []).append(call)
        for (operator, number), parts in groups.items():
            if compiled := self._compiled_calls.get((operator, number, Phase.PARAMETER_GRADIENTS)):
                found = {_path_within(operator, part, value): value for part in parts for value in part.values}
                merged = replace(compiled, inner=owners[operator].inner)
                merged.values = [
                    as_value_of(merged, own, found[own.slot]) for own in compiled.values if own.slot in found
                ]
                yield merged, parts


def _path_within(module: str, call: Call, gradient: Value) -> str:
    """Return a parameter's name as the enclosing `module` has it."""
    outer, inner = module_path(module) or "", module_path(call.operator) or ""
    if call.operator == module:
        return gradient.slot
    # The root's own name is in no other module's path. The number of a model's chunk comes before both.
    prefix = outer.removesuffix("root") if outer.rpartition(".")[2] == "root" else f"{outer}."
    return f"{inner.removeprefix(prefix)}.{gradient.slot}"


def _weight_name(value: Value) -> tuple[str, tuple[int, ...]] | None:
    if type(value.content) is not Tensor or not (value.source or "").startswith("parameter:"):
        return None
    return str(value.source).replace("_orig_mod.", ""), value.content.shape


def _weights_by_name(calls: Iterable[Call]) -> dict[object, Value]:
    """Return the rows that show a parameter as it is. A square one that an API call reads may be its transpose."""
    weights: dict[object, Value] = {}
    for call in calls:
        for value in call.values:
            name = _weight_name(value) if value.role is not Role.OUTPUT else None
            if name and (value.role is Role.PARAMETER or len(set(name[1])) == len(name[1]) or is_weight(call, value)):
                weights.setdefault(name, value)
    return weights
