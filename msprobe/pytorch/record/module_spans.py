"""Noting which records lie inside each module call that has no record of its own.

Another run may compile that module. The comparison then needs to know what the eager run made of the same inputs.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from msprobe.pytorch.record.observer import Observer
from msprobe.pytorch.record.sources import Sources
from msprobe.pytorch.record.storages import local_part, storage_of
from msprobe.pytorch.record.values import tensors_in


class Span(NamedTuple):
    """A module call that has begun."""

    number: int
    entry: dict[str, Any]  # as `dump.json` has it under "module_spans"
    inputs: list[torch.Tensor]

    @classmethod
    def begin(cls, observer: Observer, class_name: str, parent: "Span | None", arguments: Any) -> "Span":
        inputs, spans = tensors_in(arguments), observer.step.module_spans
        entry = {"class": class_name, "parent": parent and parent.number, "first": observer.step.recorded}
        spans.append(entry | {"inputs": [_whole_source(observer.sources, tensor) for tensor in inputs]})
        return cls(len(spans) - 1, spans[-1], inputs)

    def end(self, observer: Observer, result: Any) -> None:
        sources = observer.sources
        # A tensor from outside got its source from the first call that read it.
        known = zip(self.entry["inputs"], self.inputs, strict=True)
        self.entry["inputs"] = [source or _whole_source(sources, tensor) for source, tensor in known]
        self.entry["outputs"] = [_whole_source(sources, tensor) for tensor in tensors_in(result)]
        self.entry["end"] = observer.step.recorded

    def name_parameters(self, observer: Observer, parameters: Mapping[str, torch.Tensor]) -> None:
        """Note the names of parameters whose sources do not say them, because `start()` was given no model."""
        self.entry["parameters"] = {name: observer.sources.peek(tensor) for name, tensor in parameters.items()}


def _whole_source(sources: Sources, tensor: torch.Tensor) -> tuple[str, list[int]] | None:
    """Return a tensor's source and shape, unless another view of its memory could have the same two."""
    source, local = sources.peek(tensor), local_part(tensor)
    if source is None or local.is_nested or (storage := storage_of(local)) is None:
        return None
    sizes = [size for size in local.shape if size != 1]
    is_own = local._base is None and not local.is_inference()  # PyTorch does not track the views of the latter
    is_whole = local.numel() * local.element_size() == storage.nbytes()
    is_plain = is_own or local.is_contiguous() or len(set(sizes)) == len(sizes)
    return (source, list(local.shape)) if is_whole and is_plain else None
