"""Making the eager twin of a compiled module from API calls, where the eager dump has no record of that module."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from msprobe.dump.model import Call, Dump, ModuleSpan, Phase, Role, SourceAndShape, Tensor, Value, dtype_of
from msprobe.dump.read.dump_json import read_module_spans
from msprobe.operators.arguments import argument_of, is_weight
from msprobe.operators.table import find_operator


def as_value_of(call: Call, model: Value, value: Value) -> Value:
    """Return `value` in the slot that `model` has in the other side's call."""
    return replace(value, name=f"{call.name}.{model.slot}", slot=model.slot, role=model.role, kept_source=None)


class SpanTwins:
    """Finds twins by the dumps' module spans. It takes the values that get no twin out of the compiled calls."""

    def __init__(self, compiled: Dump, eager: Dump) -> None:
        self._calls = eager.calls
        own_spans, eager_spans = read_module_spans(compiled), read_module_spans(eager)
        of_eager = dict(zip(_places(eager_spans), eager_spans, strict=True))
        self._spans: dict[str, ModuleSpan] = {}  # the twin's, by the name of the compiled call
        for place, span in zip(_places(own_spans), own_spans, strict=True):
            own, twin = compiled.calls[span.first : span.end], of_eager.get(place)
            # A module around the compiled one comes earlier, and may have the same single record.
            if len(own) == 1 and own[0].is_compiled and own[0].operator.endswith(f".{span.class_name}") and twin:
                self._spans[own[0].name] = twin
        self._eager_sources = {
            source: of_eager[place].parameters.get(name)
            for place, span in zip(_places(own_spans), own_spans, strict=True)
            if place in of_eager
            for name, source in span.parameters.items()
        }
        self._sources: dict[str, tuple[list[Value | None], list[Value | None]]] = {}

    def eager_source(self, parameter: Value) -> str:
        """Return the source that a parameter of a compiled call has in the eager dump."""
        source = parameter.source or ""
        return self._eager_sources.get(source) or source.replace("_orig_mod.", "")

    def forward_twin(self, compiled: Call) -> tuple[Call, list[Call]] | None:
        """Return the twin's forward call, and the calls inside it."""
        span = self._spans.get(compiled.name)
        inside = self._inside(span) if span else []
        inputs, outputs = _tensors(compiled, Role.INPUT), _tensors(compiled, Role.OUTPUT)
        if not (span and inside) or (len(inputs), len(outputs)) != (len(span.inputs), len(span.outputs)):
            return None
        if len(inside) == 1 and inside[0].is_compiled:
            return None
        written = {value.source for call in inside if not call.is_module for value in _tensors(call, Role.OUTPUT)}
        given = [self._rows.get(key) if key and key[0] not in written else None for key in span.inputs]
        made = [self._rows.get(key) if key else None for key in span.outputs]
        twin = replace(compiled, is_compiled=False, parent=compiled.parent if compiled.is_module else None)
        pairs = [(own, row) for own, row in zip([*inputs, *outputs], [*given, *made], strict=True) if row]
        twin.values = [as_value_of(twin, own, row) for own, row in pairs]

        is_float = [not dtype_of(value.content).is_exact for value in inputs]  # type: ignore[arg-type]
        sources = [row for row, has_gradient in zip(given, is_float, strict=True) if has_gradient]
        sources += (
            [] if compiled.is_module else [self._parameter(value) for value in _tensors(compiled, Role.PARAMETER)]
        )
        arriving = [row for row, own in zip(made, outputs, strict=True) if own.content.requires_grad]  # type: ignore[union-attr]
        self._sources[compiled.name] = arriving, sources
        # A result that has no twin stays, as one that was not compared.
        kept = {id(own) for own, _ in pairs} | set(map(id, outputs))
        compiled.values = [
            value for value in compiled.values if id(value) in kept or value.slot.startswith("parameters.")
        ]
        return twin, inside

    def backward_twin(self, forward: Call, compiled: Call) -> tuple[Call, Call] | None:
        """Return the twin's backward call, and the last of the backward calls inside it."""
        inside = self._inside(self._spans[forward.name])
        keys = {(call.operator, call.number) for call in inside}
        places = [self._backward_places[key] for key in keys if key in self._backward_places]
        if not places:
            return None
        twin, kept = replace(compiled, values=[], parent=compiled.parent if compiled.is_module else None), []
        for value in compiled.values:
            rows = self._sources[forward.name][value.role is Role.OUTPUT]
            index = value.slot.partition(".")[2]
            row = rows[int(index)] if index.isdecimal() and len(index) < 9 and int(index) < len(rows) else None
            found = self._gradient(row, keys, value.role) if row and type(value.content) is Tensor else None
            if found:
                twin.values.append(as_value_of(twin, value, found))
            if found or (value.role is Role.OUTPUT and type(value.content) is Tensor):
                kept.append(value)
        if _tensors(compiled, Role.OUTPUT) and not _tensors(twin, Role.OUTPUT):
            return None  # a twin without results would look like a run that broke off
        compiled.values = kept
        return twin, self._calls[max(places)]

    def _gradient(self, row: Value, inside: set[tuple[str, int]], role: Role) -> Value | None:
        """Return the gradient that arrives for a result of the module, or the one that it gives to an input."""
        readers = self._readers[row.source]
        within = [call for call in readers if (call.operator, call.number) in inside]
        maker = self._makers.get(row.source)
        # The gradient that reaches a tensor's maker is the sum over all calls that read it.
        if maker and (not within if role is Role.INPUT else len(within) == len(readers)):
            return self._only_gradient(maker, Role.INPUT, row)
        return self._only_gradient(within[0], Role.OUTPUT, row) if role is Role.OUTPUT and len(within) == 1 else None

    def _only_gradient(self, forward: Call, role: Role, row: Value) -> Value | None:
        """Return a gradient from a call's backward record, if its shape leaves no doubt that it belongs to `row`."""
        place, shape = self._backward_places.get((forward.operator, forward.number)), _shape(row)
        own = _tensors(forward, Role.OUTPUT if role is Role.INPUT else Role.INPUT)
        alike = [value for value in own if _shape(value) == shape and value.content.requires_grad]  # type: ignore[union-attr]
        found = (
            [] if place is None else [value for value in _tensors(self._calls[place], role) if _shape(value) == shape]
        )
        sources = [value.source for value in alike]
        if len(found) != len(alike) or sources.count(row.source) != 1:
            return None
        # Weights have their gradients in the operator's order. Another square tensor may have been given transposed.
        order = find_operator(forward.operator).arguments
        if role is Role.OUTPUT and all(is_weight(forward, value) for value in alike):
            alike.sort(key=lambda value: (*order, name := argument_of(forward, value)).index(name))
            return found[[value.source for value in alike].index(row.source)]
        return found[0] if len(found) == 1 and (role is Role.INPUT or len(set(shape)) == len(shape)) else None

    def _inside(self, span: ModuleSpan) -> list[Call]:
        return [call for call in self._calls[span.first : span.end] if call.phase is Phase.FORWARD]

    def _parameter(self, value: Value) -> Value | None:
        return self._rows.get((self.eager_source(value), _shape(value)))

    @cached_property
    def _rows(self) -> dict[SourceAndShape, Value]:
        """The first row that shows each tensor."""
        rows: dict[SourceAndShape, Value] = {}
        for value in (value for call in self._calls for value in call.values):
            if value.source and type(value.content) is Tensor:
                rows.setdefault((value.source, value.content.shape), value)
        return rows

    @cached_property
    def _makers(self) -> dict[str | None, Call]:
        calls = (call for call in reversed(self._calls) if call.phase is Phase.FORWARD and not call.is_module)
        return {value.source: call for call in calls for value in _tensors(call, Role.OUTPUT)}

    @cached_property
    def _readers(self) -> defaultdict[str | None, list[Call]]:
        readers = defaultdict(list)
        for call in self._calls:
            if (
                call.phase is Phase.FORWARD
                and not call.is_module
                and (call.operator, call.number) in self._backward_places
            ):
                for source in {value.source for value in call.values if value.role is not Role.OUTPUT}:
                    readers[source].append(call)
        return readers

    @cached_property
    def _backward_places(self) -> dict[tuple[str, int], int]:
        return {(c.operator, c.number): place for place, c in enumerate(self._calls) if c.phase is Phase.BACKWARD}


def _places(spans: Sequence[ModuleSpan]) -> list[tuple[Hashable, ...]]:
    """Return for each span a key that it has in both runs: its parent's key, its class, and its number among those."""
    places: list[tuple[Hashable, ...]] = []
    counts: Counter[Hashable] = Counter()
    for span in spans:
        siblings = (*(() if span.parent is None else places[span.parent]), span.class_name)
        counts[siblings] += 1
        places.append((*siblings, counts[siblings]))
    return places


def _tensors(call: Call, role: Role) -> list[Value]:
    values = (value for value in call.values if value.role is role and "buffers." not in value.slot)
    return [value for value in values if type(value.content) is Tensor]


def _shape(value: Value) -> tuple[int, ...]:
    assert type(value.content) is Tensor
    return value.content.shape
