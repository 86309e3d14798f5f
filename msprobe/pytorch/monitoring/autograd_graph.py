"""What the autograd graph of the first step says of a model: its operators, its choices, and its hidden dtypes."""

from bisect import bisect_left
from typing import Any

import torch

from msprobe.dump.curves.model import COMPILED_NODE, Graph
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_node


class GraphReader:
    def __init__(self) -> None:
        self.facts: Graph | None = None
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
        dtypes = _kept_dtypes([node for node, name in names.items() if name == COMPILED_NODE])
        self.facts, self._outputs = Graph(frozenset(names.values()), frozenset(modules), dtypes), []


def _kept_dtypes(nodes: list[Any]) -> frozenset[str]:
    """Name the floats that these nodes keep for the backward pass, or none if any is hidden.

    `saved_tensors` would unpack them, and so run a checkpoint again. Older versions of PyTorch have no `data`.
    """
    kept = [getattr(saved, "data", saved) for node in nodes for saved in node._raw_saved_tensors]
    tensors = [each for each in kept if isinstance(each, torch.Tensor)]
    floats = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors if tensor.is_floating_point()}
    return frozenset(floats if len(tensors) == len(kept) else ())


def _nodes_behind(loss: torch.Tensor) -> set[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
