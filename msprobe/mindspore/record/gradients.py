"""The backward records, through hooks on the nodes that a call created. Nothing is added to the graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msprobe.capture.selection import CallId
from msprobe.capture.step import PendingRecord, Step
from msprobe.dump.model import Phase

Run = Callable[..., None]  # does a piece of work, unseen and while the recording is on


class Inputs:
    """Where the graph stood before a call."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.count = len(tensors)
        self._nodes = [tensor._grad_node for tensor in tensors]  # an id is a node's own only while that lives
        edges = [(slot, node) for slot, node in enumerate(self._nodes) if node is not None]
        self.slots: dict[tuple[object, int], list[int]] = {}  # several, for a tensor that was passed twice
        for slot, node in edges:
            self.slots.setdefault((node._unique_id(), tensors[slot]._output_index), []).append(slot)
        self.latest = max((node._sequence_nr() for _, node in edges if not node.is_leaf()), default=-1)


class Gradients:
    def __init__(self, step: Step, run: Run) -> None:
        self._step, self._run = step, run
        self._begun: dict[int, _Backward] = {}
        self._handles: dict[tuple[str, str], Any] = {}
        self._of_parameters: dict[str, tuple[CallId, PendingRecord | None, dict[str, Any]]] = {}

    def watch(self, call: CallId, inputs: Inputs, results: Sequence[Any]) -> None:
        """Hook the nodes by which gradients enter and leave a call that has just run."""
        outputs = [(node, tensor._output_index) for tensor in results if (node := tensor._grad_node) is not None]
        backward, seen, nodes = _Backward(call, len(outputs), inputs.count), set(), []
        for slot, (node, index) in enumerate(outputs):
            if not node.is_leaf() and node._sequence_nr() > inputs.latest:
                node.register_prehook(partial(self._run, self._arrive, backward, slot, index))
                nodes.append(node)
        while nodes:
            if (node := nodes.pop())._unique_id() in seen:
                continue
            seen.add(node._unique_id())
            ports = []
            for index, (earlier, place) in enumerate(node.next_functions):
                if earlier is not None and (edge := (earlier._unique_id(), place)) in inputs.slots:
                    slots = inputs.slots[edge]
                    ports.append((index, slots.pop(0) if len(slots) > 1 and not call.is_module else slots[0]))
                elif earlier is not None and not earlier.is_leaf() and earlier._sequence_nr() > inputs.latest:
                    nodes.append(earlier)
            if ports:
                backward.awaited += 1
                node.register_hook(partial(self._run, self._leave, backward, ports))

    def watch_parameters(self, call: CallId, parameters: Mapping[str, Any]) -> None:
        trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        for name in trained:
            if (call.operator, name) not in self._handles:
                hook = partial(self._run, self._reach_parameter, call, trained, name)
                self._handles[call.operator, name] = parameters[name].register_hook(_as_function(hook))

    def close_all(self) -> None:
        """Close the records that are still open. MindSpore skips the nodes from which no wanted gradient comes."""
        for backward in list(self._begun.values()):
            self._close(backward)
        for operator in list(self._of_parameters):
            self._close_parameters(operator)

    def unhook(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def _arrive(self, backward: "_Backward", slot: int, index: int, gradients: Sequence[Any]) -> None:
        if backward.is_closed:
            return self._step.omit("a second backward pass through one graph is not recorded")
        if id(backward) not in self._begun:
            self._begun[id(backward)], backward.record = backward, self._step.open(backward.call, Phase.BACKWARD)
        if backward.record and self._step.wants("input"):
            backward.arrived[slot] = self._step.describe(backward.record, f"input.{slot}", gradients[index])
        return None

    def _leave(self, backward: "_Backward", ports: list[tuple[int, int]], gradients: Sequence[Any], _: object) -> None:
        if id(backward) not in self._begun:
            return
        for index, slot in ports:
            if (gradient := gradients[index]) is not None:
                backward.sums[slot] = gradient if backward.sums[slot] is None else backward.sums[slot] + gradient
        backward.awaited -= 1
        if not backward.awaited:
            self._close(backward)

    def _close(self, backward: "_Backward") -> None:
        del self._begun[id(backward)]
        if (record := backward.record) and self._step.wants("input"):
            record.data["input"] = backward.arrived
        if record and self._step.wants("output"):
            has_none = backward.call.is_module and all(gradient is None for gradient in backward.sums)
            record.data["output"] = self._step.describe(record, "output", [] if has_none else backward.sums)
        backward.is_closed, backward.sums = True, []
        self._step.close(backward.call, Phase.BACKWARD, record)

    def _reach_parameter(self, forward: CallId, names: list[str], name: str, gradient: Any) -> None:
        if forward.operator not in self._of_parameters:
            call = self._step.identify_parameter_gradients(forward)
            self._of_parameters[forward.operator] = call, self._step.open(call, Phase.PARAMETER_GRADIENTS), {}
        _, record, found = self._of_parameters[forward.operator]
        found[name] = [self._step.describe(record, name, gradient)] if record and self._step.wants("output") else None
        if record:
            record.data = {own: found[own] for own in names if found.get(own)}
        if len(found) == len(names):
            self._close_parameters(forward.operator)

    def _close_parameters(self, operator: str) -> None:
        call, record, _ = self._of_parameters.pop(operator)
        self._step.close(call, Phase.PARAMETER_GRADIENTS, record)


class _Backward:
    def __init__(self, call: CallId, outputs: int, inputs: int) -> None:
        self.call = call
        self.record: PendingRecord | None = None
        self.arrived: list[Any] = [None] * outputs
        self.sums: list[Any] = [None] * inputs
        self.awaited = 0  # of the nodes that hand a gradient to an input
        self.is_closed = False


def _as_function(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap a callable in a plain function, which a tensor's hook must be."""
    return lambda gradient: hook(gradient)
