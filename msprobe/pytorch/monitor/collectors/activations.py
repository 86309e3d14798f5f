"""Modules' inputs and outputs, and the gradients of both.

The gradients come from hooks on the nodes that the module has made. A module's own backward hook would add nodes to the
graph, which changes the last bits of sums and forbids in-place calls.
"""

import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import msprobe
from msprobe.pytorch.monitor.collectors.module_calls import ModuleCall, OnResult
from msprobe.pytorch.monitor.collectors.samples import StepSamples
from msprobe.pytorch.monitor.sample import Owner, Sample, Slot
from msprobe.pytorch.record.gradients import (
    Gradients,
    Inputs,
    Port,
    find_entries,
    live_outputs,
    next_node_number,
    walk_nodes,
)
from msprobe.pytorch.record.observer import is_in_backward
from msprobe.pytorch.record.storages import local_part

_OWN_FOLDER = str(Path(msprobe.__file__).parent)


def measure_activations(owner: Owner, samples: StepSamples, call: ModuleCall) -> OnResult | None:
    """Add the samples `actv` and `actv_grad` for a call that a module gets in training mode."""
    if not call.module.training:
        return None
    # A checkpoint's second run repeats the values, but may be the run through which the gradients flow.
    micro_step = None if is_in_backward() else samples.count_call(("actv", owner))
    if micro_step is not None:
        _add_all(samples, owner, micro_step, "input", _tensors([*call.args, *call.kwargs.values()]))
    arguments = [*call.args, *(tensor for tensor in _tensors(call.kwargs.values()) if tensor.requires_grad)]
    places = [place for place, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
    inputs = Inputs(_tensors(arguments))

    def measure_outputs(result: object) -> None:
        outputs = _members(result)
        if micro_step is not None:
            _add_all(samples, owner, micro_step, "output", outputs)
        if "actv_grad" in samples.measures:
            _CallGradients(samples, owner, places, len(arguments), len(outputs)).hook(inputs, outputs)

    return measure_outputs


def keep_call_stack(owner: Owner, stacks: dict[Owner, str], _call: ModuleCall) -> None:
    """Put the stack of a module's first call into `stacks`."""
    if owner not in stacks:
        frames = [frame for frame in reversed(traceback.extract_stack()) if _OWN_FOLDER not in frame.filename]
        stacks[owner] = "".join(f"File {f.filename}, line {f.lineno}, in {f.name}, \n {f.line} \n" for f in frames)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _members(result: object) -> list[object]:
    if isinstance(result, Mapping):
        return list(result.values())
    return list(result) if isinstance(result, tuple | list) else [result]


def _add_all(samples: StepSamples, owner: Owner, micro_step: int, side: str, values: Sequence[object]) -> None:
    for index, value in enumerate(values):
        samples.add(Sample("actv", owner, micro_step, Slot(side, index, len(values))), value)


class _CallGradients:
    """The gradients of one call of a module. It must not refer to the graph, which would never be freed."""

    def __init__(self, samples: StepSamples, owner: Owner, places: list[int], inputs: int, outputs: int) -> None:
        self._samples, self._owner = samples, owner
        self._places = places  # of the tensors among the call's arguments
        self._counts = {"input": inputs, "output": outputs}
        self._shares: Counter[int] = Counter()  # for each tensor, how many nodes of the call pass it a gradient
        self._pass: int | None = None

    def hook(self, inputs: Inputs, outputs: Sequence[object]) -> None:
        live, own, guarded = live_outputs(outputs), range(inputs.first_node, next_node_number()), self._samples.guarded
        roots = {node for _, tensor, node in live if node._sequence_nr() in own and not inputs.has(tensor)}
        exits, inner_edges = walk_nodes(roots, own, inputs)
        for node, port in find_entries(live, roots, inner_edges):
            node.register_prehook(guarded(partial(self._arrive, port)))
        for node, ports in exits.items():
            self._shares.update(port.slot for port in ports)
            node.register_hook(guarded(partial(self._depart, ports)))
        for slot, tensor, node in () if roots else live:
            if found := inputs.slot_at(None, (node, tensor.output_nr)):  # the module returns its input
                self._shares[found[0]] += 1
                node.register_prehook(guarded(partial(self._arrive, Port(tensor.output_nr, slot))))
                node.register_prehook(guarded(partial(self._depart, [Port(tensor.output_nr, found[0])])))

    def _arrive(self, port: Port, gradients: Gradients) -> None:
        self._begin_pass()
        if (gradient := gradients[port.index]) is not None and port.slot not in self._arrived:
            self._arrived.add(port.slot)
            self._add("output", port.slot, port.window.cut(gradient) if port.window else gradient)

    def _depart(self, ports: list[Port], gradients: Gradients, _arrived: Gradients = ()) -> None:
        self._begin_pass()
        for index, slot, window in ports:
            self._awaited[slot] -= 1
            if (share := gradients[index]) is not None:
                share = window.cut(share) if window else local_part(share).detach()
                if slot in self._sums:
                    self._sums[slot] = self._sums[slot] + share
                else:  # the engine may add the later shares into the first
                    self._sums[slot] = share.clone() if self._awaited[slot] else share
            if not self._awaited[slot]:
                self._add("input", self._places[slot], self._sums.pop(slot, None))

    def _begin_pass(self) -> None:
        """At the first hook of a backward pass, add an empty sample for each slot, which its gradient then replaces."""
        if self._pass == (this_pass := torch._C._current_graph_task_id()):
            return
        self._pass, self._awaited = this_pass, self._shares.copy()
        self._arrived: set[int] = set()
        self._sums: dict[int, torch.Tensor] = {}
        self._micro_step = self._samples.count_call(("actv_grad", self._owner))
        for side in ("output", "input"):
            for index in range(self._counts[side]):
                self._add(side, index, None)

    def _add(self, side: str, index: int, gradient: torch.Tensor | None) -> None:
        sample = Sample("actv_grad", self._owner, self._micro_step, Slot(side, index, self._counts[side]))
        self._samples.add(sample, gradient, key=(self._owner, self._micro_step, side, index))
