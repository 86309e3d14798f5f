"""What the autograd graph of the first step says of a model: its operators, choices, kinks and hidden dtypes."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from msprobe.dump.curves.model import COMPILED_NODE, Graph
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_node
from msprobe.pytorch.record.bare_names import BareModule


class GraphReader:
    def __init__(self) -> None:
        self.facts: Graph | None = None
        self._outputs: list[tuple[int, str]] = []

    def add_output(self, module: str, output: torch.Tensor) -> None:
        if self.facts is None and output.grad_fn is not None:
            self._outputs.append((output.grad_fn._sequence_nr(), module))  # it counts the nodes as they are made

    def read(self, loss: torch.Tensor, modules: Iterable[BareModule]) -> None:
        """Walk the graph behind the first loss."""
        if self.facts is not None:
            return
        nodes, outputs = _nodes_behind([loss.grad_fn]), sorted(self._outputs)
        names = {node: node.name().rstrip("0123456789") for node in nodes}
        choices = (node for node, name in names.items() if family_of_node(name) is Family.SELECTION)
        places = {bisect_left(outputs, (node._sequence_nr(), "")) for node in choices}
        after_choices = frozenset(outputs[place][1] for place in places if place < len(outputs))
        dtypes = _kept_dtypes([node for node, name in names.items() if name == COMPILED_NODE])
        ahead_of_kinks = _ahead_of_kinks(names, modules) if loss.numel() == 1 else frozenset()  # or later stages follow
        self.facts, self._outputs = Graph(frozenset(names.values()), after_choices, dtypes, ahead_of_kinks), []


def _ahead_of_kinks(names: dict[Any, str], modules: Iterable[BareModule]) -> frozenset[str]:
    """Name the parameters that the backward pass reaches before any of its kinks. A custom function may hide one."""
    kinks = [
        node
        for node, name in names.items()
        if family_of_node(name) in (Family.KINK, Family.SELECTION) or isinstance(node, BackwardCFunction)
    ]
    ahead = {id(node.variable) for node in names.keys() - _nodes_behind(kinks) if kinks and hasattr(node, "variable")}
    named = (each for bare in modules for each in bare.module.named_parameters(bare.path, recurse=False))
    return frozenset(name for name, parameter in named if id(parameter) in ahead)


def _kept_dtypes(nodes: list[Any]) -> frozenset[str]:
    """Name the floats that these nodes keep for the backward pass, or none if any is hidden.

    `saved_tensors` would unpack them, and so run a checkpoint again. Older versions of PyTorch have no `data`.
    """
    kept = [getattr(saved, "data", saved) for node in nodes for saved in node._raw_saved_tensors]
    tensors = [each for each in kept if isinstance(each, torch.Tensor)]
    floats = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors if tensor.is_floating_point()}
    return frozenset(floats if len(tensors) == len(kept) else ())


def _nodes_behind(roots: list[Any]) -> set[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen
