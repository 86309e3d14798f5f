"""A small model, and compilers that get one of its operators right or wrong."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key, self.out = nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, scale=0.25):
        h = self.norm(x)
        weights = (self.query(h) @ self.key(h).mT * scale).softmax(-1)  # the keys' bias has no gradient but noise
        return x + self.out(torch.tanh(weights @ h))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(20, 16), nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(16, 20)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, scale=0.25)
        return self.head(x)


def other_rounding(x):
    return torch.tanh(x.double()).to(x.dtype)


def wrong_forward(x):
    return torch.tanh(x) * 1.01


def wrong_backward(x):
    y = torch.tanh(x)
    return y.detach() + (y - y.detach()) * 1.05


def backend_with(tanh):
    """A compiler that puts its own function in the place of `tanh`."""

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.tanh:
                node.target = tanh
        graph.recompile()
        return graph.forward

    return backend
