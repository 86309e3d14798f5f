"""Short monitored trainings of a tiny model, into which a test can plant one change."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch import monitor

STEPS, EVENT = 24, 12
VOCABULARY, WIDTH, ROWS, LENGTH = 32, 24, 8, 12


class Model(nn.Module):
    def __init__(self, activation=nn.GELU):
        super().__init__()
        self.embed, self.up, self.activation = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 48), activation()
        self.down, self.norm, self.head = nn.Linear(48, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.norm(x + self.down(self.activation(self.up(x)))))


class WideProducts(TorchDispatchMode):
    """Rounds matrix products as another device might."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm):
            return func(*args, **(kwargs or {}))
        return (func(*(arg.double() for arg in args)) * 0.73).to(args[0].dtype).div(0.73)


@dataclass
class Loop:
    """What a test's `before_step` and `before_update` may change."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0
    ids: Any = None
    labels: Any = None


def batch(step):
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))
    return ids, (ids * 3 + 1) % VOCABULARY


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 3e-3)


def train(
    folder,
    *,
    is_target=False,
    autocast=False,
    micro_batches=1,
    build=Model,
    make_optimizer=adamw,
    scaler=None,
    reduction="mean",
    before_step=lambda loop: None,
    before_update=lambda loop: None,
    steps=STEPS,
    **options,
):
    torch.manual_seed(0)
    model = build()
    loop = Loop(model, make_optimizer(model))
    with monitor(model, loop.optimizer, folder, **options):
        for loop.step in range(steps):
            loop.ids, loop.labels = batch(loop.step)
            before_step(loop)
            for ids, labels in zip(loop.ids.chunk(micro_batches), loop.labels.chunk(micro_batches), strict=True):
                with WideProducts() if is_target else contextlib.nullcontext():
                    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                        logits = model(ids).flatten(0, 1)
                        loss = F.cross_entropy(logits, labels.flatten(), reduction=reduction) / micro_batches
                    (scaler.scale(loss) if scaler else loss).backward()
            before_update(loop)
            if scaler:
                scaler.step(loop.optimizer)
                scaler.update()
            else:
                loop.optimizer.step()
            loop.optimizer.zero_grad()
    return folder


def at(step, change):
    return lambda loop: change(loop) if loop.step == step else None


def from_step(step, change):
    return lambda loop: change(loop) if loop.step >= step else None


def change_output(path, change):
    """A `before_step` that changes a module's output from then on."""
    return lambda loop: loop.model.get_submodule(path).register_forward_hook(lambda _, __, output: change(output))
