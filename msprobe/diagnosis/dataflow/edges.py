"""Which tensor of one side became which: from the edges that its dump records, or else inferred from statistics."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from msprobe.comparison.arrange.assembly import LogicalValue
from msprobe.core.records import Record
from msprobe.dump.model import UNINITIALIZED, Call, Phase, Role, Tensor, Value
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

_MAX_VISITS = 512
_FORWARD, _BACKWARD = Phase.FORWARD, Phase.BACKWARD  # slow to look up before Python 3.12


class Ancestry(Record, frozen=True):
    """The nearest compared tensors that a tensor comes from."""

    values: list[Value]
    calls: list[Call]  # those on the way, which were not compared, in the order in which they ran
    is_sum: bool = False  # it is a gradient, and autograd added it up from shares
    is_certain: bool = False  # recorded edges lead all the way, so nothing else can have touched it


class Dataflow:
    """The edges between one side's tensors."""

    def __init__(self, calls: Iterable[Call], has_edges: bool) -> None:
        """Link the tensors of `calls`, which come in the order in which they ran."""
        self.has_edges = has_edges
        self.calls: dict[tuple[str, int, Phase], Call] = {}
        self._positions: dict[int, int] = {}
        self._call_of: dict[int, Call] = {}
        self._earlier: dict[int, Value] = {}  # the row that first showed the memory of this one
        self._module_results: dict[int, Value] = {}  # the first that is the very tensor of this row
        self._overwriters: dict[int, Call] = {}
        self._readers: defaultdict[int, list[tuple[Call, Value]]] = defaultdict(list)
        self._holders: dict[Hashable, Value] = {}
        self._known_shares: dict[int, list[Value]] = {}  # by the `id` of their sum
        self._gradients: dict[int, list[tuple[int, list[Value]]]] = {}
        for position, call in enumerate(calls):
            self.calls[call.operator, call.number, call.phase] = call
            self._positions[id(call)] = position
            self._add(call)

    def forward_of(self, call: Call) -> Call | None:
        """Return the forward call of a backward call or of a record of parameters' gradients."""
        found = self.calls.get((call.operator, call.number, _FORWARD))
        if found is None and call.phase is Phase.PARAMETER_GRADIENTS:
            return self.calls.get((call.operator, 0, Phase.FORWARD))
        return found

    def earlier(self, value: Value) -> Value | None:
        """Return the row that first showed this tensor, or the tensor that it is a view of."""
        return self._earlier.get(id(value))

    def makers_of(self, call: Call, value: Value) -> tuple[Value, ...]:
        """Return the earlier results that one of this call's tensors is a view of, or for a gradient the sum of."""
        holder = self._earlier.get(id(value))
        if call.is_forward:
            return (holder,) if holder and holder.is_output else ()
        # The first gradient is 1, and has the max and min of any tensor of ones in the forward pass.
        if holder and self._call_of[id(holder)].is_forward and call.phase is not Phase.SAVED:
            return ()
        if holder and holder.is_output:
            return (holder,)
        if type(value.content) is not Tensor:
            return ()
        value = holder or value
        # A module hands on the share of a call inside it, which must not count twice.
        shares = [self._earlier.get(id(share), share) for share in self._parents(value)[0]]
        return tuple({id(share): share for share in shares if share.is_output}.values())

    def is_read(self, call: Call) -> bool:
        """Say whether a later forward call reads one of this call's results."""
        results = (self._earlier.get(id(value), value) for value in call.values if value.is_output)
        readers = (reader for result in results for reader, _ in self._readers.get(id(result), ()))
        return any(self._positions[id(reader)] > self._positions[id(call)] for reader in readers)

    def overwriter_of(self, value: Value) -> Call | None:
        """Return the call that changed this tensor since it was made, although nothing says that it writes."""
        return self._overwriters.get(id(value))

    def ancestry(self, value: Value, is_compared: Callable[[Value], bool]) -> Ancestry:
        """Follow a tensor back through views, sums of gradients and calls that were not compared."""
        values: list[Value] = []
        calls: dict[int, Call] = {}
        unvisited, is_sum = self._parents(value)
        seen = {id(value)}
        is_certain = self.has_edges and value.source is not None and id(value) not in self._overwriters
        while unvisited and len(seen) < _MAX_VISITS:
            parent = unvisited.pop()
            if id(parent) in seen:
                continue
            seen.add(id(parent))
            if is_compared(parent):
                values.append(parent)
                continue
            shown = self._module_results.get(id(parent))
            if shown and is_compared(shown) and self._position_of(shown) < self._position_of(value):
                values.append(shown)  # the calls inside that module differ, and have been judged by its result
                continue
            call = self._call_of[id(parent)]
            more, is_further_sum = self._parents(parent)
            is_sum |= is_further_sum
            if parent.is_output and not (call.is_module and more):
                calls[id(call)] = call
                more += self._inputs_of(call)
            unvisited += more
        ordered = sorted(calls.values(), key=lambda call: self._positions[id(call)]) if calls else []
        return Ancestry(values, ordered, is_sum, is_certain and not unvisited)

    def _position_of(self, value: Value) -> int:
        return self._positions[id(self._call_of[id(value)])]

    def _add(self, call: Call) -> None:
        is_forward, is_module = call.is_forward, call.is_module
        for value in call.values:
            tensor = value.content
            if type(tensor) is not Tensor:
                continue
            self._call_of[id(value)] = call
            is_made_here = value.is_output and not is_module
            # Max and min recognise a tensor even after a reshape or a transpose that was not recorded.
            extremes: Hashable = (tensor.max, tensor.min) if tensor.max is not None else None
            if type(value) is LogicalValue:  # it has one shape wherever it appears, and in bfloat16 extremes recur
                extremes = extremes, tensor.shape, f"{tensor.norm or tensor.mean or 0:.4e}"
                if value.role is Role.PARAMETER:  # a weight that equals an earlier one was loaded twice, not computed
                    extremes = None
            if value.source == UNINITIALIZED:  # all such memory has this one source
                holder = None
            elif self.has_edges and value.source is not None:
                holder = self._recorded_holder(value, tensor, is_made_here)
                if holder is None and value.source not in self._holders:
                    self._holders[value.source] = value
                    holder = None if is_made_here else self._gradient_with(extremes, tensor)
            else:
                holder = None if is_made_here or extremes is None else self._holders.get(extremes)
            if holder is not None:
                self._earlier[id(value)] = holder
                if is_module and is_forward and value.is_output and holder.content is tensor:
                    self._module_results.setdefault(id(holder), value)
            elif extremes is not None:
                self._holders[extremes] = value
            if is_forward and not value.is_output:
                self._readers[id(holder or value)].append((call, value))

    def _recorded_holder(self, value: Value, tensor: Tensor, is_made_here: bool) -> Value | None:
        holder = self._holders.get(value.source)
        if holder is None or is_made_here:
            if value.kept_source in self._holders:
                self._earlier[id(value)] = self._holders[value.kept_source]
            return None
        first = holder.content
        assert type(first) is Tensor
        if first[2:4] == tensor[2:4] or first.max != first.max or holder.kept_source is not None:
            return holder
        if first.shape != tensor.shape:
            # Of a tensor from outside, the first row may have shown just another part.
            return holder if holder.is_output or math.prod(first.shape) > math.prod(tensor.shape) else None
        readers = [call for call, _ in self._readers[id(holder)] if family_of(call.operator) is Family.OPAQUE]
        if readers := [call for call in readers if not call.is_module and call is not self._call_of[id(value)]]:
            self._overwriters[id(value)] = readers[-1]
        del self._holders[value.source]
        return None

    def _gradient_with(self, extremes: Hashable, tensor: Tensor) -> Value | None:
        """Return the gradient that has this max and min. Backward records have no edges that could say so."""
        holder = self._holders.get(extremes)
        if holder is None or type(holder.content) is not Tensor or self._call_of[id(holder)].is_forward:
            return None
        # A buffer of many gradients, as FSDP reduces it, may have both its extremes from one of them.
        return (
            holder if math.prod(holder.content.shape) >= math.prod(tensor.shape) or tensor.max == tensor.min else None
        )

    def _parents(self, value: Value) -> tuple[list[Value], bool]:
        """Return the tensors that this one is a view or a sum of, and whether it is a sum."""
        if holder := self._earlier.get(id(value)):
            return [holder] if holder.kept_source is None else [holder, *self._rest_of_memory(holder)], False
        call = self._call_of.get(id(value))
        if call is None or call.is_forward or (value.is_output and not call.is_module):
            return [], False
        shares = self._known_shares.get(id(value))
        if shares is None:
            shares = self._known_shares[id(value)] = self._shares(call, value)
        return shares.copy(), bool(shares)

    def _rest_of_memory(self, holder: Value) -> Iterator[Value]:
        """Give the earlier rows that wrote the rest of a tensor which was filled in parts, as a cache is."""
        for _ in range(_MAX_VISITS):
            if holder.kept_source is None or (earlier := self._earlier.get(id(holder))) is None:
                return
            yield (holder := earlier)

    def _shares(self, call: Call, gradient: Value) -> list[Value]:
        """Return the gradients from each call that read the tensor which this gradient belongs to."""
        forward = self.forward_of(call)
        if call.phase is Phase.PARAMETER_GRADIENTS:
            role = Role.PARAMETER
        else:
            role = Role.OUTPUT if gradient.role is Role.INPUT else Role.INPUT
        position = self._positions[id(call)]
        return [
            share
            for tensor in _like(gradient, forward.values if forward else (), role)
            for given_at, shares in self._gradients_of(self._earlier.get(id(tensor), tensor))
            if given_at < position
            for share in shares
        ]

    def _gradients_of(self, tensor: Value) -> list[tuple[int, list[Value]]]:
        """Return the position of each backward call whose forward read this tensor, and its gradients of that size."""
        found = self._gradients.get(id(tensor))
        if found is None:
            found = self._gradients[id(tensor)] = [
                (self._positions[id(backward)], _like(read, backward.values, Role.OUTPUT))
                for reader, read in self._readers.get(id(tensor), ())
                if (backward := self.calls.get((reader.operator, reader.number, _BACKWARD)))
            ]
        return found

    def _inputs_of(self, call: Call) -> list[Value]:
        forward = None if call.is_forward else self.forward_of(call)
        values = [value for value in call.values if not value.is_output] + (forward.values if forward else [])
        return [value for value in values if type(value.content) is Tensor]


def _like(model: Value, values: Iterable[Value], role: Role) -> list[Value]:
    """Return the tensors in this role that have as many elements as `model`."""
    assert type(model.content) is Tensor
    count = math.prod(model.content.shape)
    return [v for v in values if v.role is role and type(v.content) is Tensor and math.prod(v.content.shape) == count]
