"""What the autograd graph of the first step says of a model: which operators it has, and where it makes choices."""

from bisect import bisect_left
from typing import Any, NamedTuple

import torch

from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_node


class GraphFacts(NamedTuple):
    node_names: list[str]  # without their numbers: `ReluBackward`
    after_choices: list[str]  # the modules whose outputs are the first after a node such as that of a router's top-k


class GraphReader:
    def __init__(self) -> None:
        self.facts: GraphFacts | None = None
        self._outputs: list[tuple[int, str]] = []

    def add_output(self, module: str, output: torch.Tensor) -> None:
        if self.facts is None and output.grad_fn is not None:
            self._outputs.append((output.grad_fn._sequence_nr(), module))  # it counts the nodes as they are made

    def read(self, loss: torch.Tensor) -> None:
        """Walk the graph behind the first loss."""
        if self.facts is not None:
            return
        nodes, outputs = _nodes_behind(loss), sorted(self._outputs)
        names = {node: node.name().rstrip("0123456789") for node in nodes}
        choices = (node for node, name in names.items() if family_of_node(name) is Family.SELECTION)
        places = {bisect_left(outputs, (node._sequence_nr(), "")) for node in choices}
        modules = {outputs[place][1] for place in places if place < len(outputs)}
        self.facts, self._outputs = GraphFacts(sorted(set(names.values())), sorted(modules)), []


def _nodes_behind(loss: torch.Tensor) -> set[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
