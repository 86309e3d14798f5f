"""Context parallelism: each rank has a part of every sequence, and gathers the keys and values."""

import torch

from layouts.batches import LENGTH
from layouts.groups import Gather


def positions_by_rank(size, zigzag):
    """Zigzag gives each rank an early and a late part, so that all have the same work under a causal mask."""
    if not zigzag:
        return torch.arange(LENGTH).view(size, -1)
    parts = torch.arange(LENGTH).view(2 * size, -1)
    return torch.cat((parts[:size], parts[size:].flip(0)), 1)


def split_context(model, group, zigzag):
    positions = positions_by_rank(group.size, zigzag)
    model.model.make_mask = lambda *_: positions.flatten() <= positions[group.rank, :, None]
    for layer in model.model.layers.values():
        layer.self_attn.gather_context = lambda x: Gather.apply(x, group, 2, True)
