"""A call's backward pass, seen through hooks on the autograd nodes that its forward created.

Nothing is added to the graph: extra nodes change the order in which gradients are summed, and with it their last bits.
No hook refers to a node or a tensor either, since a cycle through the graph is never collected.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from msprobe.capture.selection import CallId
from msprobe.capture.step import PendingRecord
from msprobe.dump.model import Phase
from msprobe.pytorch.record.main_gradients import parameter_ids
from msprobe.pytorch.record.observer import Observer
from msprobe.pytorch.record.storages import local_part
from msprobe.pytorch.record.tensors import is_batched

Node = Any  # `torch.autograd.graph.Node`, with its private methods
Gradients = Sequence[torch.Tensor | None]
LiveOutput = tuple[int, torch.Tensor, Node]  # a result that has a node, with its place among the results
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


class Window(NamedTuple):
    """Where a view lies in its base. After an in-place change of a view, gradients pass through the base alone."""

    base_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor, base: torch.Tensor) -> "Window | None":
        if view.dtype is not base.dtype or view.is_nested or base.is_nested or type(view) is not torch.Tensor:
            return None
        return cls(base.stride(), view.shape, view.stride(), int(view.storage_offset() - base.storage_offset()))

    def cut(self, gradient: torch.Tensor) -> torch.Tensor:
        whole = gradient.detach()
        if whole.stride() != self.base_strides:
            whole = whole.new_empty_strided(whole.shape, self.base_strides).copy_(whole)
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


class Port(NamedTuple):
    """One of a node's gradients that belongs in the record."""

    index: int  # type: ignore[assignment]  # among the node's
    slot: int
    window: Window | None = None


class Inputs:
    """Where the graph stood before a call. Made before it, since an in-place call moves its input to a new node."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.count = len(tensors)
        self._edges: dict[tuple[Node, int], int] = {}
        self._leaves: dict[int, int] = {}
        self._bases: dict[tuple[Node, int], tuple[int, Window | None]] = {}
        for slot, tensor in enumerate(tensors):
            if not tensor.requires_grad:
                continue
            if (node := _node_of(tensor)) is None:
                self._leaves.setdefault(id(tensor), slot)
                continue
            self._edges.setdefault((node, tensor.output_nr), slot)
            if (base := tensor._base) is not None and base.grad_fn and (window := Window.of(tensor, base)):
                self._bases.setdefault((base.grad_fn, base.output_nr), (slot, window))
        self.first_node = next_node_number()

    def slot_at(self, node: Node, edge: tuple[Node, int]) -> tuple[int, Window | None] | None:
        """Return the input that an edge of one of the call's nodes leads to."""
        if (slot := self._edges.get(edge)) is not None:
            return slot, None
        if edge in self._bases and type(node).__name__ == "CopySlices":
            return self._bases[edge]
        target = edge[0]
        if self._leaves and type(target).__name__ == "ToCopyBackward0":  # autocast shares one cast of a weight
            target = target.next_functions[0][0]
        if type(target).__name__ == "AccumulateGrad" and (slot := self._leaves.get(id(target.variable))) is not None:
            return slot, None
        return None

    def has(self, tensor: torch.Tensor) -> bool:
        return (_node_of(tensor), tensor.output_nr) in self._edges


