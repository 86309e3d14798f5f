"""Small models with the habits that trip up recorders. Each takes no input and returns an `Outcome`."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Outcome(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


class Attended(NamedTuple):
    values: torch.Tensor
    weights: torch.Tensor


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        weights = F.softmax(q @ k.mT / math.sqrt(q.size(-1)) + mask, dim=-1)
        return Attended(self.out((weights @ v).transpose(1, 2).flatten(2)), weights)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention, self.drop = nn.LayerNorm(width), Attention(width), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(inplace=True), nn.Linear(2 * width, width))

    def forward(self, x, mask):
        x = x + self.drop(self.attention(self.norm(x), mask=mask).values)
        return x + 0.5 * self.mlp(x) * torch.sigmoid(x)


class Transformer(nn.Module):
    """With tied weights, dropout, and an in-place ReLU on a view."""

    def __init__(self, reentrant=None, width=16, depth=2, length=12):
        super().__init__()
        self.reentrant = reentrant  # None for no checkpointing
        self.embed, self.head = nn.Embedding(40, width), nn.Linear(width, 40, bias=False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head.weight = self.embed.weight
        self.register_buffer("tokens", torch.randint(40, (3, length)))
        self.register_buffer("mask", torch.full((length, length), -math.inf).triu(1))

    def forward(self):
        x = self.embed(self.tokens)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x, self.mask) if is_plain else checkpoint(block, x, self.mask, use_reentrant=self.reentrant)
        logits = self.head(x)
        return Outcome(F.cross_entropy(logits.flatten(0, 1), self.tokens.roll(1).flatten()), logits)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Identity()

    def forward(self, x):
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += self.shortcut(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), Residual(8), Residual(8))
        self.head = nn.Linear(8, 5)
        self.register_buffer("images", torch.randn(4, 3, 12, 12).to(memory_format=torch.channels_last))

    def forward(self):
        logits = self.head(self.body(self.images).mean((2, 3)))
        return Outcome(F.cross_entropy(logits, torch.arange(4)), logits)


class Stock(nn.Module):
    """PyTorch's own composite layers."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.register_buffer("sequences", torch.randn(2, 6, 8))
        self.register_buffer("padding", torch.arange(6) >= torch.tensor([[6], [4]]))

    def forward(self):
        logits = self.encoder(self.lstm(self.sequences)[0], src_key_padding_mask=self.padding)
        return Outcome((logits * self.sequences).sum(), logits)
