"""A small training to put the monitor on, and ways to look at what it wrote."""

import numpy as np
import torch
from torch import nn

from msprobe.core.statistics.short_sketch import sketch_array
from msprobe.dump.curves.find_runs import open_run
from msprobe.dump.curves.model import ChannelKey, Quantity, Setting


def make_model(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Dropout(dropout), nn.Linear(6, 3))


def make_training(kind=torch.optim.Adam, **settings):
    model = make_model()
    return model, kind(model.parameters(), **{"lr": 0.1} | settings)


def batch_of(step):
    return torch.arange(32.0).add(32 * step).sin().view(8, 4)


def loss_of(model, step):
    return model(batch_of(step)).float().square().mean()


def train(model, optimizer, steps, scaler=None, overflows=()):
    """Make the steps with these numbers, and return their losses."""
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, step)
        (scaler.scale(loss) if scaler else loss).backward()
        if step in overflows:
            next(model.parameters()).grad[0, 0] = torch.inf
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        losses.append(loss.detach())
    return losses


def sketch_of(tensor):
    return sketch_array(tensor.detach().cpu().double().reshape(-1).numpy())


class Run:
    """One rank of a monitored run, with all its steps."""

    def __init__(self, folder, rank=0):
        curves = open_run(folder)[0][rank]
        self.description, self.block = curves.description, curves.read(curves.description.steps)
        self.steps = self.description.steps.tolist()
        self.channels = {channel.key: channel for channel in self.description.channels}

    def names(self, quantity):
        return [key.name for key in self.channels if key.quantity.value == quantity]

    def channel(self, quantity, name, state=""):
        return self.channels[ChannelKey(Quantity(quantity), name, state)]

    def sketches(self, *key):
        return self.block.sketches[:, self._column(*key)]

    def norms(self, *key):
        return self.block.norms[:, self._column(*key)]

    def elements(self, *key):
        return self.block.elements[:, self._column(*key)].tolist()

    def setting(self, group, name):
        return self.block.settings[:, self.description.settings.index(Setting(group, name))]

    @property
    def losses(self):
        return self.sketches("loss", "loss")[:, 0]

    def _column(self, *key):
        return self.description.channels.index(self.channel(*key))


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