def watch_backward(observer: Observer, call: CallId, inputs: Inputs, outputs: Sequence[torch.Tensor]) -> None:
    """Hook the nodes of a call that has just run. `outputs` and `inputs` give the order of the record's gradients."""
    if not (live := live_outputs(outputs)):
        return
    own = range(inputs.first_node, next_node_number())
    is_module = call.operator.startswith(("Module.", "Compiled."))
    roots = {node for _, tensor, node in live if node._sequence_nr() in own and not inputs.has(tensor)}
    if not roots:
        if is_module and len(outputs) == 1 and (found := inputs.slot_at(None, (live[0][2], live[0][1].output_nr))):
            port = Port(live[0][1].output_nr, found[0])
            live[0][2].register_prehook(partial(_Backward(observer, call, 1, inputs.count).pass_through, port))
        return

    exits, inner_edges = walk_nodes(roots, own, inputs)
    if len(roots) == 1 and not inner_edges and not is_module:
        watch_node(observer, call, roots.pop())
        return
    backward = _Backward(observer, call, len(outputs), inputs.count if exits else 0)
    if not is_module:
        backward.unlike_original = ["output"] if len(outputs) == 1 else ["input", "output"]
    elif any(map(inputs.has, outputs)):  # there, an input that is returned takes the later users' gradient too
        backward.unlike_original = ["output"]
    for node, port in find_entries(live, roots, inner_edges):
        backward.arrivals += port.window is None
        node.register_prehook(partial(backward.arrive, port))
    for node, ports in exits.items():
        for port in ports:
            backward.departures[port.slot] = backward.departures.get(port.slot, 0) + 1
        node.register_hook(partial(backward.depart, ports))


def live_outputs(outputs: Sequence[object]) -> list[LiveOutput]:
    tensors = ((slot, output) for slot, output in enumerate(outputs) if isinstance(output, torch.Tensor))
    return [(slot, tensor, node) for slot, tensor in tensors if (node := _node_of(tensor)) is not None]


def find_entries(
    live: Sequence[LiveOutput], roots: set[Node], inner_edges: set[tuple[Node, int]]
) -> Iterator[tuple[Node, Port]]:
    """Yield where each result's gradient enters a call: at its node, and for a view also at the node of its base."""
    for slot, tensor, node in live:
        # Where the call uses a result itself, its own share of that gradient cannot be told from the caller's.
        if node in roots and (len(live) == 1 or (node, tensor.output_nr) not in inner_edges):
            yield node, Port(tensor.output_nr, slot)
            base = tensor._base
            if base is None or (base.grad_fn, base.output_nr) not in inner_edges:
                continue
            if window := Window.of(tensor, base):
                yield base.grad_fn, Port(base.output_nr, slot, window)


def watch_node(observer: Observer, call: CallId, node: Node, stack: tuple[str, ...] = ()) -> None:
    """Hook a call that is one node, whose gradients are the record as they stand."""
    backward = _Backward(observer, call, 0, 0, stack)
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        backward.fused_parameters = parameter_ids(node)
    node.register_hook(backward.pass_node)


def _node_of(tensor: torch.Tensor) -> Node:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base has changed in place: it can be read, but not differentiated
        return None


def walk_nodes(roots: set[Node], own: range, inputs: Inputs) -> tuple[dict[Node, list[Port]], set[tuple[Node, int]]]:
    """Return the call's nodes that pass gradients to its inputs, and the edges between its nodes."""
    exits: dict[Node, list[Port]] = {}
    inner_edges = set()
    seen, unvisited = set(roots), list(roots)
    while unvisited:
        node = unvisited.pop()
        for index, edge in enumerate(node.next_functions):
            if (target := edge[0]) is None:
                continue
            if found := inputs.slot_at(node, edge):
                exits.setdefault(node, []).append(Port(index, *found))
            elif target._sequence_nr() in own:
                inner_edges.add(edge)
                if target not in seen:
                    seen.add(target)
                    unvisited.append(target)
    return exits, inner_edges


