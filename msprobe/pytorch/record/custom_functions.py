"""The backward of a `torch.autograd.Function`. No hook sees its `apply`, so its nodes are found in the graph."""

from typing import Any

import torch

from msprobe.capture.stacks import frame_text
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.gradients import Node, watch_node
from msprobe.pytorch.record.observer import Observer
from msprobe.pytorch.record.values import tensors_in


def watch_custom_functions(observer: Observer, roots: Any) -> None:
    """Hook the custom functions in the graph below `roots`, the tensors that a backward pass is about to start from."""
    if not observer.step.wants_backward:
        return
    unvisited: list[Node] = [tensor.grad_fn for tensor in tensors_in(roots) if tensor.grad_fn]
    seen = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                unvisited.append(node)
    customs = [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]
    for node in sorted(customs, key=lambda node: node._sequence_nr()):
        function = node._forward_cls  # type: ignore[attr-defined]
        if function.__name__ == "CompiledFunction":
            observer.step.omit(compiled.OMISSION)
        # PyTorch's own compute nothing of the model: checkpoints, module hooks, FSDP.
        if not function.__module__.startswith("torch.") and "msprobe" not in node.metadata:
            node.metadata["msprobe"] = True
            code = getattr(function.backward, "__code__", None)
            stack = (frame_text(code, code.co_firstlineno),) if code else ()
            watch_node(observer, observer.step.identify(f"Function.{function.__name__}"), node, stack)