class _Backward:
    """Gathers one call's backward record. Its public methods are hooks, and so must return None."""

    def __init__(
        self, observer: Observer, call: CallId, arriving: int, leaving: int, stack: tuple[str, ...] = ()
    ) -> None:
        self.arrivals = 0
        self.departures: dict[int, int] = {}  # by slot, the shares that are still to come
        self.unlike_original: list[str] = []
        self.fused_parameters: dict[int, int] = {}  # those whose gradients may be placeholders
        self._observer, self._call, self._stack = observer, call, stack
        self._sizes = {"input": arriving, "output": leaving}
        self._pass: int | None = None
        self._record: PendingRecord | None = None
        self._is_closed = self._was_wanted = False
        self._arrived: set[int] = set()
        self._sums: dict[int, torch.Tensor] = {}

    def pass_node(self, leaving: Gradients, arriving: Gradients) -> None:
        if self.fused_parameters:
            leaving = self._observer.main_gradients.of_node(self.fused_parameters, leaving)
        self._observer.run(self._record_at_once, arriving, leaving)

    def pass_through(self, port: Port, gradients: Gradients) -> None:
        """Record a module that returns its input. This gradient includes that of the input's other users."""
        self.unlike_original = ["input", "output"]
        leaving = [gradients[port.index] if slot == port.slot else None for slot in range(self._sizes["output"])]
        self._observer.run(self._record_at_once, [gradients[port.index]], leaving)

    def arrive(self, port: Port, gradients: Gradients) -> None:
        self._observer.run(self._arrive, port, gradients[port.index])

    def depart(self, ports: list[Port], gradients: Gradients, _arrived: Gradients) -> None:
        self._observer.run(self._depart, ports, gradients)

    def _record_at_once(self, arriving: Gradients, leaving: Gradients) -> None:
        self._sizes = {"input": len(arriving), "output": len(leaving)}
        if self._open(at_once=True):
            for side, gradients in (("input", arriving), ("output", leaving)):
                for slot, gradient in enumerate(gradients):
                    self._put(side, slot, gradient)
            self._close()

    def _arrive(self, port: Port, gradient: torch.Tensor | None) -> None:
        if self._open() and gradient is not None and port.slot not in self._arrived:
            self._arrived.add(port.slot)
            if port.window and not is_batched(gradient):
                gradient = port.window.cut(gradient)
            self._put("input", port.slot, gradient)
            if not self._sizes["output"] and len(self._arrived) == self.arrivals:
                self._close()

    def _depart(self, ports: list[Port], gradients: Gradients) -> None:
        if not self._open():
            return
        for index, slot, window in ports:
            self.departures[slot] -= 1
            if self._record and (share := gradients[index]) is not None and not is_batched(share):
                share = window.cut(share) if window else local_part(share)
                if slot in self._sums:
                    self._sums[slot] = self._sums[slot] + share.detach()
                else:  # the engine may add the later shares into the first
                    self._sums[slot] = share.detach().clone() if self.departures[slot] else share
            if not self.departures[slot]:
                self._put("output", slot, self._sums.pop(slot, None))
        if any(self.departures.values()):
            return
        if self._call.operator.startswith("Module."):
            self._observer.postpone(self._call, self._close)
        else:
            self._close()

    def _open(self, at_once: bool = False) -> bool:
        """Begin the record if need be, and say whether it takes gradients in this backward pass."""
        step, this_pass = self._observer.step, torch._C._current_graph_task_id()
        if self._pass is None:
            self._observer.close_postponed(self._call)
            self._pass, self._record = this_pass, step.open(self._call, Phase.BACKWARD)
            if self._record:
                self._was_wanted = True
                self._record.stack = self._stack
                self._record.data = {side: [None] * size for side, size in self._sizes.items() if step.wants(side)}
            if not at_once:  # nodes that lead to no wanted gradient are never run
                self._observer.after_backward(self._close)
        elif self._pass != this_pass and self._was_wanted:
            step.omit("a graph was differentiated more than once, and only each call's first backward is recorded")
        return self._pass == this_pass and not self._is_closed

    def _put(self, side: str, slot: int, gradient: torch.Tensor | None) -> None:
        if self._record and side in self._record.data and gradient is not None:
            self._record.data[side][slot] = self._observer.step.describe(self._record, f"{side}.{slot}", gradient)

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        while self._sums:
            self._put("output", *self._sums.popitem())
        if self._record and self.unlike_original:
            self._record.data["unlike_original"] = self.unlike_original
        if self._record and self._observer.backward_marks:
            self._record.data |= self._observer.backward_marks.pop(self._call[:2], {})
        self._observer.step.close(self._call, Phase.BACKWARD, self._record)
        self._record = None
